"""A frozen model as plain data, a *program*: a few kinds of operation over NumPy arrays.

Nothing here imports TensorFlow, Keras or another folder of compressproj. `operations.py` and
`matrices.py` hold the data. `builder.py` and `reductions.py` make a program, `simplification.py`
shortens it, `quantization.py` rounds it to 8 bits, and `file.py` encodes it for the runtime.
"""
