"""Classes of operator types. A class that only one module needs stays there, written in terms of these."""

QDQ = frozenset({"QuantizeLinear", "DequantizeLinear"})
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)

# Operators that make no new values. Each class holds the one before it.

# The same values in the same order, under another shape.
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
# They leave memory as it is.
RELABELS = frozenset({*RESHAPES, "Identity", "Dropout"})
# Each result is a value of the first operand, at a place that does not depend on those values.
COPIES = RELABELS | {
    *("Transpose", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Expand", "Tile"),
    *("DepthToSpace", "SpaceToDepth"),
}
# Each result is a value of the first operand, so that operand's quantisation parameters fit it.
MOVES = COPIES | {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"}

# Operators with weights.

# ONNX's own sums of products of the first operand and the second, which is usually a weight.
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# Every operator that sums products, with ONNX Runtime's fused forms.
WEIGHTED = PRODUCTS | {"FusedConv", "FusedGemm", "Einsum"}
# The normalisations whose second and third operands, a gain and a bias, are quantised like a weight and a bias.
AFFINE_NORMS = frozenset({"BatchNormalization", "InstanceNormalization", "LayerNormalization"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})

# Operators that take the same settings.

CONVOLUTIONS = ("Conv", "FusedConv", "ConvTranspose")
POOLS = ("MaxPool", "AveragePool", "LpPool")
WINDOWED = (*CONVOLUTIONS, *POOLS)
SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
)
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Max", "Min", "PRelu", "Where"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"),
)
