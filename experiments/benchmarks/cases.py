"""The list of benchmarks."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import compressproj as cp

from . import (
    frames,
    in_lingvo,
    in_node,
    masks,
    projections,
    sequences,
    shipped,
    tflite,
    transformers,
)
from .contenders import Case, Contender, Process
from .projections import Chain
from .sequences import Workload
from .shipped import Calls
from .transformers import Transformer

SMALL, MEDIUM, LARGE = Workload(20, 20, 200), Workload(35, 20, 650), Workload(35, 32, 1024)
STREAM, BATCH = Workload(100, 1, 1024, training=False), Workload(50, 32, 1024, training=False)

DENSE, DIAGONAL = cp.Dense(), cp.BlockDiagonal(8)
PRUNED = {width: cp.Pruned(0.9, block=(1, width)) for width in (16, 4, 1)}
BLOCKS = cp.Pruned(0.9, block=(4, 16))  # the pattern that the manual recommends
SPARSE = {width: cp.BlockSparse(0.9, block=(1, width)) for width in (16, 4, 1)}

# These structures have about an eighth of the weights of a 2048 × 2048 matrix, or of its bytes.
EIGHTH: list[cp.Structure] = [
    cp.LowRank(128),
    cp.Monarch(16),
    cp.MixedBlock(8),
    cp.InputOutput(input_block=8, input_factor=2, output_block=8, output_factor=4),
    cp.Clustered(16),
]
_AVX2 = Process(
    {
        "COMPRESSPROJ_ISA": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
)


def all_cases() -> dict[str, Case]:
    groups = [_lstms, _structures, _projections, _family, _exports]
    groups += [_runtime, _webassembly, _transformers, _conditions, _scaling]
    return {case.name: case for group in groups for case in group()}


def _threads() -> int:
    return cp.kernels.load().threads


def _ours(workload: Workload, *structures: cp.Structure, **options: Any) -> list[Contender]:
    return [Contender(repr(s), partial(sequences.ours, workload, s), **options) for s in structures]


def _torch(workload: Workload, **options: Any) -> Contender:
    make = partial(sequences.in_torch, workload, _threads())
    return Contender("PyTorch", make, baseline=True, needs="torch", **options)


def _peers(workload: Workload) -> list[Contender]:
    return [
        _torch(workload),
        Contender("Keras", partial(sequences.in_keras, workload), baseline=True),
        Contender("Keras + XLA", partial(sequences.in_keras, workload, True), baseline=True),
    ]


def _lstms() -> Iterator[Case]:
    tfmot = Contender(
        "tfmot at 90%",
        partial(sequences.in_tfmot, MEDIUM),
        baseline=True,
        needs="tensorflow_model_optimization",
        process=Process(),
    )
    lingvo: dict[str, Any] = {"process": Process(python="COMPRESSPROJ_LINGVO_PYTHON")}
    stock = Contender("Lingvo FRNN", partial(in_lingvo.layer_step, MEDIUM, True), True, **lingvo)
    own = Contender("lingvo.LSTM", partial(in_lingvo.layer_step, MEDIUM, False), **lingvo)
    yield Case("lingvo", str(MEDIUM), [stock, own])
    in_blocks = repr(BLOCKS), repr(cp.BlockSparse(0.9, BLOCKS.block))
    for name, vocabulary in [("characters", 128), ("words", 10_000)]:
        step = partial(in_lingvo.trainer_step, vocabulary)
        contenders = [
            Contender("stock Lingvo", partial(step, False), True, **lingvo),
            Contender("install(fast=True)", partial(step, True), **lingvo),
            *(Contender(text, partial(step, True, text), **lingvo) for text in in_blocks),
        ]
        title = f"Lingvo's train op: 2 × 650 units, 35 steps, batch 20, {vocabulary:,} {name}"
        yield Case(f"lingvo-{name}", title, contenders, turn=1.5)
    contenders = [
        Contender("stock Lingvo", in_lingvo.conformer_step, True, **lingvo),
        *(Contender(text, partial(in_lingvo.conformer_step, text), **lingvo) for text in in_blocks),
    ]
    title = "Lingvo's train op: 2 Conformer blocks of width 512, 128 steps, batch 8"
    yield Case("lingvo-conformer", title, contenders, turn=3)
    for name, workload, others in [
        ("train-small", SMALL, _ours(SMALL, DENSE, PRUNED[16])),
        ("train-medium", MEDIUM, [tfmot, *_ours(MEDIUM, DENSE, PRUNED[16], PRUNED[1])]),
        ("train-large", LARGE, _ours(LARGE, DENSE, DIAGONAL, *PRUNED.values(), SPARSE[16], BLOCKS)),
        ("stream", STREAM, _ours(STREAM, DENSE, PRUNED[16], SPARSE[16], SPARSE[1])),
        ("batch", BATCH, _ours(BATCH, DENSE, SPARSE[16])),
    ]:
        yield Case(name, str(workload), [*_peers(workload), *others])
    for name, workload in [
        ("adam", dataclasses.replace(LARGE, adam=True)),
        ("projected-train", Workload(35, 32, 2048, projection=640)),
        ("projected-stream", Workload(100, 1, 2048, training=False, projection=640)),
    ]:
        yield Case(
            name, str(workload), [_torch(workload), *_ours(workload, DENSE, PRUNED[16], SPARSE[16])]
        )
    frame = dataclasses.replace(STREAM, steps=1)
    peer = Contender("PyTorch", partial(frames.in_torch, frame, _threads()), True, "torch")
    mine = [Contender(repr(s), partial(frames.ours, frame, s)) for s in (DENSE, SPARSE[16])]
    yield Case("frame", f"One frame a call. {frame}", [peer, *mine], turn=0.5)


def _structures() -> Iterator[Case]:
    """Each structure against our own dense layer."""

    def against_dense(name: str, workload: Workload, *structures: cp.Structure) -> Case:
        contenders = [*_ours(workload, DENSE, baseline=True), *_ours(workload, *structures)]
        return Case(name, str(workload), contenders)

    halved = cp.InputOutput(input_block=32, input_factor=2, output_block=32, output_factor=2)
    yield against_dense("factored-256", Workload(35, 32, 256), halved)
    factored = cp.LowRank(64), cp.Monarch(8), cp.MixedBlock(8)
    yield against_dense("factored-512", Workload(35, 32, 512), *factored)
    adam = dataclasses.replace(LARGE, adam=True)
    kept = [
        Contender(f"{s}, kept_only", partial(sequences.ours, adam, s, kept_only=True))
        for s in (DENSE, PRUNED[16], BLOCKS, PRUNED[1])
    ]
    yield Case("kept-only", str(adam), [*_ours(adam, DENSE, baseline=True), *kept])
    compiled = [
        Contender(repr(s), partial(sequences.ours, LARGE, s, jit_compile=True), s == DENSE)
        for s in (DENSE, cp.Pruned(0.9, (16, 16)), cp.BlockSparse(0.9, (16, 16)))
    ]
    yield Case("xla", f"Under XLA. {LARGE}", compiled)
    levels = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
    for width in PRUNED:
        pruned = (cp.Pruned(level, (1, width)) for level in levels)
        yield against_dense(f"sparsity-1x{width}", MEDIUM, *pruned)
        frozen = (cp.BlockSparse(level, (1, width)) for level in levels)
        yield against_dense(f"frozen-1x{width}", MEDIUM, *frozen)


def _projections() -> Iterator[Case]:
    for chain in (Chain(1, 64), Chain(32, 32), Chain(512, 8)):
        dense = Contender("dense matmul", partial(projections.matmul, chain), baseline=True)
        csr = partial(projections.torch_csr, chain, _threads())
        blocks: list[cp.Structure] = [DENSE, DIAGONAL, SPARSE[16], SPARSE[4], PRUNED[16], *EIGHTH]
        groups: list[tuple[str, list[Contender], list[cp.Structure]]] = [
            ("projection", [dense], blocks),
            ("single", [dense, Contender("PyTorch CSR", csr, True, "torch")], [SPARSE[1]]),
        ]
        for name, peers, structures in groups:
            mine = [Contender(repr(s), partial(projections.ours, chain, s)) for s in structures]
            yield Case(f"{name}-{chain.batch}", str(chain), [*peers, *mine])


def _family() -> Iterator[Case]:
    gru = dataclasses.replace(MEDIUM, cell="GRU")
    yield Case("gru", str(gru), [*_peers(gru), *_ours(gru, DENSE, PRUNED[16])])
    quarter = Workload(140, 20, 650, length=35)
    full = Contender(
        "all 140 steps real",
        partial(sequences.ours, dataclasses.replace(quarter, length=140)),
        True,
    )
    yield Case(
        "lengths",
        str(quarter),
        [full, Contender("35 steps real", partial(sequences.ours, quarter))],
    )
    for name, long in [("medium", Workload(2000, 20, 650)), ("batch", Workload(2000, 64, 256))]:
        plain = Contender("all states kept", partial(sequences.ours, long), True, process=Process())
        again = Contender(
            "recompute=40", partial(sequences.ours, long, recompute=40), process=Process()
        )
        yield Case(f"recompute-{name}", str(long), [plain, again])
    step = Contender("dense train-large step", partial(sequences.ours, LARGE), baseline=True)
    updates = [Contender(f"update of 1×{w} blocks", partial(masks.update, w)) for w in (1, 16)]
    yield Case("mask-update", "Pruning a 1024 × 4096 matrix from dense to 90%", [step, *updates])


def _exports() -> Iterator[Case]:
    for batch in (1, 32):
        contenders = [Contender("dense", partial(tflite.exported, batch, DENSE), baseline=True)]
        for height, width in [(1, 1), (4, 1), (1, 16), (16, 16)]:
            for form, make in [("sparse tensor", tflite.exported), ("gather", tflite.gathered)]:
                own = partial(make, batch, cp.BlockSparse(0.9, (height, width)))
                contenders.append(Contender(f"{height}×{width}, {form}", own))
        for name, structure in [("dense", DENSE), ("16×1", cp.BlockSparse(0.9, (16, 1)))]:
            own = partial(tflite.exported, batch, structure, "int8")
            contenders.append(Contender(f"{name}, int8", own, tolerance=0.03))
        yield Case(
            f"tflite-{batch}", f"One 2048 → 2048 projection at 90%, batch {batch}", contenders, 0.1
        )


def _runtime() -> Iterator[Case]:
    """The runtime, in float32 and in int8."""
    structures = [DENSE, BLOCKS, PRUNED[16], cp.Pruned(0.875, score=cp.NofM(4, 32))]
    for name, steps, rows in [("frame", 1, 1), ("steps", 100, 1), ("batch", 50, 32)]:
        for units in (128, 256, 512, 1024):
            calls = Calls(units, steps, rows)
            floats = [*_interpreters(calls, False, baseline=True), *_interpreters(calls, True)]
            floats += [_in_runtime(calls, structure) for structure in (*structures, PRUNED[1])]
            yield Case(f"runtime-{name}-{units}", str(calls), floats, 0.1)

            int8 = _interpreters(calls, True, baseline=True)
            int8 += [_in_runtime(calls, structure, "int8") for structure in structures]
            int8 += [_in_runtime(calls, PRUNED[1], "int8", trained=True)]
            int8 += [_in_runtime(calls, cp.Clustered(16), "int8")]
            yield Case(f"int8-{name}-{units}", f"{calls}, in int8", int8, 0.1)
    peer = Contender("ONNX Runtime", partial(shipped.empty_call, False), True, "onnxruntime")
    own = Contender("compressproj_runtime", partial(shipped.empty_call, True))
    yield Case("runtime-call", "A call from Python that has no work", [peer, own], 0.1)


def _interpreters(calls: Calls, int8: bool, baseline: bool = False) -> list[Contender]:
    """The ratios are against ONNX Runtime. LiteRT takes part where it needs no loop."""
    precision, tolerance = ("int8", 0.2) if int8 else ("float32", 1e-4)
    peer = partial(Contender, tolerance=tolerance)
    make = partial(shipped.in_onnx_runtime, calls, int8)
    peers = [peer(f"ONNX Runtime, {precision}", make, baseline, "onnxruntime")]
    if calls.steps == 1:
        make = partial(shipped.in_litert, calls, int8)
        peers.append(peer(f"LiteRT, {precision}", make, needs="ai_edge_litert"))
    return peers


def _in_runtime(
    calls: Calls, structure: cp.Structure, quantize: str | None = None, trained: bool = False
) -> Contender:
    make = partial(shipped.ours, calls, structure, quantize, trained)
    name = f"{structure}, trained masks" if trained else repr(structure)
    return Contender(name, make, tolerance=0.06 if quantize else 1e-4)


def _webassembly() -> Iterator[Case]:
    contender = partial(Contender, npm_project=in_node.PROJECT)
    for calls in map(Calls, (128, 256, 512)):
        peer, own = partial(in_node.in_onnx_runtime, calls), partial(in_node.ours, calls)
        contenders = [
            contender("onnxruntime-web, float32", partial(peer, False), True),
            contender("onnxruntime-web, int8", partial(peer, True), True, tolerance=0.2),
        ]
        for s in (DENSE, BLOCKS):
            contenders.append(contender(f"{s}, float32", partial(own, s, None)))
            contenders.append(contender(f"{s}, int8", partial(own, s, "int8"), tolerance=0.06))
        yield Case(f"wasm-frame-{calls.units}", f"{calls}, in Node", contenders, 0.1)


def _transformers() -> Iterator[Case]:
    windowed, rounded = Transformer(), partial(Contender, tolerance=0.06)
    for name, steps, call in [("frame", 1, "a frame"), ("steps", 128, "128 steps")]:
        peer = partial(transformers.in_onnx_runtime, windowed, steps)
        contenders = [rounded("ONNX Runtime, int8", peer, True, "onnxruntime", tolerance=0.2)]
        for structure in (DENSE, cp.BlockDiagonal(4), BLOCKS):
            own = partial(transformers.ours, windowed, steps, structure)
            contenders.append(rounded(repr(structure), own))
        yield Case(f"transformer-{name}", f"{windowed}, {call} a call", contenders, 0.1)
    ages = [
        rounded(name, partial(transformers.frames_after, windowed, earlier), not earlier)
        for name, earlier in [("from the start", 0), ("after 100,000 steps", 100_000)]
    ]
    yield Case("transformer-age", f"{windowed}: 384 calls of a frame each", ages)
    # Otherwise malloc would hand out memory that the export has freed, and the peak would miss it.
    alone = partial(rounded, process=Process({"MALLOC_MMAP_THRESHOLD_": "65536"}))
    for name, model in [("window", windowed), ("full", Transformer(window=None))]:
        lengths = [
            alone(f"{steps:,} steps", partial(transformers.whole, model, steps), steps == 1000)
            for steps in (1000, 2000, 4000)
        ]
        yield Case(f"transformer-memory-{name}", f"{model}: one whole sequence", lengths)


def _conditions() -> Iterator[Case]:
    for name, workload, sparse in [("train", LARGE, PRUNED[16]), ("stream", STREAM, SPARSE[16])]:
        if "avx2" in cp.kernels.load().instruction_sets:
            contenders = [
                _torch(workload, process=_AVX2),
                *_ours(workload, DENSE, sparse, process=_AVX2),
            ]
            yield Case(f"avx2-{name}", f"All held to AVX2. {workload}", contenders)
        contenders = [
            Contender(
                label,
                partial(sequences.ours, workload, sparse),
                baseline=threads == 1,
                process=Process({"TF_NUM_INTRAOP_THREADS": str(threads)}, pinned),
            )
            for label, threads, pinned in [
                ("1 thread on 1 core", 1, True),
                ("2 threads on 1 core", 2, True),
                ("8 threads on 1 core", 8, True),
                ("2 threads, not pinned", 2, False),
            ]
        ]
        yield Case(f"pinned-{name}", f"{sparse}. {workload}", contenders)


def _scaling() -> Iterator[Case]:
    """A contender in a process of its own also reports its peak memory."""
    alone = {"process": Process()}
    for name, workload in [
        ("base", LARGE),
        ("steps", dataclasses.replace(LARGE, steps=10 * LARGE.steps)),
        ("batch", dataclasses.replace(LARGE, batch=10 * LARGE.batch)),
    ]:
        contenders = [_torch(workload, **alone), *_ours(workload, DENSE, PRUNED[16], **alone)]
        yield Case(f"scaling-{name}", str(workload), contenders)
