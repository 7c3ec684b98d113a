"""How the files of format version 1 were made. They stand for users' old files, so never write them again.

For a new format version, change the suffix, and keep the old files beside the new ones.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import pmmstan as pmm

HERE = Path(__file__).resolve().parent
SUFFIX = "v1"


def main():
    sys.path.insert(0, str(HERE.parent))
    import programs

    generator = np.random.default_rng(1)
    claims = pd.DataFrame(
        {
            "age": generator.uniform(20, 70, 40).round(1),
            "zone": pd.Categorical(generator.choice(["north", "east", "south"], 40), ["south", "north", "east"]),
            "years": pd.array(generator.integers(1, 5, 40), "Int64"),
            "copies": generator.integers(1, 3, 40),
        },
        index=pd.MultiIndex.from_product(
            [["a", "b"], pd.date_range("2024-01-01", periods=20, tz="Europe/Paris")], names=["book", "day"]
        ),
    )
    claims["claims"] = generator.poisson(claims["years"].to_numpy(float) * np.exp(np.sin(claims["age"] / 15)))
    few = {"seed": 1, "iter_sampling": 200}
    slopes = {"x": [-1.0, 0.5, 2.0]}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("edited.stan").write_text(programs.edited_logistic_code())
        edited = programs.logistic().fit(
            programs.LOGISTIC_DATA, stan_file="edited.stan", extra_data={"prior_sd": 0.5}, **few
        )
    regression = programs.poisson("claims ~ bs(age, df=4) + zone + offset(log(years))")
    cases = {
        "regression": (
            regression.fit(claims, freq_weights="copies", **few),
            {"age": [30.0, 45.0, 60.0], "zone": ["east", "south", "north"], "years": [1, 2, 3]},
        ),
        "own_family": (programs.rayleigh().fit(programs.PARETO_DATA, **few), None),
        "averaged_law": (
            programs.paper_logistic().fit(programs.LOGISTIC_DATA, method="quadrature", seed=1),
            None,
        ),
        "edited": (edited, slopes),
    }
    for name, (fit, rows) in cases.items():
        file = HERE / f"{name}.{SUFFIX}.nc"
        if file.exists():
            continue
        fit.save(file)
        predicted = pmm.load(file, trusted=True).predict(rows)
        expected = {
            "newdata": rows,
            "predictions": predicted[["mean", "plug_in", "mean_lower", "mean_upper"]].dropna(axis=1).to_dict("list"),
            "parameters": fit.summary()["mean"].to_dict(),
        }
        file.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
