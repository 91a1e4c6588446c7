"""Judges a whole model's layers, each on the device's own inputs."""

from npufit.numerics.layers.judge import LayerJudge
from npufit.numerics.layers.verdict import LayerVerdict, Status

__all__ = ["LayerJudge", "LayerVerdict", "Status"]
