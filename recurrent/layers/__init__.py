"""Keras 3 layers that own the variables of a cell."""
