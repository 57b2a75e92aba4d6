"""Rebuilds a tf_keras model from Keras 3 layers. Nothing here imports tf_keras or tfmot.

An "old" object belongs to tf_keras, and a "new" one to Keras 3. `graph` walks the model, `calls`
repeats each call in it, `layers` makes each layer with the arguments from `options`, `weights`
pairs the layers' variables, and `checking` compares the two models. `old` and `tensors` have the
types that these files share.

The other files hold the layers and functions that Keras 3 lacks, or has with another meaning. Saved
models name those, so their registered names must stay.
"""
