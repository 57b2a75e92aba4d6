"""Keras' low-rank adapters (LoRA), on a layer whose matrix has a structure."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from compressproj.compat.weights import unlocked
from compressproj.core.checks import whole_number
from compressproj.core.theta import Theta
from compressproj.layers.base import StructuredLayer
from compressproj.layers.options import Config, InitializerLike, WeightOptions
from compressproj.structures.matrices import Structures


class AdaptableLayer(StructuredLayer):
    """A layer with one matrix W, which after `enable_lora` computes with `W + scale · a b`.

    `a` and `b` have the shapes and names that Keras gives them. They stay beside the matrix when
    the layer is frozen or saved, because their product would fill a sparse one.
    """

    MATRIX: ClassVar[str] = "kernel"

    def __init__(
        self,
        structure: Structures,
        *,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        quantization = kwargs.pop("quantization_config", None)
        if quantization is not None:
            raise ValueError(
                f"A compressed layer takes no quantization_config, got {quantization!r}; "
                "use cp.export(..., quantize='int8')."
            )
        super().__init__(structure, **kwargs)
        self.lora_enabled = False
        self.lora_rank: Any = lora_rank  # Both are None without an adapter.
        self.lora_alpha: Any = lora_rank if lora_alpha is None else lora_alpha

    @property
    def keras_shape(self) -> tuple[int, ...]:
        """The shape of the matrix as the matching Keras layer holds it."""
        shape = self.matrices[self.MATRIX].shape
        return shape.inputs, shape.outputs

    def enable_lora(
        self,
        rank: int,
        lora_alpha: float | None = None,
        a_initializer: InitializerLike = "he_uniform",
        b_initializer: InitializerLike = "zeros",
    ) -> None:
        """Freezes the matrix, and adds two trainable factors of that rank."""
        rank = whole_number("The rank of LoRA", rank)
        if not self._theta or self.lora_enabled or getattr(self, f"{self.MATRIX}_constraint"):
            raise ValueError(
                f"LoRA can be enabled once, on a built layer with no constraint on its "
                f"{self.MATRIX}; {self.name!r} is not such a layer."
            )
        regularizer = getattr(self, f"{self.MATRIX}_regularizer")
        *leading, last = self.keras_shape
        factors = {"a": ((*leading, rank), a_initializer), "b": ((rank, last), b_initializer)}
        with unlocked(self):
            for name, (shape, initializer) in factors.items():
                options = WeightOptions.get(initializer, regularizer, None)
                self.add_vector(f"lora_{self.MATRIX}_{name}", shape, options)
        self.set_trainable(self.MATRIX, False)
        self.lora_rank, self.lora_enabled = rank, True
        self.lora_alpha = rank if lora_alpha is None else lora_alpha

    def add_adapter_if_asked(self) -> None:
        """For the end of `build`, where the constructor was given a `lora_rank`."""
        if self.lora_rank:
            self.enable_lora(self.lora_rank, self.lora_alpha)

    def adapter(self, theta: Theta, dtype: tf.DType | str) -> tuple[tf.Tensor, tf.Tensor]:
        """`a`, and `b` times the scale."""
        a, b = (
            tf.cast(tf.convert_to_tensor(theta[f"lora_{self.MATRIX}_{n}"]), dtype) for n in "ab"
        )
        return a, b * (self.lora_alpha / self.lora_rank)

    def keras_weight(self, name: str) -> tf.Tensor:
        weight = super().keras_weight(name)
        if self.lora_enabled:
            weight += tf.tensordot(*self.adapter(self.theta, weight.dtype), 1)
        return weight

    def get_config(self) -> Config:
        adapter = {"lora_rank": self.lora_rank, "lora_alpha": self.lora_alpha}
        return super().get_config() | (adapter if self.lora_rank else {})


def adapter_config(layer: keras.layers.Layer) -> Config:
    """The arguments that give a counterpart the adapter of `layer`."""
    names = ("lora_rank", "lora_alpha") if layer.lora_enabled else ()
    return {name: getattr(layer, name) for name in names}
