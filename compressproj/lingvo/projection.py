"""A Lingvo layer that takes a structure."""

import tensorflow as tf
from lingvo.core import activations, base_layer, hyperparams, py_utils

from compressproj.lingvo import slots, stock
from compressproj.structures.parsing import as_structure


class ProjectionLayer(base_layer.BaseLayer):
    """`activation(x w + b)` on the last axis."""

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
        """The outputs are zero where `paddings[..., 1]` is 1."""
        p, slot = self.params, slots.slots(self)["w"]
        x = tf.cast(inputs, py_utils.FPropDtype(p))
        y = slot.structure.apply(slot.tapped(slot.theta(theta)), x, slot.shape, slot.path(p.path))
        y = activations.GetFn(p.activation)(y + theta.b if p.has_bias else y)
        return y if paddings is None else py_utils.ApplyPadding(paddings, y)
