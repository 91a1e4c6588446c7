"""The changes to ONNX's operators that their schemas do not show, and that the node alone reveals.

Every version step up to `NEWEST_KNOWN_OPSET` was read in ONNX's definitions. One that is named neither here nor in
`rewrites/cleanup/opsets.py` only adds types, adds a setting whose default keeps the old meaning, or turns an
attribute into an input.
"""

import onnx

NEWEST_KNOWN_OPSET = 29

# At these opsets the operator computes something else, whatever its settings.
REDEFINED = {
    "Attention": (24, 25),  # how the mask is aligned and padded
    "DFT": (20,),  # the default axis, and the ranks that it takes
    "GroupNormalization": (21,),  # a scale for each channel, no longer for each group
    "HammingWindow": (29,),  # 0.54 in place of 25/46
    "LinearAttention": (29,),  # how the heads are grouped
    "MeanVarianceNormalization": (29,),  # a variance that does not cancel
    "OneHot": (11,),  # a negative index counts from the end, where it selected nothing
    "Scan": (9,),  # no batch axis
}
# Values of an attribute that only some opsets have: the first such opset, and the first after them.
_VALUES: dict[tuple[str, bytes], tuple[int, int | None]] = {
    ("Pad", b"wrap"): (19, None),
    ("Resize", b"half_pixel_symmetric"): (19, None),
    ("Resize", b"tf_half_pixel_for_nn"): (11, 13),
    **{
        (op, reduction): (since, None)
        for op in ("ScatterElements", "ScatterND")
        for reduction, since in ((b"max", 18), (b"min", 18), (b"mean", 29))
    },
}


def defined_since(op: str, domain: str, opset: int) -> int | None:
    """The opset in which an operator got the definition that it has in `opset`. None when it has none there."""
    return onnx.defs.get_schema(op, opset, domain).since_version if onnx.defs.has(op, opset, domain) else None


def crosses(step: int, old: int, new: int) -> bool:
    """Whether a move between two opsets, up or down, passes the definition that begins at `step`."""
    return min(old, new) < step <= max(old, new)


def change_of_meaning(node: onnx.NodeProto, old: int, new: int) -> str | None:
    """Why a standard node of opset `old` may compute something else at opset `new`. None when it does not."""
    op, high = node.op_type, max(old, new)
    if (step := defined_since(op, "", high) or 0) > max(NEWEST_KNOWN_OPSET, min(old, new)):
        return f"npufit does not know how {op} changed at opset {step}"
    if any(crosses(step, old, new) for step in REDEFINED.get(op, ())):
        return f"{op} means something else at opset {new}"
    for attribute in node.attribute:
        since, before = _VALUES.get((op, attribute.s), (0, None))
        if new < since or (before and new >= before):
            return f"{op} has no {attribute.name} {attribute.s.decode()!r} at opset {new}"
    return None
