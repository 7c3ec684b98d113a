"""How `readings.v1.nc` was made, by release 0.1.0. It stands for users' old files, so never write it again.

Its data holds everything that release read differently from later ones.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import pmmstan as pmm

FILE = Path(__file__).resolve().with_name("readings.v1.nc")
FORMULA = "y ~ region + kind + center(wait) + poly(day, 2, raw=False) + I(note == 'late ') + I((size == '1') | flag)"


def main():
    generator, rows = np.random.default_rng(1), 60
    data = pd.DataFrame(
        {
            "region": generator.choice(["North", "North ", "South", " "], rows),
            "kind": generator.choice(["Car", "Van", "__other__"], rows),
            "wait": generator.integers(60, 600, rows).astype("timedelta64[s]"),
            "day": pd.date_range("2024-01-01", periods=rows, unit="ms", tz="Europe/Paris"),
            "note": generator.choice(["late", "late ", "early"], rows),
            "size": generator.integers(1, 3, rows),
            "flag": generator.random(rows) < 0.5,
        }
    )
    data["y"] = generator.poisson(np.exp(1 + (data["region"] == "North ") + data["wait"].dt.total_seconds() / 400))
    fit = pmm.Model(FORMULA, family="poisson", prior="aup").fit(data, seed=1, iter_sampling=50)
    fit.save(FILE)
    expected = {"parameters": list(fit.draws), "predictions": fit.predict(data)[["mean", "plug_in"]].to_dict("list")}
    FILE.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__" and not FILE.exists():
    main()
