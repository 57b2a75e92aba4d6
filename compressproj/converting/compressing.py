"""`compress` and `freeze`: a copy of a model with its matrices in other structures."""

import warnings
from collections.abc import Callable, Container, Mapping
from typing import Any

from keras.layers import Layer

from compressproj.converting import plans
from compressproj.converting.calibration.survey import Survey, calibrate
from compressproj.converting.calibration.twin import Twin
from compressproj.converting.conversion import Conversion, FitWarning
from compressproj.core.nests import Nest
from compressproj.core.theta import Arrays
from compressproj.layers import counterparts
from compressproj.models import copying, equivalence, tree
from compressproj.models.batches import Batches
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
    """Returns a copy of a model in which the matrices have another structure.

    Each matrix starts from the closest weights that its new structure can hold. `model` itself
    never changes. One warning names the matrices that had to stay as they were, and trained
    matrices that are fitted badly.

    Args:
        model: A built Keras 3 model or layer.
        structure: A structure, or its text such as `"LowRank(8)"`, for every kernel and embedding
            table in the layers of Keras and of compressproj. It may also be a dict from globs to
            structures. A glob matches a layer (`"encoder/*"`) or one of a layer's matrices
            (`"lstm/recurrent_kernel"`). The first match wins, and a matrix that no glob matches
            stays as it is.
        sample: Typical inputs: an array, a list of one for each input, a dict by the inputs'
            names, or a dataset of such batches that ends, with or without targets. With a sample,
            each matrix is fitted so that its outputs change least on the inputs that it really
            gets. That loses far less quality than fitting the weights alone.
        check: Whether to test the conversion, on a few rows of `sample` or of seeded inputs. The
            copy must compute what `model` would compute with the fitted weights.

    Returns:
        The compressed copy, uncompiled.

    Raises:
        ValueError: If `model` is not a built Keras 3 model, a glob matches no matrix, or `sample`
            is empty, endless, a generator or unfit for the model. Also if the check fails, in which
            case the message names the first layer that computes something else.

    Examples:
        >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, name="hidden")])
        >>> small = cp.compress(model, {"hidden": cp.LowRank(4)})
        >>> model.count_params(), small.count_params()
        (4160, 576)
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
    first = None if batches is None else batches.first()
    if check:
        equivalence.check_copy(model, small, first, "compress", conversion.fitted_values())
    if batches and conversion.lossy:
        _calibrate(model, small, conversion, batches)
    elif blind := [name for name, chosen in conversion.lossy.items() if _needs_sample(chosen)]:
        conversion.notes.append(f"- {', '.join(blind)}: the score needs a sample; give one.")
    if notes := [*conversion.notes, *conversion.bad_fits()]:
        category = FitWarning if conversion.is_complete else UserWarning
        warnings.warn("\n".join(["compress:", *notes]), category, stacklevel=2)
    return small


def freeze(model: Layer, *, warn: bool = True, sample: Any = None, check: bool = True) -> Layer:
    """Returns a copy of a model that gives the same outputs and stores only what they need.

    The copy has no masks, dense copies of matrices or other training state. For example, `Pruned`
    becomes `BlockSparse`, which stores only the weights that were kept. The copy can still be
    fine-tuned, but its pattern of zeros is fixed.

    Args:
        model: A built Keras 3 model or layer, which does not change.
        warn: Whether to warn about schedules that have not finished.
        sample: Inputs for the check, in any form that `cp.compress` takes. Without them, the check
            uses seeded inputs.
        check: Whether to compare the copy's outputs with those of `model`, on a few rows.

    Returns:
        The frozen copy, uncompiled.

    Raises:
        ValueError: If `model` is not a built Keras 3 model. Also if the check fails, in which case
            the message names the first layer that computes something else.

    Examples:
        >>> layer = cp.ProjectionLayer(16, cp.Pruned(0.75), input_dim=16)
        >>> cp.freeze(layer).structure
        BlockSparse(0.75)
    """
    tree.check_model(model)
    if warn:
        shortfalls.warn_if_unfinished(model, "Freezing a model before its schedules have finished.")
    frozen = transformed(model, lambda held: held.structure.freeze(held.theta, held.shape))
    if check:
        equivalence.check_copy(model, frozen, sample, "freeze")
    return frozen


def with_stand_ins(
    model: Layer,
    kind: type[Layer] = Layer,
    *,
    only: Container[str] | None = None,
    sample: Nest = None,
    check: bool = True,
) -> Layer:
    """The model with a dense layer of ours in place of each stock one of that `kind`, if any.

    `only` limits that to the layers of some matrices, each named as "layer/matrix".
    """
    stock = {
        f"{path}/{name}": Dense()
        for path, layer in tree.walk(model)
        if isinstance(layer, kind) and counterparts.find(layer)
        for name in tree.matrices(layer)
        if only is None or f"{path}/{name}" in only
    }
    return compress(model, stock, sample=sample, check=check) if stock else model


def transformed(model: Layer, change: Callable[[Held], tuple[Structure, Arrays]]) -> Layer:
    """A copy, in which `change` gives each structured matrix its new structure and `theta`."""
    replacements = {
        id(layer): layer.restructured({name: change(layer.held(name)) for name in layer.matrices})
        for layer in updates.structured_layers(model)
    }
    return copying.replaced(model, replacements)


def _needs_sample(structure: Structure) -> bool:
    return isinstance(structure, Pruned) and structure.needs_sample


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
