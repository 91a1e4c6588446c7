import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from npufit.api.fixing import fix_graph
from npufit.graph import to_proto
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import resolve
from tests.rewrites.arithmetic import assert_same_on, briefly, flags, replaced
from tests.rewrites.families import fewer
from tests.rewrites.harness import declined, op_types, quantized
from tests.support import dims, graph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FORMS = ["unroll-to-gemm", "unroll-to-conv"]
sizes = st.integers(1, 4)


def layer(kind, steps, batch, hidden=3, direction="forward", settings="", extras="b", lengths=None, opset=14):
    """`extras` has a letter for each optional input: bias, lengths, h, c, peepholes. A capital is given at run time."""
    count, rows = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    is_batch_first = "layout=1" in settings
    state = (batch, count, hidden) if is_batch_first else (count, batch, hidden)
    weights = {"w": (count, rows, 2), "r": (count, rows, hidden), "b": (count, 2 * rows), "p": (count, 3 * hidden)}
    weights |= {"h": state, "c": state, "l": np.array(lengths or [steps] * batch, np.int32)}
    inputs = [f"float[{dims((batch, steps) if is_batch_first else (steps, batch))},2] x"]
    inputs += [
        f"int32[{batch}] L" if name == "L" else f"float[{dims(state)}] {name}" for name in extras if name.isupper()
    ]
    optional = [
        next((name for name in extras if name.lower() == slot), "") for slot in "blhcp"[: 5 if kind == "LSTM" else 3]
    ]
    outputs = "y, last, cell" if kind == "LSTM" else "y, last"
    operands = ", ".join(["x, w, r", *optional]).rstrip(", ")
    node = f'{kind}<hidden_size={hidden}, direction="{direction}"{settings}>({operands})'
    return graph(f"({', '.join(inputs)}) => ({outputs}) {{ [culprit] {outputs} = {node} }}", opset, **weights)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("rewrite_id", FORMS)
@briefly
@given(sizes, sizes, sizes, st.sampled_from(["forward", "reverse", "bidirectional"]), flags, st.data())
def test_unrolling(kind, rewrite_id, steps, batch, hidden, direction, flag, data):
    settings = {"RNN": "", "GRU": f", linear_before_reset={flag}", "LSTM": f", input_forget={flag}"}[kind]
    settings += data.draw(st.sampled_from(["", ", clip=0.7"]))
    extras = "".join(
        data.draw(st.sampled_from(choice))
        for choice in (["b", ""], ["", "l"], ["H", "h", ""], ["C", "c", ""], ["p", ""])
    )
    lengths = data.draw(st.lists(st.integers(1, steps), min_size=batch, max_size=batch))
    opset = data.draw(st.sampled_from([11, 14, 22]))
    replaced(layer(kind, steps, batch, hidden, direction, settings, extras, lengths, opset), rewrite_id, kind)


@pytest.mark.parametrize("rewrite_id", FORMS)
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RNN", 'activations=["Relu"]'),
        ("GRU", 'activations=["HardSigmoid", "Softsign"], activation_alpha=[0.3], activation_beta=[0.4]'),
        (
            "LSTM",
            'activations=["Sigmoid", "LeakyRelu", "ScaledTanh"], activation_alpha=[0.2, 1.5], activation_beta=[0.7]',
        ),
    ],
)
def test_other_activations(rewrite_id, kind, settings):
    replaced(layer(kind, 3, 2, settings=f", {settings}"), rewrite_id, kind)


@pytest.mark.parametrize("rewrite_id", FORMS)
def test_lengths_given_at_run_time(rewrite_id):
    original = layer("LSTM", 8, 3, direction="bidirectional", extras="bLHC")
    feeds = random_inputs(original) | {"L": np.int32([0, 3, 8])}
    assert_same_on(original, replaced(original, rewrite_id, "LSTM"), 1e-5, **feeds)


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_runs_as_on_the_onnx_reference(kind):
    """ONNX Runtime cannot run it by itself."""
    original = layer(kind, 3, 2, settings=", layout=1").copy(outputs=["y"])
    feeds = random_inputs(original)
    (expected,) = ReferenceEvaluator(to_proto(original)).run(["y"], feeds)
    np.testing.assert_allclose(run(original, feeds)["y"], expected, atol=1e-5)


@fewer
@given(st.sampled_from(list(GATES)), sizes, sizes, st.sampled_from(["forward", "bidirectional"]), st.data())
def test_batch_first(kind, steps, batch, direction, data):
    extras, opset = data.draw(st.sampled_from(["", "bl", "bHCp", "hc"])), data.draw(st.sampled_from([14, 22]))
    original = layer(kind, steps, batch, 3, direction, ", layout=1", extras, opset=opset)
    result = replaced(original, "recurrent-steps-first")
    assert [op.attrs["layout"] for op in result.ops() if op.type == kind] == [0]
    replaced(original, data.draw(st.sampled_from(FORMS)), kind)
    declined(layer(kind, steps, batch), "recurrent-steps-first", "already")


def test_fix_cures_a_batch_first_layer():
    _, result = fix_graph(layer("LSTM", 3, 2, settings=", layout=1"), resolve("sm8650"))
    assert not result.before.whole and result.after.whole
    assert result.equivalence.status in ("identical", "rounding")


@given(
    st.sampled_from(list(GATES)),
    sizes,
    sizes,
    sizes,
    st.sampled_from(["reverse", "bidirectional"]),
    st.data(),
    st.sampled_from([11, 14, 22]),
)
def test_recurrent_forwards(kind, steps, batch, hidden, direction, data, opset):
    extras = data.draw(st.sampled_from(["", "b", "bHCp", "hc"]))
    result = replaced(
        layer(kind, steps, batch, hidden, direction, ", clip=2.0", extras, opset=opset), "recurrent-forwards"
    )
    assert [op.attrs["direction"] for op in result.ops() if op.type == kind] == ["forward"]
    declined(layer(kind, steps, batch, hidden, direction, extras="l"), "recurrent-forwards", "lengths")


@briefly
@given(
    st.sampled_from(list(GATES)),
    st.integers(8, 12),
    sizes,
    sizes,
    st.sampled_from(["", "bHCp", "hc"]),
    st.sampled_from([11, 14, 22]),
)
def test_both_ways_at_once_take_fewer_nodes(kind, steps, batch, hidden, extras, opset):
    original = layer(kind, steps, batch, hidden, "bidirectional", extras=extras, opset=opset)
    merged, apart = (op_types(replaced(original, name, kind)) for name in ("unroll-both-ways-at-once", FORMS[1]))
    assert merged["Tanh"] * 2 == apart["Tanh"]
    declined(layer(kind, steps, batch), "unroll-both-ways-at-once", "one way")


def test_long_sequences_take_few_nodes_and_narrow_splits():
    result = replaced(layer("GRU", 40, 1, settings=", linear_before_reset=1"), "unroll-to-conv", "Sub", "Neg")
    assert sum(op_types(result).values()) <= 11 * 40 + 20
    assert max(len(op.outputs) for op in result.ops()) <= 16


def test_no_product_can_be_fused_with_a_run_time_bias():
    result = replaced(layer("GRU", 2, 1, extras="H"), "unroll-to-gemm", "MatMul")
    assert all(op.inputs[2].is_constant for op in result.ops() if op.type == "Gemm")


@pytest.mark.parametrize("rewrite_id", FORMS)
def test_near_misses(rewrite_id):
    declined(layer("GRU", 600, 1), rewrite_id, "600 steps")
    text = "(float[2,1,2] x, float[1,3,2] w) => (y) { [culprit] y = RNN<hidden_size=3>(x, w, r) }"
    declined(graph(text, r=(1, 3, 3)), rewrite_id, "run time")


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("rewrite_id", FORMS)
def test_the_steps_share_their_weights(kind, rewrite_id):
    def matrices(model):
        return sum(len(one.dims) > 1 for one in to_proto(model).graph.initializer)

    short, long = (replaced(layer(kind, steps, 1, hidden=9), rewrite_id, kind) for steps in (2, 6))
    assert matrices(long) == matrices(short) and matrices(quantized(long)) == matrices(quantized(short))
