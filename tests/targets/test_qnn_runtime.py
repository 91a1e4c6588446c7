"""What ONNX Runtime does to a graph before the HTP sees it, as predicted and as the real compiler does it."""

from contextlib import closing

import numpy as np
import pytest

from npufit.graph import load
from npufit.prediction.check import check
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from tests.support import model
from tests.targets.cases import ints
from tests.targets.test_qnn import TARGET, needs_qnn

GRID = {"s": np.float32(0.05), "z": np.uint8(128)}


def graph(body, shape="1,8", **weights):
    return load(model(f"(float[{shape}] x) => (y) {{ {body} }}", **weights))


def rounded(source, result):
    return f"{result}_codes = QuantizeLinear({source}, s, z)  {result} = DequantizeLinear({result}_codes, s, z)"


def sliced(end):
    body = "a = Sinh(x)  b = Slice(a, start, end, axis)  y = Cosh(b)"
    return graph(body, start=ints(0), end=ints(end), axis=ints(1))


def after_codes(move, shape):
    body = f"""a = Sigmoid(x)  q = QuantizeLinear(a, s, z)  m = {move}(q)
               p = QLinearMatMul(m, s, z, w, s, z, s, z)  y = DequantizeLinear(p, s, z)"""
    return graph(body, shape, w=np.ones((8, 4), np.uint8), **GRID)


def twice(second_axis):
    body = "a = ReduceL1(x, first)  b = ReduceL1(x, second)  c = Sinh(a)  d = Sinh(b)  y = Add(c, d)"
    return load(model(f"(float[4,4] x) => (y) {{ {body} }}", opset=18, first=ints(0), second=ints(second_axis)))


# The graph, its partitions, and the results of the operators on the CPU.
CASES = {
    "duplicates": (twice(0), 1, {"b", "d"}),
    "other-constants": (twice(1), 1, {"a", "b", "c", "d"}),
    "open-slice": (sliced(2**63 - 1), 0, {"a", "y"}),
    "closed-slice": (sliced(8), 1, {"a", "y"}),
    "conversions-alone": (graph(f"{rounded('x', 'a')}  b = Sinh(a)  {rounded('b', 'y')}", **GRID), 2, {"b"}),
    "conversions-taken": (graph(f"{rounded('x', 'a')}  b = Erf(a)  {rounded('b', 'y')}", **GRID), 0, {"b"}),
    "flattened-codes": (after_codes("Flatten", "1,8,1,1"), 1, {"m", "p"}),
    "transposed-codes": (after_codes("Transpose", "8,2"), 1, set()),
}


@pytest.fixture(scope="module")
def compiler():
    with closing(open_toolchain(TARGET, time_limit=120)) as toolchain:
        yield toolchain


def on_cpu(result):
    return {node.output for node in result.nodes if node.placement == "cpu" and not node.wrapper}


@pytest.mark.parametrize("name", CASES)
def test_the_prediction(name):
    subject, partitions, refused = CASES[name]
    result = check(subject, TARGET)
    assert (result.partitions, on_cpu(result)) == (partitions, refused)


@needs_qnn
@pytest.mark.parametrize("name", CASES)
def test_the_compiler_does_the_same(compiler, name):
    subject, partitions, refused = CASES[name]
    outcome = compiler(subject, None)
    assert outcome.partitions == partitions
    assert {op.node.outputs[0] for op in subject.ops() if outcome.placement[op.name] == "cpu"} == refused


def test_a_toolchain_that_merges_nothing_keeps_every_copy():
    subject = graph("a = NonZero(x)  b = NonZero(x)  y = Add(a, b)")
    assert on_cpu(check(subject, resolve("tda4vh"))) >= {"a", "b"}
    assert len(on_cpu(check(subject, TARGET)) & {"a", "b"}) == 1


def test_random_operators_are_no_duplicates():
    subject = graph("a = Bernoulli(x)  b = Bernoulli(x)  c = Sinh(a)  d = Sinh(b)  y = Add(c, d)")
    assert on_cpu(check(subject, TARGET)) >= {"c", "d"}


def test_shapes_are_known_behind_a_dynamically_quantised_lstm():
    body = 'y = com.microsoft.DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">(x, w, r)'
    proto = model(
        f"(float[5,1,4] x) => (y) {{ {body} }}", w=np.ones((2, 4, 12), np.int8), r=np.ones((2, 3, 12), np.int8)
    )
    assert load(proto).type("y").shape == (5, 2, 1, 3)
