"""Predictions from a fit: means, intervals, effects and draws."""
