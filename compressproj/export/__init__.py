"""From a model to a file: `save` and `load` in `saving.py`, and `export` in `export.py`.

Each format is a subclass of `formats.Format`, imported when it is first used. For `runtime/` and
`onnx/`, `lowering/` makes a program of the model. The formats in `traced/` run the model itself.
"""
