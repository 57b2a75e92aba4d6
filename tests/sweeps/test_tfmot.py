"""`from_tfmot` against tf_keras itself: outputs, masks, gradients, a step of training, and files.

Importing tfmot changes `tf.keras`, so one other process builds and compares the models. This one
loads what that saves, and so never needs tf_keras.
"""

import concurrent.futures
import importlib
import importlib.util
import inspect
import multiprocessing
import os

import keras
import pytest

import compressproj as cp
from tests.sweeps import tfmot_graphs
from tests.sweeps import tfmot_layers as table
from tests.sweeps.tfmot_results import assert_same, results

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not importlib.util.find_spec("tensorflow_model_optimization"),
    reason="it needs the extra 'tfmot'",
)


@pytest.fixture(scope="module")
def with_tfmot():
    """Calls a function of `tfmot_compare`, by its name, in the other process."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        yield lambda *call: pool.submit(call_in_module, *call).result(timeout=600)


def assert_loads(path, batch, expected, tolerance):
    with SafeMode(False):
        model = keras.saving.load_model(path, safe_mode=False)
    assert_same(results(model, batch), expected, tolerance)
