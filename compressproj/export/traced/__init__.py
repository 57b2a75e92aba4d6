"""The exports that TensorFlow traces: SavedModel and TFLite."""
