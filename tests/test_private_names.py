"""Private names of Keras and TensorFlow are used only in `compat/` and the lowering rules.

The source is read, not run, so the type of `x` in `x._name` is unknown. Such a name counts as the
project's own if the same file defines it, or, on `self`, if a base class in the project does.
"""

import ast
import functools
import inspect
import re
import textwrap

import keras
import pytest
import tensorflow as tf

from tests.helpers import ROOT

FILES = [f for p in ("compressproj", "recurrent", "experiments") for f in (ROOT / p).rglob("*.py")]
EXEMPT = [ROOT / "compressproj/compat", ROOT / "compressproj/export/lowering"]
LINGVO = [ROOT / "compressproj/lingvo", ROOT / "recurrent/lingvo"]

PRIVATE_MODULE = re.compile(
    r"(keras|tf_keras)\.src\b|(tf|tensorflow)\.(python|core|compiler|lite\.python|__internal__)\b"
    r"|(keras|tf_keras|tf|tensorflow)(\.\w+)*\._[a-zA-Z]"
)
OF_PYTHON = {"_asdict", "_exit", "_fields", "_field_defaults", "_make", "_replace"}
# Lingvo's layers are extended through such names, so its adapter may use them.
OF_LINGVO = re.compile(
    r"_[A-Z][a-z]\w*|_private_vars|_params|_parent_variable_scope|_optimizer|_tf_optimizer_map"
    r"|_LAYER_STACK|_LIST_REGEX_DTYPE|_var_symbolic_shape_map"
    r"|_compressproj_\w+"  # These are what the adapter adds.
)
BY_STRING = {"getattr", "hasattr", "setattr", "delattr", "get", "pop", "setdefault"}


def is_private(name):
    return isinstance(name, str) and bool(re.fullmatch(r"_[a-zA-Z]\w*", name))


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def defined_in(tree):
    """The private names that a module or a class defines, or assigns on `self`."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if is_self(node.value) else set()
    return set(filter(is_private, names))


def classes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def imports(tree):
    """Each imported name as the file calls it, with its full name and its line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((a.asname or a.name, prefix + a.name, node.lineno) for a in node.names)


@functools.cache
def project_trees():
    return [ast.parse(file.read_text()) for file in FILES]


@functools.cache
def project_classes():
    return [(cls, tree) for tree in project_trees() for cls in classes_in(tree)]


@functools.cache
def framework_names(dotted):
    """The private members of a class of Keras or TensorFlow, those of its instances included."""
    root, *path = dotted.split(".")
    found = functools.reduce(getattr, path, keras if root == "keras" else tf)
    names = set(filter(is_private, dir(found)))
    for base in found.__mro__:
        if base.__module__.startswith(("keras", "tensorflow")):
            names |= defined_in(ast.parse(textwrap.dedent(inspect.getsource(base))))
    return names


def inherited(cls, tree):
    """The private names that a class has from the project, and those from the frameworks."""
    full_names = {name: full for name, full, _ in imports(tree)}
    own, foreign = defined_in(cls), set()
    for base in map(ast.unparse, cls.bases):
        first, dot, rest = base.partition("[")[0].partition(".")
        dotted = full_names.get(first, first) + dot + rest
        if dotted.startswith(("keras.", "tensorflow.")):
            foreign |= framework_names(dotted)
            continue
        for other, its_tree in [*((c, tree) for c in classes_in(tree)), *project_classes()]:
            if other.name == dotted.rpartition(".")[2] and other.name != cls.name:
                its_own, its_foreign = inherited(other, its_tree)
                own, foreign = own | its_own, foreign | its_foreign
    return own, foreign


def accesses(tree):
    """Each `x.name`, `getattr(x, "name")` and `vars(x)["name"]`, as the node, x and the name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node, node.value, node.attr
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            yield node, node.value, node.slice.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in BY_STRING:
            strings = [a.value for a in node.args[:2] if isinstance(a, ast.Constant)]
            yield from ((node, node.args[0], string) for string in strings)


def private_uses(source, in_lingvo=False):
    """Each use of a private name that is not the project's own, as "line: name"."""
    tree = ast.parse(source)
    found = {(line, full) for _, full, line in imports(tree) if PRIVATE_MODULE.match(full)}
    for node in ast.walk(tree):
        text = ast.unparse(node) if isinstance(node, ast.Attribute | ast.Constant) else ""
        if module := PRIVATE_MODULE.match(text.strip("'")):
            found.add((node.lineno, module[0]))

    allowed_on_self = {}
    for cls in classes_in(tree):
        own, foreign = inherited(cls, tree)
        found |= {(cls.lineno, f"{cls.name}.{name}") for name in defined_in(cls) & foreign}
        allowed_on_self |= dict.fromkeys(ast.walk(cls), own)
    allowed = defined_in(tree) | OF_PYTHON
    for node, owner, name in accesses(tree):
        if not is_private(name) or name in allowed or (in_lingvo and OF_LINGVO.fullmatch(name)):
            continue
        if not (is_self(owner) and name in allowed_on_self.get(node, ())):
            found.add((node.lineno, name))
    return [f"{line}: {name}" for line, name in sorted(found)]


@pytest.mark.medium
def test_private_names_of_the_frameworks_stay_in_compat_and_the_lowering_rules():
    found = [
        f"{file.relative_to(ROOT)}:{use}"
        for file in sorted(FILES)
        if set(file.parents).isdisjoint(EXEMPT)
        for use in private_uses(file.read_text(), file.parent in LINGVO)
    ]
    assert not found, "Move these to compressproj/compat:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import keras.src.ops",
        "from keras import src",
        "from tf_keras.src.engine import node",
        "from tensorflow.python.eager import context",
        "from keras.layers import _Hidden",
        "tf.__internal__.get_enclosing_xla_context()",
        "keras.src.ops.Add",
        "importlib.import_module('keras.src.ops')",
        "layer._tracker.unlock()",
        "rows._keras_mask = mask",
        "getattr(x, '_keras_mask', None)",
        "hasattr(x, '_keras_mask')",
        "setattr(x, '_keras_mask', None)",
        "vars(layer)['_layers']",
        "vars(layer).get('_layers')",
        "class A(StructuredLayer):\n    def f(self):\n        self._tracker.lock()",
        "import keras\nclass A(keras.Layer):\n    def _flatten_layers(self): ...",
        "from keras import Model\nclass A(Model):\n    def f(self):\n        self._layers = []",
        "class A(ProjectionLayer):\n    def _post_build(self): ...",
        "layer._CreateLayerVariables()",
    ],
)
def test_each_way_to_use_a_private_name_is_noticed(source):
    assert private_uses(source)


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n    def f(self, other):\n        self._layers = other._layers",
        "class A(ProjectionLayer):\n    def f(self):\n        return self._theta",
        "numbers._replace(rate=1)",
        "layer._CreateLayerVariables()",
    ],
)
def test_the_private_names_of_the_project_of_python_and_of_lingvo_pass(source):
    assert not private_uses(source, in_lingvo=True)
