import pytest
from hypothesis import given
from hypothesis import strategies as st

from npufit.reduce.messages import Vocabulary
from tests.support import graph

WORDS = Vocabulary(graph('(float[4] x) => (y) { ["/head/a"] t = Relu(x) [second] y = Tanh(t) }'))


def is_same(first, later):
    return WORDS.gist(later, {}).is_like(WORDS.gist(WORDS.scrubbed(first), {}))


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ("12:01:07 /tmp/a1/model.onnx: 31 layers failed", "12:09:55 /tmp/zz/model.onnx: 1 layer failed", True),
        ("cannot map /head/a, second", "cannot map second", True),
        ("cannot map /head/a", "cannot map second", False),
        ("unsupported: Relu", "unsupported: Tanh", False),
        ("failed with error code 3110", "failed with error code 1002", False),
        ("E103(Import): bad", "E010(Import): bad", False),
        ("out of memory", "bad shape", False),
    ],
)
def test_the_same_fault(first, later, expected):
    assert is_same(first, later) is expected


@given(st.text(st.characters(codec="ascii"), max_size=60))
def test_a_line_is_like_itself_after_scrubbing(line):
    assert is_same(line, line)


def test_paths_and_hosts_are_hidden_but_node_names_are_not():
    line = "root@10.0.0.7: /head/a failed in /home/me/net.onnx"
    assert WORDS.scrubbed(line) == "<local>: /head/a failed in <local>"
    assert WORDS.scrubbed("cannot read /home/Jo Doe/secret net/x") == "cannot read <local> <local> <local>"
