"""A cell's loop in stock ops: the twin of the native loop, for any cell, structure and device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from compressproj import tracing
from compressproj.matrices import part, prefixed
from compressproj.structures.base import Product
from recurrent.cells.base import Cell, State, Tensors
from recurrent.drivers.loop import loop, shaped_like


@dataclasses.dataclass(frozen=True)
class Stepwise:
    """Time-major. `padding` is boolean, and `path` is resolved."""

    cell: Cell
    path: str
    padding: tf.Tensor | None
    recurrent_scale: tf.Tensor | None
    reverse: bool

    def run(self, theta: Tensors, projected: tf.Tensor, state0: State) -> tuple[tf.Tensor, State]:
        # Autodiff would find no gradient at all, rather than zeros, in a loop of no steps.
        if (self.path == "reference" and projected.shape[0] != 0) or tracing.exporting():
            return self._forward(theta, projected, state0, save=False)[:2]
        keys = [
            f"{name}/{key}"
            for name, (structure, shape) in self.cell.matrices.items()
            for key, variable in structure.variables(shape).items()
            if variable.trainable and name != "kernel"
        ]
        as_state = type(state0)._make

        @tf.custom_gradient
        def run(projected: tf.Tensor, *flat: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
            weights = theta | dict(zip(keys, flat, strict=False))
            state = as_state(flat[len(keys) :])
            outputs, final, extras = self._forward(weights, projected, state, save=True)

            def backward(*arriving: tf.Tensor) -> list[tf.Tensor]:
                doutputs, *dfinal = map(_dense, arriving, (outputs, *final))
                dtheta, dinputs, dstate0 = self._backward(
                    weights, extras, doutputs, as_state(dfinal)
                )
                dinputs = tf.reshape(dinputs, tf.shape(projected))
                return [dinputs, *(dtheta[key] for key in keys), *dstate0]

            return (outputs, *final), backward

        outputs, *final = run(projected, *(theta[key] for key in keys), *state0)
        return outputs, as_state(final)

    def _forward(
        self, theta: Tensors, projected: tf.Tensor, state0: State, save: bool
    ) -> tuple[tf.Tensor, State, Tensors]:
        products = self._products(theta, transposed=False)

        def step(state: State, now: dict[str, tf.Tensor]) -> tuple[State, Any]:
            state1, extras = self.cell.step(products, state, now["projected"])
            if "padded" in now:
                state1 = _where(now["padded"], state, state1)
            return state1, (state1[0], extras if save else {})

        sequences = {"projected": projected} | self._padded()
        final, (outputs, extras) = loop(step, state0, sequences, self.reverse)
        return shaped_like(outputs, projected, state0[0]), final, extras

    def _backward(
        self, theta: Tensors, extras: Tensors, doutputs: tf.Tensor, dfinal: State
    ) -> tuple[Tensors, tf.Tensor, State]:
        transposed = self._products(theta, transposed=True)

        def step(dstate: State, now: dict[str, Any]) -> tuple[State, Any]:
            dstate1 = arriving = dstate._make([dstate[0] + now["doutput"], *dstate[1:]])
            if "padded" in now:
                dstate1 = _where(now["padded"], dstate._make(map(tf.zeros_like, dstate)), dstate1)
            dstate0, dinput, dproducts = self.cell.step_gradient(transposed, now["extras"], dstate1)
            if "padded" in now:
                dstate0 = _where(now["padded"], arriving, dstate0)
            # What equals the input's gradient is stacked only once.
            return dstate0, (dinput, {k: d for k, d in dproducts.items() if d is not dinput})

        sequences = {"doutput": doutputs, "extras": extras} | self._padded()
        dstate0, (dinputs, dproducts) = loop(step, dfinal, sequences, not self.reverse)
        dtheta = {}
        for name in transposed:
            structure, shape = self.cell.matrices[name]
            steps_and_batch = tf.shape(doutputs)[:2]
            x, dy = (
                tf.reshape(stacked, tf.concat([steps_and_batch, [stacked.shape[-1]]], 0))
                for stacked in (extras[name], dproducts.get(name, dinputs))
            )
            if name == "recurrent_kernel" and self.recurrent_scale is not None:
                x *= self.recurrent_scale
            gradients = structure.weight_gradient(part(theta, name), x, dy, shape, self.path)
            dtheta |= prefixed(name, gradients)
        return dtheta, dinputs, dstate0

    def _products(self, theta: Tensors, transposed: bool) -> dict[str, Product]:
        products = {
            name: structure.product(part(theta, name), shape, self.path, transposed)
            for name, (structure, shape) in self.cell.matrices.items()
            if name != "kernel"
        }
        if (scale := self.recurrent_scale) is not None:
            plain = products["recurrent_kernel"]
            products["recurrent_kernel"] = (
                (lambda dz: plain(dz) * scale) if transposed else (lambda h: plain(h * scale))
            )
        return products

    def _padded(self) -> dict[str, tf.Tensor]:
        return {} if self.padding is None else {"padded": self.padding[:, :, None]}


def _where(condition: tf.Tensor, if_true: State, if_false: State) -> State:
    return if_true._make(tf.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True))


def _dense(gradient: Any, value: tf.Tensor) -> tf.Tensor:
    gradient = tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)
    gradient.set_shape(value.shape)
    return gradient
