import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npufit.errors import InputError
from npufit.rules.catalog import read_profile
from npufit.rules.profiles import merge_profile
from npufit.rules.schema import Limit, PatternStep, Rule

TYPED = """# Our bench notes
disable = ["qnn-*"]

[[rule]]  # found by hand
id = "mine"
ops = ["Relu"]
evidence = "measured"
source = "bench"
"""


def rule(name, **fields):
    return Rule(**{"id": name, "evidence": "measured", "source": "a run", "kind": "crash", "message": "No."} | fields)


def ids(path):
    return [one.id for one in read_profile(path).rule]


def test_a_new_profile_states_its_format_and_reads_back(tmp_path):
    steps = [
        PatternStep(name="a", ops=["Conv"], when={"attr.group": Limit(min=2)}),
        PatternStep(name="b", ops=["Relu"], inputs=["a"]),
    ]
    rules = [rule("one", pattern=steps, unless=[{"attr.min": Limit(excluded=float("-inf"))}, {"quantized": True}])]
    merge_profile(tmp_path / "p.toml", rules, "probe", toolchain="acme 1.0")
    assert (tmp_path / "p.toml").read_text().startswith('format = 1\ntoolchain = "acme 1.0"\n')
    assert read_profile(tmp_path / "p.toml").rule == rules


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_typed_rules_and_comments_survive(tmp_path, start, line_end):
    path = tmp_path / "p.toml"
    path.write_bytes((start + TYPED.replace("\n", line_end)).encode())
    merge_profile(path, [rule("old"), rule("mine")], "probe")
    merge_profile(path, [rule("new")], "probe", is_outdated=lambda _: True)
    assert ids(path) == ["mine", "new"]
    assert read_profile(path).rule[0].ops == ["Relu"]
    assert all(line + line_end in path.read_bytes().decode() for line in TYPED.splitlines())


def test_an_edited_rule_and_another_commands_rule_are_never_outdated(tmp_path):
    path = tmp_path / "p.toml"
    merge_profile(path, [rule("edited", message="Before."), rule("plain")], "probe")
    merge_profile(path, [rule("lesson")], "fix --learn")
    path.write_text(path.read_text().replace("Before.", "After."))
    merge_profile(path, [rule("edited")], "probe", is_outdated=lambda _: True)
    assert [(one.id, one.message) for one in read_profile(path).rule] == [("edited", "After."), ("lesson", "No.")]


@pytest.mark.parametrize("content", ["[project]\nname = 'x'\n", "not toml", "format = 99\n", "rule = []\n"])
def test_another_file_is_left_alone(tmp_path, content):
    path = tmp_path / "p.toml"
    path.write_text(content)
    with pytest.raises(InputError):
        merge_profile(path, [rule("one")], "probe")
    assert path.read_text() == content


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(min_size=1))
def test_any_text_stays_text_and_writing_twice_changes_nothing(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("profile") / "p.toml"
    rules = [rule("one", message=text + "\n\n[[rule]]\x1b", when={text: text})]
    merge_profile(path, rules, "probe", toolchain=text)
    first = path.read_bytes()
    assert merge_profile(path, rules, "probe", toolchain=text).rule == read_profile(path).rule == rules
    assert path.read_bytes() == first
