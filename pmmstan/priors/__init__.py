"""Priors as symbolic expressions, and the selection of a solution to their matching equations."""
