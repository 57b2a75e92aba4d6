"""The former name, until its caller has moved to `nodes`."""

from compressproj.models.nodes import FromWeights

__all__ = ["FromWeights"]
