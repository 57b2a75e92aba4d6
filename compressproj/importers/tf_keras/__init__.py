"""Rebuilds a tf_keras model from Keras 3 layers. Nothing here imports tf_keras or tfmot.

An "old" object belongs to tf_keras, and a "new" one to Keras 3. `tfmot` has `from_tfmot`, which
loads the converter when it is first called. In that, `graph` walks the model, `calls` repeats each
call in it, `maker` makes each layer with the arguments from `options`, `weights` takes over the
weights and tfmot's masks, and `comparison` checks the result.

`layers` holds what a converted model is made of, where the layers of Keras 3 do not serve.
"""
