import numpy as np
import pytest

from npufit.api.comparing import compare_traces
from npufit.comparison.traces import open_traces
from npufit.errors import InputError
from npufit.numerics.layers import walk
from npufit.numerics.noise import judge_outputs
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.rules.target import Target, resolve
from tests.simulation.device import tensors_of
from tests.simulation.faults import at_nodes
from tests.simulation.fixed_point import FixedPoint, Settings
from tests.simulation.networks import net
from tests.simulation.number_formats import eight_bit, exact, half, hiss
from tests.simulation.traced_faults import trials
from tests.support import graph


def compared(subject, tensors, target=None, feeds=None):
    return compare_traces(subject, [feeds or random_inputs(subject)], tensors, target or Target())


def blamed(result):
    return [(culprit.node, culprit.code) for culprit in result.culprits]


@pytest.mark.parametrize(("seed", "raw"), [(0, False), (1, False), (2, False), (0, True)])
def test_the_synthetic_8_bit_device_gives_up_each_planted_layer_and_no_other(seed, raw):
    outcomes = [trial for trial, _ in trials(net(), seed, raw=raw)]
    assert len(outcomes) >= 12
    assert [(trial.kind, trial.planted, trial.culprits) for trial in outcomes if not trial.is_found] == []
    assert sum(trial.is_named for trial in outcomes) >= len(outcomes) - (4 if raw else 1)


@pytest.mark.parametrize(
    ("noise", "precision"), [(exact, "float32"), (half, "float16"), (eight_bit, "int8"), (hiss, "int8")]
)
def test_noise_is_no_fault_and_gives_the_precision_away(noise, precision):
    result = compared(net(), tensors_of(net(), noise=noise))
    assert (result.verdict, result.precision) == ("match", precision)


def test_a_device_that_rounds_only_what_it_shows():
    subject = graph(
        "(float[1,64,8,8] x) => (y) { [grow] a = Exp(x) [cube] b = Pow(a, k) [sum] y = Conv(b, w) }",
        k=2.0,
        w=np.ones((1, 64, 1, 1)),
    )
    assert blamed(compared(subject, {name: eight_bit(array) for name, array in tensors_of(subject).items()})) == []


def test_a_slight_error_is_a_fault_only_where_the_precision_cannot_explain_it():
    fault = {"skip": lambda values: values * 1.02}
    assert blamed(compared(net(), tensors_of(net(), **fault))) == [("skip", "gain")]
    assert blamed(compared(net(), tensors_of(net(), noise=eight_bit, **fault))) == []


def test_independent_faults_are_all_named_and_their_heirs_are_not():
    tensors = tensors_of(net(), noise=eight_bit, relu=lambda values: np.roll(values, 1, 2), pool=np.zeros_like)
    result = compared(net(), tensors)
    assert blamed(result) == [("relu", "shifted"), ("pool", "all-zeros")]
    heir = next(layer for layer in result.layers if layer.node == "depthwise")
    assert heir.local_error < 0.05 < 0.5 < heir.accumulated_error


@pytest.mark.parametrize("habits", [{"asymmetric": True}, {"bits": 16}])
def test_raw_integers_of_other_devices(habits):
    outcomes = [trial for trial, _ in trials(net(), 2, ["clean", "clean", "row", "shift"], raw=True, **habits)]
    assert [trial.is_found for trial in outcomes] == [True] * 4


@pytest.mark.parametrize("gain", [0.8, 1.2])
@pytest.mark.parametrize("planted", ["first", "turn", "pool"])
def test_a_gain_in_raw_integers_of_a_free_scale_is_traced_back_through_linear_layers(planted, gain, tmp_path):
    subject = graph(
        """(float[1,8,16,16] x) => (y) { [first] a = Conv(x, w, bias) [turn] b = Transpose<perm=[0,1,3,2]>(a)
        [pool] c = MaxPool<kernel_shape=[2,2]>(b) [reader] y = Conv(c, w, bias) }""",
        w=(8, 8, 1, 1),
        bias=np.linspace(-8, 8, 8),
    )
    feeds = random_inputs(subject)
    device = FixedPoint(subject, Settings(power_of_two=False, raw=True), [feeds])
    device.write(device.traces(feeds, *at_nodes({planted: lambda values: values * gain})), tmp_path)
    (culprit,) = compared(subject, open_traces(subject, tmp_path)).culprits
    assert (culprit.node, culprit.code, culprit.located, culprit.nodes[-1]) == (planted, "gain", False, "reader")


def test_the_noise_of_whole_channels_does_not_cover_a_wrong_row():
    subject = graph("(float[1,64,12,12] x) => (y) { [wide] y = Conv(x, w) }", w=(16, 64, 1, 1))
    feeds = {"x": 10 + random_inputs(subject)["x"] / 10}
    right = run(subject, feeds)["y"]
    step = np.abs(right).max() / 127
    drifted = right + np.linspace(-2, 2, 16, dtype=np.float32).reshape(16, 1, 1) * step
    assert blamed(compared(subject, {"y": eight_bit(drifted)}, feeds=feeds)) == []
    drifted[:, :, 5] += 2.2 * step
    assert blamed(compared(subject, {"y": eight_bit(drifted)}, feeds=feeds)) == [("wide", "region-wrong")]


def test_a_faulty_node_without_a_trace_is_blamed_once():
    tensors = tensors_of(net(), depthwise=lambda values: values * 2)
    del tensors["d"]
    assert [culprit.node for culprit in compared(net(), tensors).culprits] == ["depthwise"]


def test_a_fused_layer_may_go_by_the_name_of_its_first_node():
    tensors = tensors_of(net(), noise=eight_bit)
    tensors["b"] = tensors.pop("c")
    assert compared(net(), tensors).verdict == "match"


def test_fp16_overflow_is_named_and_what_follows_it_is_not():
    subject = graph("(float[1,64] x) => (y) { [grow] a = Mul(x, k) [bend] b = Relu(a) [shrink] y = Div(b, k) }", k=6e4)
    with np.errstate(over="ignore"):
        assert blamed(compared(subject, tensors_of(subject, noise=half))) == [("grow", "overflow")]


def test_an_infinity_that_rounding_causes_is_no_match():
    subject = graph("(float[1,64] x) => (y) { [shrink] a = Mul(x, k) [invert] y = Reciprocal(a) }", k=1e-8)
    assert blamed(compared(subject, tensors_of(subject, noise=half), Target(precision="float16"))) == [
        ("invert", "nan")
    ]


@pytest.mark.parametrize(
    ("meant", "done", "words"),
    [
        ("Softmax<axis=1>(x)", "Softmax<axis=3>(x)", "axis=3"),
        ('Resize<nearest_mode="floor">(x,,s)', 'Resize<nearest_mode="ceil">(x,,s)', "nearest_mode="),
        ('Pad<mode="reflect">(x,p)', 'Pad<mode="edge">(x,p)', "mode=edge"),
        ("LeakyRelu<alpha=0.3>(x)", "LeakyRelu(x)", "alpha=its default"),
        ('DepthToSpace<blocksize=2,mode="CRD">(x)', "DepthToSpace<blocksize=2>(x)", "mode=DCR"),
    ],
)
def test_an_ignored_attribute_is_named(meant, done, words):
    weights = {"s": np.array([1, 1, 0.5, 1.0]), "p": np.array([0, 0, 2, 2, 0, 0, 2, 2])}
    right, wrong = (graph(f"(float[1,8,8,8] x) => (y) {{ [op] y = {text} }}", **weights) for text in (meant, done))
    (culprit,) = compared(right, tensors_of(wrong, noise=eight_bit)).culprits
    assert culprit.code == "attribute-ignored"
    assert words in culprit.diagnosis


def test_a_tie_broken_the_other_way_is_no_fault_but_a_wrong_index_is():
    subject = graph("(float[1,4,16,16] x) => (y) { [top] y = ArgMax<axis=1>(x) }")
    feeds = {"x": np.rint(random_inputs(subject)["x"] * 2)}
    last = 3 - feeds["x"][:, ::-1].argmax(1, keepdims=True)
    assert (last != run(subject, feeds)["y"]).any()
    assert not judge_outputs(subject, feeds, {"y": last}, "float32")["y"].is_wrong
    assert judge_outputs(subject, feeds, {"y": (last + 1) % 4}, "float32")["y"].is_wrong


def test_a_comparison_inside_a_long_run_does_not_excuse_everything():
    subject = graph(
        "(float[1,8,8,8] x) => (y) { a = Conv(x, w) m = Greater(a, x) b = Where(m, a, x) y = Conv(b, w) }",
        w=(8, 8, 1, 1),
    )
    feeds = random_inputs(subject)
    right = tensors_of(subject, feeds, eight_bit)["y"]
    verdicts = [judge_outputs(subject, feeds, {"y": right * gain}, "int8")["y"].is_wrong for gain in (1, 0, -1)]
    assert verdicts == [False, True, True]


def test_outputs_in_another_shape_are_wrong():
    subject = graph("(float[2,3] x) => (y) { y = Transpose(x) }")
    feeds = random_inputs(subject)
    assert judge_outputs(subject, feeds, {"y": feeds["x"]})["y"].is_wrong
    assert not judge_outputs(subject, feeds, {"y": feeds["x"].T[None, None]})["y"].is_wrong


def test_the_device_is_not_blamed_when_the_second_reference_sides_with_it(monkeypatch):
    real = walk.execute

    def flawed(subject, node, given):
        return [result * (2 if node.name == "pool" else 1) for result in real(subject, node, given)]

    monkeypatch.setattr(walk, "execute", flawed)
    monkeypatch.setattr("npufit.numerics.noise.trials.execute", flawed)
    result = compared(net(), tensors_of(net()))
    assert (result.verdict, result.culprits) == ("incomplete", [])  # the two references end far apart
    assert [layer.node for layer in result.layers if layer.status == "disputed"] == ["pool"]


def test_quantisation_loss_is_ranked_with_the_vendors_option():
    def coarse(values):  # a range calibrated for outliers that never come
        step = np.abs(values).max() / 9
        return np.rint(values / step) * step

    result = compared(
        net(),
        tensors_of(net(), noise=exact, **dict.fromkeys(["stem", "relu", "head"], eight_bit), skip=coarse),
        resolve("tda4vm"),
    )
    assert result.verdict == "match"
    assert result.quantization_loss.layers[0].node == "skip"
    assert 'output_feature_16bit_names_list = "g, ' in result.quantization_loss.advice


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int16"])
def test_raw_dumps_are_read_by_their_size_and_16_bit_integers_do_not_pass_for_float16(dtype, tmp_path):
    for name, values in tensors_of(net()).items():
        stored = np.rint(values / np.abs(values).max() * np.iinfo(dtype).max) if "int" in dtype else values
        stored.astype(dtype).tofile(tmp_path / f"{name}.bin")
    if dtype == "int16":
        with pytest.raises(InputError, match="does not look like float16"):
            compared(net(), open_traces(net(), tmp_path))
    else:
        assert compared(net(), open_traces(net(), tmp_path)).verdict == "match"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda values: values.swapaxes(2, 3).reshape(values.shape), "rows and columns are transposed"),
        (lambda values: values[:, ::-1], "channels are in reverse order"),
        (lambda values: values * np.linspace(0.3, 3, 8, dtype="f").reshape(8, 1, 1), "wrong gain of its own"),
        (lambda values: np.where(np.arange(8).reshape(8, 1, 1) == 2, np.float32(7), values), "stuck at 7: channel 2"),
    ],
)
def test_the_pattern_of_an_error_is_named(spoil, words):
    (culprit,) = compared(net(), tensors_of(net(), stem=spoil)).culprits
    assert words in culprit.diagnosis


def test_a_layer_with_two_results_is_diagnosed():
    subject = graph(
        "(float[4,1,8] x) => (y) { a, h = GRU<hidden_size=8>(x, w, r) y = Neg(h) }", w=(1, 24, 8), r=(1, 24, 8)
    )
    assert blamed(compared(subject, {"y": np.roll(tensors_of(subject)["y"], 3)}, resolve("sm8650")))


def test_a_layer_that_draws_random_numbers_in_training_is_left_unchecked():
    subject = graph(
        "(float[8,8] x) => (y) { [drop] a = Dropout(x, ratio, training) [turn] y = Neg(a) }",
        ratio=0.5,
        training=np.array(True),
    )
    kept = np.where(np.eye(8), 2 * random_inputs(subject)["x"], 0)
    result = compared(subject, {"a": kept, "y": -kept})
    assert [(layer.node, layer.status) for layer in result.layers] == [("drop", "unchecked"), ("turn", "ok")]


def test_traces_of_constants_alone_are_refused():
    subject = graph("(float[8] x) => (y) { k = Neg(w) y = Add(x, k) }", w=(8,))
    with pytest.raises(InputError, match="No trace belongs to a layer"):
        compared(subject, {"k": np.ones(8, "f")})
