"""Lists a model's operations with the bytes and time of each, or profiles this machine."""

import argparse
import json
from pathlib import Path

import numpy as np

from compressproj_runtime import Model, Port, load, profile
from compressproj_runtime._profile import median_seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m compressproj_runtime", description=__doc__)
    parser.add_argument("model", nargs="?", help="a file from cp.export(..., format='runtime')")
    parser.add_argument("--profile", type=Path, help="writes the kernels' times, for cp.shrink")
    parser.add_argument("--steps", type=_count, help="by default as the model declares, or else 1")
    parser.add_argument("--batch", type=_count, default=1)
    parser.add_argument("--threads", type=_count, default=1)
    given = parser.parse_args()
    if (given.model is None) == (given.profile is None):
        parser.error("give either a model file, or --profile and a file to write")
    try:
        if given.profile:
            _write_profile(given.profile)
            return
        model = load(given.model)
    except (OSError, ValueError, MemoryError) as error:
        parser.exit(1, f"{error}\n")
    for title, ports in [("input ", model.inputs), ("output", model.outputs)]:
        for port in ports:
            print(title, _printable(str(port)))
    steps = {port.name: given.steps or port.declared_steps or 1 for port in model.inputs}
    try:
        inputs = {port.name: _made_up(port, given.batch, steps[port.name]) for port in model.inputs}
        microseconds = 1e6 * median_seconds(model, inputs, turn=0.5, threads=given.threads)
    except (ValueError, MemoryError) as error:
        parser.exit(1, f"{error} Choose other sizes with --steps and --batch.\n")
    print(
        f"\nMedian times of a call with --batch {given.batch} --steps {max(steps.values())} "
        f"--threads {given.threads}, on the {model.instruction_set} kernels "
        f"({model.int8_instruction_set} for int8):\n"
    )
    print(_table(model, microseconds))


def _write_profile(file: Path) -> None:
    if file.exists() and b'"unit_seconds"' not in file.read_bytes():
        raise ValueError(f"{file} holds something other than a profile; choose another path.")
    file.write_text(json.dumps(profile()) + "\n")
    print(f"Wrote {file}. Give it to cp.shrink as profile, on any machine.")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not {text!r}")
    return int(text)


def _made_up(port: Port, batch: int, steps: int) -> np.ndarray:
    """Numbers from 1 to 2. As ids they are all 1, which no mask takes for padding."""
    shape = (batch, *[steps] * port.is_sequence, *port.shape)
    return np.random.default_rng(0).uniform(1, 1.99, shape).astype(port.dtype)


def _table(model: Model, microseconds: np.ndarray) -> str:
    rows = [
        (_printable(name), kind, size, spent)
        for (name, kind, size), spent in zip(model.operations, microseconds, strict=True)
    ]
    rows.append(("total", "", sum(row[2] for row in rows), microseconds.sum()))
    width = max(len(row[0]) for row in rows)
    lines = [f"{'layer':{width}}  {'operation':11} {'bytes':>13} {'microseconds':>13}"]
    lines += [f"{n:{width}}  {kind:11} {size:13,} {spent:13,.2f}" for n, kind, size, spent in rows]
    return "\n".join(lines)


def _printable(text: str) -> str:
    """A name comes from the file, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


if __name__ == "__main__":
    main()
