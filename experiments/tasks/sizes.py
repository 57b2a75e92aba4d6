"""The options that the built-in models share, the limit on their size, and their batches."""

import math
from typing import Annotated

import keras
from pydantic import Field

from compressproj.core.values import within_limit

from .. import limits

Hidden = Annotated[int, Field(ge=1, le=limits.HIDDEN)]
Layers = Annotated[int, Field(ge=1, le=limits.LAYERS)]
Words = Annotated[int, Field(ge=4, le=limits.VOCABULARY)]

_SMALL = 2**22  # This many numbers take 16 MB, which any machine has.


def check_weights(count: int) -> None:
    remedy = "lower hidden, layers or vocabulary, or give smaller inputs"
    within_limit("The weights of the dense model", count, limits.WEIGHTS, remedy)


def at_once(model: keras.Model, each: int, most: int) -> int:
    """Returns how many examples to evaluate together, if one takes `each` numbers to compute.

    Together they take no more memory than a gradient of the weights, or than one example. Training
    needs both of those anyway.
    """
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    return min(max(max(weights, _SMALL) // each, 1), most)
