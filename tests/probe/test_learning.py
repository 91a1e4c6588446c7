from npufit.check.learning import Example, learn, rules_of
from npufit.targets.schema import Profile
from tests.support import graph, verdicts


def conv(size=8, channels=4, kernel=3, dilations="1,1", strides="1,1", then=""):
    last = f"y = {then}(c)" if then else ""
    text = f"""(float[1,{channels},{size},{size}] x) => ({"y" if then else "c"}) {{
        [conv] c = Conv<dilations=[{dilations}], strides=[{strides}]>(x, w) {last} }}"""
    return graph(text, w=(4, channels, kernel, kernel))


def example(subject):
    return Example(*subject.ops())


def flags(lessons, subject):
    profile = Profile(rule=[rule for one in lessons for rule in rules_of(one, "learned", "wrong-result", source="a test")])
    return bool(verdicts(subject, None, profiles=[profile])["conv"].findings)


def test_a_setting_is_blamed_rather_than_the_sizes_that_came_with_it():
    failing = [conv(12, dilations="2,2"), conv(13, dilations="1,2"), conv(14, 3, dilations="3,1", strides="2,2")]
    failing.append(conv(15, kernel=2, dilations="2,2"))
    healthy = [conv(), conv(9, 3), conv(strides="2,2"), conv(kernel=2)]
    lessons = learn(list(map(example, failing)), list(map(example, healthy)))
    assert len(lessons) == 1
    assert flags(lessons, conv(10, 32, dilations="4,4"))
    assert not flags(lessons, conv(40, 32))


def test_one_example_gives_a_narrow_rule_without_sizes():
    lessons = learn([example(conv(dilations="2,2"))], [])
    assert flags(lessons, conv(31, 16, dilations="2,2"))
    assert not flags(lessons, conv())


def test_a_limit_on_size_is_learned_when_nothing_else_explains_it():
    lessons = learn(
        [example(conv(channels=n)) for n in (65, 80, 99, 128)], [example(conv(channels=n)) for n in (3, 64)]
    )
    assert flags(lessons, conv(20, 300))
    assert not flags(lessons, conv(20, 48))


def test_several_operators_give_a_pattern():
    lessons = learn([example(conv(then="Relu"))], [example(conv()), example(conv(then="Tanh"))])
    assert flags(lessons, conv(20, then="Relu"))
    assert not flags(lessons, conv(20, then="Tanh"))
    assert not flags(lessons, conv(20))


def test_a_failure_that_a_healthy_twin_contradicts_is_only_inferred():
    (lesson,) = learn([example(conv())], [example(conv())])
    assert [rule.evidence for rule in rules_of(lesson, "learned", "crash", source="a test")] == ["inferred"]
