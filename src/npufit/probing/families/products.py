"""Matrix products and recurrent layers."""

import math
from typing import Any

from npufit.probing.case import CaseBuilder, require
from npufit.probing.families.registry import Sizes, family

_MATRICES = {
    "rows": Sizes((5, 1, 8, 16, 300)),
    "inner": Sizes((12, 3, 8, 33, 64, 1100)),
    "columns": Sizes((7, 1, 8, 16, 1100)),
}
_STACKS = (((), ()), ((1,), ()), ((1,), (1,)), ((3,), (3,)), ((3,), ()), ((1, 3), (1, 3)), ((2, 3), (1, 3)))
_EQUATIONS = (
    "ij,jk->ik",
    "bij,bjk->bik",
    "bij,bkj->bik",
    "bhij,bhkj->bhik",
    "bhij,bhjk->bhik",
    "ij,jk->ki",
    "bij->bji",
)


@family(
    "MatMul",
    draws=40,
    constant=("second", "neither", "first"),
    stacks=(*_STACKS, ((1, 3), ()), ((1, 1), (2, 3)), ((1, 2, 3), (1, 2, 3))),
    vector=(None,) * 6 + ("first", "second"),
    **_MATRICES,
)
def mat_mul(
    model: CaseBuilder, op: str, constant: str, stacks: Any, vector: str | None, rows: int, inner: int, columns: int
) -> str:
    left = model.values((inner,) if vector == "first" else (*stacks[0], rows, inner))
    first = model.operand(left, constant == "first")
    right = (inner,) if vector == "second" else (*stacks[1], inner, columns)
    return model.op(op, first, model.weight(right, inner, is_constant=constant == "second"))


@family(
    "Gemm",
    draws=40,
    transB=(0, 1),
    transA=(0, 0, 1),
    alpha=(None, None, 0.5, 2.0),
    beta=(None, None, 0.25, 2.0),
    bias=("row", None, "full", "scalar", "column"),
    stored=(True, True, False),
    square=(False, True),  # only then does an ignored transposition still run
    **_MATRICES,
)
def gemm(
    model: CaseBuilder,
    op: str,
    bias: str | None,
    stored: bool,
    square: bool,
    rows: int,
    inner: int,
    columns: int,
    **settings: Any,
) -> str:
    rows, columns = (inner, inner) if square else (rows, columns)
    require(bias or settings["beta"] is None)
    x = model.input((inner, rows) if settings["transA"] else (rows, inner))
    weight = model.values((columns, inner) if settings["transB"] else (inner, columns), "unit") * (2 / math.sqrt(inner))
    shapes = {"row": (columns,), "full": (rows, columns), "scalar": (1,), "column": (rows, 1)}
    offsets = model.constant(model.values(shapes[bias], "distinct")) if bias else ""
    return model.op(op, x, model.operand(weight, stored), offsets, **settings)


@family("Einsum", draws=5, equation=_EQUATIONS, stored=(False, True))
def einsum(model: CaseBuilder, op: str, equation: str, stored: bool) -> str:
    sizes = {"b": 2, "h": 3, "i": 5, "j": 8, "k": 6}
    first, *others = ([sizes[letter] for letter in term] for term in equation.partition("->")[0].split(","))
    require(others or not stored)
    operands = [model.operand(model.values(shape, "unit"), stored) for shape in others]
    return model.op(op, model.input(first), *operands, equation=equation)


_RECURRENT: dict[str, Any] = {
    "direction": ("forward", "reverse", "bidirectional"),
    "batch": (1, 3),
    "steps": (3, 1, 5),
    "hidden": (8, 5),
    "bias": (True, False),
    "state": (False, True),
    "clip": (None, None, 0.5),
}


@family("RNN", draws=2, **_RECURRENT)
@family("GRU", draws=6, linear_before_reset=(0, 1), **_RECURRENT)
@family("LSTM", draws=6, input_forget=(None, None, 1), **_RECURRENT)
def recurrent(
    model: CaseBuilder, op: str, batch: int, steps: int, hidden: int, bias: bool, state: bool, **settings: Any
) -> list[str]:
    ways = 2 if settings["direction"] == "bidirectional" else 1
    gates, features = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * hidden, 6
    operands = [
        model.input((steps, batch, features), "unit"),
        model.weight((ways, gates, features), 3),
        model.weight((ways, gates, hidden), hidden),
        model.weight((ways, 2 * gates), 4) if bias else "",
        "",
        model.input((ways, batch, hidden), "unit") if state else "",
    ]
    return model.multi(op, 2, *operands, hidden_size=hidden, **settings)
