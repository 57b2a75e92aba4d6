"""A frozen model as plain data: a few kinds of operation over NumPy arrays."""
