"""Benchmarks of accuracy and speed. `python -m benchmarks --help` lists the commands."""
