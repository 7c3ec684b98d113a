"""Symbolic derivation of the Fisher information, third-order terms and targets from a log density."""
