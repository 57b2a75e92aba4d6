"""Finds the padded steps from the masks of attention, which its projections never see."""

import functools
import inspect
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.compat import symbolic
from compressproj.core.nests import Nest
from compressproj.layers.attention import Attend
from compressproj.models import tree

_OF_KEYS = ("key", "value")  # The other projections have a row for each query.


class Padding:
    """Gathers the masks of one eager run of `model`, whose calls the `wrappers` must replace."""

    def __init__(self, model: Layer) -> None:
        self._by_projection: dict[int, list[np.ndarray]] = {}  # by `id`, a mask for each call
        self._masks: list[np.ndarray] = []
        self.wrappers = {
            id(layer): functools.partial(self._noted, layer)
            for _, layer in tree.walk(model)
            if isinstance(layer, layers.MultiHeadAttention | layers.GroupQueryAttention | Attend)
        }

    @functools.cached_property
    def common(self) -> np.ndarray | None:
        """The mask of all queries and keys, if they have but one. It then holds for all layers."""
        masks = self._masks
        return masks[0] if masks and all(np.array_equal(masks[0], m) for m in masks) else None

    def mask(self, layer: Layer, call: int) -> np.ndarray | None:
        """The real steps in that call of a layer whose input has no mask of its own."""
        own = self._by_projection.get(id(layer), [])
        return own[call] if call < len(own) else self.common

    def _noted(
        self, layer: Layer, call: Callable[..., Nest], /, *positional: Nest, **named: Nest
    ) -> Nest:
        given = inspect.signature(call).bind(*positional, **named).arguments
        if not tf.executing_eagerly() or not {"query", "value"} <= given.keys():
            return call(*positional, **named)
        if isinstance(layer, Attend):  # Queries of the keys' length are taken to be their steps.
            keys = _flags(given.get("key_mask"), given["key"].shape[:2])
            self._masks += [_flags(keys, given["query"].shape[:2]), keys]
        else:
            queries, keys = _real_steps(given)
            self._masks += [queries, keys]
            for _, part in tree.walk(layer):
                own = keys if part.name in _OF_KEYS else queries
                self._by_projection.setdefault(id(part), []).append(own)
        return call(*positional, **named)


def _real_steps(given: Mapping[str, Nest]) -> tuple[np.ndarray, np.ndarray]:
    """The queries and the keys that are no padding, by the arguments of an attention's call."""

    def own(name: str) -> np.ndarray:
        x = given["value"] if given.get(name) is None else given[name]
        mask = symbolic.mask_of(x) if given.get(f"{name}_mask") is None else given[f"{name}_mask"]
        return _flags(mask, x.shape[:-1])

    queries, keys = own("query"), own("value") & own("key")
    if given.get("attention_mask") is not None and queries.ndim == keys.ndim == 2:
        mask = np.asarray(given["attention_mask"], bool)
        in_any_head = mask.any(1) if mask.ndim == 4 else mask
        allowed = in_any_head & queries[:, :, None] & keys[:, None]
        queries, keys = allowed.any(2), allowed.any(1)
    if np.array_equal(given["query"], given["value"]):  # Users often mask only the keys of these.
        queries = keys = queries & keys
    return queries, keys


def _flags(mask: tf.Tensor | np.ndarray | None, shape: tf.TensorShape) -> np.ndarray:
    """The mask as an array. Without one of that shape, no step is padding."""
    is_known = mask is not None and tuple(mask.shape) == tuple(shape)
    return np.asarray(mask, bool) if is_known else np.ones(shape, bool)
