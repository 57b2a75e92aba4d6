"""Whole Keras models: their layers, their graph, copies of them, and their comparison."""
