"""A folder imports only from the folders before it, inside functions too."""

import ast
import importlib.util

import pytest

from tests.helpers import ROOT

ORDER = [
    "compressproj.program",
    "compressproj.core",
    "compressproj.compat",
    "compressproj.kernels",
    "compressproj.backend",
    "compressproj.pruning",
    "compressproj.structures",
    "compressproj.layers",
    "compressproj.models",
    "compressproj.training",
    "compressproj.converting",
    "compressproj.importers",
    "compressproj.export",
    "compressproj.reporting",
    "compressproj.searching",
    "compressproj.lingvo",
    "compressproj.testing",
    "compressproj",  # Its __init__.py, which gathers the public names.
    "recurrent.cells",
    "recurrent.drivers",
    "recurrent.layers",
    "recurrent",
    "experiments",
]


def owner(module):
    """The entry of ORDER that holds a module, or None for another package's."""
    module = module.replace("compressproj_experiments", "experiments")
    return max((n for n in ORDER if f"{module}.".startswith(f"{n}.")), key=len, default=None)


def imported(source, package):
    """The full name of all that a file of `package` imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def out_of_order(source, module):
    allowed = [None, *ORDER[: ORDER.index(owner(module)) + 1]]
    names = imported(source, module.rpartition(".")[0])
    return [name for name in names if owner(name) not in allowed]


@pytest.mark.parametrize("package", ["compressproj", "recurrent", "experiments"])
def test_imports_run_one_way(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for file in files:
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        assert not out_of_order(file.read_text(), module), file


def test_all_of_compressproj_has_a_place_in_the_order():
    folder = ROOT / "compressproj"
    names = {file.relative_to(folder).parts[0].removesuffix(".py") for file in folder.rglob("*.py")}
    assert {f"compressproj.{name}" for name in names - {"__init__"}} <= set(ORDER)


@pytest.mark.parametrize(
    "source",
    [
        "import compressproj.layers.base",
        "from compressproj import layers",
        "from ..layers import base",
        "def late():\n    from recurrent import LSTM",
    ],
)
def test_each_way_to_import_from_a_later_folder_is_noticed(source):
    assert out_of_order(source, "compressproj.structures.dense")
