"""Fourier transforms as products with a table of cosines and sines, as the front ends of audio models need."""

import numpy as np

from npufit.graph import Array, Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.identities.shared.lines import Lines
from npufit.rewrites.registry import Grade, found, require, rewrite

_LONGEST_TRANSFORM = 2048
_LAST_WITH_AXIS_ATTRIBUTE = 19


@rewrite("STFT", grade=Grade.ROUNDING)
def stft_to_conv(op: Op, g: Builder) -> Tensor:
    """The STFT of a real signal = a strided Conv whose filters are the windowed cosines and sines"""
    signal, step, window = op.inputs[0], op.inputs[1].value.item(), op.input(2)
    require(signal.shape[2:] in ((), (1,)), "its signal is complex")
    length = window.size if window else found(op.input(3), "it has no frame length").value.item()
    batch, frames, bins, _ = op.output.shape
    filters = _real_and_imaginary(_waves(length, length, bins, -1) * (window.value[:, None] if window else 1))
    filters = filters.reshape(length, -1).T[:, None]
    spectra = g.conv(g.reshape(signal, (batch, 1, -1)), filters, strides=(step,))
    return g.reshape(g.transpose(spectra, (0, 2, 1)), (batch, frames, bins, 2))


@rewrite("DFT", grade=Grade.ROUNDING)
def dft_to_matmul(op: Op, g: Builder) -> Tensor:
    """A DFT or its inverse = MatMul with the cosines and sines, on lines of interleaved real and imaginary parts"""
    x, is_inverse = op.inputs[0], op.attrs["inverse"]
    require(not (is_inverse and op.attrs["onesided"]), "it is the inverse of a one-sided transform")
    stated_length, stated_axis = op.input(1), op.input(2)
    default_axis = op.attrs["axis"] if g.opset <= _LAST_WITH_AXIS_ATTRIBUTE else -2
    axis = (stated_axis.value.item() if stated_axis else default_axis) % x.rank
    length = stated_length.value.item() if stated_length else x.shape[axis]
    waves = _waves(x.shape[axis], length, op.output.shape[axis], 1 if is_inverse else -1) / (
        length if is_inverse else 1
    )
    # A row for each real part, and after it one for the imaginary part, if there is any.
    table = _real_and_imaginary(np.stack([waves, 1j * waves][: x.shape[-1]], 1))
    lines = Lines(g, x, [axis, x.rank - 1])
    spectra = g.op("MatMul", lines.as_matrix(), table.reshape(lines.length, -1))
    spectra = g.reshape(spectra, (*x.shape[:axis], *x.shape[axis + 1 : -1], -1, 2))
    return g.transpose(spectra, (*range(axis), x.rank - 2, *range(axis, x.rank - 2), x.rank - 1))


def _waves(samples: int, length: int, bins: int, sign: int) -> Array:
    """[sample, bin] of a transform of this length, which ignores any samples beyond it."""
    require(max(samples, length) <= _LONGEST_TRANSFORM, f"it is over more than {_LONGEST_TRANSFORM:,} samples")
    times = np.arange(samples)[:, None]
    return np.asarray(np.exp(sign * 2j * np.pi * times * np.arange(bins) / length) * (times < length))


def _real_and_imaginary(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1)
