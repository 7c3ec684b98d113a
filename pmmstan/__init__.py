"""Bayesian predictive means that match the plug-in estimate or are unbiased, on Stan."""

from pmmstan import datasets, families, plots, targets
from pmmstan.compare import compare_priors
from pmmstan.errors import (
    DataError,
    ModelError,
    PmmError,
    PmmWarning,
    PosteriorError,
    StanError,
    StorageError,
)
from pmmstan.families.family import Family
from pmmstan.fit import Fit, load
from pmmstan.model import Model
from pmmstan.study.simulation import simulate
from pmmstan.version import __version__

__all__ = [
    "DataError",
    "Family",
    "Fit",
    "Model",
    "ModelError",
    "PmmError",
    "PmmWarning",
    "PosteriorError",
    "StanError",
    "StorageError",
    "__version__",
    "compare_priors",
    "datasets",
    "families",
    "load",
    "plots",
    "simulate",
    "targets",
]
