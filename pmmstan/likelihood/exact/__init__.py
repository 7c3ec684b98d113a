"""The likelihood as one SymPy expression in a few parameters, which the exact priors of the paper require."""
