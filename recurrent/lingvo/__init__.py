"""What `compressproj.lingvo` offers of this package. Importing it needs Lingvo."""

# These modules register the rules of `to_keras`.
from recurrent.lingvo import attention, blocks, normalizations, positions, rules  # noqa: F401
from recurrent.lingvo.converting import to_keras
from recurrent.lingvo.lstm import LSTM

__all__ = ["LSTM", "to_keras"]
