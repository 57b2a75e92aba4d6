import ast

import pytest

from tests.helpers import ROOT

# Each may import only those after it.
ORDER = ["experiments", "recurrent", "compressproj", "compressproj.kernels"]


def level(module):
    owners = [i for i, name in enumerate(ORDER) if f"{module}.".startswith(f"{name}.")]
    return max(owners, default=len(ORDER))


@pytest.mark.parametrize("package", ORDER[:3])
def test_imports_run_one_way(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for file in files:
        own = level(".".join(file.relative_to(ROOT).parts))
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            else:
                names = [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for name in names:
                assert level(name.removeprefix("compressproj_")) >= own, f"{file} imports {name}"
