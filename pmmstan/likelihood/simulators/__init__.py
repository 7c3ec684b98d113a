"""Simulation of data sets at given parameter values."""
