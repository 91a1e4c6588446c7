"""Finds a fault that exposing tensors hides or forbids, by running parts of the model that have one output each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from npufit.comparison.examination import LONGEST_FUSION, Examination, KnownPrecision, examine
from npufit.comparison.exposure import result_of
from npufit.comparison.result import Culprit
from npufit.device.session import Session
from npufit.errors import ToolchainError
from npufit.graph import Array, Graph, Op, TensorType, cut
from npufit.graph.cutting import ancestors
from npufit.numerics.reference import Feeds
from npufit.numerics.reference import run as run_reference


@dataclass
class Calls:
    """A share of a session's calls."""

    session: Session
    budget: int
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._last_call = self.session.calls + min(self.budget, self.session.left)

    @property
    def is_spent(self) -> bool:
        return self.session.calls >= self._last_call

    def try_samples(self, graph: Graph, samples: Sequence[Feeds], task: str) -> Iterator[Mapping[str, Array]]:
        """For a model of our making, which a toolchain that runs the user's may still choke on."""
        with suppress(ToolchainError):
            outcomes = () if self.is_spent else self.session.run(graph, samples, task)
            yield from (outcome.outputs for outcome in outcomes if outcome.status == "ok")

    def try_run(self, graph: Graph, feeds: Feeds, task: str) -> Mapping[str, Array] | None:
        return next(self.try_samples(graph, [feeds], task), None)


class Search:
    def __init__(self, graph: Graph, feeds: Feeds, device: Calls, precision: KnownPrecision) -> None:
        self._graph, self._feeds, self._device, self._precision = graph, feeds, device, precision
        self._tried: set[str] = set()

    def bisect(self, known: dict[str, Array], found: Examination, blind_calls: int) -> Examination:
        """Halve each wrong run by running the model up to its middle. `known` gains the tensors.

        `blind_calls` are spent on long runs that pass, since a long run's noise can cover a fault.
        """
        graph = self._graph
        while not self._device.is_spent:
            runs = [culprit.nodes for culprit in found.culprits]
            middle = next(filter(None, map(self._middle, runs)), None)
            if middle is None and not runs and blind_calls:
                blind_calls -= 1
                runs = [layer.nodes for layer in sorted(found.layers, key=lambda layer: -layer.local_error)]
                middle = next(filter(None, (self._middle(run) for run in runs if len(run) > 2)), None)
            if middle is None:
                break
            self._tried.add(middle)
            head = self._part(graph, [middle])
            if outputs := self._device.try_run(head, self._feeds, f"the model up to {graph.producers[middle].name}"):
                known[middle] = outputs[middle]
                found = examine(graph, self._feeds, known, self._precision)
        return found

    def fused_group(self, culprit: Culprit, *, is_whole: bool) -> Culprit:
        """The fewest neighbours that go wrong on their own. `is_whole` says that the culprit's run holds them all."""
        ops = self._ops(culprit.nodes)
        if len(ops) > 2 * LONGEST_FUSION or (is_whole and len(ops) == 1):
            return culprit
        best = culprit if is_whole else self._alone(ops, culprit.tensor)
        # Bisecting may have cut through the group, and left only its last nodes.
        earlier = self._ops([node.name for node in ancestors(self._graph, [culprit.tensor])])
        for length in dict.fromkeys(min(len(ops) + more, len(earlier)) for more in (2, 6, LONGEST_FUSION)):
            if best is None and length > len(ops):
                best = self._alone(earlier[-length:], culprit.tensor)
        if best is None:
            return culprit
        tensor = best.tensor
        best = self._trim(best, lambda ops, count: self._alone(ops[count:], tensor))
        if is_whole:
            best = self._trim(best, lambda ops, count: self._alone(ops[:-count]))
        return best

    def _trim(self, best: Culprit, without: Callable[[list[Op], int], Culprit | None]) -> Culprit:
        """Drop as many operators from one end as leaves the fault there. Most often that is none or one."""
        ops = self._ops(best.nodes)
        most_kept, least_lost = 0, len(ops)
        while least_lost - most_kept > 1 and not self._device.is_spent:
            count = most_kept + 1 if most_kept < 2 and len(ops) < 8 else (most_kept + least_lost) // 2
            if smaller := without(ops, count):
                best, most_kept = smaller, count
            else:
                least_lost = count
        return best

    def _alone(self, ops: Sequence[Op], tensor: str = "") -> Culprit | None:
        """Run `ops` as a model of their own, on the reference's values, for `tensor` or the last one's result."""
        tensor = tensor or next(iter(result_of(ops[-1])), "")
        if not tensor or self._device.is_spent:
            return None
        graph, chosen = self._graph, {node for op in ops for node in op.nodes}
        chosen.add(graph.producers[tensor])
        entries = {name for node in chosen for name in node.reads if graph.producers.get(name) not in chosen}
        entries -= graph.constants
        computed = sorted(entries - self._feeds.keys())
        values = self._feeds | (run_reference(graph, self._feeds, computed) if computed else {})
        types = {name: TensorType.of_array(values[name]) for name in entries}
        part = self._part(graph, [tensor], types)
        outputs = self._device.try_run(part, values, f"{ops[0].name} to {ops[-1].name} alone")
        found = examine(part, values, outputs, self._precision) if outputs else None
        return found.culprits[0] if found and found.culprits else None

    def _middle(self, run: list[str]) -> str | None:
        names = [name for op in self._ops(run)[:-1] for name in result_of(op)[:1] if name not in self._tried]
        return names[len(names) // 2] if names else None

    def _ops(self, names: list[str]) -> list[Op]:
        wanted = set(names)
        return [op for op in self._graph.ops() if op.name in wanted]

    @staticmethod
    def _part(graph: Graph, outputs: list[str], entries: Mapping[str, TensorType] | None = None) -> Graph:
        nodes = [node for node in ancestors(graph, outputs, entries or ()) if not graph.is_constant(node)]
        return cut(graph, nodes, outputs, entries)
