"""Turns a Keras model into a program. To *lower* a layer is to make its operations.

`rules.py` walks the model's graph, and applies one rule to each call of a layer or a function. The
files below hold the rules. Only an export to the runtime or to ONNX imports this folder.
"""

from compressproj.export.lowering import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolutions,
    layers,
    positions,
    projections,
    rearranging,
    spectra,
)
