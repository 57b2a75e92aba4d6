"""Brings the models of other systems to Keras 3."""
