"""Fits matrices to the inputs that they really get."""
