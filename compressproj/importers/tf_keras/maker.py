"""Makes the Keras 3 layer for a layer of tf_keras."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras.layers import Layer

from compressproj.compat import keras2
from compressproj.compat.keras2 import OldLayer, is_a
from compressproj.importers.tf_keras import options
from compressproj.importers.tf_keras.layers import masking, missing, operations
from compressproj.importers.tf_keras.options import LayerConfig
from compressproj.layers import counterparts

# These stock layers do not become the class of the same name in `keras.layers`.
_OTHER_CLASS: dict[str, type[Layer]] = {
    "Lambda": operations.Lambda,
    "Layer": keras.layers.Identity,
    "LocallyConnected1D": missing.LocallyConnected,
    "LocallyConnected2D": missing.LocallyConnected,
    "RandomCrop": missing.RandomCrop,
    "RandomHeight": missing.RandomStretch,
    "RandomWidth": missing.RandomStretch,
    "SyncBatchNormalization": keras.layers.BatchNormalization,
    "ThresholdedReLU": keras.layers.ReLU,
    "TimeDistributed": missing.TimeDistributed,
    "UnitNormalization": missing.UnitNormalization,
}
_COMMON = ("name", "trainable", "dtype")
_ADVICE = {
    "ClusterWeights": "call tfmot's strip_clustering first",
    "QuantizeWrapper": "convert the model before it is quantized, and use cp.export(quantize=...)",
    "QuantizeLayer": "convert the model before it is quantized, and use cp.export(quantize=...)",
}


class Refusal(ValueError):
    """A layer cannot be converted. The message names that layer."""


class Maker:
    """Makes new layers. With `masked`, they treat masks as the layers of tf_keras do.

    `convert` gives the new layer for an old one that is held by another, such as a cell.
    """

    def __init__(
        self, custom_objects: Mapping[str, Any], masked: bool, convert: Callable[[OldLayer], Layer]
    ) -> None:
        self._custom, self._masked, self._convert = custom_objects, masked, convert
        self._options = options.Options(custom_objects)

    def is_custom(self, old: OldLayer) -> bool:
        """Says whether the user gave a class for `old`, other than Keras' own of the same name.

        Keras defines the keys of `custom_objects` as class names, so the name decides here.
        """
        name = type(old).__name__
        if name not in self._custom:
            return False
        return not keras2.stock_name(old) or self._custom[name] is not getattr(
            keras.layers, name, None
        )

    def make(self, given: OldLayer, **more: Any) -> Layer:
        """Returns the new layer for `given`. A layer in tfmot's wrapper hands no mask on."""
        old = keras2.unwrapped(given)
        cls = self._class_for(old)
        common = {"name": valid_name(old.name)}
        if self.is_custom(old):
            return self._users(old, cls, common)
        if is_a(old, "Wrapper", "Lambda", "StackedRNNCells"):
            return self._around(old, cls, common | more)
        config = self._options.of(old, cls, self._convert) | common
        del config["trainable"]  # Not every class takes this key. `weights` freezes the layers.
        options.adjust(old, config)
        if "cell" in config:
            config["cell"] = self._convert(old.cell)
        if keras2.is_wrapper(given) and is_a(old, "Embedding"):
            config["mask_zero"] = False
        if cls not in masking.CLASSES.values():
            config = {k: v for k, v in config.items() if not k.endswith("robust_masking")}
        new = cls(**config)
        if is_a(old, "RNN"):
            hands_on = self._masked and not keras2.is_wrapper(given)
            if (hands_on or old.stateful) and not counterparts.find(new):
                new = masking.CLASSES[cls.__name__](**config)
            new.activity_regularizer = config.get("activity_regularizer")  # SimpleRNN drops it.
            new.supports_masking = not keras2.is_wrapper(given)
        return new

    def _class_for(self, old: OldLayer) -> type[Layer]:
        if self.is_custom(old):
            return self._custom[type(old).__name__]
        name = keras2.stock_name(old) or ""
        if self._masked and name in masking.CLASSES and not is_a(old, "RNN"):
            return masking.CLASSES[name]
        if name == "Conv3D" and old.groups > 1:
            return missing.GroupedConv3D
        if name == "Conv2DTranspose" and (
            old.data_format == "channels_first" or max(old.dilation_rate) > 1
        ):
            return missing.Conv2DTranspose
        if name == "MultiHeadAttention" and old.activity_regularizer is not None:
            return masking.MultiHeadAttention
        cls = _OTHER_CLASS.get(name) or getattr(keras.layers, name, None)
        if cls in (None, keras.layers.Wrapper):
            raise ValueError("Keras 3 has no such layer")
        return cls

    def _users(self, old: OldLayer, cls: type[Layer], common: LayerConfig) -> Layer:
        """Makes the new layer from the class that the user gave in `custom_objects`."""
        if not isinstance(cls, type) or Layer not in inspect.getmro(cls):
            raise ValueError(f"custom_objects gives {cls!r}, which is no layer class of Keras 3")
        config = self._options.of(old, cls, self._convert)
        # Only their names tell that the two classes derive from counterparts, such as both `LSTM`s.
        old_bases = {base.__name__ for base in type(old).__mro__ if keras2.is_stock(base)}
        if any(base.__name__ in old_bases for base in cls.__mro__[: cls.__mro__.index(Layer)]):
            with contextlib.suppress(options.Lacking):  # The user's class may fill that gap.
                options.adjust(old, config)
        taken = inspect.signature(cls.__init__).parameters
        if not any(each.kind == each.VAR_KEYWORD for each in taken.values()):
            config = {k: v for k, v in config.items() if k in taken or k not in _COMMON}
        with keras.saving.custom_object_scope(dict(self._custom)):
            new = cls.from_config(config | common if "name" in config else config)
        new.name = common["name"]
        return new

    def _around(self, old: OldLayer, cls: type[Layer], common: LayerConfig) -> Layer:
        """Makes a layer that holds other layers, or a function."""
        common["dtype"] = old.dtype_policy.name
        if is_a(old, "Lambda"):
            function = self._options.function(old.function, old.name)
            mask = old.mask
            mask = self._options.function(mask, f"{old.name}_mask") if callable(mask) else mask
            return cls(function, arguments=dict(old.arguments), **{"mask": mask} | common)
        if is_a(old, "StackedRNNCells"):
            cells = [self._convert(cell) for cell in old.cells]
            return cls(cells, **common) if len(cells) > 1 else cells[0]  # Keras cannot stack one.
        if is_a(old, "Bidirectional"):
            # A Bidirectional copies its layers, so it shares no part of them with other layers.
            own: Maker = Maker(self._custom, self._masked, lambda inner: own.make(inner))
            forward, backward = own.make(old.forward_layer), own.make(old.backward_layer)
            forward.name = forward.name.removeprefix("forward_")
            with keras.saving.custom_object_scope(dict(self._custom)):
                new = cls(forward, old.merge_mode, backward_layer=backward, **common)
            new.supports_masking = True
            return new
        if is_a(old, "SpectralNormalization"):
            return cls(self._convert(old.layer), old.power_iterations, **common)
        if old.layer.stateful:
            raise ValueError("Keras 3 cannot distribute a stateful layer over time")
        return cls(self._convert(old.layer), **common)


def valid_name(name: str) -> str:
    return name.replace("/", "_")


def refusal(old: OldLayer, error: Exception) -> Refusal:
    old = keras2.unwrapped(old)
    kind = type(old).__name__
    cause = " ".join(str(error).split())[:240].rstrip(".")
    remedy = f"write a Keras 3 layer class for it, and pass custom_objects={{{kind!r}: that class}}"
    if is_a(old, "TFOpLambda"):
        remedy = "put that op in a Lambda layer"
    remedy = next((advice for name, advice in _ADVICE.items() if is_a(old, name)), remedy)
    return Refusal(f"Cannot convert the layer {old.name!r} ({kind}): {cause}; {remedy}.")
