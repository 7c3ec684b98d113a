"""Numerical methods that are independent of any statistical model."""
