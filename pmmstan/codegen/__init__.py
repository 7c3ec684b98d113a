"""Generation of Stan programs from the same SymPy expressions that NumPy evaluates."""
