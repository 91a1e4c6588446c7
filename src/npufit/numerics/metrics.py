"""The usual figures for how far an output is from its reference.

They are defined as `stedgeai validate` computes them, which is not always as its page says, so that users can set the
two side by side.
"""

import numpy as np
from msgspec import Struct

from npufit.graph import Array

_EPSILON = 2.0**-23


class Metrics(Struct, frozen=True):
    acc: float | None  # None unless the output looks like probabilities
    rmse: float
    mae: float
    l2r: float
    mean: float
    std: float
    snr: float
    nse: float
    cos: float


def metrics(reference: Array, device: Array) -> Metrics:
    """Both are real numbers, with the samples along the first axis."""
    truth = reference.astype(np.float64).reshape(len(reference), -1)
    seen = device.astype(np.float64).reshape(truth.shape)
    is_classifier = truth.shape[1] > 1 and truth.min() >= 0 and np.allclose(truth.sum(axis=1), 1, atol=0.05)
    freedom = min(1, truth.size - 1)
    norm = np.linalg.norm
    with np.errstate(all="ignore"):
        error = truth - seen
        return Metrics(
            acc=float(np.mean(truth.argmax(axis=1) == seen.argmax(axis=1))) if is_classifier else None,
            rmse=float(np.sqrt(np.mean(error**2))),
            mae=float(np.mean(np.abs(error))),
            l2r=float(norm(error) / (norm(seen) + _EPSILON)),
            mean=float(error.mean()),
            std=float(error.std(ddof=freedom)),
            snr=float(20 * np.log10(norm(truth) / norm(error))),
            nse=float(1 - np.mean(error**2) / (truth.var(ddof=freedom) + _EPSILON)),
            cos=float(np.vdot(truth, seen) / (norm(truth) * norm(seen))),
        )
