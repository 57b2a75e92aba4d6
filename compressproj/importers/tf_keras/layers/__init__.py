"""The layers and functions that Keras 3 lacks, or has with another meaning than tf_keras.

Saved models name them, so their registered names must stay. Keras finds a class by that name only
once its module is imported, so `import compressproj` imports them all.
"""

from compressproj.importers.tf_keras.layers import (
    adapters,
    functions,
    locally_connected,
    masking,
    missing,
    operations,
    sharing,
)

__all__ = [
    "adapters",
    "functions",
    "locally_connected",
    "masking",
    "missing",
    "operations",
    "sharing",
]
