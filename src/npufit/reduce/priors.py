"""How likely each operator is to be needed, before any call has been made."""

from collections import Counter
from collections.abc import Collection

from npufit.reduce.parts import Parts

# Three calls are never the search's: the whole model, the result, and the result again. Of a budget of 8 that leaves
# five halvings, which tell 32 places apart. Of a budget of 12 it leaves nine, and 512 places.
_PLACES_FOR_RARE, _PLACES_FOR_HEAVY = 32, 512
_USUAL_RARE, _MOST_RARE = 15, 23  # with the control's place, a half and three quarters of the 32
_LARGEST_HEAVY_SHARE = 0.875
_RARE = 5  # operators of one type in the model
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
    rarest, less_rare = ([number for number in group if number in types] for group in rare(parts))
    heavy = dict.fromkeys(less_rare, 1.0)
    heavy |= {number: 1.0 for number, name in types.items() if name in _HEAVY and number not in rarest}
    rest = {}
    for number in types.keys() - {*rarest, *heavy}:
        node = parts.operators[number]
        rest[number] = _LITERAL_SHARE if node.op == "Constant" else _FOLDED_SHARE if graph.is_constant(node) else 1.0
    rest = dict(sorted(rest.items(), key=lambda item: (-item[1], item[0])))
    # The first in line needs one call more, a control: every candidate that leads to it shows the fault.
    rare_weights = {number: 1.0 if index else 2.0 for index, number in enumerate(rarest)}
    rare_share = max(0.5, (len(rarest) + 1) / _PLACES_FOR_RARE)
    heavy_share = min(max(0.5, len(heavy) / _PLACES_FOR_HEAVY / (1 - rare_share)), _LARGEST_HEAVY_SHARE)
    kinds = [(dict.fromkeys(suspects, 1.0), 0.5), (rare_weights, rare_share), (heavy, heavy_share), (rest, 1.0)]
    chances: dict[int, float] = {}
    left = 1.0
    for weights, share in kinds:
        if total := sum(weights.values()):
            chances |= {number: left * share * weight / total for number, weight in weights.items()}
            left *= 1 - share
    return chances


def rare(parts: Parts) -> tuple[list[int], list[int]]:
    """The rarest operators and the next rarest.

    They hold one of every type, which is enough for a fault that any operator of the type has.
    """
    types = {number: parts.graph.op(node).type for number, node in enumerate(parts.operators)}
    counts, seen = Counter(types.values()), set()
    ranked = []
    for number, name in types.items():
        is_first = name not in seen
        seen.add(name)
        if name != "Constant" and (is_first or counts[name] <= _RARE):
            ranked.append((counts[name] > _RARE, not is_first, counts[name], number))
    rare_count = sum(not is_common for is_common, *_ in ranked)
    numbers, size = [number for *_, number in sorted(ranked)], min(max(rare_count, _USUAL_RARE), _MOST_RARE)
    return numbers[:size], numbers[size:]
