"""Chooses the factor of each channel, so that rounding the activations and the weights disturbs the outputs least.

A tensor's noise is its squared step, which its widest channel sets, times the sensitivity of all its channels. With a
smooth maximum, the sum over all tensors and weights is convex in the logarithms of the factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from npufit.graph import Array

_POWER = 16  # of the norm that stands in for a maximum
_ROUNDS = 40
_MOMENTUM = 0.6
_LONGEST_MOVE = 0.5  # of a logarithm in one round
_TINY = 1e-300
_LEAST_WEIGHT = 1e-9  # of the largest: its power must stay a normal number

# For some labels: how fast the noise rises, and how fast it falls, with the logarithm of their factors.
Slopes = tuple[Array, Array, Array]


class NoiseTerm(Protocol):
    @property
    def labels(self) -> Array: ...

    def __call__(self, factors: Array) -> tuple[float, Sequence[Slopes]]:
        """The noise-to-signal ratio that it adds to the outputs with these factors of all labels, and its slopes."""


@dataclass(frozen=True)
class TensorNoise:
    labels: Array
    reaches: Array  # [2, labels]: how far each channel goes above zero, and below it
    sensitivity: Array  # for a range of 1

    def __call__(self, factors: Array) -> tuple[float, Sequence[Slopes]]:
        own = factors[self.labels]
        powers = (self.reaches * own) ** _POWER
        sums = powers.sum(1) + _TINY
        ends = sums ** (1 / _POWER)
        width = ends.sum()
        shares = self.sensitivity * (width / own) ** 2
        noise = float(shares.sum())
        return noise, [(self.labels, (ends / sums * noise / width) @ powers, shares)]


class WeightNoise:
    """Weights [groups, outputs, inputs] are multiplied by the factors of their outputs, and divided by the inputs'."""

    def __init__(
        self, peaks: Array, inputs: Array, outputs: Array, power: Array, sensitivity: Array, *, per_channel: bool
    ) -> None:
        """`power` is that of each input's values, and `sensitivity` each output's for a peak weight of 1."""
        groups, largest = len(peaks), float(peaks.max())
        self._powers = np.maximum(peaks / largest, _LEAST_WEIGHT, dtype=np.float64)
        for _ in range(_POWER.bit_length() - 1):
            self._powers *= self._powers
        self._inputs, self._outputs, self._per_channel = inputs, outputs, per_channel
        self._power, self._sensitivity = power.reshape(groups, -1), sensitivity.reshape(groups, -1) * largest**2
        self.labels = inputs if per_channel else np.append(inputs, outputs)

    def __call__(self, factors: Array) -> tuple[float, Sequence[Slopes]]:
        over = factors[self._inputs].reshape(self._power.shape)
        inverse, powers = over**-_POWER, self._power * over**2
        rows, met = (self._powers @ inverse[..., None])[..., 0], powers.sum(1, keepdims=True)
        slopes = []
        if self._per_channel:  # an output's own factor cancels
            shares = self._sensitivity * rows ** (2 / _POWER) * met
            pull = shares / rows
        else:
            times = factors[self._outputs].reshape(rows.shape)
            raised = times**_POWER
            total = (raised * rows).sum()
            shares = self._sensitivity / times**2 * total ** (2 / _POWER) * met
            pull = raised / total * shares.sum()
            slopes.append((self._outputs, (pull * rows).reshape(-1), shares.reshape(-1)))
        rises = shares.sum(1, keepdims=True) * powers / (met + _TINY)
        falls = (pull[:, None] @ self._powers)[:, 0] * inverse
        return float(shares.sum()), [*slopes, (self._inputs, rises.reshape(-1), falls.reshape(-1))]


def total_noise(terms: Sequence[NoiseTerm], logarithms: Array) -> float:
    factors = np.exp(logarithms)
    return sum(term(factors)[0] for term in terms)


def least_noise(terms: Sequence[NoiseTerm], start: Array, highest: Array, rounds: int = _ROUNDS) -> Array:
    """The logarithms of the best factors. Only labels with a bound above their start, or their opposites, move.

    Each moves by the logarithm of the ratio of its two slopes, so that a narrow channel catches up in a few rounds.
    """
    moving = np.flatnonzero(highest > start)
    moving = np.union1d(moving, moving ^ 1)
    if not moving.size:
        return start
    place = np.full(len(start), len(moving))
    place[moving] = np.arange(len(moving))
    opposite, low, high = place[moving ^ 1], -highest[moving ^ 1], highest[moving]
    terms = [term for term in terms if place[term.labels].min() < len(moving)]
    now, move, factors = start[moving], np.zeros(len(moving)), np.exp(start)
    best, least = now, np.inf
    for _ in range(rounds if terms else 0):
        factors[moving] = np.exp(now)
        found = [term(factors) for term in terms]
        if (noise := sum(one for one, _ in found)) < least:
            best, least = now, noise
        labels, *slopes = (np.concatenate(part) for part in zip(*(one for _, some in found for one in some)))
        rises, falls = (np.bincount(place[labels], one, len(moving) + 1)[:-1] for one in slopes)
        ratios = np.log(falls + rises[opposite] + _TINY) - np.log(rises + falls[opposite] + _TINY)
        move = np.clip(_MOMENTUM * move + ratios / (2 * _POWER), -_LONGEST_MOVE, _LONGEST_MOVE)
        now = np.clip(now + move, low, high)
    result = start.copy()
    result[moving] = best
    return result
