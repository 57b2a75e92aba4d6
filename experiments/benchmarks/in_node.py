"""The frames of `shipped.py` as WebAssembly in Node, in our runtime and in onnxruntime-web."""

import json
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np

import compressproj as cp
import recurrent as rc

from . import shipped
from .contenders import Job
from .worker import Child

PROJECT = "COMPRESSPROJ_NPM_PROJECT"  # This names a folder in which both packages are installed.
_WARMING = 1.0  # In these seconds, Node's optimising compiler takes over from its quick one.


def ours(calls: shipped.Calls, structure: cp.Structure, quantize: str | None) -> Job:
    layer = calls.layer(structure)
    return _job(calls, layer, "compressproj-runtime", calls.file(layer, quantize).content)


def in_onnx_runtime(calls: shipped.Calls, int8: bool) -> Job:
    layer = calls.layer(cp.Dense())
    return _job(calls, layer, "onnxruntime-web", shipped.fused_lstm(layer, int8))


def _job(calls: shipped.Calls, layer: rc.LSTM, package: str, content: bytes) -> Job:
    script, x = Path(__file__).with_suffix(".mjs"), json.dumps(calls.x.ravel().tolist())
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model")).write_bytes(content)
        node = Child(package, ["node", script, package, file, x], cwd=os.environ[PROJECT])
        node.take_turn(_WARMING)
    job = calls.job(lambda: [np.reshape(node.ask("call"), calls.x.shape)], layer)
    weakref.finalize(job.call, node.close)
    return job._replace(elsewhere=node.take_turn)
