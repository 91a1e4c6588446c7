"""Judges a whole model's layers, each on the device's own inputs."""

from npufit.numerics.layers.judge import LayerJudge, LayerStatus, LayerVerdict

__all__ = ["LayerJudge", "LayerStatus", "LayerVerdict"]
