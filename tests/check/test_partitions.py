import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npufit.prediction.check import check
from npufit.prediction.partitions import partition
from npufit.rules.schema import Partitioning
from npufit.rules.target import resolve
from tests.support import graph
from tests.targets.cases import ints

IN_FILE_ORDER = Partitioning(method="consecutive")
BREADTH_FIRST = Partitioning(method="consecutive", order="breadth-first")


def network(body, inputs="x", **weights):
    declared = ", ".join(f"float[1,4] {name}" for name in inputs)
    return graph(f"({declared}) => (y) {{ {body} }}", **weights)


def groups(subject, way):
    """Every Sign is refused. A group is written as the names of its nodes."""
    refused = {node for node in subject.nodes if node.op == "Sign"}
    return ["".join(node.name for node in group) for group in partition(subject, refused, way).groups]


def chain(links):
    """R for a Relu, S for a Sign."""
    names = ["x", *(f"n{index}" for index in range(1, len(links))), "y"]
    ops = {"R": "Relu", "S": "Sign"}
    return network(" ".join(f"{out} = {ops[link]}({source})" for link, source, out in zip(links, names, names[1:])))


@pytest.mark.parametrize("way", [Partitioning(), IN_FILE_ORDER, BREADTH_FIRST])
def test_a_refused_node_splits_a_chain(way):
    assert groups(network("a = Relu(x) s = Sign(a) y = Relu(s)"), way) == ["a", "y"]


def test_a_run_joins_the_one_group_that_feeds_it():
    subject = network("a = Relu(x) s = Sign(a) b = Relu(a) t = Sign(a) y = Add(a, b)")
    assert groups(subject, IN_FILE_ORDER) == ["aby"]


def test_a_graph_input_blocks_the_join():
    subject = network("a = Relu(x) s = Sign(a) y = Add(a, x)")
    assert groups(subject, IN_FILE_ORDER) == ["a", "y"]
    assert groups(subject, Partitioning()) == ["ay"]


def test_a_weight_does_not_block_the_join():
    assert groups(network("a = Relu(x) s = Sign(a) y = Add(a, w)", w=(4,)), IN_FILE_ORDER) == ["ay"]


def test_a_refused_constant_node_ends_a_run():
    assert groups(network("a = Relu(x) s = Sign(w) y = Add(a, s)", w=(4,)), IN_FILE_ORDER) == ["a", "y"]


def test_the_visiting_order_changes_the_groups():
    subject = network("a = Relu(x) b = Relu(a) c = Add(b, x) s = Sign(a) y = Add(c, s)")
    assert groups(subject, IN_FILE_ORDER) == ["abc", "y"]
    assert groups(subject, BREADTH_FIRST) == ["ab", "cy"]


def test_a_second_root_waits_for_the_queue_to_empty():
    subject = network("a = Relu(x) s = Sign(z) b = Add(a, x) y = Add(b, s)", inputs="xz")
    assert groups(subject, IN_FILE_ORDER) == ["a", "by"]
    assert groups(subject, BREADTH_FIRST) == ["ab", "y"]


def test_a_long_run_is_split_and_not_joined_again():
    way = Partitioning(method="consecutive", max_nodes=2)
    assert groups(chain("RRRRR"), way) == ["n1n2", "n3n4", "y"]


@pytest.mark.parametrize(("sdk", "last"), [("9.2", "cpu"), ("11.2", "npu")])
def test_past_sixteen_subgraphs_the_first_or_the_largest_stay(sdk, last):
    result = check(chain("RS" * 17 + "RR"), resolve("tda4vh", sdk))
    left_over = [node for node in result.nodes if node.op == "Relu" and node.placement == "cpu"]
    assert (result.partitions, result.nodes[-1].placement) == (16, last)
    assert {finding.rule for node in left_over for finding in node.findings} == {"tidl-too-many-subgraphs"}


@pytest.mark.parametrize(("sdk", "partitions"), [("9.2", 2), ("11.2", 1)])
def test_later_releases_drop_a_subgraph_that_only_reshapes(sdk, partitions):
    subject = network("a = Relu(x) s = Sign(a) y = Reshape(s, shape)", shape=ints(1, 2, 2))
    assert check(subject, resolve("tda4vh", sdk)).partitions == partitions


def merged_until_stable(subject):
    """The vendor's procedure step by step, in quadratic time."""
    runs = [[]]
    for node in subject.nodes:
        if node.op == "Sign":
            runs.append([])
        else:
            runs[-1].append(node)
    runs = [run for run in runs if run]

    def is_fed_by(later, earlier):
        return all(subject.producers.get(name) in earlier + later for node in later for name in node.inputs)

    while pair := next(((i, j) for i in runs[::-1] for j in runs[::-1] if i is not j and is_fed_by(j, i)), None):
        pair[0].extend(pair[1])
        runs.remove(pair[1])
    return sorted(sorted(node.name for node in run) for run in runs)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=14))
def test_one_pass_equals_merging_until_stable(steps):
    names, body = ["x"], []
    for index, (is_refused, *distances) in enumerate(steps):
        left, right = (names[-min(distance, len(names))] for distance in distances)
        names.append("y" if index == len(steps) - 1 else f"n{index}")
        body.append(f"{names[-1]} = Sign({left})" if is_refused else f"{names[-1]} = Add({left}, {right})")
    subject = network(" ".join(body))
    found = partition(subject, {node for node in subject.nodes if node.op == "Sign"}, IN_FILE_ORDER).groups
    assert sorted(sorted(node.name for node in group) for group in found) == merged_until_stable(subject)
