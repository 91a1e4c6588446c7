"""What is wrong with a result: in words, in pictures, and by a second reference."""

from npufit.numerics.diagnosis.causes import diagnose
from npufit.numerics.diagnosis.heatmap import HeatMaps, heat_maps
from npufit.numerics.diagnosis.symptoms import Diagnosis

__all__ = ["Diagnosis", "HeatMaps", "diagnose", "heat_maps"]
