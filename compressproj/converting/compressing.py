"""`compress` and `freeze`: a copy of a model with its matrices in other structures."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from compressproj.converting import plans
from compressproj.converting.calibration.calibrating import calibrate
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin
from compressproj.converting.conversion import Conversion
from compressproj.core.theta import Arrays
from compressproj.layers import counterparts
from compressproj.models import checking, copying, tree
from compressproj.models.batches import Batches
from compressproj.models.internals import Layer
from compressproj.models.nests import Nest
from compressproj.structures import Dense, Pruned, Structure
from compressproj.structures.matrices import Held, Structures
from compressproj.structures.parsing import as_structure
from compressproj.training import shortfalls, updates


def compress(
    model: Layer,
    structure: Structures,
    *,
    sample: Any = None,
    check: bool = True,
) -> Layer:
    """An uncompiled copy of `model`, with the closest weights that `structure` can hold.

    A dict maps globs to structures. A glob matches a layer ("encoder/*") or one of its matrices
    ("lstm/recurrent_kernel"); the first match wins, and what nothing matches stays as it is.
    One warning names what had to stay dense, and trained matrices that are fitted badly.

    With a `sample` of inputs, as arrays or a dataset, each matrix is fitted so that its outputs on
    the inputs that it really gets change least. That loses far less than fitting the weights alone.

    Unless `check` is off, the copy is compared with `model` on a few rows of `sample`, or of seeded
    inputs. A `ValueError` names the first layer that computes something else.
    """
    tree.check_model(model)
    conversion = Conversion(model)
    if isinstance(structure, Mapping):
        conversion.apply(plans.resolve(model, structure))
    else:
        conversion.apply(conversion.everywhere(as_structure(structure)))
    small = copying.replaced(model, conversion.replacements)
    updates.start([new for new in conversion.replacements.values() if isinstance(new, Layer)])
    batches = None if sample is None else Batches(model, sample)
    first = batches and batches.first()
    if check:
        checking.check_copy(model, small, first, "compress", conversion.fitted_values())
    if batches and conversion.lossy:
        _calibrate(model, small, conversion, batches)
    elif blind := [
        n for n, s in conversion.lossy.items() if isinstance(s, Pruned) and s.needs_sample
    ]:
        conversion.notes.append(f"- {', '.join(blind)}: the score needs a sample; give one.")
    if notes := [*conversion.notes, *conversion.bad_fits()]:
        warnings.warn("\n".join(["compress:", *notes]), stacklevel=2)
    return small


def freeze(model: Layer, *, warn: bool = True, sample: Any = None, check: bool = True) -> Layer:
    """An uncompiled copy with the same outputs, and no masks, dense copies or training state.

    Unless `warn` is off, a warning says which schedules had not finished. `sample` and `check` are
    those of `compress`.
    """
    tree.check_model(model)
    if warn:
        shortfalls.warn_if_unfinished(model, "Freezing a model before its schedules have finished.")
    frozen = transformed(model, lambda held: held.structure.freeze(held.theta, held.shape))
    if check:
        checking.check_copy(model, frozen, sample, "freeze")
    return frozen


def with_stand_ins(
    model: Layer, kind: type[Layer] = Layer, *, sample: Nest = None, check: bool = True
) -> Layer:
    """The model with a dense layer of ours in place of each stock one of that `kind`, if any."""
    stock = {
        f"{path}/{name}": Dense()
        for path, layer in tree.walk(model)
        if isinstance(layer, kind) and counterparts.find(layer)
        for name in tree.matrices(layer)
    }
    return compress(model, stock, sample=sample, check=check) if stock else model


def transformed(model: Layer, change: Callable[[Held], tuple[Structure, Arrays]]) -> Layer:
    """A copy, in which `change` gives each structured matrix its new structure and `theta`."""
    replacements = {
        id(layer): layer.restructured({name: change(layer.held(name)) for name in layer.matrices})
        for layer in updates.structured_layers(model)
    }
    return copying.replaced(model, replacements)


def _calibrate(model: Layer, small: Layer, conversion: Conversion, batches: Batches) -> None:
    twin = Twin(model)
    survey = Survey.of(twin, batches, [name for name in conversion.lossy if name in twin.places])
    errors = calibrate(small, survey, batches, conversion.lossy)
    conversion.errors |= {name: errors[name] for name in errors if name in conversion.errors}
    if unseen := [name for name in conversion.lossy if name not in errors]:
        conversion.notes.append(
            f"- {', '.join(unseen)}: fitted by the weights alone, since the sample does not show "
            "what they multiply."
        )
