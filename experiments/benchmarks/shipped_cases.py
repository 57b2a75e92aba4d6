"""The benchmarks of the runtime, in float32 and in int8."""

from collections.abc import Iterator
from functools import partial

import compressproj as cp

from . import shipped
from .contenders import Case, Contender
from .shipped import Calls

_CALLS = {"frame": (1, 1), "steps": (100, 1), "batch": (50, 32)}  # the steps and rows of each
_SINGLE = cp.Pruned(0.9)
_STRUCTURES = [
    cp.Dense(),
    cp.Pruned(0.9, (4, 16)),
    cp.Pruned(0.9, (1, 16)),
    cp.Pruned(0.875, score=cp.NofM(4, 32)),
]


def cases() -> Iterator[Case]:
    for name, sizes in _CALLS.items():
        for units in (128, 256, 512, 1024):
            calls = Calls(units, *sizes)
            floats = [*_peers(calls, False, baseline=True), *_peers(calls, True)]
            floats += [_ours(calls, structure) for structure in (*_STRUCTURES, _SINGLE)]
            yield Case(f"runtime-{name}-{units}", str(calls), floats, 0.1)

            int8 = _peers(calls, True, baseline=True)
            int8 += [_ours(calls, structure, "int8") for structure in _STRUCTURES]
            int8 += [_ours(calls, _SINGLE, "int8", trained=True)]
            yield Case(f"int8-{name}-{units}", f"{calls}, in int8", int8, 0.1)
    peer = Contender("ONNX Runtime", partial(shipped.empty_call, False), True, "onnxruntime")
    own = Contender("compressproj_runtime", partial(shipped.empty_call, True))
    yield Case("runtime-call", "A call from Python that has no work", [peer, own], 0.1)


def _peers(calls: Calls, int8: bool, baseline: bool = False) -> list[Contender]:
    """The ratios are against ONNX Runtime. LiteRT takes part where it needs no loop."""
    precision, tolerance = ("int8", 0.2) if int8 else ("float32", 1e-4)
    onnx, litert = (
        partial(shipped.in_onnx_runtime, calls, int8),
        partial(shipped.in_litert, calls, int8),
    )
    return [
        Contender(f"ONNX Runtime, {precision}", onnx, baseline, "onnxruntime", None, tolerance),
        Contender(f"LiteRT, {precision}", litert, False, "ai_edge_litert", None, tolerance),
    ][: 2 if calls.steps == 1 else 1]


def _ours(
    calls: Calls, structure: cp.Structure, quantize: str | None = None, trained: bool = False
) -> Contender:
    make = partial(shipped.ours, calls, structure, quantize, trained)
    name = f"{structure}, trained masks" if trained else repr(structure)
    return Contender(name, make, tolerance=0.06 if quantize else 1e-4)
