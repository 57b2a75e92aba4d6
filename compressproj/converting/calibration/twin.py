"""A private copy of a model in dense stand-ins, which shows what its matrices multiply."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import symbolic
from compressproj.converting.calibration import stacked_cells
from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.padding import Padding
from compressproj.converting.conversion import Conversion
from compressproj.core import deadline, nests
from compressproj.core.nests import Nest
from compressproj.layers import ProjectionLayer, StructuredLayer, counterparts, watching
from compressproj.layers.weight import Weight
from compressproj.models import copying, isolation, recording, tree
from compressproj.structures import Dense

_MOST_PASSES = 12  # A model of more layers is gone through several layers at a time.


class Place(NamedTuple):
    """Where a matrix is: its structured layer, and its name there."""

    layer: StructuredLayer
    matrix: str

    def dense(self) -> np.ndarray:
        return self.layer.held(self.matrix).dense()

    @property
    def has_bias(self) -> bool:
        """Whether a bias is known to be added straight to the product."""
        layer = self.layer
        is_plain = isinstance(layer, ProjectionLayer) or layer.resized_options(1, 1) is not None
        return is_plain and "bias" in layer.theta


def shifted(bias: np.ndarray, matrix: str, shift: np.ndarray) -> np.ndarray:
    """The bias, with `shift` added to that matrix's part of it. A GRU may have a row for each."""
    bias = np.array(bias)
    np.atleast_2d(bias)[0 if matrix == "kernel" else -1] += shift
    return bias


def places(model: Layer) -> dict[str, Place]:
    """The matrices whose inputs can be watched, by "layer/matrix". A repeated name is left out."""
    found = [
        (f"{path}/{name}", Place(layer, name))
        for path, layer in tree.walk(model)
        if isinstance(layer, StructuredLayer) and not isinstance(layer, Weight)
        for name in (layer.matrices if layer.has_matrices else ())
    ]
    names = [name for name, _ in found]
    return {name: place for name, place in found if names.count(name) == 1}


class Twin:
    """`model` computes what `original` does, by dense layers of ours that show their inputs."""

    def __init__(self, model: Layer) -> None:
        conversion = Conversion(model)
        conversion.apply(
            {
                f"{path}/{name}": Dense()
                for path, layer in tree.walk(model)
                if isinstance(layer, StructuredLayer) or counterparts.find(layer)
                for name in tree.matrices(layer)
            }
        )
        self.original, self.model = model, copying.replaced(model, conversion.replacements)
        self.places = places(self.model)
        self._wrappers = {
            id(layer): functools.partial(_all_steps_at_once, layer)
            for _, layer in tree.walk(self.model)
            if type(layer) is keras.layers.TimeDistributed
        }
        for path, layer in tree.walk(self.model):
            if cells := stacked_cells.cells(layer):
                stand_ins = [stacked_cells.stand_in(layer, cell) for cell in cells]
                self._wrappers[id(layer)] = functools.partial(
                    stacked_cells.in_turn, layer, stand_ins
                )
                prefix = "" if layer is self.model else f"{path}/"
                for cell, new in zip(cells, stand_ins, strict=True):
                    self.places |= {f"{prefix}{cell.name}/{m}": Place(new, m) for m in new.matrices}

    def run(self, batch: Nest) -> Nest:
        """The outputs. A sequence among them has a mask, if the model's attention has one."""
        padding = Padding(self.model)
        outputs = self._run(batch, padding)
        if (real := padding.common) is not None:
            for y in nests.leaves(outputs, tf.Tensor):
                if symbolic.mask_of(y) is None and y.shape[:-1] == real.shape:
                    symbolic.with_mask(y, tf.constant(real))
        return outputs

    def _run(self, batch: Nest, padding: Padding) -> Nest:
        deadline.check()
        try:
            with recording.replacing_calls(self.model, self._wrappers | padding.wrappers):
                return isolation.run(self.model, batch)
        except (ValueError, TypeError, LookupError, tf.errors.InvalidArgumentError) as error:
            shapes = keras.tree.map_structure(lambda x: getattr(x, "shape", x), batch)
            raise ValueError(
                f"{self.model.name!r} does not run on a sample of the shapes {shapes} "
                f"({recording.one_line(error)}); give a batch of its inputs, without targets."
            ) from None

    def inputs(self, batch: Nest, names: Collection[str]) -> dict[str, tf.Tensor]:
        """The rows that those matrices multiply, in the order in which they first do."""
        wanted = {(id(self.places[n].layer), self.places[n].matrix): n for n in names}
        padding = Padding(self.model)
        with watching.layers([self.places[name].layer for name in names]) as seen:
            self._run(batch, padding)

        def rows(layer: Layer, call: int, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
            if mask is None and isinstance(layer, ProjectionLayer):
                mask = padding.mask(layer, call)
            return watching.real_rows(x, mask)

        found = {
            name: [rows(self.places[name].layer, call, *each) for call, each in enumerate(calls)]
            for key, calls in seen.items()
            if (name := wanted.get(key))
        }
        return {  # A table that a tied softmax multiplies too has inputs of two kinds.
            name: tf.concat(parts, 0)
            for name, parts in found.items()
            if len({(part.dtype, part.shape[1]) for part in parts}) == 1
        }

    def moments(
        self, batches: Iterable[Nest], names: Collection[str], original: "Twin | None" = None
    ) -> dict[str, Moments]:
        """The moments of the inputs of those matrices, as far as the batches reach them.

        With `original`, each row is paired with the one that this matrix gets in that model.
        """
        found: dict[str, Moments] = {}
        for batch in batches:
            others = original.inputs(batch, names) if original else {}
            for name, rows in self.inputs(batch, names).items():
                deadline.check()
                if not tf.reduce_all(tf.math.is_finite(tf.cast(rows, tf.float32))):
                    raise ValueError(
                        f"On the sample, {name} gets NaN or an infinity; take out the examples "
                        "that hold or cause those."
                    )
                layer, matrix = self.places[name]
                moments = found.setdefault(name, Moments(layer.matrices[matrix].shape.inputs))
                # A change may have made other steps into padding.
                if not original or len(others.get(name, ())) == len(rows):
                    moments.add(rows, others.get(name))
        # A single row does not show how the inputs vary.
        return {name: moments for name, moments in found.items() if moments.count > 1}

    def passes(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Splits the matrices into runs of whole layers. Each run takes one pass over a sample."""
        layers = [list(run) for _, run in itertools.groupby(names, lambda n: self.places[n].layer)]
        size = -(-len(layers) // _MOST_PASSES) or 1
        for first in range(0, len(layers), size):
            yield [name for run in layers[first : first + size] for name in run]

    def assign(self, name: str, source: Place) -> None:
        """Takes over a matrix of another copy of the model, and its bias."""
        layer, own = place = self.places[name]
        bias = {"bias": source.layer.theta["bias"]} if place.has_bias else {}
        layer.assign({f"{own}/w": source.dense()} | bias)


def _all_steps_at_once(
    wrapper: keras.layers.TimeDistributed,
    call: Callable[..., Nest],
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> Nest:
    """Replaces `TimeDistributed.call`, which traces its layer in a graph that cannot be watched."""
    takes_mask = "mask" in inspect.signature(wrapper.layer.call).parameters
    if takes_mask and not isinstance(wrapper.layer, keras.Model):
        return call(inputs, training=training, mask=mask)
    steps = tf.reshape(inputs, [-1, *inputs.shape[2:]])
    if mask is not None and mask.shape.rank == 2 and isinstance(wrapper.layer, StructuredLayer):
        symbolic.with_mask(steps, tf.reshape(mask, [-1]))
    outputs = wrapper.layer.call(steps, training=training)
    return tf.reshape(outputs, [*inputs.shape[:2], *outputs.shape[1:]])
