"""What each tensor holds on the samples, how much the outputs depend on it, and so what quantising it would cost."""

from npufit.quantizer.statistics.backward import Backward
from npufit.quantizer.statistics.gathering import TensorStatistics, gather, predicted_noise

__all__ = ["Backward", "TensorStatistics", "gather", "predicted_noise"]
