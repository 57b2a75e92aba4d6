"""From a model to a file: `save`, `load` and `export`."""
