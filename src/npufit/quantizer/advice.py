"""What would help a model that misses its aim. Each step is run as the user would run it, and only then offered."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from msgspec import Struct

from npufit.errors import InputError
from npufit.graph import Graph

_MOST_KEPT = 8  # nodes that a command line can name
_WORTH_SAYING_DB = 1.0


class TriedStep(Struct, kw_only=True):
    step: Literal["allow-16-bits", "keep-float"]
    nodes: list[str] = []  # to keep in float, besides those that are
    snr_db: float | None = None  # of the worst output that it gave; None without any error
    lost_outputs: int = 0
    is_simulated: bool = False
    reaches_aim: bool = False
    helps: bool = False
    mac_share: float = 0.0  # at 16 bits
    on_cpu: int = 0  # operators, as predicted
    partitions: int = 1


@dataclass(frozen=True)
class Shortfall:
    snr_db: float
    lost_outputs: int
    min_snr: float
    noise_shares: Mapping[str, float]  # by the names of the user's nodes, largest first
    could_widen: bool  # only --precision int8 forbade it


def try_steps(
    graph: Graph, shortfall: Shortfall, kept: Collection[str], attempt: Callable[[TriedStep], TriedStep]
) -> list[TriedStep]:
    """`attempt` quantises again with the step, and fills in its figures. It stops at a step that reaches the aim."""
    tried: list[TriedStep] = []
    for proposed in _steps(graph, shortfall, kept):
        try:
            step = attempt(proposed)
        except InputError:  # nothing would be left to quantise
            continue
        quality = -step.lost_outputs, math.inf if step.snr_db is None else step.snr_db
        step.helps = step.reaches_aim or quality > (-shortfall.lost_outputs, shortfall.snr_db + _WORTH_SAYING_DB)
        tried.append(step)
        if step.reaches_aim:
            break
    return tried


def _steps(graph: Graph, shortfall: Shortfall, kept: Collection[str]) -> Iterator[TriedStep]:
    if shortfall.could_widen:
        yield TriedStep(step="allow-16-bits")
    # Twice the noise that the aim asks to remove, since the model of it is rough.
    allowed, left, nodes = 10 ** (min(0.0, shortfall.snr_db - shortfall.min_snr) / 10) / 2, 1.0, []
    known = (pair for pair in shortfall.noise_shares.items() if graph.node(pair[0]) and pair[0] not in kept)
    for name, share in islice(known, _MOST_KEPT):
        if left > allowed and share > left / 50:
            nodes.append(name)
            left -= share
    if left < 10 ** (-_WORTH_SAYING_DB / 10):
        yield TriedStep(step="keep-float", nodes=nodes)
