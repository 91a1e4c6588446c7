"""The arithmetic for one layer. Arrays are [group, output or column, column or place], as in `WeightedLayer`.

Each column's rounding error is made up for by the columns that are still to be rounded, as far as the data correlates
them (GPTQ: Frantar et al. 2022; in the form that needs no inverse, LDLQ: Chee et al. 2023).
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from npufit.graph import Array

_WIDEST_BLOCK = 1152  # columns that make up for each other; time grows with its square
_COLUMNS_AT_ONCE = 64
_RIDGES = (1.0, 0.1, 0.01, 0.001)  # of a refit, as shares of each column's power
_DAMPING, _DAMPING_OF_CHANCE, _SHARE_OF_MEAN = 0.01, 0.1, 1.0


@dataclass(frozen=True)
class Levels:
    """The values that weights can take: whole multiples of a step, from `lowest` to `highest` of them."""

    steps: Array  # [group, output]
    lowest: int
    highest: int

    def nearest(self, matrix: Array) -> Array:
        steps = self.steps[..., None]
        return np.asarray(np.clip(np.rint(matrix / steps), self.lowest, self.highest) * steps)


class Correlations:
    """Of a layer's operands, in blocks of columns, so that time and memory grow only in proportion to the width."""

    def __init__(self, operands: Array, noise: float) -> None:
        """`noise` is the variance that quantising gives each operand, and so the least that one can have."""
        self._operands, (_, columns, places) = operands, operands.shape
        edges = np.linspace(0, columns, math.ceil(columns / _WIDEST_BLOCK) + 1).astype(int)
        self._blocks = [slice(start, end) for start, end in pairwise(edges)]
        self._products = [operands[:, block] @ operands[:, block].swapaxes(1, 2) for block in self._blocks]
        self.powers = np.concatenate([one.diagonal(0, 1, 2) for one in self._products], 1)
        # A column that the samples hardly use may be used by others, and must not collect the errors of the rest.
        self._priors = self.powers + _SHARE_OF_MEAN * self.powers.mean(1, keepdims=True) + max(noise * places, 1e-20)

    def refit(self, errors: Array, other_operands: Array, other_errors: Array) -> Array | None:
        """The change of the matrix that removes most of `errors`, as places that did not fit it judge. None if none."""
        best, least = None, float(np.square(other_errors).sum())
        for ridge in _RIDGES:
            left, changes = errors, []
            for index, block in enumerate(self._blocks):
                pull = self._operands[:, block] @ left.swapaxes(1, 2)
                changes.append(np.linalg.solve(self._damped(index, ridge), pull).swapaxes(1, 2))
                left = left - changes[-1] @ self._operands[:, block] if block != self._blocks[-1] else left
            change = np.concatenate(changes, 2)
            if not (error := float(np.square(other_errors - change @ other_operands).sum())) < least:
                break
            best, least = change, error
        return best

    def rounded(self, matrix: Array, levels: Levels) -> Array:
        """The multiples of the steps."""
        multiples = matrix / levels.steps[..., None]
        for index, block in enumerate(self._blocks):
            # With few places for each column, much of their correlation is chance.
            columns_a_place = (block.stop - block.start) / self._operands.shape[2]
            products = self._damped(index, _DAMPING + _DAMPING_OF_CHANCE * columns_a_place)
            order = np.argsort(-self.powers[:, block].sum(0), kind="stable")  # the strongest get most help
            factor = np.linalg.cholesky(products[:, order[::-1]][:, :, order[::-1]])[:, ::-1, ::-1]
            feedback = (factor / factor.diagonal(0, 1, 2)[:, None]).swapaxes(1, 2)
            wanted = multiples[:, :, block.start + order].swapaxes(1, 2)
            multiples[:, :, block.start + order] = _round_in_turn(wanted, feedback, levels).swapaxes(1, 2)
        return multiples

    def _damped(self, index: int, share: float) -> Array:
        products = self._products[index].copy()
        diagonal = np.arange(products.shape[1])
        products[:, diagonal, diagonal] += share * self._priors[:, self._blocks[index]]
        return products


def _round_in_turn(wanted: Array, feedback: Array, levels: Levels) -> Array:
    """Rounds wanted[:, k] + feedback[:, k, :k] @ errors[:, :k], for each k."""
    wanted, feedback = np.ascontiguousarray(wanted), np.ascontiguousarray(feedback)
    errors, rounded = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, wanted.shape[1], _COLUMNS_AT_ONCE):
        run = slice(start, start + _COLUMNS_AT_ONCE)
        aims = wanted[:, run] + feedback[:, run, :start] @ errors[:, :start]
        for k in range(start, start + aims.shape[1]):
            aim = aims[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            rounded[:, k] = np.minimum(np.maximum(np.rint(aim), levels.lowest), levels.highest)
            errors[:, k] = wanted[:, k] - rounded[:, k]
    return rounded
