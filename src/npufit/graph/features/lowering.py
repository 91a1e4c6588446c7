"""Features that decide how a runtime folds, fuses and lowers an operator."""

from npufit.graph.structure import Graph


def overridable_weights(graph: Graph) -> tuple[str, ...]:
    """From IR 4 on, a weight that is also listed as an input is only that input's default."""
    return graph.source.listed_weights if graph.source.header.ir_version >= 4 else ()
