"""Matplotlib plots of priors, predictions, effects, checks and studies. Each returns its axes."""

from pmmstan.plots.effects import effect, return_levels
from pmmstan.plots.model_check import check
from pmmstan.plots.prediction_curve import prediction
from pmmstan.plots.prior_curves import priors
from pmmstan.plots.study_bias import bias

__all__ = ["bias", "check", "effect", "prediction", "priors", "return_levels"]
