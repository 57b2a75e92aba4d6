"""A Lingvo layer that takes a structure."""

import tensorflow as tf
from lingvo.core import activations, base_layer, hyperparams, py_utils

from compressproj.lingvo import slots, stock
from compressproj.structures.parsing import as_structure


class ProjectionLayer(base_layer.BaseLayer):
    """`ProjectionLayer` is a Lingvo layer for `activation(x w + b)`, where w has any structure.

    The layer maps `[..., input_dim]` to `[..., output_dim]`, and calls `install` itself. Make it
    from `ProjectionLayer.Params()`, which adds these params to those of every Lingvo layer:

    - `input_dim`: The size of the input's last axis.
    - `output_dim`: The size of the output's last axis.
    - `structure`: The structure of w, or its text. The default is dense.
    - `has_bias`: Whether there is a bias b. The default is True.
    - `activation`: One of Lingvo's activations, such as `"RELU"`. The default is `"NONE"`.
    - `path`: How the product is computed: `"auto"`, `"native"`, `"einsum"` or `"reference"`.

    Args:
        params: The params above, which `Instantiate()` passes in.

    Raises:
        ValueError: If the structure does not fit the sizes, or needs a Keras optimiser.

    Examples:
        >>> p = cpl.ProjectionLayer.Params().Set(name="proj", input_dim=8, output_dim=16)
        >>> layer = p.Set(structure=cp.LowRank(2), activation="RELU").Instantiate()
        >>> print(layer.FProp(layer.theta, tf.ones([3, 8])).shape)
        (3, 16)
    """

    @classmethod
    def Params(cls) -> hyperparams.InstantiableParams:
        p = super().Params()
        p.Define("input_dim", 0, "The size of the input's last axis.")
        p.Define("output_dim", 0, "The size of the output's last axis.")
        p.Define("structure", "Dense()", "A structure, or its text.")
        p.Define("has_bias", True, "Whether there is a bias.")
        p.Define("activation", "NONE", "One of Lingvo's activations, such as 'RELU'.")
        p.Define("path", "auto", "'auto', 'native', 'einsum' or 'reference'.")
        return p

    def __init__(self, params: hyperparams.InstantiableParams) -> None:
        stock.install()  # Without this, a task's train op would never advance the schedule.
        super().__init__(params)

    def _CreateLayerVariables(self) -> None:
        super()._CreateLayerVariables()
        p = self.params
        outputs = p.output_dim * activations.DimMultiplier(p.activation)
        dense = py_utils.WeightParams([p.input_dim, outputs], p.params_init, p.dtype)
        slots.create(self, "w", as_structure(p.structure), dense)
        if p.has_bias:
            zeros = py_utils.WeightInit.Constant(0.0)
            self.CreateVariable("b", py_utils.WeightParams([outputs], zeros, p.dtype))

    def FProp(
        self, theta: py_utils.NestedMap, inputs: tf.Tensor, paddings: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Projects the last axis of the inputs.

        Args:
            theta: The layer's weights.
            inputs: The inputs, `[..., input_dim]`.
            paddings: If given, `[..., 1]`. The outputs are zero where it is 1.

        Returns:
            The outputs, `[..., output_dim]`.
        """
        p, slot = self.params, slots.slots(self)["w"]
        x = tf.cast(inputs, py_utils.FPropDtype(p))
        y = slot.structure.apply(slot.tapped(slot.theta(theta)), x, slot.shape, slot.path(p.path))
        y = activations.GetFn(p.activation)(y + theta.b if p.has_bias else y)
        return y if paddings is None else py_utils.ApplyPadding(paddings, y)
