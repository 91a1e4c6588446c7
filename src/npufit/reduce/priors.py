"""How likely each operator is to be needed, before any call has been made."""

from collections import Counter
from collections.abc import Collection

from npufit.reduce.parts import Parts

# Six halvings tell 64 places apart. Rare operators take at least half of them, and more in a model that has many.
_PLACES, _USUAL_RARE, _MOST_RARE = 64, 31, 47
_VERY_RARE, _RARE = 5, 8  # operators of one type in the model
_HEAVY = frozenset({"Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "MatMul"})
# A toolchain folds constants away, so they are seldom at fault, and a plain Constant node hardly ever.
_FOLDED_SHARE, _LITERAL_SHARE = 0.7, 0.01


def prior(parts: Parts, suspects: Collection[int] = ()) -> dict[int, float]:
    """Each operator's chance, the likeliest kind first.

    Suspects, rare operators, the layers with weights and the rest each get about half of what the kinds before them
    left. So one call tells each kind from all later ones, and within a kind every call halves.
    """
    graph = parts.graph
    types = {number: graph.op(node).type for number, node in enumerate(parts.operators) if number not in suspects}
    rarest = [number for number in rare(parts) if number in types]
    heavy = [number for number, name in types.items() if name in _HEAVY and number not in rarest]
    rest = {}
    for number in types.keys() - {*rarest, *heavy}:
        node = parts.operators[number]
        rest[number] = _LITERAL_SHARE if node.op == "Constant" else _FOLDED_SHARE if graph.is_constant(node) else 1.0
    rest = dict(sorted(rest.items(), key=lambda item: (-item[1], item[0])))
    # The first in line needs one call more, a control: every candidate that leads to it shows the fault.
    rare_weights = {number: 1.0 if index else 2.0 for index, number in enumerate(rarest)}
    kinds = [
        (dict.fromkeys(suspects, 1.0), 0.5),
        (rare_weights, max(0.5, (len(rarest) + 1) / _PLACES)),
        (dict.fromkeys(heavy, 1.0), 0.5),
        (rest, 1.0),
    ]
    chances: dict[int, float] = {}
    left = 1.0
    for weights, share in kinds:
        if total := sum(weights.values()):
            chances |= {number: left * share * weight / total for number, weight in weights.items()}
            left *= 1 - share
    return chances


def rare(parts: Parts) -> list[int]:
    """The rarest operators, and one of every type, which is enough for a fault that any operator of the type has."""
    types = {number: parts.graph.op(node).type for number, node in enumerate(parts.operators)}
    counts, seen = Counter(types.values()), set()
    ranked = []
    for number, name in types.items():
        is_first = name not in seen
        seen.add(name)
        if name != "Constant" and (is_first or counts[name] <= _RARE):
            ranked.append((counts[name] > _VERY_RARE, not is_first, counts[name], number))
    very_rare = sum(not is_common for is_common, *_ in ranked)
    return [number for *_, number in sorted(ranked)[: min(max(very_rare, _USUAL_RARE), _MOST_RARE)]]
