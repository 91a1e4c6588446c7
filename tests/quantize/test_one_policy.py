"""`quantize`, `probe` and the rewrites give an operator the same form."""

import numpy as np
import pytest

from npufit.api.quantizing import quantize_graph
from npufit.probing.families import FAMILIES
from npufit.probing.suite import CaseSelection, Suite
from npufit.quantization.scheme import QuantScheme
from npufit.rewrites.candidate import propose
from npufit.rewrites.registry import all_rewrites
from npufit.rules.target import resolve
from tests.quantize.test_gaps import between

TARGETS = ["stm32n6", "stm32mp25", "tda4vm", "sm8650"]
OPS = ["Conv", "ConvTranspose", "Gemm", "MatMul", "InstanceNormalization", "PRelu", "MaxPool", "Pad", "Resize"]


def forms(graph, scheme):
    """What a toolchain can tell apart in a graph of one operator, but for what depends on the data."""
    (op,) = graph.ops()
    quants = [tensor.quant for tensor in (*op.inputs, *op.outputs)]
    if scheme.symmetric_activations:
        return [(quant.dtype, quant.axis, quant.zero_point.any()) for quant in quants]
    return [(quant.dtype, quant.axis) for quant in quants], quants[0].same_as(quants[-1])


@pytest.mark.parametrize("target", [resolve(name) for name in TARGETS], ids=TARGETS)
@pytest.mark.parametrize("name", OPS)
def test_probe_measures_the_form_that_quantize_writes(name, target):
    suite, family = Suite(CaseSelection(), target.scheme), FAMILIES[name]
    real, probed = (
        suite.build(family, suite.plain(family) | {"form": one}) for one in ("float", target.scheme.activations)
    )
    written, _ = quantize_graph(real.graph, target, [real.feeds], fix=False, tune=False)
    assert forms(written, target.scheme) == forms(probed.graph, target.scheme)


@pytest.mark.parametrize(
    ("target", "weights", "axis"), [("stm32n6", "int8", 1), ("stm32mp25", "uint8", None), ("sm8650", "int8", 1)]
)
def test_a_rewrite_writes_the_targets_weights_and_leaves_room_for_the_bias(target, weights, axis):
    scheme = QuantScheme.of(resolve(target).scheme)
    tiny = np.random.default_rng(0).standard_normal((6, 3)) * 1e-7
    subject = between("[layer] b = Gemm(a, w, c)", (5, 6), (scheme.activations, 13), w=tiny, c=[0.5, 3.0, -1.0])
    subject.apply(propose(all_rewrites()["quantize-constants"], subject.op(subject.node("layer")), scheme).patch)
    ((_, weight, bias),) = (op.inputs for op in subject.ops())
    assert (weight.quant.dtype.name, weight.quant.axis) == (weights, axis)
    np.testing.assert_allclose(bias.value, [0.5, 3, -1], rtol=1e-5)
