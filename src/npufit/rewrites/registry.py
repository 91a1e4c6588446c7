"""A rewrite is a function of an operator and a builder. It returns what stands for the results, or declines."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from npufit.rewrites.reasons import Declined, Reason

if TYPE_CHECKING:
    from npufit.graph import Op, Tensor
    from npufit.rewrites.builder import Builder

Identity = Callable[["Op", "Builder"], "Tensor | Sequence[Tensor]"]
F = TypeVar("F", bound=Identity)
T = TypeVar("T")


class Grade(StrEnum):
    """What a rewrite promises, best first. The verifier holds it to that."""

    EXACT = "bit-exact"
    ROUNDING = "rounding"  # floating-point rounding, or at most one quantisation step
    NOISE = "quantisation noise"  # needs sample data, on which the error is measured
    APPROXIMATE = "approximate"  # applied only on request

    @property
    def rank(self) -> int:
        return list(Grade).index(self)


class Role(Enum):
    """How a rewrite cures."""

    REPLACES = auto()  # other operators compute the result
    BARRIER_BEFORE = auto()  # the operator stays, and cannot be fused with those before it
    BARRIER_AFTER = auto()  # the operator stays, and cannot be fused with the next
    RESCALES = auto()  # the operators stay, and work on smaller or larger values

    @property
    def is_barrier(self) -> bool:
        return self in (Role.BARRIER_BEFORE, Role.BARRIER_AFTER)


@dataclass(frozen=True)
class Rewrite:
    id: str
    ops: tuple[str, ...]  # empty means every operator
    grade: Grade
    identity: Identity
    # It answers faults that only a toolchain run shows. On rules alone it would dodge a condition, and cure nothing.
    needs_evidence: bool = False
    role: Role = Role.REPLACES
    saves_time: bool = False  # it is tried for speed on every operator of its types, without a rule that names it


_REWRITES: dict[str, Rewrite] = {}


def rewrite(
    *ops: str, grade: Grade, needs_evidence: bool = False, role: Role = Role.REPLACES, saves_time: bool = False
) -> Callable[[F], F]:
    """Register a function under its own name, with hyphens. Its docstring states the identity."""

    def decorate(identity: F) -> F:
        register(Rewrite(identity.__name__.replace("_", "-"), ops, grade, identity, needs_evidence, role, saves_time))
        return identity

    return decorate


def register(new: Rewrite) -> None:
    if new.id in _REWRITES:
        raise ValueError(f"the rewrite {new.id} is defined twice")
    _REWRITES[new.id] = new


def require(condition: object, words: str, reason: Reason = Reason.NOT_APPLICABLE) -> None:
    if not condition:
        raise Declined(words, reason)


def found(value: T | None, reason: str) -> T:
    """`value`, or decline when there is none."""
    if value is None:
        raise Declined(reason)
    return value


def of_type(op: Op | None, types: Collection[str], reason: str) -> Op:
    """A neighbour of one of these types, or decline."""
    if op is None or op.type not in types:
        raise Declined(reason)
    return op


@cache
def all_rewrites() -> dict[str, Rewrite]:
    from npufit.rewrites import identities

    for module in pkgutil.walk_packages(identities.__path__, f"{identities.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(_REWRITES.items()))


@cache
def rewrites_for(op_type: str) -> tuple[Rewrite, ...]:
    return tuple(one for one in all_rewrites().values() if op_type in one.ops or not one.ops)
