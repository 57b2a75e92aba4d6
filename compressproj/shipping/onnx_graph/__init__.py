"""Writes a program as an ONNX graph. Inside the graph, every value is `[batch, steps, width]`."""
