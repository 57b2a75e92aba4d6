"""`from_tfmot` against tf_keras itself: outputs, masks, gradients, a step of training, and files.

Importing tfmot changes `tf.keras`, so one other process builds and compares the models. This one
loads what that saves, and so never needs tf_keras.
"""

import concurrent.futures
import multiprocessing

import pytest

import compressproj as cp
from tests.compressproj.importers.test_tfmot import needs_tfmot
from tests.sweeps import tfmot_graphs
from tests.sweeps import tfmot_layers as table
from tests.sweeps.tfmot_results import assert_same, call_with_tfmot, results

pytestmark = [pytest.mark.sweep, needs_tfmot]


@pytest.fixture(scope="module")
def with_tfmot():
    """Calls a function of `tfmot_compare`, by its name, in the other process."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        yield lambda *call: pool.submit(call_with_tfmot, *call).result(timeout=600)


@pytest.fixture
def converts(with_tfmot, tmp_path):
    def check(*case):
        batch, expected, tolerance = with_tfmot(*case, tmp_path / "model.keras")
        loaded = cp.load(tmp_path / "model.keras", safe_mode=False)
        assert_same(results(loaded, batch), expected, tolerance)

    return check


CHANGES = [(name, i) for name, stock in table.LAYERS.items() for i in range(len(stock.changes))]


def test_every_class_is_covered_or_refused(with_tfmot):
    assert set(with_tfmot("arguments")) == {*table.LAYERS, *table.REFUSED, *table.OF_NO_MODEL}
    assert with_tfmot("prunable") == set(table.PRUNABLE)


def test_every_argument_is_covered(with_tfmot):
    arguments, left = with_tfmot("arguments"), {}
    for name, stock in table.LAYERS.items():
        changes = [*stock.changes, *(c for other, c in table.REFUSED_OPTIONS if other == name)]
        tried = {*stock.base, *(key for change in changes for key in change), *table.UNUSED}
        tried |= {key for key, names in table.NEED_A_GPU.items() if name in names}
        if name in table.WITH_WEIGHTS:
            tried |= {key for key in arguments[name] if key.endswith(table.OF_WEIGHTS)}
        left |= {name: arguments[name] - tried} if arguments[name] - tried else {}
    assert not left


@pytest.mark.parametrize("name", table.LAYERS)
def test_a_layer_after_a_mask(name, converts):
    converts("layer_case", name, {}, "masked")


@pytest.mark.parametrize(("name", "change"), CHANGES)
def test_a_layer_with_other_arguments(name, change, converts):
    converts("layer_case", name, change, "masked")


@pytest.mark.parametrize("name", table.OTHER_WITHOUT_A_MASK)
def test_a_layer_in_a_model_without_masks(name, converts):
    converts("layer_case", name, {}, "plain")


@pytest.mark.parametrize("name", table.WITH_WEIGHTS)
def test_initializers_regularizers_and_constraints(name, converts):
    converts("layer_case", name, {"of_weights": True}, "plain")


@pytest.mark.parametrize("name", table.PRUNABLE)
def test_a_layer_in_the_wrapper(name, converts):
    converts("layer_case", name, {}, "wrapped")


@pytest.mark.parametrize("name", [name for name in table.PRUNABLE if name in table.WITH_WEIGHTS])
def test_a_stripped_layer(name, converts):
    converts("layer_case", name, {}, "stripped")


@pytest.mark.parametrize(("name", "change"), table.WRAPPED_OPTIONS, ids=str)
def test_a_wrapped_layer_with_other_arguments(name, change, converts):
    converts("layer_case", name, change, "wrapped")


@pytest.mark.parametrize("name", tfmot_graphs.OPERATIONS)
def test_ops_between_layers(name, converts):
    converts("operation_case", name)


@pytest.mark.parametrize("name", tfmot_graphs.GRAPHS)
def test_a_graph(name, converts):
    converts("graph_case", name, False)


@pytest.mark.parametrize("name", ["all_wrapped", "wrapped_inside_other_layers", "text"])
def test_a_stripped_graph(name, converts):
    converts("graph_case", name, True)


@pytest.mark.parametrize(
    ("name", "change"), [*((name, {}) for name in table.REFUSED), *table.REFUSED_OPTIONS], ids=str
)
def test_the_rest_is_refused_by_name(name, change, with_tfmot):
    message = with_tfmot("refusal", name, change)
    assert "'tried'" in message and f"custom_objects={{'{name}'" in message
