"""The native softmax cross-entropy. TensorFlow's own costs as much as a sparse softmax layer."""

import tensorflow as tf

from compressproj.kernels import loader


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Like `tf.nn.sparse_softmax_cross_entropy_with_logits`, with a first derivative only."""
    labels = tf.saturate_cast(labels, tf.int32)  # A label that wrapped round would not be refused.
    losses, _ = loader.ops().compressproj_cross_entropy(logits, labels)
    losses.set_shape(logits.shape[:-1])
    return losses


@tf.RegisterGradient("CompressprojCrossEntropy")
def _gradient(op: tf.Operation, dlosses: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor | None]:
    (logits, labels), (_, scales) = op.inputs, op.outputs
    dlogits = loader.ops().compressproj_cross_entropy_gradient(logits, labels, scales, dlosses)
    dlogits.set_shape(logits.shape)
    return [dlogits, None]
