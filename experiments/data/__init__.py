"""Readers of the files that tasks learn from."""
