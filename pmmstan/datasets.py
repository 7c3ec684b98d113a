"""Real data sets that are bundled with the package."""

from importlib import resources

import pandas as pd


def orings() -> pd.DataFrame:
    """Load the 23 shuttle launches before Challenger.

    The source is the Presidential Commission on the Space Shuttle Challenger Accident (1986), volume 1,
    pages 129 to 131, via the R package DAAG.

    Returns
    -------
    pandas.DataFrame
        `temperature` in °F, and whether any O-ring `failed` by erosion or blow-by.
    """
    return _read_dataset("orings")


def manganese() -> pd.DataFrame:
    """Load 25 groundwater samples from five wells.

    The source is the US EPA's Unified Guidance on groundwater statistics (2009), via the R package EnvStats.

    Returns
    -------
    pandas.DataFrame
        `manganese` in ppb, as text, with the non-detects "<5" and "<2".
    """
    return _read_dataset("manganese")


def taylor_ashe() -> pd.DataFrame:
    """Load the claims triangle of Taylor and Ashe (1983).

    Returns
    -------
    pandas.DataFrame
        Claims `paid` by year of `origin` and by `age`. Future payments are NaN.
    """
    return _read_dataset("taylor_ashe")


def _read_dataset(name: str) -> pd.DataFrame:
    with (resources.files("pmmstan") / "data" / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)
