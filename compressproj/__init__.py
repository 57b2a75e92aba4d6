"""Compressed projection layers that are really faster and smaller."""

from compressproj import testing
from compressproj.hparams import from_hparams
from compressproj.layers import ProjectionLayer
from compressproj.models.compressing import compress, freeze
from compressproj.models.exporting import export
from compressproj.models.saving import load, save
from compressproj.models.tfmot import from_tfmot
from compressproj.parsing import parse
from compressproj.pruning.callback import PruningCallback
from compressproj.pruning.regrowth import SET, RigL
from compressproj.pruning.schedules import OneShot, Polynomial, Schedule, Stepwise, Window
from compressproj.pruning.scores import (
    AccumulatedGradient,
    FirstOrder,
    Magnitude,
    NofM,
    Random,
    Score,
    SecondOrder,
    Units,
)
from compressproj.pruning.updates import update
from compressproj.reporting.measuring import report
from compressproj.reporting.sensitivity import sensitivity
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
    Shape,
    Structure,
    Variable,
)

__all__ = [
    "AccumulatedGradient",
    "BlockDiagonal",
    "BlockSparse",
    "Clustered",
    "Dense",
    "FirstOrder",
    "HandOver",
    "InputOutput",
    "LowRank",
    "Magnitude",
    "MixedBlock",
    "Monarch",
    "NofM",
    "OneShot",
    "Polynomial",
    "ProjectionLayer",
    "Pruned",
    "PruningCallback",
    "Random",
    "RigL",
    "SET",
    "Schedule",
    "Score",
    "SecondOrder",
    "Shape",
    "Stepwise",
    "Structure",
    "Units",
    "Variable",
    "Window",
    "compress",
    "export",
    "freeze",
    "from_hparams",
    "from_tfmot",
    "load",
    "parse",
    "report",
    "save",
    "sensitivity",
    "testing",
    "update",
]
