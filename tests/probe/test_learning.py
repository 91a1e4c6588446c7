import numpy as np

from npufit.learning import Example, learn, rules_of
from npufit.rules.schema import Profile
from tests.support import graph, verdicts


def conv(size=8, channels=4, kernel=3, dilations="1,1", strides="1,1", then=""):
    last = f"y = {then}(c)" if then else ""
    text = f"""(float[1,{channels},{size},{size}] x) => ({"y" if then else "c"}) {{
        [it] c = Conv<dilations=[{dilations}], strides=[{strides}]>(x, w) {last} }}"""
    return graph(text, w=(4, channels, kernel, kernel))


def example(subject):
    return Example(*subject.ops())


def evidence(hypotheses, subject):
    rules = [rule for one in hypotheses for rule in rules_of(one, "learned", "wrong-result", source="a test")]
    return [finding.evidence for finding in verdicts(subject, None, profiles=[Profile(rule=rules)])["it"].findings]


def flags(hypotheses, subject):
    return evidence(hypotheses, subject) == ["measured"]


def test_a_setting_is_blamed_rather_than_the_sizes_that_came_with_it():
    failing = [conv(12, dilations="2,2"), conv(13, dilations="1,2"), conv(14, 3, dilations="3,1", strides="2,2")]
    failing.append(conv(15, kernel=2, dilations="2,2"))
    healthy = [conv(), conv(9, 3), conv(strides="2,2"), conv(kernel=2)]
    hypotheses = learn(list(map(example, failing)), list(map(example, healthy)))
    assert len(hypotheses) == 1
    assert flags(hypotheses, conv(10, 32, dilations="4,4"))
    assert not flags(hypotheses, conv(40, 32))


def test_one_example_gives_a_narrow_rule_without_sizes():
    hypotheses = learn([example(conv(dilations="2,2"))], [])
    assert flags(hypotheses, conv(31, 16, dilations="2,2"))
    assert not flags(hypotheses, conv())


def test_a_limit_on_size_is_learned_when_nothing_else_explains_it():
    hypotheses = learn(
        [example(conv(channels=n)) for n in (65, 80, 99, 128)], [example(conv(channels=n)) for n in (3, 64)]
    )
    assert flags(hypotheses, conv(20, 300))
    assert not flags(hypotheses, conv(20, 48))


def test_a_size_that_one_example_blames_is_measured_only_there():
    hypotheses = learn([example(conv(channels=128))], [example(conv(channels=64))])
    assert evidence(hypotheses, conv(channels=128)) == ["measured"]
    assert evidence(hypotheses, conv(20, channels=256)) == ["inferred"]
    assert not evidence(hypotheses, conv(channels=32))


def test_a_form_that_only_healthy_examples_have_is_no_more_than_suspected():
    def gather(shape, axis, picks):
        return graph(f"(float[{shape}] x) => (y) {{ [it] y = Gather<axis={axis}>(x, i) }}", i=np.zeros(picks, int))

    failing = [gather(f"2,3,4,5,{width}", 0, 3) for width in range(6, 10)]
    healthy = [gather(f"2,3,4,5,{width}", axis, picks) for width in (6, 9) for axis, picks in ((1, 3), (2, ()))]
    healthy += [gather(f"2,3,4,{width}", 0, picks) for width in (6, 9) for picks in (3, ())]
    healthy += [gather(f"1,3,4,5,{width}", 0, 3) for width in (6, 9)]
    hypotheses = learn(list(map(example, failing)), list(map(example, healthy)))
    assert flags(hypotheses, gather("2,3,4,5,20", 0, 3))
    assert evidence(hypotheses, gather("2,3,4,5,20", 0, ())) == ["inferred"]


def test_a_mode_that_was_never_run_is_no_more_than_suspected():
    def resize(mode):
        text = f'(float[1,2,4,4] x) => (y) {{ [it] y = Resize<coordinate_transformation_mode="{mode}">(x, "", s) }}'
        return graph(text, s=[1, 1, 1.0, 1])

    failing = [resize(mode) for mode in ("asymmetric", "align_corners", "pytorch_half_pixel")] * 2
    hypotheses = learn(list(map(example, failing)), [example(resize("half_pixel"))])
    assert flags(hypotheses, resize("asymmetric"))
    assert evidence(hypotheses, resize("tf_half_pixel_for_nn")) == ["inferred"]


def test_a_setting_without_a_default_is_blamed_and_the_weights_are_not():
    def gru(seed, clip=""):
        w, r = np.random.default_rng(seed).normal(size=(2, 1, 12, 4))
        return graph(f"(float[2,1,4] x) => (y) {{ [it] y = GRU<hidden_size=4{clip}>(x, w, r) }}", w=w, r=r)

    hypotheses = learn([example(gru(seed, ", clip=0.5")) for seed in range(4)], [example(gru(seed)) for seed in (4, 5)])
    assert flags(hypotheses, gru(6, ", clip=2.0"))
    assert not any(evidence(hypotheses, gru(seed)) for seed in range(4))


def test_several_operators_give_a_pattern():
    hypotheses = learn([example(conv(then="Relu"))], [example(conv()), example(conv(then="Tanh"))])
    assert flags(hypotheses, conv(20, then="Relu"))
    assert not flags(hypotheses, conv(20, then="Tanh"))
    assert not flags(hypotheses, conv(20))


def test_a_failure_that_a_healthy_twin_contradicts_is_only_inferred():
    (hypothesis,) = learn([example(conv())], [example(conv())])
    assert [rule.evidence for rule in rules_of(hypothesis, "learned", "crash", source="a test")] == ["inferred"]
