"""Named facts about an operator, its tensors, its neighbours and its model. Rules are written in these names."""

from npufit.graph.features import (  # noqa: F401  (they register)
    control_flow,
    elementwise,
    idle,
    inference,
    layout,
    model,
    operator,
    padding,
    precision,
    products,
    ranges,
    resizing,
    results,
    tensor,
    windows,
)
from npufit.graph.features.paths import AnyOf, Reader, reader
from npufit.graph.features.registry import MODEL_FEATURES, OP_FEATURES, TENSOR_FEATURES, FeatureValue

__all__ = ["MODEL_FEATURES", "OP_FEATURES", "TENSOR_FEATURES", "AnyOf", "FeatureValue", "Reader", "reader"]
