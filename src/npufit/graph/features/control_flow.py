"""Features of If, Loop and Scan, and of the operators in their bodies."""

from typing import cast

from npufit.graph.bodies import HOLDER, is_decided
from npufit.graph.features.registry import op_feature
from npufit.graph.node import bodies, defined_in
from npufit.graph.operators import Op


@op_feature()
def inside(op: Op) -> str | None:
    """The operator whose body holds it: If, Loop or Scan. An If that is `decided` does not count."""
    return cast(str | None, op.graph.memo.get(HOLDER))


@op_feature("If")
def decided(op: Op) -> bool:
    """Whether folding constants settles its branch before the model runs."""
    return is_decided(op.graph, op.node)


@op_feature("If")
def branches_share_names(op: Op) -> bool:
    """Whether both branches make a tensor of the same name."""
    first, second = (set(defined_in(body, nested=False)) for body in bodies(op.node.proto))
    return not first.isdisjoint(second)
