"""The example that `pmmstan demo` runs."""

import pandas as pd

from pmmstan.compare import compare_priors
from pmmstan.datasets import orings
from pmmstan.model import Model


def main() -> None:
    """Fit the O-ring data under the 'pmm' and 'aup' priors, and print the predictive means."""
    launches = pd.DataFrame({"temperature": [31, 53, 65, 70, 75, 81]})
    model = Model("failed ~ temperature", family="bernoulli")
    comparison = compare_priors(model, orings(), launches, priors=("pmm", "aup"), seed=1)
    matched, unbiased = (comparison[comparison["prior"] == prior].set_index("row") for prior in ("pmm", "aup"))
    table = launches.assign(plug_in=matched["plug_in"], pmm=matched["mean"], aup=unbiased["mean"])
    table = table.join(matched[["mean_lower", "mean_upper", "status"]])
    print("The probability that an O-ring fails, by launch temperature (°F), from 23 shuttle launches.")
    print("Data: Presidential Commission on the Space Shuttle Challenger Accident (1986).\n")
    print(table.to_string(index=False, float_format="{:.4f}".format))
    print("\npmm is the Bayesian mean matched to the plug-in; aup is the unbiased one. The interval is 95%.")
