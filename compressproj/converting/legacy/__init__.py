"""Rebuilds a tf_keras model from Keras 3 layers. Nothing here imports tf_keras or tfmot.

`graph` walks the model, `layers` makes each layer, `weights` pairs their variables, and `checking`
compares the two models. The other files hold the layers and functions that Keras 3 lacks, or has
with another meaning. Saved models name those, so their registered names must stay.
"""
