"""Small builders for the rule tables."""

import numpy as np
from onnx import helper, numpy_helper

from npufit.graph import load
from npufit.prediction.check import check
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
    body = proto.graph
    types = load(proto).types
    channels = {weight.name: weight.dims[0] for weight in body.initializer if per_channel and len(weight.dims) > 1}
    wrapped, nodes = set(), []

    def wrap(source, result):
        shape = (channels[source],) if source in channels else ()
        grid = [f"{source}_scale", f"{source}_zero"]
        body.initializer.append(numpy_helper.from_array(np.full(shape, 0.1, np.float32), grid[0]))
        body.initializer.append(numpy_helper.from_array(np.full(shape, zero_point, dtype), grid[1]))
        nodes.append(helper.make_node("QuantizeLinear", [source, *grid], [f"{source}_codes"], axis=0))
        nodes.append(helper.make_node("DequantizeLinear", [f"{source}_codes", *grid], [result], axis=0))

    def is_wanted(name):
        return name and name not in skip and types[name].dtype == np.float32

    for node in body.node:
        for index, name in enumerate(node.input):
            if is_wanted(name):
                if name not in wrapped:
                    wrapped.add(name)
                    wrap(name, f"{name}_real")
                node.input[index] = f"{name}_real"
        nodes.append(node)
        if node.output[0] == "y" and is_wanted("y"):
            node.name, node.output[0] = "y", "y_raw"
            wrap("y_raw", "y")
            nodes[-1].name = "y_dequantize"
    body.ClearField("node")
    body.node.extend(nodes)
    return proto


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
