"""A frozen model as a *program*: a list of a few kinds of operations, with NumPy's arrays in them.

The runtime's file and the ONNX export are both written from it. `lowering.py` makes a program from
a model's graph, by one rule for each class of layer or function.
"""

from compressproj.export.lowering import (  # noqa: F401
    activations,
    arithmetic,
    convolutions,
    layers,
    projections,
    rearranging,
)
