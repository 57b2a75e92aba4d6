"""From one model to another: `compress`, `freeze` and `from_tfmot`."""
