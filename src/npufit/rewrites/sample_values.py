"""The values of a changing graph's tensors on the user's samples."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Array, Graph, Node, cut
from npufit.graph.cutting import ancestors
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Feeds, Reference
from npufit.rewrites.reasons import Declined

MAX_SAMPLES, _FEW_SAMPLES = 32, 2
_MAX_KEPT_BYTES = 2**29


class SampleValues:
    """Keeps what later operators will need, so that a walk through the model runs each part of it once."""

    def __init__(self, samples: Sequence[Feeds], most: int = MAX_SAMPLES) -> None:
        spread = np.linspace(0, len(samples) - 1, min(len(samples), most)).round().astype(int)
        self._samples = [samples[index] for index in spread]
        # By producer as well as by name, since two attempts at a cure can give one name to different tensors.
        self._kept: OrderedDict[tuple[Node, str], list[Array]] = OrderedDict()
        self._kept_bytes = 0

    @cached_property
    def few(self) -> "SampleValues":
        return SampleValues(self._samples, _FEW_SAMPLES)

    def values(self, graph: Graph, names: Iterable[str]) -> list[Feeds]:
        """Of run-time tensors, for each sample. Raises Declined when they cannot be computed."""
        names = list(names)
        kept = (name for producer, name in self._kept if graph.producers.get(name) is producer)
        if nodes := set(ancestors(graph, names, [*graph.constants, *kept])):
            leaving = cut(graph, nodes).outputs
            computed = [name for name in names if graph.producers.get(name) in nodes]
            self._compute(graph, cut(graph, nodes, list(dict.fromkeys([*computed, *leaving]))))
        found = self._feeds(graph, names)
        while self._kept_bytes > _MAX_KEPT_BYTES:
            self._kept_bytes -= _size(self._kept.popitem(last=False)[1])
        return found

    def _compute(self, graph: Graph, part: Graph) -> None:
        try:
            results = list(map(Reference(part), self._feeds(graph, part.inputs)))
        except (RunError, InputError) as error:
            raise Declined(f"the sample data does not run up to it ({first_line(error, 160)})") from error
        for name in part.outputs:
            key = graph.producers[name], name
            if key not in self._kept:
                self._kept[key] = [result[name] for result in results]
                self._kept_bytes += _size(self._kept[key])

    def _feeds(self, graph: Graph, names: Iterable[str]) -> list[Feeds]:
        columns = {}
        for name in names:
            if name in graph.inputs:
                columns[name] = [sample[name] for sample in self._samples]
            else:
                self._kept.move_to_end((graph.producers[name], name))
                columns[name] = self._kept[graph.producers[name], name]
        return [{name: column[index] for name, column in columns.items()} for index in range(len(self._samples))]


def _size(arrays: list[Array]) -> int:
    return sum(getattr(array, "nbytes", 0) for array in arrays)
