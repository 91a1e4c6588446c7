"""The order of the cases: what real models hold comes first, and breadth before depth.

A run may be cut short at any time. Odd settings also break most builds, and each broken build costs several calls.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from npufit.probing.case import Case
from npufit.probing.families import FAMILIES, Sizes

# Of nearly every vision or attention model, and of many.
_CORE_NAMES = (
    "Add AveragePool BatchNormalization Clip Concat Conv Div Flatten Gather Gemm GlobalAveragePool HardSigmoid "
    "LayerNormalization MatMul MaxPool Mul ReduceMean Relu Reshape Resize Sigmoid Slice Softmax Split Squeeze Sub "
    "Transpose Unsqueeze"
)
_COMMON_NAMES = (
    "Abs ArgMax Cast ConvTranspose DepthToSpace Equal Erf Exp Expand GRU Gelu HardSwish Identity "
    "InstanceNormalization LSTM LeakyRelu Log Max Min Neg PRelu Pad Pow Reciprocal ReduceL2 ReduceMax ReduceSum Sqrt "
    "Tanh Tile TopK Where"
)
_CORE, _COMMON = frozenset(_CORE_NAMES.split()), frozenset(_COMMON_NAMES.split())
# The values that exporters write, of the options that have others too.
_USUAL: dict[str, Sequence[Any]] = {
    "amounts": ("uneven", "end", "columns", "channels"),
    "axes": ((1,), (-2,), (-2, -1)),
    "batch": (),
    "broadcast": ("channel", "row", "column"),  # a scalar is a constant in real models, and has its own family
    "coordinates": ("asymmetric", "align_corners", "pytorch_half_pixel"),
    "dilation": (2,),
    "epsilon": (1e-6, 0.5),
    "groups": ("depthwise", "two"),
    "indices": ("run-time",),
    "kernel": (1, 2, 5, 7, (1, 3), (3, 1)),
    "mode": ("linear", "reflect", "CRD"),
    "operands": ("second constant", "first constant", "the same"),
    "opset": (),
    "pads": ("none", "same", "one", "end"),
    "perm": (
        *((1, 0), (0, 2, 1), (1, 0, 2), (0, 2, 1, 3), (0, 3, 1, 2), (0, 1, 3, 2)),
        *((0, 2, 1, 3, 4), (2, 0, 3, 1, 4), (0, 1, 3, 2, 4, 5), (0, 1, 4, 2, 5, 3)),
    ),
    "rank": (2, 3),
    "ratios": ((0.5, 0.5), (4, 4)),
    "rounding": ("floor",),
    "step": (2,),
    "stride": (1, 2, 4),
    **dict.fromkeys(("beyond_32_bits", "clip", "dtype", "extra", "input_forget", "transA", "vector"), ()),
}
_ODD_FAMILIES = (" dilated", " newest", " of integers", " of many")  # by the ends of their names
_SIZES = ("channels", "height", "width", "filters", "rows", "inner", "columns")

# What each trait adds to a case's rank. The lowest rank runs first.
_COMMON_OPERATOR, _RARE_OPERATOR, _GROUP = 0.6, 2.0, 1.2
_USUAL_SETTING, _ODD_SETTING, _LARGE_SIZE = 0.24, 2.0, 1.0
_OTHER_FORM, _SIDELINE_FORM = 1.3, 3.0
_STAGE_ENDS = (1.0, 2.0, 3.0, 4.5)


def stages(cases: Sequence[Case], *, is_quantized_first: bool) -> list[list[Case]]:
    """The cases, most telling first."""
    forms = Counter(case.choices["form"] for case in cases if case.family and case.is_quantized)
    sideline = {form for form, _ in forms.most_common()[1:]}
    seen: Counter[str] = Counter()
    ranks = {}
    for case in cases:
        if case.family:
            ranks[case] = _rank(case) + _OTHER_FORM * (case.is_quantized != is_quantized_first)
            ranks[case] += _SIDELINE_FORM * (case.choices["form"] in sideline)
        else:  # of the user's model: one of each kind, then the second of each, and last the further samples
            again = seen[case.subject] / (1 + seen[case.subject])
            ranks[case] = again + (len(case.ops) > 1) + _STAGE_ENDS[-1] * bool(case.repeats)
            seen[case.subject] += 1
    ordered = sorted(cases, key=ranks.__getitem__)
    return [list(some) for _, some in groupby(ordered, lambda case: sum(ranks[case] >= end for end in _STAGE_ENDS))]


def _rank(case: Case) -> float:
    family = FAMILIES[case.family]
    is_idiom = len(family.ops) > 1 and " > " not in family.name  # such as Gelu spelled out, which exporters write
    types = set(family.ops)
    rank = 0.0 if types <= _CORE else _COMMON_OPERATOR if types <= _CORE | _COMMON else _RARE_OPERATOR
    rank += _GROUP * (len(family.ops) > 1 and not is_idiom) + _ODD_SETTING * family.name.endswith(_ODD_FAMILIES)
    for name, values in family.options.items():
        if (value := case.choices[name]) == values[0]:
            continue
        if name in _SIZES:
            rank += _LARGE_SIZE if isinstance(values, Sizes) and value == values[-1] else _USUAL_SETTING / 3
        else:
            rank += _USUAL_SETTING if value in _USUAL.get(name, values) else _ODD_SETTING
    return rank
