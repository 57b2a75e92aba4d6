"""A program is plain data, which a tool can read and write where TensorFlow is not installed."""

from tests.helpers import python

# The package's own `__init__.py` gathers the public names, and so is replaced by an empty one.
WITHOUT_TENSORFLOW = """
import importlib, pkgutil, sys, types

sys.modules["tensorflow"] = sys.modules["keras"] = None
sys.modules["compressproj"] = package = types.ModuleType("compressproj")
package.__path__ = ["compressproj"]
for module in pkgutil.walk_packages(["compressproj/program"], "compressproj.program."):
    importlib.import_module(module.name)

import numpy as np
from compressproj.program.program import Port, Program
from compressproj.program import builder, file, matrices, operations as op, simplification

made = builder.Builder()
x = builder.Tensor(made, op.Value(2, False), (2,), False)
y = x.changed(op.Multiply(matrices.Stages.dense(np.eye(2)), op.NO_FLOATS), (2,)).map("relu")
inputs, outputs = ([Port("row", "float32", 0, (2,), each.value)] for each in (x, y))
program = simplification.simplified(Program(inputs, made.operations, outputs), True)
print(len(program.operations), file.content(program, 0, 0)[:4].decode())
"""


def test_a_program_is_built_and_encoded_without_tensorflow_and_keras():
    result = python("-c", WITHOUT_TENSORFLOW)
    assert result.stdout.split() == ["1", "CPRT"], result.stderr
