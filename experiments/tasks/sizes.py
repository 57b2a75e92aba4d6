"""The options that the built-in models share, and the limit on their size."""

from typing import Annotated

from pydantic import Field

from compressproj.values import within_limit

from .. import limits

Hidden = Annotated[int, Field(ge=1, le=limits.HIDDEN)]
Layers = Annotated[int, Field(ge=1, le=limits.LAYERS)]
Words = Annotated[int, Field(ge=4, le=limits.VOCABULARY)]


def check_weights(count: int) -> None:
    remedy = "lower hidden, layers or vocabulary, or give smaller inputs"
    within_limit("The weights of the dense model", count, limits.WEIGHTS, remedy)
