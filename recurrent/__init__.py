"""Recurrent cells, drivers and layers on compressed matrices."""

from recurrent.cells.attention import AttentionLSTMCell
from recurrent.cells.base import Cell, Vector
from recurrent.cells.elman import ElmanCell
from recurrent.cells.gru import GRUCell
from recurrent.cells.lstm import InputlessLSTMCell, LSTMCell
from recurrent.cells.multiplicative import MultiplicativeLSTMCell, MultiplicativeRNNCell
from recurrent.drivers.combining import bidirectional, stack, step
from recurrent.drivers.scan import scan
from recurrent.drivers.unroll import unroll
from recurrent.gradient_check import check_gradient
from recurrent.layers import node  # noqa: F401  (It registers the layers for the exports.)
from recurrent.layers.attention import AttentionLSTM
from recurrent.layers.custom import RNN
from recurrent.layers.elman import Elman
from recurrent.layers.gru import GRU
from recurrent.layers.lstm import LSTM, InputlessLSTM
from recurrent.layers.multiplicative import MultiplicativeLSTM, MultiplicativeRNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AttentionLSTM",
    "AttentionLSTMCell",
    "Cell",
    "Elman",
    "ElmanCell",
    "GRUCell",
    "InputlessLSTM",
    "InputlessLSTMCell",
    "LSTMCell",
    "MultiplicativeLSTM",
    "MultiplicativeLSTMCell",
    "MultiplicativeRNN",
    "MultiplicativeRNNCell",
    "Vector",
    "bidirectional",
    "check_gradient",
    "scan",
    "stack",
    "step",
    "unroll",
]
