"""The former names, until their callers have moved to `copying`."""

from compressproj.models.copying import mark_resized

__all__ = ["mark_resized"]
