"""Compressed projection layers that are really faster and smaller."""

from compressproj import testing
from compressproj.converting.compressing import compress, freeze
from compressproj.converting.narrowing.group_lasso import NarrowingCallback, group_lasso
from compressproj.converting.narrowing.narrow import narrow
from compressproj.converting.rounding import with_rounding
from compressproj.core.shapes import Shape
from compressproj.core.theta import Variable
from compressproj.export.export import export
from compressproj.export.saving import load, save
from compressproj.importers.onnx.importing import from_onnx
from compressproj.importers.tf_keras.tfmot import from_tfmot
from compressproj.layers import ProjectionLayer
from compressproj.layers.positions import Positions, Rotary, Sinusoids
from compressproj.pruning.regrowth import SET, RigL
from compressproj.pruning.schedules import OneShot, Polynomial, Schedule, Stepwise, Window
from compressproj.pruning.scores import (
    AccumulatedGradient,
    FirstOrder,
    InputWeighted,
    Magnitude,
    NofM,
    Random,
    Score,
    SecondOrder,
    Units,
)
from compressproj.reporting.measuring import report
from compressproj.searching.sensitivity import sensitivity
from compressproj.searching.shrink import shrink
from compressproj.structures import (
    BlockDiagonal,
    BlockSparse,
    Clustered,
    Dense,
    HandOver,
    InputOutput,
    LowRank,
    MixedBlock,
    Monarch,
    Pruned,
    Structure,
    stages,
)
from compressproj.structures.hparams import from_hparams
from compressproj.structures.parsing import parse
from compressproj.training.callback import PruningCallback
from compressproj.training.distillation import Distillation
from compressproj.training.kept import kept_only
from compressproj.training.rates import rates_by_fan_in
from compressproj.training.updates import update

__all__ = [
    "AccumulatedGradient",
    "BlockDiagonal",
    "BlockSparse",
    "Clustered",
    "Dense",
    "Distillation",
    "FirstOrder",
    "HandOver",
    "InputOutput",
    "InputWeighted",
    "LowRank",
    "Magnitude",
    "MixedBlock",
    "Monarch",
    "NarrowingCallback",
    "NofM",
    "OneShot",
    "Polynomial",
    "Positions",
    "ProjectionLayer",
    "Pruned",
    "PruningCallback",
    "Random",
    "RigL",
    "Rotary",
    "SET",
    "Schedule",
    "Score",
    "SecondOrder",
    "Shape",
    "Sinusoids",
    "Stepwise",
    "Structure",
    "Units",
    "Variable",
    "Window",
    "compress",
    "export",
    "freeze",
    "from_hparams",
    "from_onnx",
    "from_tfmot",
    "group_lasso",
    "kept_only",
    "load",
    "narrow",
    "parse",
    "rates_by_fan_in",
    "report",
    "save",
    "sensitivity",
    "shrink",
    "stages",
    "testing",
    "update",
    "with_rounding",
]
