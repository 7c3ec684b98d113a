"""Residuals and goodness-of-fit tests."""
