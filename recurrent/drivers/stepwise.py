"""A cell's loop in stock ops: the twin of the native loop, for any cell, structure and device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from compressproj.backend import tracing
from compressproj.core.theta import prefixed
from recurrent.cells.base import Multiply, State, Step, Tensors
from recurrent.drivers import captures
from recurrent.drivers.exported import exported_loop
from recurrent.drivers.loop import loop, shaped, shaped_like, written_out
from recurrent.drivers.plan import Plan

Notes = dict[str, list[tf.Tensor]]  # for each matrix, the argument of each of a step's products
_map = tf.nest.map_structure


@dataclasses.dataclass(frozen=True)
class Stepwise:
    """Time-major. `controls` holds sequences: "padding", "reset", "noise" and "zoneout"."""

    plan: Plan
    controls: dict[str, Any]

    def run(self, theta: Tensors, projected: Any, state0: State) -> tuple[Tensors, State]:
        """`theta` holds the constants too."""
        plan, inputs = self.plan, tf.nest.flatten(projected)
        # Autodiff would find no gradient at all, rather than zeros, in a loop of no steps.
        if (plan.path == "reference" and inputs[0].shape[0] != 0) or tracing.exporting():
            outputs, final, _, taken = self._forward(theta, projected, state0, save=False)
            return self._carried_on(outputs, final, taken), final
        keys = [key for key, value in theta.items() if self._is_wanted(key, value)]
        arguments = (projected, {key: theta[key] for key in keys}, state0)
        unused = []  # the results that have no gradient

        @tracing.custom_gradient
        def run(*flat: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            projected, weights, state = tf.nest.pack_sequence_as(arguments, flat)
            outputs, final, saved, taken = self._forward(theta | weights, projected, state, True)
            results = ({k: v for k, v in outputs.items() if k in final._fields}, final)
            unused.append((outputs, results, taken))

            def backward(*arriving: tf.Tensor, variables: Any = None) -> list[tf.Tensor]:
                captures.refuse_variables(variables, "The cell", "constants")
                dense = list(map(_dense, arriving, tf.nest.flatten(results)))
                doutputs, dfinal = tf.nest.pack_sequence_as(results, dense)
                dinputs, dtheta, dstate0 = self._backward(
                    theta | weights, keys, saved, doutputs, dfinal, taken
                )
                dinputs = _map(lambda d, x: shaped(d, tf.shape(x), plan.stops), dinputs, projected)
                return tf.nest.flatten((dinputs, dtheta, dstate0))

            return tf.nest.flatten(results), backward

        flat = run(*tf.nest.flatten(arguments))
        ((outputs, results, taken),) = unused
        fields, final = tf.nest.pack_sequence_as(results, flat)
        return self._carried_on(outputs | fields, final, taken), final

    def _is_wanted(self, key: str, value: tf.Tensor) -> bool:
        matrix, _, entry = key.partition("/")
        if not value.dtype.is_floating or not tracing.may_need_gradient(value):
            return False
        if not entry:
            return True
        structure, shape = self.plan.cell.matrices[matrix]
        return matrix not in self.plan.cell.HOISTED and structure.variables(shape)[entry].trainable

    def _forward(
        self, theta: Tensors, projected: Any, state0: State, save: bool
    ) -> tuple[Tensors, State, Any, Any]:
        plan, products = self.plan, self.plan.products(theta, transposed=False)

        def step(carried: State, now: dict[str, Any]) -> tuple[State, Any]:
            notes: Notes = {}
            lent = Step(_noting(products, notes), _constants(theta), now["noise"])
            state = _where(now.get("reset"), _map(tf.zeros_like, carried), carried)
            state1, extras = plan.cell.step(lent, state, now["projected"])
            if plan.cell.zoneout:
                kept = self._kept(now, state)
                state1 = _map(lambda k, old, new: k * old + (1 - k) * new, kept, state, state1)
            state1 = _where(now.get("padding"), carried, state1)
            observed = {name: extras[name] for name in plan.fields if name not in state1._fields}
            observed = _map(tf.stop_gradient, observed)
            observed = _where(now.get("padding"), _map(tf.zeros_like, observed), observed)
            emitted = {name: (state1._asdict() | observed)[name] for name in plan.fields}
            return state1, (emitted, (extras, notes) if save else ())

        sequences, first = self._sequences(projected=projected), tf.nest.flatten(projected)[0]
        if tracing.exporting() and plan.written_out and first.shape[0]:
            final, (outputs, _) = written_out(step, state0, sequences, plan.reverse)
            return outputs, final, (), None
        if tracing.exporting() and not plan.stops and set(plan.fields) <= set(state0._fields):
            like = {name: getattr(state0, name) for name in plan.fields}
            final, outputs = exported_loop(step, state0, sequences, plan.reverse, like)
            return outputs, final, (), None
        final, (outputs, saved), taken = loop(step, state0, sequences, plan.reverse, plan.stop_fn)
        for name in set(plan.fields) & set(state0._fields):
            outputs[name] = shaped_like(outputs[name], first, getattr(state0, name), plan.stops)
        return outputs, final, saved, taken if plan.stops else None

    def _backward(
        self,
        theta: Tensors,
        keys: list[str],
        saved: tuple[Tensors, Notes],
        doutputs: Tensors,
        dfinal: State,
        taken: Any,
    ) -> tuple[Any, Tensors, State]:
        plan, (extras, multiplied) = self.plan, saved
        transposed = plan.products(theta, transposed=True)
        matrices = [name for name in multiplied if any(k.startswith(f"{name}/") for k in keys)]

        def step(carry: tuple[State, Tensors], now: dict[str, Any]) -> tuple[Any, Any]:
            (dstate, sums), notes = carry, Notes()
            emitted = {k: getattr(dstate, k) + d for k, d in now["doutputs"].items()}
            arriving, zeros = dstate._replace(**emitted), _map(tf.zeros_like, dstate)
            dstate1 = dnew = _where(now.get("padding"), zeros, arriving)
            if plan.cell.zoneout:
                dnew = _map(lambda k, d: (1 - k) * d, self._kept(now, dstate), dstate1)
            lent = Step(_noting(transposed, notes), _constants(theta), now["noise"])
            dstate0, dinput, dconstants = plan.cell.step_gradient(lent, now["extras"], dnew)
            _check_calls(multiplied, notes)
            if plan.cell.zoneout:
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
            step, (dfinal, sums), sequences, not plan.reverse, last=taken
        )
        steps = tf.shape(tf.nest.flatten(sequences)[0])[0]
        leading = [steps, tf.shape(dfinal[0])[0]]
        for name in matrices:
            shape = plan.cell.shapes[name]
            uses = [(x, dproducts[name].get(k, dinputs)) for k, x in enumerate(multiplied[name])]
            x, dy = (
                tf.concat([shaped(stacked, [*leading, size], plan.stops) for stacked in side], 0)
                for side, size in zip(
                    zip(*uses, strict=True), (shape.inputs, shape.outputs), strict=True
                )
            )
            dtheta |= prefixed(name, plan.weight_gradient(name, theta, x, dy))
        return (
            dinputs,
            {k: dtheta[k] if k in dtheta else tf.zeros_like(theta[k]) for k in keys},
            dstate0,
        )

    def _sequences(self, **sequences: Any) -> dict[str, Any]:
        flags = {
            k: tf.expand_dims(v, 2) for k, v in self.controls.items() if k in ("padding", "reset")
        }
        return sequences | self.controls | flags

    def _kept(self, now: dict[str, Any], like: State) -> State:
        """The share of the old state that zoneout keeps."""
        return like._make(now.get("zoneout") or [self.plan.cell.zoneout] * len(like))

    def _carried_on(self, outputs: Tensors, final: State, taken: Any) -> Tensors:
        """The steps after a stop emit the carried state, as padded ones do."""
        for name in set(outputs) & set(final._fields) if self.plan.stops else ():
            times = tf.range(tf.shape(outputs[name])[0])
            real = (times[::-1] if self.plan.reverse else times) < taken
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


def _where(condition: tf.Tensor | None, if_true: Any, if_false: Any) -> Any:
    if condition is None:
        return if_false
    return _map(functools.partial(tf.where, condition), if_true, if_false)


def _dense(gradient: Any, value: tf.Tensor) -> tf.Tensor:
    gradient = tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(value.shape)
    return gradient
