"""Measures models, then renders what was measured."""
