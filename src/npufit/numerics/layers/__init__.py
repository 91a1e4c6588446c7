"""Judges a whole model's layers, each on the device's own inputs."""

from npufit.numerics.layers.judge import LayerJudge
from npufit.numerics.layers.verdict import LayerStatus, LayerVerdict

__all__ = ["LayerJudge", "LayerStatus", "LayerVerdict"]
