"""Small builders for the rule tables."""

import numpy as np

from npufit.graph import QuantParams, load, to_proto
from npufit.prediction.check import check
from npufit.quantization.parameters import QuantPlan
from npufit.quantization.writer import write_qdq
from npufit.rules.target import resolve
from tests.support import model


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def one(shape, body, opset=13, **weights):
    """A float model with the input x. Further inputs are written after a semicolon: "1,8; float[8,2] b"."""
    first, *more = shape.split(";")
    return model(f"({', '.join([f'float[{first}] x', *more])}) => (y) {{ {body} }}", opset, **weights)


def quantized(proto, zero_point=0, dtype=np.int8, skip=(), per_channel=False):
    """The same model with Q and DQ on every float tensor but those in `skip`. Only the structure is meaningful."""
    graph, plan = load(proto), QuantPlan()

    def parameters(shape=(), axis=None):
        return QuantParams(np.full(shape, 0.1, np.float32), np.full(shape, zero_point, dtype), axis)

    for node in graph.nodes:
        for position, name in enumerate(node.inputs + node.outputs):
            known = graph.type(name)
            if name in skip or known.dtype != np.float32:
                continue
            if name not in graph.constants:
                plan.activations[name] = parameters()
            elif position < len(node.inputs):
                layout = (known.dims[:1], 0) if per_channel and len(known.dims) > 1 else ()
                plan.constants.setdefault(node, {})[position] = parameters(*layout)
    return to_proto(write_qdq(graph, plan))


def checked(proto, target):
    """`target` is "chip sdk [precision or firmware]". The model counts as having its shapes stored."""
    name, sdk, *extra = target.split()
    options = {"precision" if word.startswith("int") else "firmware": word for word in extra}
    return check(load(proto).copy(source=None), resolve(name, sdk, **options))


def findings(result):
    return [*result.findings, *(finding for node in result.nodes for finding in node.findings)]


def assert_only_first_draws(rule, target, hit, miss, miss_target=None):
    """The near miss, another model or another target, draws neither the rule nor anything that fails a check."""
    drawn = {finding.rule: finding for finding in findings(checked(hit, target))}
    assert rule in drawn
    assert "{" not in drawn[rule].message + drawn[rule].advice
    near = findings(checked(miss or hit, miss_target or target))
    assert [finding.rule for finding in near if finding.rule == rule or finding.fails] == []
