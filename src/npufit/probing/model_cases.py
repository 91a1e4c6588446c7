"""A user's model as cases: each distinct operator at its real shapes, alone and with what may be fused with it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from npufit.errors import InputError, first_line
from npufit.graph import Graph, Op, TensorType, cut
from npufit.graph.fingerprint import operator_key
from npufit.graph.op_types import BROADCASTING, WEIGHTED
from npufit.graph.operators import is_qdq_node
from npufit.graph.rename import by_table, renamed_graph
from npufit.graph.runtime import RunError
from npufit.numerics.reference import Feeds, is_random
from npufit.numerics.reference import run as run_reference
from npufit.numerics.runs import FOLDED
from npufit.probing.case import Case, prefix_for
from npufit.probing.result import CaseStatus, CaseVerdict

_LONGEST_CHAIN = 6
_MOST_HELD_VALUES = 2**28  # the inputs of all cases together
_WORST_LAST: tuple[CaseStatus, ...] = ("right", "unclear", "fallback", "wrong", "refused", "crash")
_POINTWISE = {*BROADCASTING, *FOLDED, "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Erf", "Neg", "Sqrt", "Exp"}


def model_cases(graph: Graph, samples: Sequence[Feeds], ops: Sequence[str] = ()) -> tuple[list[Case], list[str]]:
    """A case for each operator on each sample, and notes on what was left out."""
    wanted = {op.lower() for op in ops}
    chosen = [op for op in graph.ops() if not wanted or op.type.lower() in wanted]
    usable = dict.fromkeys(op for op in chosen if _can_stand_alone(op))
    groups: dict[Hashable, list[Op]] = {}
    for group in _groups(usable):
        groups.setdefault(tuple(map(operator_key, group)), group)  # those that differ only in weights are run once
    parts = [(group, _part(graph, group)) for group in sorted(groups.values(), key=len)]
    named = {" > ".join(op.name for op in group): part for group, part in parts if part.inputs and not is_random(part)}
    cases, notes = _cases_on(graph, named, samples[0], 0), []
    if not cases:
        raise InputError("The model has no operator to probe. Check --op, and pin dynamic inputs with --shape.")
    held = sum(array.size for case in cases for array in case.feeds.values())
    count = min(len(samples), max(1, _MOST_HELD_VALUES // held))
    cases += [case for index in range(1, count) for case in _cases_on(graph, named, samples[index], index)]
    if count < len(samples):
        notes.append(
            f"Only the first {count} of the {len(samples)} samples were run, since more would not fit in memory."
        )
    if skipped := [op.name for op in chosen if op not in usable]:
        notes.append(
            f"{len(skipped)} operators have bodies or shapes known only at run time, and were left out; "
            f"the first is {skipped[0]}."
        )
    return cases, notes


def on_worst_samples(cases: Sequence[Case], measured: Mapping[str, CaseVerdict]) -> list[Case]:
    """Keeps each operator's case on the sample that went worst, since no rule could tell its samples apart."""
    copies = defaultdict(list)
    for case in cases:
        copies[case.repeats or case.name].append(case)
    worst = []
    for some in copies.values():
        statuses = [measured[case.name].status for case in some]
        case = some[statuses.index(max(statuses, key=_WORST_LAST.index))]
        worst.append(replace(case, has_rare_data=True) if "right" in statuses and "wrong" in statuses else case)
    return worst


def _cases_on(graph: Graph, parts: Mapping[str, Graph], feeds: Feeds, sample: int) -> list[Case]:
    needed = [name for part in parts.values() for name in part.inputs if name not in feeds]
    try:
        values = feeds | (run_reference(graph, feeds, needed) if needed else {})
    except RunError as error:
        raise InputError(
            f"ONNX Runtime cannot run the model ({first_line(error)}). Check it and its inputs."
        ) from error
    cases = []
    for name, part in parts.items():
        own = {key: np.asarray(values[key]) for key in part.inputs}
        part = part.copy(inputs={key: TensorType.of_array(array) for key, array in own.items()})
        if all(array.size for array in own.values()):
            full_name, repeats = (f"{name}, on sample {sample + 1}", name) if sample else (name, "")
            cases.append(Case(*_renamed(part, own, prefix_for(full_name)), name=full_name, repeats=repeats))
    return [case for case in cases if case.ops]


def _can_stand_alone(op: Op) -> bool:
    types = [op.graph.type(name) for name in (*op.node.reads, *filter(None, op.node.outputs))]
    return not op.node.captures and all(
        known.shape is not None and known.dtype is not None and known.dtype.kind in "biuf" for known in types
    )


def _groups(ops: dict[Op, None]) -> Iterator[list[Op]]:
    """Each operator alone, with its only reader, and with the element-wise chain after it."""
    for op in ops:
        yield [op]
        after = op.only_consumer
        if after is None or after not in ops:
            continue
        if not {op.type, after.type} <= WEIGHTED:
            yield [op, after]
        chain = [op, after]
        while len(chain) < _LONGEST_CHAIN and chain[-1].type in _POINTWISE:
            after = chain[-1].only_consumer
            if after is None or after not in ops or after.type not in _POINTWISE:
                break
            chain.append(after)
        if len(chain) > 2:
            yield chain


def _part(graph: Graph, group: list[Op]) -> Graph:
    """The group as a model, with a Q before each DQ and a DQ after each Q, as the compiler meets them."""
    nodes = {node for op in group for node in op.nodes if not graph.is_constant(node)}
    for node in list(nodes):
        if node.op == "DequantizeLinear":
            before = graph.producers.get(node.inputs[0])
            nodes.update([before] if before and is_qdq_node(graph, before) else [])
    for tensor in group[-1].outputs:
        readers = graph.consumers(tensor.qdq_node.outputs[0]) if tensor.qdq_node else []
        nodes.update([reader for reader in readers if is_qdq_node(graph, reader)][:1])
    read = {name for node in nodes for name in node.reads}
    ordered = sorted(nodes, key=graph.positions.__getitem__)
    return cut(graph, nodes, [name for node in ordered for name in node.outputs if name and name not in read])


def _renamed(part: Graph, feeds: Feeds, prefix: str) -> tuple[Graph, Feeds]:
    names = {node.name: f"{prefix}n{index}" for index, node in enumerate(part.nodes)}
    names |= {old: f"{prefix}t{index}" for index, old in enumerate(part.types)}
    return renamed_graph(part, by_table(names)), {names[old]: array for old, array in feeds.items()}
