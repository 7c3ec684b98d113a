"""Simulation studies of bias and coverage."""
