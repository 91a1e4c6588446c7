"""Weights that are rounded to suit the data, and biases that take up what is left."""

from npufit.quantizer.weights.fitting import fit_weights

__all__ = ["fit_weights"]
