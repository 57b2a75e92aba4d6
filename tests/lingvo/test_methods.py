"""Regrowth, rewinding and budgets under Lingvo's train op, against their rules in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import base_input_generator, base_model, hyperparams, layers, optimizer, py_utils

from compressproj import lingvo as cpl
from compressproj.lingvo import slots
from tests.helpers import assert_close, normal
from tests.lingvo.test_task import NextNumber, matrices
from tests.lingvo.twins import graph_mode, instantiate

X, Y = (normal(np.random.default_rng(seed), 16, size) for seed, size in [(0, 6), (1, 10)])


class Nothing(base_input_generator.BaseInputGenerator):
    def _InputBatch(self):
        return py_utils.NestedMap(x=tf.constant(X))


class Regression(base_model.BaseTask):
    """Its loss is ½ |X W − Y|², whose gradient is Xᵀ (X W − Y)."""

    @classmethod
    def Params(cls):
        p = super().Params().Set(name="task", input=Nothing.Params(), random_seed=1)
        p.Define("structure", "", "")
        p.train.Set(optimizer=optimizer.Momentum.Params(), learning_rate=0.01)
        return p

    def __init__(self, params):
        super().__init__(params)
        p = layers.ProjectionLayer.Params().Set(input_dim=6, output_dim=10, activation="NONE")
        hparams = {"structure": self.params.structure}
        self.CreateChild("linear", p.Set(batch_norm=False, pruning_hparams_dict=hparams))

    def ComputePredictions(self, theta, batch):
        return self.linear.FProp(theta.linear, batch.x)

    def ComputeLoss(self, theta, predictions, batch):
        return {"loss": (tf.nn.l2_loss(predictions - Y), 1.0)}, {}


def started(session, params):
    model = base_model.SingleTaskModel.Params(params).Instantiate()
    model.ConstructFPropBPropGraph()
    session.run(tf.compat.v1.global_variables_initializer())
    return model.GetTask()


def unpruned(layer, session):
    (slot,) = slots.slots(layer).values()
    return slot.structure.unpruned(session.run(slot.theta(layer.vars)), slot.shape)


def test_rigl_follows_its_rule():
    structure = "Pruned(0.5, regrow=RigL(end_step=1000, frequency=3, fraction=0.4))"
    with graph_mode() as session:
        task = started(session, Regression.Params().Set(structure=structure))
        w, kept = np.float64(session.run(matrices(task))[0]), unpruned(task.linear, session)
        momentum, first = np.zeros_like(w), kept
        for step in range(1, 8):
            gradient = X.T @ (X @ (w * kept) - Y)
            momentum = 0.9 * momentum + gradient * kept
            w = w - 0.01 * momentum
            if step % 3 == 0:  # Just under 40% of the 30 weights move.
                survivors = np.abs(w * kept) >= np.sort(np.abs(w[kept]))[11]
                promise = np.abs(gradient) * ~survivors
                grown = promise >= np.sort(promise, None)[-11]
                w, momentum = (np.where(grown & ~kept, 0, each) for each in (w, momentum))
                kept = survivors | grown
            session.run(task.train_op)
            assert_close(session.run(matrices(task))[0], w * kept, 1e-4)
    assert (kept != first).any()


OPTIMIZERS = {
    "adam": (optimizer.Adam.Params(), 0.0),
    "adagrad": (optimizer.Adagrad.Params().Set(initial_accumulator_value=0.5), 0.5),
    "composite": (
        optimizer.CompositeOptimizer.Params().Set(
            optimizer_map={"default_optimizer": (optimizer.Momentum.Params(), 0.01)}
        ),
        0.0,
    ),
}


@pytest.mark.parametrize("params, start", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_state_and_averages_restart_with_regrown_weights(params, start):
    p = Regression.Params().Set(structure="Pruned(0.5, regrow=SET(end_step=1000, frequency=2))")
    p.train.Set(optimizer=params, ema_decay=0.9, l2_regularizer_weight=0.1)
    with graph_mode() as session:
        task = started(session, p)
        w = task.linear.vars.w
        state = [v for v in tf.compat.v1.global_variables() if v.name.startswith(f"{w.name[:-2]}/")]
        session.run([variable.assign(tf.ones(w.shape)) for variable in state])
        for _ in range(2):
            before = unpruned(task.linear, session)
            session.run(task.train_op)
        grown = unpruned(task.linear, session) & ~before
        assert grown.any() and len(state) >= 2
        for variable in state:
            value = session.run(variable)
            expected = 0 if "MovingAverage" in variable.name else start
            assert (value[grown] == expected).all() and (value[before] != expected).all()


def test_rewinding_takes_the_weights_back():
    structure = "Pruned(Polynomial(0.5, end_step=4, frequency=1), rewind_to=1)"
    with graph_mode() as session:
        task, seen = started(session, Regression.Params().Set(structure=structure)), []
        for _ in range(4):
            session.run(task.train_op)
            seen.append(session.run(task.linear.vars.w))
    assert not np.array_equal(seen[2], seen[0]) and np.array_equal(seen[3], seen[0])


@pytest.mark.parametrize(
    "structure",
    [
        "Pruned(Polynomial(0.75, end_step=3, frequency=1), budget='global')",
        "Pruned(0.75, regrow=RigL(end_step=100, frequency=2))",
    ],
)
def test_a_task_of_all_stock_layers_in_eager_mode(structure):
    options = {"pruning_hparams_dict": {"structure": structure}}
    p = NextNumber.Params().Set(layer_options=options)
    task = base_model.SingleTaskModel.Params(p).Instantiate().GetTask()

    @tf.function(autograph=False)
    def step():
        with py_utils.GradientTape(persistent=True):
            task.FPropDefaultTheta()
        task.BProp()
        return task.eval_metrics

    first = [matrix.numpy() != 0 for matrix in matrices(task)]
    task.global_step.assign(0)
    metrics = [step() for _ in range(5)][-1]
    last = [matrix.numpy() != 0 for matrix in matrices(task)]
    assert all((new != old).any() for new, old in zip(last, first, strict=True))
    names = ["emb.wm", "rnn.cell.wm", "wide.w", "softmax.weight_0"]
    shares = [float(metrics[f"sparsity/{name}"][0]) for name in names]
    assert np.average(shares, weights=[each.size for each in last]) == pytest.approx(0.75)
    assert (len(set(shares)) > 1) == ("global" in structure)


def test_each_task_of_a_model_follows_its_own_step():
    p = base_model.MultiTaskModel.Params().Set(name="both", task_global_step=True)
    p.input = hyperparams.Params()
    structure = "Pruned(Polynomial(0.5, end_step=5, frequency=1, power=1))"
    for name in "ab":
        p.task_params.Define(
            name, Regression.Params().Set(name=name, structure=structure, input=None), ""
        )
        p.task_probs.Define(name, 0.5, "")
        p.input.Define(name, Nothing.Params(), "")
    with graph_mode() as session:
        model = p.Instantiate()
        model.ConstructFPropBPropGraph()
        session.run(tf.compat.v1.global_variables_initializer())
        for name in "aaab":
            session.run(model.GetTask(name).train_op)
        assert [unpruned(task.linear, session).sum() for task in model.tasks] == [42, 54]


def test_regrowth_outside_a_task_is_refused():
    structure = "Pruned(0.5, regrow=SET(end_step=9))"
    p = cpl.ProjectionLayer.Params().Set(name="p", input_dim=4, output_dim=4, structure=structure)
    with pytest.raises(ValueError, match="train it by the train op of a task"):
        cpl.update(instantiate(p), 1)
