"""Conversion of a table into a validated model frame of float arrays."""
