"""`SimpleFullSoftmax` on its compressed shards: in full, in chunks, sampled, and tied.

As in `products`, each function is called with the one of Lingvo's that it replaces.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from lingvo.core import layers, py_utils
from lingvo.core.py_utils import NestedMap

from compressproj.lingvo import reading, slots
from compressproj.lingvo.reading import CompressedWeight

_Stock: TypeAlias = Callable[..., Any]
_Softmax: TypeAlias = layers.SimpleFullSoftmax


def dense_weights(stock: _Stock, self: _Softmax, theta: NestedMap) -> NestedMap:
    """Returns the softmax's weights as real tensors, since the caller may put them into a loop.

    The loop over chunks gets the structures' own variables.
    """
    if vars(self).get("_compressproj_chunking"):
        stored = [_stored(shard) for shard in _shards(self, theta)]
        return NestedMap(shards=stored, **_bias(self, theta)).Transform(tf.convert_to_tensor)
    return stock(self, theta).Transform(tf.convert_to_tensor)


def by_chunk(stock: _Stock, self: _Softmax, theta: NestedMap, *arguments: Any) -> Any:
    vars(self)["_compressproj_chunking"] = bool(_shards(self, theta))
    try:
        return stock(self, theta, *arguments)
    finally:
        del vars(self)["_compressproj_chunking"]


def logits(
    stock: _Stock, self: _Softmax, theta: NestedMap, inputs: tf.Tensor | list[tf.Tensor]
) -> tf.Tensor:
    if not (shards := _shards(self, theta)):
        return stock(self, theta, inputs)
    weights = NestedMap(shards=[_stored(shard) for shard in shards], **_bias(self, theta))
    return self._LogitsUsingConcatenatedWeights(weights, self._GetInputs(inputs))


def limited_logits(stock: _Stock, self: _Softmax, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
    """Replaces `_LogitsUsingConcatenatedWeightsHelper`, for weights that come as `shards`."""
    if "shards" not in theta:
        return stock(self, theta, inputs)
    p, pairs = self.params, zip(slots.slots(self).values(), theta.shards, strict=True)
    found = _product(self, [CompressedWeight(s, s.theta(held)) for s, held in pairs], inputs)
    found = tf.nn.bias_add(found, theta.bias) if p.use_bias else found
    if p.logits_abs_max is not None and not p.is_inference:
        found = py_utils.clip_by_value(found, -p.logits_abs_max, p.logits_abs_max)
    return py_utils.MaybeSoftCapLogits(found, p.logits_soft_max)


def simple_logits(stock: _Stock, self: _Softmax, theta: NestedMap, inputs: tf.Tensor) -> tf.Tensor:
    shards = _shards(self, theta)
    return _product(self, shards, inputs) if shards else stock(self, theta, inputs)


def losses(
    stock: _Stock,
    self: _Softmax,
    theta: NestedMap,
    inputs: tf.Tensor | list[tf.Tensor],
    class_weights: tf.Tensor,
    class_ids: tf.Tensor | None = None,
    class_probabilities: tf.Tensor | None = None,
) -> NestedMap:
    """Replaces `_FProp2D`, of which only the sampled loss reads the weights by itself."""
    p, shards = self.params, _shards(self, theta)
    in_full = self.do_eval or p.chunk_size or class_probabilities is not None
    if in_full or not p.num_sampled or not shards:
        return stock(self, theta, inputs, class_weights, class_ids, class_probabilities)
    each = _sampled_loss(
        self, shards, _bias(self, theta)["bias"], class_ids, self._GetInputs(inputs)
    )
    weights = tf.reshape(tf.cast(class_weights, each.dtype), [-1])
    found = self.Logits(theta, inputs)
    total, count = tf.reduce_sum(each * weights), tf.reduce_sum(weights)
    return NestedMap(
        logits=found,
        log_probs=tf.nn.log_softmax(found),
        per_example_argmax=tf.identity(class_ids),
        per_example_xent=each,
        per_example_weight=weights,
        total_xent=total,
        total_weight=count,
        avg_xent=total / tf.maximum(count, 1e-6),
    )


def tied_lookup(
    stock: _Stock, self: layers.SharedSoftmaxLayer, theta: NestedMap, ids: tf.Tensor
) -> tf.Tensor:
    p, softmax = self.params, self.softmax
    shards = _shards(softmax, reading.bound(softmax, theta.softmax))
    is_simple = isinstance(softmax, layers.SimpleFullSoftmax)
    if not shards or not is_simple or p.device_mesh is not None:
        return stock(self, theta, ids)
    ids = py_utils.with_dependencies([py_utils.assert_between(ids, 0, p.vocab_size)], ids)
    found = _of_classes(softmax, shards, tf.cast(ids, tf.int32))
    return found * softmax.params.input_dim**0.5 if p.scale_sqrt_depth else found


def _shards(self: _Softmax, theta: NestedMap) -> list[CompressedWeight]:
    """The compressed shards, or none if a caller has put a matrix of its own in place of one."""
    shards = [theta[name] for name in slots.slots(self)]
    return shards if all(isinstance(shard, CompressedWeight) for shard in shards) else []


def _stored(shard: CompressedWeight) -> NestedMap:
    """A shard's variables under the layer's names, since a NestedMap refuses some of the others."""
    return NestedMap({shard.slot.names[key]: value for key, value in shard.theta.items()})


def _bias(self: _Softmax, theta: NestedMap) -> dict[str, tf.Tensor]:
    if not self.params.use_bias:
        return {}
    return {"bias": tf.concat([theta[f"bias_{i}"] for i in range(self.params.num_shards)], 0)}


def _product(self: _Softmax, shards: list[CompressedWeight], inputs: tf.Tensor) -> tf.Tensor:
    results = [shard.times(inputs, transposed=self.wm_transposed) for shard in shards]
    return tf.concat(results, -1) if len(results) > 1 else results[0]


def _of_classes(self: _Softmax, shards: list[CompressedWeight], ids: tf.Tensor) -> tf.Tensor:
    """The weights of each class in `ids`, as `[..., inputs]`."""
    size, found = self.params.num_classes // len(shards), []
    for number, shard in enumerate(shards):
        own = ids - number * size
        if self.wm_transposed:
            inside = tf.expand_dims((own >= 0) & (own < size), -1)
            rows = shard.rows(tf.clip_by_value(own, 0, size - 1))
            found.append(tf.where(inside, rows, tf.zeros([], rows.dtype)))
        else:  # A structure can look up rows alone, so a column is a product.
            found.append(shard.times(tf.one_hot(own, size, dtype=shard.dtype), transposed=True))
    return tf.add_n(found)


def _sampled_loss(
    self: _Softmax,
    shards: list[CompressedWeight],
    bias: tf.Tensor,
    class_ids: tf.Tensor,
    inputs: tf.Tensor,
) -> tf.Tensor:
    """TensorFlow's sampled loss, on a small table of just the classes that are drawn or right."""
    p, labels = self.params, tf.cast(tf.reshape(class_ids, [-1, 1]), tf.int64)
    drawn, *expected_counts = tf.random.log_uniform_candidate_sampler(
        labels, 1, p.num_sampled, unique=True, range_max=p.num_classes, seed=p.random_seed
    )
    classes, places = tf.unique(tf.concat([drawn, labels[:, 0]], 0), tf.int64)
    return tf.nn.sampled_softmax_loss(
        _of_classes(self, shards, tf.cast(classes, tf.int32)),
        tf.gather(bias, classes),
        places[p.num_sampled :, None],
        inputs,
        p.num_sampled,
        p.num_classes,
        sampled_values=(places[: p.num_sampled], *expected_counts),
    )
