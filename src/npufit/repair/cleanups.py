"""Chooses clean-ups of the whole model for a toolchain that fails on it, with no knowledge of that toolchain."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from npufit.device.fault import Fault
from npufit.device.piece import Piece
from npufit.device.session import Session, control_model
from npufit.graph import Graph
from npufit.graph.versions import defined_since
from npufit.repair.hints import ending_signal, named_versions
from npufit.rewrites.cleanup import drop_no_ops
from npufit.rewrites.cleanup.opsets import OLDEST_USEFUL_OPSET
from npufit.rewrites.cleanup.plain_forms import (
    at_opset,
    with_plain_names,
    with_standard_operators,
    with_stated_defaults,
)
from npufit.rewrites.reasons import Declined
from npufit.toolchain.interface import Outcome

CleanupStep = Callable[[Graph], tuple[Graph, list[str]]]
Cleanup = Sequence[CleanupStep]

_NEWEST_COMMON = 17  # the last before the axes of reductions became inputs
_MOST_COMMON = 13  # the first with scales per channel
_LADDER = (19, _NEWEST_COMMON, _MOST_COMMON, OLDEST_USEFUL_OPSET)


@dataclass(frozen=True)
class CleanedFault:
    """A failure of the whole model that clean-ups have ended."""

    message: str
    cleanups: list[str]  # in words


def cleaned(graph: Graph, cleanup: Cleanup) -> tuple[Graph, list[str]]:
    """The graph after each step that applies, and what was done."""
    done = []
    for step in cleanup:
        with suppress(Declined):
            graph, words = step(graph)
            done += words
    return graph, done


def plainer_controls(graph: Graph, avoided: Collection[str], name: str = "") -> dict[Piece, Cleanup]:
    """A plain operator in the model's own opset, file format and that node's name, and then in ever plainer forms."""
    own = control_model(avoided, graph.opset)
    nodes = [replace(node, name=name or node.name) for node in own.graph.nodes]
    header = type(graph.source.header)(ir_version=graph.source.header.ir_version)
    own = Piece(own.graph.copy(nodes=nodes, source=replace(own.graph.source, header=header)), own.feeds)
    versions = [partial(at_opset, opset=opset) for opset in (graph.opset, *_other_opsets(graph))]
    forms: list[Cleanup] = [*([one] for one in versions), [with_plain_names]]
    forms.append([partial(at_opset, opset=_MOST_COMMON), with_plain_names])
    controls: dict[str, tuple[Piece, Cleanup]] = {}
    for cleanup in ([], *forms):
        control = cleaned(own.graph, cleanup)[0]
        key = f"{control.opset} {control.source.header.ir_version} {control.nodes[0].name}"
        controls.setdefault(key, (Piece(control, own.feeds), cleanup))
    return dict(controls.values())


def _other_opsets(graph: Graph) -> list[int]:
    return [opset for opset in _LADDER if opset < graph.opset] or [_MOST_COMMON]


class CleanupChooser:
    """Each method yields clean-ups that are worth a build of the whole model, the likeliest first."""

    def __init__(self, session: Session, keep: Collection[str]) -> None:
        self._session, self._keep = session, keep

    def before_search(self, graph: Graph, outcome: Outcome) -> Iterator[Cleanup]:
        """Another opset if the message speaks of that, and standard operators in the place of ONNX Runtime's own."""
        if (numbers := named_versions(outcome)) is not None:
            named = {one for one in numbers if one >= OLDEST_USEFUL_OPSET and one != graph.opset}
            near = sorted(named, key=lambda one: (one > graph.opset, abs(one - graph.opset)))[:2]
            own = [] if near else [graph.opset]  # then the file format may be meant
            for opset in dict.fromkeys((*near, *own, *_other_opsets(graph))):
                yield [partial(at_opset, opset=opset)]
        yield [partial(with_standard_operators, keep=self._keep)]

    def for_culprit(self, graph: Graph, fault: Fault) -> Iterator[Cleanup]:
        """An older opset and stated defaults, if with them the importer takes an operator that it has refused."""
        shown = fault.reproduction
        if shown is None or len(fault.site) != 1 or fault.kind == "hang" or ending_signal(shown.outcome):
            return
        types = {op.type for op in shown.piece.graph.ops()}
        cleanup: list[CleanupStep] = [partial(with_stated_defaults, keep=self._keep, types=types)]
        if any(0 < (defined_since(name, "", _NEWEST_COMMON) or 0) < _since(name, graph) for name in types):
            cleanup.insert(0, partial(at_opset, opset=_NEWEST_COMMON))
        plain, done = cleaned(shown.piece.graph, cleanup)
        piece = Piece(plain, shown.piece.feeds)
        if done and self._session.try_piece(piece, "the culprit in a plainer form").status == "ok":
            yield cleanup

    def last_resorts(self, graph: Graph) -> Iterator[Cleanup]:
        """All that leave the names alone, at an older opset. Then, at the next one, all."""
        first, *others = _other_opsets(graph)[graph.opset > _LADDER[0] :]
        steps: list[CleanupStep] = [partial(step, keep=self._keep) for step in (drop_no_ops, with_stated_defaults)]
        yield [partial(at_opset, opset=first), *steps]
        yield [partial(at_opset, opset=next(iter(others), first)), *steps, partial(with_plain_names, keep=self._keep)]


def _since(op_type: str, graph: Graph) -> int:
    return defined_since(op_type, "", graph.opset) or 0
