"""What `compressproj.lingvo` offers of this package. Importing it needs Lingvo."""

from recurrent.lingvo.converting import to_keras
from recurrent.lingvo.lstm import LSTM

__all__ = ["LSTM", "to_keras"]
