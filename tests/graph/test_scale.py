"""A patch must cost what it touches, however large the graph around it. Counted in calls, not in seconds."""

from npufit.api.fixing import fix_graph
from npufit.graph import Node, Patch, operators
from npufit.prediction.judge import Judge
from npufit.rules.target import resolve
from tests.support import graph


def test_the_next_operator_follows_patches_and_their_undoing():
    subject = graph("(float[4] x) => (y) { a = Relu(x) b = Neg(a) y = Abs(b) }")
    a, b, y = subject.nodes
    assert subject.next_operator(a) is b
    added = [Node.make("c", "Sin", ["a"], ["c"]), Node.make("d", "Cos", ["c"], ["b"])]
    undo = subject.apply(Patch.at(subject.positions[b], added, [b]))
    assert list(map(subject.next_operator, [a, *added])) == [*added, y]
    subject.apply(undo)
    assert list(map(subject.next_operator, [a, b, y])) == [b, y, None]


def test_a_hub_is_not_judged_again_for_each_neighbour(monkeypatch):
    count, judged, judge = 30, [], Judge.__call__
    monkeypatch.setattr(operators, "HUB_NEIGHBOURS", count // 2)
    monkeypatch.setattr(Judge, "__call__", lambda self, op: judged.append(op.name) or judge(self, op))
    branches = " ".join(f"n{i} = Neg(hub)" for i in range(count))
    join = f"y = Concat<axis=1>({', '.join(f'n{i}' for i in range(count))})"
    subject = graph(f"(float[1,8,4,4] x) => (y) {{ hub = Relu(x) {branches} {join} }}")
    _, result = fix_graph(subject, resolve("tda4vh", "9.2"))
    assert len(result.rewrites) == count
    assert max(judged.count("hub"), judged.count("y")) < count
