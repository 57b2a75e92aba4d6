"""Trains the arms of a config into a run folder, and reports on them."""
