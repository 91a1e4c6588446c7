"""Forms of a whole graph that ask less of an importer. Each declines when it would change nothing."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import count
from typing import Any

from npufit.graph import Graph, Op, UnknownError
from npufit.graph.node import all_nodes, attribute_value
from npufit.graph.rename import by_table, renamed_graph
from npufit.graph.runtime import ir_version_for
from npufit.graph.shapes import schema_of
from npufit.rewrites.cleanup.opsets import DEEPEST_EXPANSION, convert_opset, expand, with_ir_version
from npufit.rewrites.registry import require

_LONGEST_NAME = 60
_PLAIN_NAME = re.compile(rf"[A-Za-z]\w{{0,{_LONGEST_NAME + 8}}}", re.ASCII)  # with room for a serial number
_WINDOW = ("kernel_shape", "strides", "dilations")


def at_opset(graph: Graph, opset: int) -> tuple[Graph, list[str]]:
    """At that opset, in the oldest file format that has it, and importing no domain that it does not use."""
    converted = convert_opset(graph, opset)
    done = [f"moved from opset {graph.opset} to {opset}"] if opset != graph.opset else []
    moved, lowered = with_ir_version(converted, ir_version_for(opset))
    used = {"", *(node.domain for node in all_nodes(one.to_proto() for one in moved.nodes))}
    if (unused := sorted(moved.opsets.keys() - used)) and not moved.source.header.functions:
        moved = moved.copy(opsets={domain: version for domain, version in moved.opsets.items() if domain in used})
        lowered.append(f"dropped the unused import of {', '.join(unused)}")
    require(done or lowered, "it has that form already")
    return moved, done + lowered


def with_standard_operators(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """Without the operators that only ONNX Runtime knows, as far as they have a standard form."""
    graph, replaced = graph.copy(), []
    for node in list(graph.nodes):
        is_foreign = node.domain or schema_of(node.op, "", graph.opset) is None
        may_change = node in graph.positions and node.name not in keep
        if is_foreign and may_change and expand(graph.op(node), graph.opset, DEEPEST_EXPANSION):
            replaced.append(node.op)
    require(replaced, "it has no such operator")
    used = {"", *(node.domain for node in all_nodes(one.to_proto() for one in graph.nodes))}
    opsets = {domain: version for domain, version in graph.opsets.items() if domain in used}
    graph = graph if graph.source.header.functions else graph.copy(opsets=opsets)
    return graph, [f"replaced {', '.join(sorted(set(replaced)))} by standard operators"]


def with_stated_defaults(
    graph: Graph, keep: Collection[str] = (), types: Collection[str] | None = None
) -> tuple[Graph, list[str]]:
    """With every attribute stated, on operators of those types or of all."""
    ops = (op for op in graph.ops() if op.name not in keep and (types is None or op.type in types))
    changed = {op.node: op.node.with_attributes(unstated) for op in ops if (unstated := _unstated(op))}
    require(changed, "it states them all")
    names = ", ".join(sorted({node.op for node in changed}))
    return graph.copy(nodes=[changed.get(node, node) for node in graph.nodes]), [f"stated the defaults of {names}"]


def _unstated(op: Op) -> dict[str, Any]:
    node = op.node
    if node.domain or op.form or (schema := schema_of(node.op, "", op.graph.opset)) is None:
        return {}
    known = {
        key: attribute_value(one.default_value) for key, one in schema.attributes.items() if one.default_value.type
    }
    if "kernel_shape" in schema.attributes and "pads" in schema.attributes:
        is_implied = op.given.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in op.given
        try:
            keys = _WINDOW if is_implied else (*_WINDOW, "pads")
            known |= {key: list(op.attrs[key]) for key in keys if key in schema.attributes}
        except UnknownError:
            return {}
    return {key: value for key, value in known.items() if key not in node.attributes}


def with_plain_names(graph: Graph, keep: Collection[str] = ()) -> tuple[Graph, list[str]]:
    """With names that could be a C identifier, but for those of the inputs and outputs."""
    names = dict.fromkeys((*(node.name for node in graph.nodes), *graph.producers, *graph.weights))
    taken, table = {*names, *graph.inputs}, {}
    for name in names:
        if not (_PLAIN_NAME.fullmatch(name) or name in graph.output_set or name in graph.inputs or name in keep):
            stem = re.sub(r"[^A-Za-z0-9]+", "_", name)[-_LONGEST_NAME:].strip("_")
            stem = stem if stem[:1].isalpha() else f"n{stem}"
            table[name] = next(new for at in count() if (new := f"{stem}_{at}" if at else stem) not in taken)
            taken.add(table[name])
    require(table, "its names are plain")
    renamed = renamed_graph(graph, by_table(table))
    source = replace(renamed.source, disputed=frozenset(map(by_table(table), graph.source.disputed)))
    return renamed.copy(source=source), [f"gave {len(table):,} nodes and inner tensors plain names"]
