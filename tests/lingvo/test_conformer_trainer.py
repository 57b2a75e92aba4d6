"""A compressed Conformer, from Lingvo's own trainer to a stream in the runtime."""

import itertools

import compressproj_runtime as rt
import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import base_model, py_utils

import compressproj as cp
from compressproj import lingvo as cpl
from tests.helpers import assert_close, normal
from tests.lingvo import conformers
from tests.lingvo.test_loop import evaluating
from tests.lingvo.test_trainer import curve, run

STEPS = 24
CUTS = [range(STEPS + 1), [0, STEPS], [0, 1, 8, 10, 23, STEPS]]


def restored(registered, checkpoint):
    params = registered.Task().Set(input=registered.Train())
    task = base_model.SingleTaskModel.Params(params).Instantiate().GetTask()
    for variable in task.vars.Flatten():
        variable.assign(tf.train.load_variable(checkpoint, variable.name.removesuffix(":0")))
    return task


def stream_steps(blocks, x, paddings):
    """Lingvo's own stream, four steps at a time."""
    states, outputs = [block.zero_state(len(x)) for block in blocks], []
    for start in range(0, STEPS, 4):
        y, padded = (tf.constant(each[:, start : start + 4]) for each in (x, paddings))
        for index, block in enumerate(blocks):
            chunk = py_utils.NestedMap(features=y, paddings=padded)
            y, _, states[index] = block.StreamStep(block.theta, chunk, states[index])
        outputs.append(y)
    return np.concatenate(outputs, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, structure", [("Blocks", cp.BlockDiagonal), ("Pruned", cp.BlockSparse)]
)
def test_the_runtime_gives_lingvos_stream_however_it_is_cut(name, structure, tmp_path, rng):
    run(
        *("-m", "lingvo.trainer", f"--model=tests.lingvo.conformers.{name}", "--mode=sync"),
        *("--run_locally=cpu", f"--logdir={tmp_path}", "--job=controller,trainer_client"),
    )
    loss = curve(tmp_path / "train", "loss")
    assert loss[conformers.STEPS] < 0.8 * loss[1]
    checkpoint = tf.train.latest_checkpoint(tmp_path / "train")
    x, paddings = normal(rng, 3, STEPS, conformers.WIDTH), np.zeros((3, STEPS), np.float32)
    with evaluating():
        blocks = restored(getattr(conformers, name)(), checkpoint).blocks

    for padded in (False, True):
        paddings[0, 17:] = paddings[1, :3] = paddings[1, 9:12] = padded
        with evaluating():
            expected = stream_steps(blocks, x, paddings)[paddings == 0]
        model = cpl.to_keras(blocks, checkpoint, paddings=padded)
        projections = [each for each in model.layers if isinstance(each, cp.ProjectionLayer)]
        assert {type(each.matrices["kernel"].structure) for each in projections} == {structure}
        (arm,) = cp.report(projections[0]).to_dict()["arms"]
        assert arm["multiply_adds"] == conformers.WIDTH * 2 * conformers.WIDTH // 4

        cp.export(model, tmp_path / f"{padded}.cprt")
        shipped = rt.load(tmp_path / f"{padded}.cprt")
        whole = shipped([x, paddings] if padded else x)
        assert_close(whole[paddings == 0], expected, 1e-4)
        for cuts in CUTS:
            stream = shipped.stream(batch=3)
            parts = [np.s_[:, start:end] for start, end in itertools.pairwise(cuts)]
            chunks = [stream([x[part], paddings[part]] if padded else x[part]) for part in parts]
            assert_close(np.concatenate(chunks, 1), whole)
