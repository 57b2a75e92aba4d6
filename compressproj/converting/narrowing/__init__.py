"""Removes whole units from a model, with all that reads them."""
