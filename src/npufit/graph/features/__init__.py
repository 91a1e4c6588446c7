"""Named facts about an operator, its tensors, its neighbours and its model. Rules are written in these names."""

from npufit.graph.features import (  # noqa: F401  (they register)
    arithmetic,
    files,
    folding,
    layout,
    model,
    operator,
    precision,
    ranges,
    resizing,
    tensor,
    windows,
)
from npufit.graph.features.paths import AnyOf, FeatureReader, reader
from npufit.graph.features.registry import MODEL_FEATURES, OP_FEATURES, TENSOR_FEATURES, FeatureValue

__all__ = ["MODEL_FEATURES", "OP_FEATURES", "TENSOR_FEATURES", "AnyOf", "FeatureReader", "FeatureValue", "reader"]
