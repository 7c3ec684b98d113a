"""Parsing of model formulas."""
