"""How conditions, patterns and precedence are evaluated, on rules written for the purpose."""

import tomllib

import msgspec
import pytest

from npufit.errors import InputError
from npufit.graph.features import reader
from npufit.prediction.check import check
from npufit.prediction.conditions import predicate
from npufit.rules.schema import Limit, Profile
from npufit.rules.target import resolve
from tests.support import graph

CONV = graph("(float[1,4,8,8] x) => (y) { y = Conv(x, w) }", w=(4, 4, 3, 3))
REFUSE = 'placement = "cpu"\nkind = "fallback"\nmessage = "No."\n'
SWISH = """pattern = [{ name = "gate", ops = ["Sigmoid"], inputs = ["x"]%s }, { name = "result", ops = ["Mul"], inputs = ["x", "gate"] }]
"""  # noqa: E501


def judged(subject, *rules, target=None, evidence="reported"):
    """The nodes of `subject` under rules r0, r1 and so on."""
    head = '[[rule]]\nid = "r{}"\nevidence = "{}"\nsource = "a test"\n'
    text = "\n".join(head.format(index, evidence) + rule for index, rule in enumerate(rules))
    return check(subject, resolve(target, profiles=[msgspec.convert(tomllib.loads(text), Profile)])).nodes


def placements(*arguments, **options):
    return [node.placement for node in judged(*arguments, **options)]


@pytest.mark.parametrize(
    ("test", "holds", "fails"),
    [
        ("3x3", (3, 3), (3, 1)),
        ("0,2,1", (0, 2, 1), (0, 1, 2)),
        ("-2,-1", (-2, -1), (-1,)),
        (2, (2,), (2, 2)),
        (["a", "b"], "b", "c"),
        (0.2, 0.20000000298023224, 0.2001),
        (Limit(min=1, max=3), (1, 3), (1, 4)),
        (Limit(max=3), 3, None),
        (Limit(multiple_of=4), 8, 6),
        (Limit(excluded=[1, 2]), None, 2),
        (Limit(present=True), 0, None),
        (Limit(present=False), None, ""),
    ],
)
def test_tests(test, holds, fails):
    assert (predicate(test)(holds), predicate(test)(fails)) == (True, False)


@pytest.mark.parametrize(
    ("conditions", "placement"),
    [
        ('when = { "attr.kernel_shape" = "3x3", "in0.depth" = 4 }', "cpu"),
        ('when = { "attr.kernel_shape" = "3x3", "in0.depth" = 5 }', "unknown"),
        ('unless = [{ "attr.group" = 2 }, { "attr.strides" = "1x1" }]', "unknown"),
        ('unless = [{ "attr.group" = 2, "attr.strides" = "1x1" }]', "cpu"),
        ('when = { "any_in.constant" = true }', "cpu"),
        ('when = { "producer.op" = { present = true } }', "unknown"),
    ],
)
def test_when_needs_all_and_unless_needs_one(conditions, placement):
    assert placements(CONV, REFUSE + conditions) == [placement]


def test_a_limit_that_needs_a_run_time_shape_is_undecided():
    dynamic = graph("(float[1,W] x) => (y) { y = Relu(x) }")
    (node,) = judged(dynamic, 'placement = "npu"', REFUSE + 'when = { "in0.width" = { min = 9 } }')
    assert (node.placement, node.undecided, node.findings) == ("unknown", ["r1"], [])


def test_the_worst_placement_wins_unless_it_is_overridden():
    assert placements(CONV, 'placement = "npu"', REFUSE) == ["cpu"]
    assert placements(CONV, 'placement = "npu"\noverrides = ["r1"]', REFUSE) == ["npu"]


def test_a_default_speaks_only_where_nothing_else_places():
    subject = graph("(float[4] x) => (y) { a = Relu(x) y = Sign(a) }")
    assert placements(subject, 'ops = ["Relu"]\nplacement = "npu"', REFUSE + "otherwise = true") == ["npu", "cpu"]


def test_a_users_placement_outranks_a_built_in_one():
    subject = graph("(float[4] x) => (y) { y = Hardmax(x) }")
    assert placements(subject, target="tda4vm") == ["cpu"]
    assert placements(subject, 'ops = ["Hardmax"]\nplacement = "npu"', target="tda4vm") == ["npu"]


def test_a_suspicion_is_shown_but_places_nothing_on_the_cpu():
    (node,) = judged(CONV, REFUSE, evidence="inferred")
    assert (node.placement, [finding.fails for finding in node.findings]) == ("unknown", [False])


def test_a_finding_holds_the_values_seen():
    rule = """kind = "slow"
    when = { "attr.group" = 1 }
    message = "{attr.kernel_shape} {attr.pads}"
    advice = "{node} {input}"
    """
    (finding,) = judged(CONV, rule)[0].findings
    assert (finding.message, finding.advice, finding.seen) == ("3x3 0,0,0,0", "y x", {"attr.group": "1"})


def test_a_misspelt_feature_names_the_rule_and_the_likely_one():
    with pytest.raises(InputError, match=r"'r0'.*'widht'.*'width'"):
        judged(CONV, REFUSE + 'when = { "in0.widht" = 1 }')


@pytest.mark.parametrize(
    ("body", "outputs", "step", "more", "is_fused"),
    [
        ("s = Sigmoid(x) y = Mul(x, s)", "y", "", "", True),
        ("s = Sigmoid(x) y = Mul(s, x)", "y", "", "", True),
        ("s = Sigmoid(x) y = Mul(z, s)", "y", "", "", False),
        ("s = Sigmoid(x) y = Mul(x, s)", "y, s", "", "", False),
        ("s = Sigmoid(x) o = Relu(s) y = Mul(x, s)", "y, o", "", "", False),
        ("s = Sigmoid(x) o = Relu(s) y = Mul(x, s)", "y, o", ", shared = true", "", True),
        ("s = Sigmoid(x) o = Relu(z) y = Mul(x, s)", "y, o", "", "", True),
        ("s = Sigmoid(x) o = Relu(z) y = Mul(x, s)", "y, o", "", "consecutive = true", False),
        ("s = Sigmoid(x) y = Mul(x, s)", "y", ', when = { "in0.rank" = 2 }', "", False),
    ],
)
def test_a_fusion_replaces_the_placement_of_its_members(body, outputs, step, more, is_fused):
    subject = graph(f"(float[4] x, float[4] z) => ({outputs}) {{ {body} }}")
    nodes = judged(subject, REFUSE, f'{SWISH % step}placement = "npu"\n{more}')
    assert [node.name for node in nodes if node.placement == "npu"] == (["s", "y"] if is_fused else [])


def test_a_finding_about_a_pattern_stands_on_every_node_of_it():
    subject = graph("(float[4] x) => (y) { s = Sigmoid(x) m = Mul(x, s) y = Relu(m) }")
    nodes = judged(subject, SWISH % "" + 'kind = "crash"\nmessage = "It hangs."')
    assert [len(node.findings) for node in nodes] == [1, 1, 0]


def test_a_learned_rule_may_name_an_operator_that_looks_misspelt():
    rule = {"id": "r", "evidence": "measured", "source": "npufit probe on a board", "ops": ["GlobalAvgPool"]}
    assert check(CONV, resolve(None, profiles=[msgspec.convert({"rule": [rule]}, Profile)])).nodes


@pytest.mark.parametrize(("width", "found", "undecided"), [("W", 0, ["r0"]), (16, 1, []), (4, 0, [])])
def test_a_defect_whose_step_needs_a_run_time_shape_is_undecided(width, found, undecided):
    subject = graph(f"(float[1,{width}] x) => (y) {{ s = Sigmoid(x) y = Mul(x, s) }}")
    rule = SWISH % ', when = { "in0.width" = { min = 9 } }' + 'kind = "crash"\nmessage = "It hangs."'
    assert [(len(node.findings), node.undecided) for node in judged(subject, rule)] == [(found, undecided)] * 2


@pytest.mark.parametrize(
    ("body", "feature", "value"),
    [
        ("y = Identity(x)", "operations", 0),
        ("y = Relu(x)", "model.listed_weights", 0),
        ("y = Pad(x, pads)", "last_axis_pad", 2),
        ("q = QuantizeLinear(x, scale) t = Transpose(q) y = Abs(t)", "in0.moved_codes", True),
        ("s = Sigmoid(x) m = Mul(x, scale) y = Concat<axis = 1>(s, m)", "joins_scores_and_pixels", True),
        ("m = Mul(x, scale) y = Concat<axis = 1>(x, m)", "joins_scores_and_pixels", False),
    ],
)
def test_features(body, feature, value):
    subject = graph(f"(float[1,4] x) => (y) {{ {body} }}", pads=[0, 1, 3, 2], scale=8.0)
    assert reader(feature)(subject.op(subject.nodes[-1])) == value
