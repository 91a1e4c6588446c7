"""A feature is a small function. Its name is what rules write, and its docstring is its entry in the manual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from npufit.graph.operators import Op, Tensor
from npufit.graph.structure import Graph

# None means that the feature does not apply. One that cannot be known raises UnknownError instead.
FeatureValue = bool | int | float | str | tuple[int | float | str, ...] | None


@dataclass(frozen=True)
class OpFeature:
    read: Callable[[Op], FeatureValue]
    ops: frozenset[str]  # empty means every operator


OP_FEATURES: dict[str, OpFeature] = {}
TENSOR_FEATURES: dict[str, Callable[[Tensor], FeatureValue]] = {}
MODEL_FEATURES: dict[str, Callable[[Graph], FeatureValue]] = {}

FeatureFunction = TypeVar("FeatureFunction", bound=Callable[..., FeatureValue])


def op_feature(*ops: str) -> Callable[[FeatureFunction], FeatureFunction]:
    def register(function: FeatureFunction) -> FeatureFunction:
        if function.__name__ in OP_FEATURES:
            raise ValueError(f"the feature {function.__name__} is defined twice")
        OP_FEATURES[function.__name__] = OpFeature(function, frozenset(ops))
        return function

    return register


def tensor_feature(function: FeatureFunction) -> FeatureFunction:
    TENSOR_FEATURES[function.__name__] = function
    return function


def model_feature(function: FeatureFunction) -> FeatureFunction:
    MODEL_FEATURES[function.__name__] = function
    return function
