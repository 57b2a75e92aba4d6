"""Times the models of the medium Penn Treebank study a token a call, as they would ship.

    python -m compressproj_experiments.examples.treebank_speed runs/ptb_medium

It needs the run's folder alone, and not its data. With the extra `onnx`, ONNX Runtime is timed too.
"""

import sys
from pathlib import Path

import numpy as np

import compressproj as cp
from compressproj.reporting import shipped
from compressproj.reporting.report import Report

from ..study import folder


def report(run: Path) -> Report:
    """The baseline is the first trained model made dense, whose time is that of any dense one."""
    record = folder.record(run)
    models = {
        name: cp.load(folder.trial(run, name, record["seeds"][0]) / folder.MODEL)
        for name, arm in record["arms"].items()
        if arm["train"]
    }
    dense = shipped.made_dense(next(iter(models.values())))
    with np.load(run / folder.SAMPLE) as sample:
        one_row = sample["arr_0"][:1]
    return cp.report(models, baseline=dense, sample=one_row, training=False)


if __name__ == "__main__":
    print(report(Path(sys.argv[1])))
