"""Reads an ONNX file, for one example, as a Keras model.

`interpreter.py` goes through the file's nodes once. What is known by then is folded, what only
moves numbers acts on tables of their ids, and each other node adds a call to a *trace*. Then
`state.py` and `cells.py` resolve what the file carries from step to step, `raising.py` makes the
layers, and `checking.py` compares those with ONNX Runtime.
"""
