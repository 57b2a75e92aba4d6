"""A cell's loop in stock ops: the twin of the native loop, for any cell, structure and device."""

import dataclasses
import functools

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from compressproj.core.theta import Tensors, prefixed
from recurrent.cells.base import Multiply, Projected, State, Step
from recurrent.drivers import captures, products
from recurrent.drivers.arguments import Settings
from recurrent.drivers.loop import (
    Backward,
    Gradient,
    StepCount,
    loop,
    shaped,
    shaped_like,
    written_out,
)
from recurrent.drivers.nested_loops import nested_loops
from recurrent.drivers.noise import Drawn

Notes = dict[str, list[tf.Tensor]]  # for each matrix, the argument of each of a step's products
_map = tf.nest.map_structure


def run(
    settings: Settings, theta: Tensors, x: tf.Tensor, flags: Tensors, drawn: Drawn, state0: State
) -> tuple[Tensors, State]:
    """Projects the inputs of all steps, and loops over them. `theta` holds the constants too."""

    def swap(sequence: tf.Tensor) -> tf.Tensor:
        order = [1, 0, *range(2, sequence.shape.rank)]
        return sequence if settings.time_major else tf.transpose(sequence, order)

    def multiply(name: str, x: tf.Tensor) -> tf.Tensor:
        return products.hoisted(settings, name, theta, x, time_axis=0)

    stock = StockLoop(settings, _map(swap, flags) | drawn)
    projected = settings.cell.project(Step(multiply, theta, {}), swap(x))
    outputs, final = stock.run(theta, projected, state0)
    return _map(swap, outputs), final


@dataclasses.dataclass(frozen=True)
class StockLoop:
    """The loop over time-major sequences, and its hand-rolled gradient."""

    settings: Settings
    controls: dict[str, Nest]  # the sequences "padding", "reset", "noise" and "zoneout"

    def run(self, theta: Tensors, projected: Projected, state0: State) -> tuple[Tensors, State]:
        settings, inputs = self.settings, tf.nest.flatten(projected)
        # Autodiff would find no gradient at all, rather than zeros, in a loop of no steps.
        if (settings.path == "reference" and inputs[0].shape[0] != 0) or tracing.exporting():
            outputs, final, _, taken = self._forward(theta, projected, state0, save=False)
            return self._carried_on(outputs, final, taken), final
        keys = [key for key, value in theta.items() if self._is_wanted(key, value)]
        arguments = (projected, {key: theta[key] for key in keys}, state0)
        unused = []  # the results that have no gradient

        @tracing.custom_gradient
        def with_gradient(*flat: tf.Tensor) -> tuple[list[tf.Tensor], Backward]:
            projected, weights, state = tf.nest.pack_sequence_as(arguments, flat)
            outputs, final, saved, taken = self._forward(theta | weights, projected, state, True)
            results = ({k: v for k, v in outputs.items() if k in final._fields}, final)
            unused.append((outputs, results, taken))

            def backward(
                *arriving: tf.Tensor, variables: list[tf.Variable] | None = None
            ) -> list[tf.Tensor]:
                captures.refuse_variables(variables, "The cell", "constants")
                dense = list(map(_dense, arriving, tf.nest.flatten(results)))
                doutputs, dfinal = tf.nest.pack_sequence_as(results, dense)
                dinputs, dtheta, dstate0 = self._backward(
                    theta | weights, keys, saved, doutputs, dfinal, taken
                )
                dinputs = _map(
                    lambda d, x: shaped(d, tf.shape(x), settings.stops), dinputs, projected
                )
                return tf.nest.flatten((dinputs, dtheta, dstate0))

            return tf.nest.flatten(results), backward

        flat = with_gradient(*tf.nest.flatten(arguments))
        ((outputs, results, taken),) = unused
        fields, final = tf.nest.pack_sequence_as(results, flat)
        return self._carried_on(outputs | fields, final, taken), final

    def _is_wanted(self, key: str, value: tf.Tensor) -> bool:
        matrix, _, entry = key.partition("/")
        if not value.dtype.is_floating or not tracing.may_need_gradient(value):
            return False
        if not entry:
            return True
        structure, shape = self.settings.cell.matrices[matrix]
        return (
            matrix not in self.settings.cell.HOISTED and structure.variables(shape)[entry].trainable
        )

    def _forward(
        self, theta: Tensors, projected: Projected, state0: State, save: bool
    ) -> tuple[Tensors, State, Nest, StepCount | None]:
        settings, multiply = self.settings, products.inner(self.settings, theta, transposed=False)

        def step(carried: State, now: dict[str, Nest]) -> tuple[State, Nest]:
            notes: Notes = {}
            lent = Step(_noting(multiply, notes), _constants(theta), now["noise"])
            state = _where(now.get("reset"), _map(tf.zeros_like, carried), carried)
            state1, extras = settings.cell.step(lent, state, now["projected"])
            if settings.cell.zoneout:
                kept = self._kept(now, state)
                state1 = _map(lambda k, old, new: k * old + (1 - k) * new, kept, state, state1)
            state1 = _where(now.get("padding"), carried, state1)
            observed = {
                name: extras[name] for name in settings.fields if name not in state1._fields
            }
            observed = _map(tf.stop_gradient, observed)
            observed = _where(now.get("padding"), _map(tf.zeros_like, observed), observed)
            emitted = {name: (state1._asdict() | observed)[name] for name in settings.fields}
            return state1, (emitted, (extras, notes) if save else ())

        sequences, first = self._sequences(projected=projected), tf.nest.flatten(projected)[0]
        if tracing.exporting() and settings.written_out and first.shape[0]:
            final, (outputs, _) = written_out(step, state0, sequences, settings.reverse)
            return outputs, final, (), None
        if (
            tracing.exporting()
            and not settings.stops
            and set(settings.fields) <= set(state0._fields)
        ):
            like = {name: getattr(state0, name) for name in settings.fields}
            final, outputs = nested_loops(step, state0, sequences, settings.reverse, like)
            return outputs, final, (), None
        final, (outputs, saved), taken = loop(
            step, state0, sequences, settings.reverse, settings.stop_fn
        )
        for name in set(settings.fields) & set(state0._fields):
            outputs[name] = shaped_like(outputs[name], first, getattr(state0, name), settings.stops)
        return outputs, final, saved, taken if settings.stops else None

    def _backward(
        self,
        theta: Tensors,
        keys: list[str],
        saved: tuple[Tensors, Notes],
        doutputs: Tensors,
        dfinal: State,
        taken: StepCount | None,
    ) -> tuple[Projected, Tensors, State]:
        settings, (extras, multiplied) = self.settings, saved
        transposed = products.inner(settings, theta, transposed=True)
        matrices = [name for name in multiplied if any(k.startswith(f"{name}/") for k in keys)]

        def step(carry: tuple[State, Tensors], now: dict[str, Nest]) -> tuple[Nest, Nest]:
            (dstate, sums), notes = carry, Notes()
            emitted = {k: getattr(dstate, k) + d for k, d in now["doutputs"].items()}
            arriving, zeros = dstate._replace(**emitted), _map(tf.zeros_like, dstate)
            dstate1 = dnew = _where(now.get("padding"), zeros, arriving)
            if settings.cell.zoneout:
                dnew = _map(lambda k, d: (1 - k) * d, self._kept(now, dstate), dstate1)
            lent = Step(_noting(transposed, notes), _constants(theta), now["noise"])
            dstate0, dinput, dconstants = settings.cell.step_gradient(lent, now["extras"], dnew)
            _check_calls(multiplied, notes)
            if settings.cell.zoneout:
                dstate0 = _map(lambda d0, d1, d: d0 + d1 - d, dstate0, dstate1, dnew)
            dstate0 = _where(now.get("padding"), arriving, _where(now.get("reset"), zeros, dstate0))
            sums = {key: s + dconstants[key] if key in dconstants else s for key, s in sums.items()}
            # What equals the input's gradient is stacked only once.
            dproducts = {
                name: {k: d for k, d in enumerate(reversed(notes[name])) if d is not dinput}
                for name in matrices
            }
            return (dstate0, sums), (dinput, dproducts)

        sums = {key: tf.zeros_like(theta[key]) for key in keys if "/" not in key}
        sequences = self._sequences(doutputs=doutputs, extras=extras)
        (dstate0, dtheta), (dinputs, dproducts), _ = loop(
            step, (dfinal, sums), sequences, not settings.reverse, last=taken
        )
        steps = tf.shape(tf.nest.flatten(sequences)[0])[0]
        leading = [steps, tf.shape(dfinal[0])[0]]

        def joined(stacks: list[tf.Tensor], size: int) -> tf.Tensor:
            """The sequences of a step's products with one matrix, one after the other in time."""
            return tf.concat([shaped(s, [*leading, size], settings.stops) for s in stacks], 0)

        for name in matrices:
            shape, inputs = settings.cell.shapes[name], multiplied[name]
            gradients = [dproducts[name].get(k, dinputs) for k in range(len(inputs))]
            x, dy = joined(inputs, shape.inputs), joined(gradients, shape.outputs)
            dtheta |= prefixed(name, products.weight_gradient(settings, name, theta, x, dy))
        return (
            dinputs,
            {k: dtheta[k] if k in dtheta else tf.zeros_like(theta[k]) for k in keys},
            dstate0,
        )

    def _sequences(self, **sequences: Nest) -> dict[str, Nest]:
        flags = {
            k: tf.expand_dims(v, 2) for k, v in self.controls.items() if k in ("padding", "reset")
        }
        return sequences | self.controls | flags

    def _kept(self, now: dict[str, Nest], like: State) -> State:
        """The share of the old state that zoneout keeps."""
        return like._make(now.get("zoneout") or [self.settings.cell.zoneout] * len(like))

    def _carried_on(self, outputs: Tensors, final: State, taken: StepCount | None) -> Tensors:
        """The steps after a stop emit the carried state, as padded ones do."""
        for name in set(outputs) & set(final._fields) if self.settings.stops else ():
            times = tf.range(tf.shape(outputs[name])[0])
            real = (times[::-1] if self.settings.reverse else times) < taken
            outputs[name] = tf.where(real[:, None, None], outputs[name], getattr(final, name))
        return outputs


def _constants(theta: Tensors) -> Tensors:
    return {key: value for key, value in theta.items() if "/" not in key}


def _noting(multiply: Multiply, notes: Notes) -> Multiply:
    def noted(name: str, x: tf.Tensor) -> tf.Tensor:
        notes.setdefault(name, []).append(x)
        return multiply(name, x)

    return noted


def _check_calls(forward: Notes, backward: Notes) -> None:
    counts = [{name: len(calls) for name, calls in notes.items()} for notes in (forward, backward)]
    if counts[0] != counts[1]:
        raise ValueError(
            f"step multiplies {counts[0]} times by its matrices, but step_gradient {counts[1]} "
            "times; call step.multiply there once for each product, last first."
        )


def _where(condition: tf.Tensor | None, if_true: Nest, if_false: Nest) -> Nest:
    if condition is None:
        return if_false
    return _map(functools.partial(tf.where, condition), if_true, if_false)


def _dense(gradient: Gradient, value: tf.Tensor) -> tf.Tensor:
    gradient = tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(value.shape)
    return gradient
