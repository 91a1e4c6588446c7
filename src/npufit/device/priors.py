"""How likely each operator is to be needed, before any call has been made."""

from collections import Counter
from collections.abc import Collection

from npufit.device.parts import Parts
from npufit.graph.op_types import WEIGHTED

RARE = 5  # operators of one type in the model
# A toolchain folds constants away, so they are seldom at fault, and a plain Constant node hardly ever.
_FOLDED_SHARE, _LITERAL_SHARE = 0.7, 0.01


def prior(parts: Parts, suspects: Collection[int] = ()) -> dict[int, float]:
    """Each operator's chance, the likeliest kind first.

    Suspects, rare operators, the layers with weights and the rest each get half of what the kinds before them left.
    So one call tells each kind from all later ones, and within a kind every call halves. The first operator of a
    common type counts as rare, since it is enough for a fault that any operator of the type has.
    """
    graph = parts.graph
    types = {number: graph.op(node).type for number, node in enumerate(parts.operators)}
    counts, firsts = Counter(types.values()), {name: number for number, name in reversed(types.items())}
    rare, heavy, rest = dict[int, float](), dict[int, float](), dict[int, float]()
    for number, name in types.items():
        if number in suspects:
            continue
        if name == "Constant":
            rest[number] = _LITERAL_SHARE
        elif counts[name] <= RARE or firsts[name] == number:
            rare[number] = 1.0
        elif name in WEIGHTED:
            heavy[number] = 1.0
        else:
            rest[number] = _FOLDED_SHARE if graph.is_constant(parts.operators[number]) else 1.0
    rare = dict(sorted(rare.items(), key=lambda item: counts[types[item[0]]]))
    rest = dict(sorted(rest.items(), key=lambda item: -item[1]))
    kinds = [kind for kind in (dict.fromkeys(suspects, 1.0), rare, heavy, rest) if kind]
    chances: dict[int, float] = {}
    for index, kind in enumerate(kinds, 1):
        share = 0.5 ** min(index, len(kinds) - 1) / sum(kind.values())
        chances |= {number: share * weight for number, weight in kind.items()}
    return chances
