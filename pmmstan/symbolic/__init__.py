"""Expression nodes, the parser and NumPy evaluation."""
