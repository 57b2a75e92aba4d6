"""Recurrent cells, drivers and layers on compressed matrices."""

from recurrent.cells.elman import ElmanCell
from recurrent.cells.lstm import LSTMCell
from recurrent.drivers.scan import scan
from recurrent.drivers.unroll import unroll
from recurrent.layers.elman import Elman
from recurrent.layers.lstm import LSTM

__all__ = ["LSTM", "Elman", "ElmanCell", "LSTMCell", "scan", "unroll"]
