"""The layers and functions that Keras 3 lacks, or has with another meaning than tf_keras.

Saved models name them, so their registered names must stay. Keras finds a class by that name only
once its module is imported, so `import compressproj` imports them all. `operations` brings in
`adapters` and `functions`.
"""

from compressproj.importers.tf_keras.layers import masking, missing, operations  # noqa: F401
