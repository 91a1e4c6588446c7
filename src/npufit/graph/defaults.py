"""Constants that are only defaults: a caller may override a weight that the file also lists as an input."""

from npufit.graph.cutting import ancestors
from npufit.graph.structure import Graph


def is_overridable(graph: Graph, name: str) -> bool:
    """Whether a constant is, or is computed from, such a weight."""
    if name not in graph.constants or not graph.source.overridable_weights:
        return False
    if "overridable" not in graph.memo:
        graph.memo["overridable"] = frozenset(graph.source.overridable_weights)
    shapes = (node.inputs[0] for node in ancestors(graph, [name]) if node.op in ("Shape", "Size"))
    nodes = ancestors(graph, [name], stop_at=shapes)
    read = (one for node in nodes if node.op not in ("Shape", "Size") for one in node.reads)
    return not graph.memo["overridable"].isdisjoint((name, *read))
