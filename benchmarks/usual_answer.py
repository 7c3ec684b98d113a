"""Draws the README's picture: python -m benchmarks.usual_answer"""

from pathlib import Path

import numpy as np
from matplotlib import pyplot

import pmmstan as pmm

SEEDS, DRAWS = range(1, 7), 10_000

wells = pmm.datasets.manganese()["manganese"]
figure, ax = pyplot.subplots(figsize=(7, 3.4), layout="constrained")
for seed in SEEDS:
    draws = pmm.Model(family="lognormal", prior="flat").fit(wells, seed=seed, iter_sampling=DRAWS // 4).draws
    running = np.exp(draws["mu"] + draws["sigma"] ** 2 / 2).expanding(100).mean()
    ax.plot(running, color="0.45", linewidth=1, label="the usual flat prior, in six runs" if seed == 1 else None)
    print(f"flat, seed {seed}: {running.iloc[-1]:.1f}")
for prior, colour, description in (("pmm", "#0072B2", "matches the MLE"), ("aup", "#D55E00", "unbiased")):
    row = pmm.Model(family="lognormal", prior=prior).fit(wells, seed=1).predict().iloc[0]
    ax.axhline(row["mean"], color=colour, linewidth=2, label=f"{prior}, {description}: {row['mean']:.1f}")
ax.set(xlabel="Posterior draws averaged", ylabel="Mean manganese, ppb", xlim=(0, DRAWS), ylim=(15, 50))
ax.legend(loc="upper right", fontsize="small")
figure.savefig(Path(__file__).parents[1] / "docs" / "usual_answer.png", dpi=110)
