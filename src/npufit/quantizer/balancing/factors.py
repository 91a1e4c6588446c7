"""Fits the factors of a graph's channels, and chooses where they are worth an extra operator."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from npufit.graph import Array, Graph
from npufit.numerics.reference import Feeds
from npufit.quantization.scheme import QuantScheme
from npufit.quantizer.balancing.channel_noise import ChannelNoise
from npufit.quantizer.balancing.equalizing import NoiseTerm, least_noise, total_noise
from npufit.quantizer.balancing.scaling import ExtraOp, ScaleLabels

_OCTAVE = math.log(2)
_LARGEST = 10 * _OCTAVE  # of a factor's logarithm
_WORTH_A_CHANGE = 0.03  # of the predicted noise
_WORTH_AN_OPERATOR = 0.02
_WORTH_ANY_OPERATORS = 0.2
_TRIAL_ROUNDS = 12
_MOST_TOGETHER = 8  # extra operators that free a label only together


class ChannelFactors:
    """With `clips_are_ranges`, a quantiser follows whose ranges end at or below the bound of each Clip.

    A factor of 1 or more then needs no Min after a Relu6: the range cuts off whatever the Min would.
    """

    def __init__(
        self,
        graph: Graph,
        held: Collection[str],
        scheme: QuantScheme,
        samples: Sequence[Feeds],
        *,
        clips_are_ranges: bool,
    ) -> None:
        self.labels = labels = ScaleLabels(graph, {node for node in graph.nodes if node.name in held}, may_add=True)
        every = np.arange(labels.count)
        self._highest = np.where((labels.resolved(every) == every) & (every > 1), _LARGEST, 0.0)
        self._terms: list[NoiseTerm] = []
        self._needs: dict[ExtraOp, Array] = {}  # the labels that each one frees
        self._rooms: dict[ExtraOp, tuple[Array, Array]] = {}  # labels, and the factors that they can have without it
        if not self._highest.any():
            return
        noise = ChannelNoise(labels, scheme, samples)
        self._terms = noise.terms()
        for extra in labels.extras:
            if (own := np.setdiff1d(labels.resolved(extra.labels), [0])).size:
                self._needs[extra] = np.union1d(own, own ^ 1)
            if own.size and extra.kind == "clip" and clips_are_ranges:
                self._rooms[extra] = noise.room_below(extra.op)

    def choices(self, *, powers_of_two: bool) -> Iterator[tuple[Array, list[ExtraOp]]]:
        """Factors that pay, each with the Clips that stay as they are: with ever fewer extra operators."""
        none = np.zeros(self.labels.count)
        before = total_noise(self._terms, none)
        if not 0 < before < np.inf:
            return
        start = least_noise(self._terms, none, self._bounds(()))
        bundles = self._paying_extras(start)
        while True:
            chosen = [extra for bundle in bundles for extra in bundle]
            found = least_noise(self._terms, start, self._bounds(chosen)) if chosen else start
            if powers_of_two:
                highest = np.floor(self._bounds(chosen) / _OCTAVE + 1e-9)
                found = np.clip(np.rint(found / _OCTAVE), -highest[np.arange(len(found)) ^ 1], highest) * _OCTAVE
            after = total_noise(self._terms, found)
            is_worth_extras = not chosen or after < (1 - _WORTH_ANY_OPERATORS) * total_noise(self._terms, start)
            if after < (1 - _WORTH_A_CHANGE) * before and is_worth_extras:
                yield np.exp(found).astype(np.float32), [extra for extra in self._rooms if extra not in chosen]
            if not bundles:
                return
            bundles = bundles[: len(bundles) * 2 // 3]

    def _bounds(self, chosen: Collection[ExtraOp]) -> Array:
        highest = self._highest.copy()
        for extra, own in self._needs.items():
            if extra in chosen:
                continue
            if extra in self._rooms:
                labels, rooms = self._rooms[extra]
                np.minimum.at(highest, labels, np.log(rooms))
                highest[labels ^ 1] = 0
            else:
                highest[own] = 0
        return highest

    def _paying_extras(self, start: Array) -> list[list[ExtraOp]]:
        """Sets of extra operators that pay, the best for their size first. Each is tried with all else at `start`."""
        sharing: dict[int, list[ExtraOp]] = {}
        for extra, own in self._needs.items():
            for label in own.tolist():
                sharing.setdefault(label, []).append(extra)
        freed: dict[tuple[ExtraOp, ...], list[int]] = {}
        for label, extras in sharing.items():
            freed.setdefault(tuple(extras), []).append(label)
        terms_of: dict[int, set[int]] = {}
        for index, term in enumerate(self._terms):
            for label in sharing.keys() & set(term.labels.tolist()):
                terms_of.setdefault(label, set()).add(index)
        gains: dict[tuple[ExtraOp, ...], float] = {}
        for bundle, labels in freed.items():
            terms = [self._terms[index] for index in sorted(set().union(*(terms_of.get(one, ()) for one in labels)))]
            highest = np.full(len(start), -np.inf)
            highest[labels] = self._highest[labels]
            if len(bundle) <= _MOST_TOGETHER:
                trial = least_noise(terms, start, highest, _TRIAL_ROUNDS)
                gains[bundle] = total_noise(terms, start) - total_noise(terms, trial)
        noise, chosen = total_noise(self._terms, start), []
        left = max(noise - sum(gains.values()), noise / 4)  # against what remains, smaller gains count too
        for bundle in sorted(gains, key=lambda one: -gains[one] / sum(extra.size for extra in one)):
            chosen += [list(bundle)] if gains[bundle] > _WORTH_AN_OPERATOR * len(bundle) * left else []
        return chosen
