"""Convert an ONNX or Keras file for the runtime, or to another format, without a search."""

import argparse
import os
import sys
import warnings

from .. import onnx_flags, startup
from . import path

_SUFFIXES = (".cprt", ".onnx", ".tflite", ".keras")


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=path, metavar="MODEL", help="an .onnx or a .keras file")
    add("target", nargs="?", type=path, metavar="FILE", help="the same as --out")
    add(
        "--out",
        type=path,
        metavar="FILE",
        help=f"its suffix is one of {', '.join(_SUFFIXES)} (default: MODEL with .cprt)",
    )
    add("--quantize", choices=["int8"], help="round the matrices for which that is safe")
    add("--sample", type=path, metavar="FILE", help="real inputs, as .npy or .npz, for int8")
    add("--streaming", action="store_true", help="refuse a model that cannot stream")
    add("--max-steps", type=int, help="how far attention without a window streams")
    add("--overwrite", action="store_true", help="replace the file if it exists")
    onnx_flags.define(parser)


def execute(options: argparse.Namespace) -> None:
    source, out = options.model, options.out or options.target or options.model.with_suffix(".cprt")
    suffix = out.suffix.lower()
    onnx_flags.check(options, source)
    if suffix not in _SUFFIXES or (options.out and options.target):
        raise ValueError(
            f"Give one file to write, which ends in {' or '.join(_SUFFIXES)}, got {out}."
        )
    if os.path.realpath(source) == os.path.realpath(out):
        raise ValueError(f"The result would replace {source}; choose another --out.")
    if os.path.lexists(out) and not options.overwrite:
        raise ValueError(f"{out} exists; choose another --out, or add --overwrite.")
    named = {name: getattr(options, name) for name in ("quantize", "streaming", "max_steps")}
    if suffix == ".keras" and any(named.values()):
        raise ValueError("A .keras file takes no --quantize, --streaming or --max-steps.")
    startup.start_tensorflow()
    import compressproj as cp
    from compressproj.reporting import sources

    model = onnx_flags.model(source, options) if sources.is_onnx(source) else sources.load(source)
    with warnings.catch_warnings(record=True) as remarks:
        if suffix == ".keras":
            cp.save(model, out)
        else:
            cp.export(
                model,
                out,
                sample=options.sample and sources.sample_for(model, options.sample),
                **named,
            )
    print(*(f"{remark.message}\n" for remark in remarks), sep="", end="", file=sys.stderr)
    print(f"Wrote {out}, of {out.stat().st_size:,} bytes.")
