"""Looks up and replaces the internals of other libraries, and fails loudly where one is gone."""

import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any

# The releases whose internals the tests have seen, by the name under which each is imported.
TESTED = {"keras": "3.16", "tensorflow": "2.22", "tf_keras": "2.22", "lingvo": "0.14.2"}


@functools.cache
def find(name: str) -> Any:
    """Imports a private module, or a member of one, such as "keras.src.backend:StatelessScope".

    Call it where the result is used, so that a missing name breaks that feature alone.
    """
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise missing(name.replace(":", "."), name.partition(".")[0]) from error


def require(owner: object, *names: str) -> None:
    """Raises unless a module, a class or an object has all these attributes.

    Call it before assigning to one, since Python would add an attribute that nothing reads.
    """
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type | ModuleType) else type(owner)
            raise missing(f"{kind.__name__}.{name}", _package_of(kind))


def wrap(owner: type | ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function of `owner`. `replacement` gets the stock function, then its arguments."""
    require(owner, name)
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def replaced(*arguments: Any, **named: Any) -> Any:
        return replacement(stock, *arguments, **named)

    setattr(owner, name, replaced)


def missing(name: str, package: str) -> RuntimeError:
    """The error for something that the installed release of `package` lacks."""
    remedy = f"install {package} {TESTED[package]}, or " if package in TESTED else ""
    return RuntimeError(
        f"compressproj needs {name}, which {package} {version(package)} does not have; "
        f"{remedy}upgrade compressproj."
    )


def version(package: str) -> str:
    """The installed version of the package that is imported under this name."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # It may be installed as tensorflow-cpu.
        others = importlib.metadata.packages_distributions().get(package)
        return importlib.metadata.version(others[0]) if others else "of an unknown version"


def _package_of(owner: type | ModuleType) -> str:
    """A user's class counts as a part of the library that it extends."""
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0]
    packages = [base.__module__.partition(".")[0] for base in inspect.getmro(owner)]
    return next((package for package in packages if package in TESTED), packages[0])
