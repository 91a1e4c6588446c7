"""Marker values are planted wherever a model can hold one, and every byte of the bundle is searched for them."""

import string

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import npufit
from npufit.errors import InputError
from npufit.graph import load
from npufit.reduction.secrets import is_textbook
from npufit.reduction.tester import STATE_FILE
from tests.reduce.helpers import has, network, reduced
from tests.support import graph, model, run_cli

NOTHING_REMAINS = "No trained weights and no recorded data remain"
NUMBER_TYPES = [
    getattr(TensorProto, name)
    for name in "FLOAT DOUBLE FLOAT16 BFLOAT16 FLOAT8E4M3FN INT4 INT8 UINT8 INT16 UINT16 INT32 INT64 UINT64".split()  # noqa: SIM905
]


class Markers:
    """Hands out secrets, and knows the forms in which each could turn up."""

    def __init__(self, seed):
        self.generator, self.forms = np.random.default_rng(seed), set()

    def text(self):
        word = "".join(self.generator.choice(list(string.ascii_lowercase), 10))
        self.forms.add(word.encode())
        return word

    def numbers(self, shape=(), element=TensorProto.FLOAT, below=2**30):
        dtype = helper.tensor_dtype_to_np_dtype(element)
        if dtype.itemsize < 4:  # only a run of such values is rare enough to search for
            shape = shape if np.prod(shape) >= 16 else (24,)
            array = self.generator.uniform(1, 7 if "4" in dtype.name else 120, shape).astype(dtype)
            self.forms |= {array.tobytes()[:16], numpy_helper.from_array(array).raw_data[:16]}
        else:
            is_real = dtype.kind == "f"
            array = np.asarray(self.generator.uniform(*(1, 90) if is_real else (below // 4, below), shape)).astype(
                dtype
            )
            for value in array.flat[:3]:
                self.forms |= {value.tobytes(), str(value)[:7].encode()} if is_real or below > 2**24 else set()
                if not is_real and below > 2**24:
                    self.forms.add(onnx.AttributeProto(i=int(value)).SerializeToString()[1:])
            self.forms |= {array.tobytes()[:24]} if array.size > 2 else set()
        return array

    def tensor(self, name=None, *arguments):
        tensor = numpy_helper.from_array(self.numbers(*arguments), self.text() if name is None else name)
        tensor.doc_string = self.text()
        return tensor

    def sparse(self, name=None):
        places = np.sort(self.numbers((4,), TensorProto.INT64, 2**16))
        return helper.make_sparse_tensor(self.tensor(name, (4,)), numpy_helper.from_array(places, self.text()), [2**16])

    def found_in(self, folder):
        content = b"".join(path.read_bytes() for path in folder.iterdir())
        return [form for form in self.forms if form in content]


def op(kind, inputs, domain="", output="y", **attributes):
    return helper.make_node(kind, inputs, [output], domain=domain, **attributes)


def branch(m, nodes, **contents):
    result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, [m.text()])
    return helper.make_graph(nodes, m.text(), contents.pop("inputs", []), [result], doc_string=m.text(), **contents)


# Each of these takes the markers, and gives nodes from x, a float[4], to y, and their initializers.


def weight_of_any_type(m):
    name, size = m.text(), int(m.generator.choice([1, 3, 16, 600]))
    weight = m.tensor(name, () if size == 1 else (size,), m.generator.choice(NUMBER_TYPES))
    return [op("Cast", [name], output="c", to=1), op("ReduceMax", ["c"], output="r"), op("Add", ["x", "r"])], [weight]


def integer_bias(m):
    nodes = [op("Cast", ["x"], output="c", to=6), op("Add", ["c", "b"], output="s"), op("Cast", ["s"], to=1)]
    return nodes, [m.tensor("b", (4,), TensorProto.INT32)]


def constant_nodes(m):
    forms = {
        "value": m.tensor(None, (4,)),
        "value_float": float(m.numbers()),
        "value_floats": m.numbers((4,)).tolist(),
        "value_int": int(m.numbers((), TensorProto.INT64)),
        "value_ints": m.numbers((4,), TensorProto.INT64).tolist(),
    }
    nodes = [op("Constant", [], output=key, **{key: value}) for key, value in forms.items()]
    nodes += [op("Cast", [key], output=f"{key}_real", to=1) for key in forms]
    return [*nodes, op("Sum", ["x", *(f"{key}_real" for key in forms)])], []


def strings(m):
    nodes = [
        op("Constant", [], output="a", value_string=m.text()),
        op("Constant", [], output="b", value_strings=[m.text()]),
    ]
    words = helper.make_tensor("words", TensorProto.STRING, [2], [m.text().encode(), m.text().encode()])
    return [*nodes, op("Reads", ["x", "a", "b", "words"], "vendor")], [words]


def learned_settings(m):
    low, high = np.sort(m.numbers((2,)))
    nodes = [op("LeakyRelu", ["x"], output="a", alpha=float(m.numbers())), op("Clip", ["a", "low", "high"], output="b")]
    nodes += [
        op("Pad", ["b", "pads", "fill"], output="c"),
        op("ConstantOfShape", ["four"], output="d", value=m.tensor(None, (1,))),
    ]
    arrays = {"low": low, "high": high, "pads": np.array([1, -1]), "fill": m.numbers(), "four": np.array([4])}
    return [*nodes, op("Add", ["c", "d"])], [numpy_helper.from_array(array, name) for name, array in arrays.items()]


def custom_attributes(m):
    attributes = {
        "axis": int(m.numbers((), TensorProto.INT64)),
        "pads": m.numbers((4,), TensorProto.INT64).tolist(),
        "gain": float(m.numbers()),
        "table": m.numbers((40,)).tolist(),
        "mode": m.text(),
        "labels": [m.text(), m.text()],
        "tensor": m.tensor(None, (5,)),
        "tensors": [m.tensor(None, (5,)), m.tensor(None, (2,), TensorProto.INT64)],
        "sparse": m.sparse(),
        "sparses": [m.sparse()],
        "graphs": [branch(m, [op("Add", ["x", "w"], output="u")], initializer=[m.tensor("w", (4,))])],
    }
    return [op("Layer", ["x"], "vendor", **attributes)], []


def custom_operator_with_a_standard_name(m):
    return [op("Reshape", ["x", "w"], "vendor")], [m.tensor("w", (3,), TensorProto.INT64)]


def context_blob(m):
    blob = b"\x00\x90" + m.numbers((300,)).tobytes()
    notes = {key: m.text() for key in ("partition_name", "onnx_model_filename", "notes")}
    return [op("EPContext", ["x"], "com.microsoft", ep_cache_context=blob, embed_mode=1, **notes)], []


def tables(m):
    keys, labels = m.numbers((2,), TensorProto.INT64).tolist(), [m.text(), m.text()]
    return [
        op("Scaler", ["x"], "ai.onnx.ml", "a", offset=m.numbers((4,)).tolist(), scale=m.numbers((4,)).tolist()),
        op("Cast", ["a"], output="b", to=7),
        op("LabelEncoder", ["b"], "ai.onnx.ml", "c", keys_int64s=keys, values_strings=labels, default_string=m.text()),
        op("LabelEncoder", ["c"], "ai.onnx.ml", keys_strings=labels, values_floats=m.numbers((2,)).tolist()),
    ], []


def tree(m):
    ids = {"nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [3, 0, 0]}
    ids |= {
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    }
    ids |= {"target_treeids": [0, 0], "target_nodeids": [1, 2], "target_ids": [0, 0], "n_targets": 1}
    values = {"nodes_values": m.numbers((3,)).tolist(), "target_weights": m.numbers((2,)).tolist()}
    row = op("Flatten", ["x"], output="row", axis=0)
    return [row, op("TreeEnsembleRegressor", ["row"], "ai.onnx.ml", **ids, **values)], []


def branches_that_share_a_name(m):
    """In one branch it is a shape, and in the other a secret."""
    shape = numpy_helper.from_array(np.array([4]), "w")
    first = branch(m, [op("Reshape", ["x", "w"], output="u")], initializer=[shape])
    nodes = [op("Cast", ["w"], output=(name := m.text()), to=1), op("Add", ["x", name], output="v")]
    second = branch(m, nodes, initializer=[m.tensor("w", (1,), TensorProto.INT64)])
    return [op("If", ["flag"], then_branch=first, else_branch=second)], [
        numpy_helper.from_array(np.array(True), "flag")
    ]


def sparse_in_a_branch(m):
    name = m.text()
    first = branch(m, [op("Reads", ["x", name], "vendor", "u")], sparse_initializer=[m.sparse(name)])
    second = branch(m, [op("Constant", [], output="s", sparse_value=m.sparse()), op("Reads", ["s"], "vendor", "v")])
    return [op("If", ["flag"], then_branch=first, else_branch=second)], [
        numpy_helper.from_array(np.array(True), "flag")
    ]


def loop(m):
    state = m.text()
    kinds = {"step": (7, []), "again": (9, []), state: (1, [4])}
    inputs = [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()]
    nodes = [op("Identity", ["again"], output="more"), op("Constant", [], output="c", value=m.tensor(None, (4,)))]
    body = branch(
        m,
        [*nodes, op("Sum", [state, "c", "w", "outer"], output="next")],
        inputs=inputs,
        initializer=[m.tensor("w", (4,))],
    )
    body.output.insert(0, helper.make_tensor_value_info("more", 9, []))
    return [op("Loop", ["trips", "", "x"], body=body)], [
        numpy_helper.from_array(np.array(2), "trips"),
        m.tensor("outer", (4,)),
    ]


def quantized(m):
    nodes = [op("QuantizeLinear", ["x", "s"], output="q"), op("DequantizeLinear", ["q", "s"], output="d")]
    nodes += [op("DequantizeLinear", ["codes", "each"], output="w", axis=1), op("MatMul", ["d", "w"])]
    return nodes, [m.tensor("s"), m.tensor("codes", (4, 8), TensorProto.INT8), m.tensor("each", (8,))]


def token_ids(m):
    return [op("Gather", ["table", "tokens"], output="g"), op("Add", ["g", "x"])], [m.tensor("table", (2**15, 4))]


def sequence(m):
    return [op("Mul", ["x", "w"], output="p"), op("SequenceConstruct", ["p"])], [m.tensor("w", (4,))]


def function(m):
    return [op("Block", ["x"], "local", gain=float(m.numbers()))], []


PLACES = [
    *(weight_of_any_type, integer_bias, constant_nodes, strings, learned_settings, custom_attributes, context_blob),
    *(custom_operator_with_a_standard_name, tables, branches_that_share_a_name, sparse_in_a_branch, loop, quantized),
    *(token_ids, sequence, function),
]


def planted(place, m, folder):
    """The model's file, with external data, and its inputs. A layer with weights comes first, and is cut away."""
    nodes, weights = place(m)
    feeds = {m.text(): m.numbers((4,))}
    first = op("Mul", [*feeds, "first"], output="x", name=m.text())
    for node in (first, *nodes):
        node.name, node.doc_string = m.text(), m.text()
        node.metadata_props.add(key=m.text(), value=m.text())
    weights.append(m.tensor("first", (4,)))
    m.forms |= {value.tobytes() for value in next(iter(feeds.values())) * numpy_helper.to_array(weights[-1])}
    feeds |= {"tokens": m.numbers((12,), TensorProto.INT64, 2**15)} if place is token_ids else {}
    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()
    ]
    make = helper.make_tensor_sequence_value_info if place is sequence else helper.make_tensor_value_info
    output = make("y", 1, [m.text(), m.text()] if place in (token_ids, tree) else [m.text()])
    body = helper.make_graph([first, *nodes], m.text(), inputs, [output], weights, m.text())
    opsets = {"": 21, "ai.onnx.ml": 3, "com.microsoft": 1, "vendor": 1, "local": 1, m.text(): 1}
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    proto = helper.make_model(body, opset_imports=imports, ir_version=10, producer_name=m.text(), doc_string=m.text())
    helper.set_model_props(proto, {m.text(): m.text()})
    if place is function:
        leaky = op("LeakyRelu", ["b"], output="out", name=m.text())
        leaky.attribute.add(name="alpha", ref_attr_name="gain", type=onnx.AttributeProto.FLOAT)
        inner = [
            op("Constant", [], output=(name := m.text()), value=m.tensor(None, (4,))),
            op("Add", ["a", name], output="b"),
        ]
        proto.functions.append(
            helper.make_function("local", "Block", ["a"], ["out"], [*inner, leaky], imports, ["gain"])
        )
    onnx.save(proto, folder / "in.onnx", save_as_external_data=True, location=m.text(), size_threshold=64)
    return folder / "in.onnx", feeds


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=max(2, settings().max_examples // 20))
@given(seed=st.integers(0, 2**32), shrink=st.booleans(), target=st.sampled_from([None, "tda4vm", "stm32n6"]))
def test_no_marker_reaches_the_bundle(tmp_path_factory, place, seed, shrink, target):
    m, folder = Markers(seed), tmp_path_factory.mktemp("planted")
    file, feeds = planted(place, m, folder)
    needed = sorted(node.op for node in load(file).nodes[1:])

    def ask(candidate):
        types = [node.op for node in load(candidate / "model.onnx").nodes]
        return "shows" if all(types.count(one) >= needed.count(one) for one in needed) else "gone"

    result = npufit.reduce(file, target, output=folder / "out", ask=ask, inputs=feeds, anonymize=True, shrink=shrink)
    assert m.found_in(folder / "out") == []
    assert not result.original_names
    assert NOTHING_REMAINS in (folder / "out/report.md").read_text()
    (folder / "out").rename(folder.with_name(f"{folder.name}-out"))
    assert len(m.found_in(folder)) > 10, "the search finds the markers where they are"


def test_the_links_of_a_tree_cannot_be_made_up(tmp_path):
    file, feeds = planted(tree, Markers(0), tmp_path)
    with pytest.raises(InputError, match=r"y\.nodes_"):
        reduced(load(file), lambda one: one.graph.nodes[-1].domain, tmp_path / "out", feeds=feeds)


@pytest.mark.parametrize("anonymize", [False, True])
def test_values_that_the_fault_needs_are_refused_and_then_kept_on_request(tmp_path, anonymize):
    original = load(network(3))
    needed = original.value("w2")

    def test(candidate):
        weights = candidate.graph.weights
        return any(np.array_equal(weights[name].array, needed) for name in weights) and "error: conv2 overflows"

    with pytest.raises(InputError, match=r"your own values in w2\. .*--keep-values"):
        reduced(original, test, tmp_path, anonymize=anonymize)
    assert [path.name for path in tmp_path.iterdir()] == [STATE_FILE]
    assert "conv2" not in (tmp_path / STATE_FILE).read_text()
    result = reduced(original, pytest.fail, tmp_path, anonymize=anonymize, keep_values=True)
    report = (tmp_path / "report.md").read_text()
    assert [one.shape for one in result.original_data] == [[6, 6, 3, 3]]
    assert ("Original weights or data remain" in report, NOTHING_REMAINS in report) == (True, False)
    assert result.message.startswith("error: n0 overflows" if anonymize else "error: conv2 overflows")


def test_the_command_refuses_with_status_2(tmp_path):
    proto = model('(float[4] x) => (float[4] y) { y = vendor.Layer <blob = "topsecret"> (x) }')
    proto.opset_import.append(helper.make_opsetid("vendor", 1))
    onnx.save(proto, tmp_path / "in.onnx")
    command = [
        "reduce",
        tmp_path / "in.onnx",
        "--check",
        "sh -c '! grep -q topsecret $0' {model}",
        "-o",
        tmp_path / "out",
    ]
    refused = run_cli(*command)
    assert (refused.exit_code, "y.blob" in refused.stderr) == (2, True)
    assert "vendor.Layer" in run_cli(*command, "--keep-values").stdout


@pytest.mark.parametrize(
    "test",
    [lambda x: np.nanmax(x) > 900, lambda x: np.isnan(x).any(), lambda x: np.isinf(x).any(), lambda x: (x == 0).any()],
    ids=["a peak", "a NaN", "an infinity", "a zero"],
)
def test_a_fault_that_needs_an_extreme_value_needs_no_data(tmp_path, test):
    x = np.random.default_rng(0).standard_normal(4096).astype(np.float32)
    x[:4] = 1001.7, np.nan, -np.inf, 0
    small = graph("(float[4096] x) => (y) { y = Neg(x) }")
    result = reduced(
        small, lambda one: "x" in one.feeds and test(one.feeds["x"]), tmp_path, feeds={"x": x}, sees_inputs=True
    )
    assert not result.original_data
    assert set(np.load(tmp_path / "inputs.npz")["x"]).isdisjoint([x[0], *x[4:20]])


@pytest.mark.parametrize("values", [[731.947, 731.948, 731.946], [29871], [20011, 20011], [20011, 20012]])
def test_made_up_values_give_away_neither_the_mean_nor_the_ends(tmp_path, values):
    x = np.array(values, np.float32 if isinstance(values[0], float) else np.int64)
    small = graph(f"({'float' if x.dtype.kind == 'f' else 'int64'}[{x.size}] x) => (y) {{ [n] y = Neg(x) }}")
    reduced(small, has("n"), tmp_path, feeds={"x": x})
    assert np.abs(np.load(tmp_path / "inputs.npz")["x"] - x).min() > 1


def test_structure_stays_and_is_listed(tmp_path):
    text = """(float[2,3,20,22] x) => (y) {
        [shape] s = Shape(x)  [pick] n = Gather(s, first)  [join] wanted = Concat <axis=0> (n, rest)
        [grow] g = Resize <mode="nearest"> (x, , scales)  [flat] y = Reshape(g, wanted)
    }"""
    whole = graph(text, first=np.array([0]), rest=np.array([3, 2750]), scales=np.array([1, 1, 2.5, 2.5]))
    result = reduced(whole, has("shape", "pick", "join", "grow", "flat"), tmp_path)
    assert {one.name: one.role for one in result.original_data} == dict.fromkeys(("first", "rest", "scales"), "setting")
    assert "Original shapes and settings: first [1], rest [2], scales [4]." in (tmp_path / "report.md").read_text()


def test_data_is_no_setting_because_one_is_computed_from_it(tmp_path):
    text = "(float[40] x, int64[3] ids) => (y) { [pick] n = Gather(ids, first) [cut] y = Slice(x, first, n) }"
    feeds = {"x": np.ones(40, np.float32), "ids": np.array([20, 20011, 29871])}
    reduced(graph(text, first=np.array([0])), has("pick", "cut"), tmp_path, feeds=feeds)
    assert not np.isin([20011, 29871], np.load(tmp_path / "inputs.npz")["ids"]).any()


def test_made_up_scales_still_fit_one_another(tmp_path):
    text = """(float[1,2,4,4] x) => (y) {
        q = QuantizeLinear(x, into, zero)  d = DequantizeLinear(q, back, zero)
        w = DequantizeLinear <axis=0> (codes, each)  b = DequantizeLinear <axis=0> (offsets, product)
        [conv] y = Conv(d, w, b)
    }"""
    step, each = np.float32(0.0371), np.array([0.0113, 0.0291], np.float32)
    codes, offsets = np.arange(4, dtype=np.int8).reshape(2, 2, 1, 1), np.array([711, -93], np.int32)
    scales = {"into": step, "back": step, "each": each, "product": step * each, "zero": np.uint8(117)}
    result = reduced(graph(text, codes=codes, offsets=offsets, **scales), has("conv"), tmp_path)
    value = load(tmp_path / "model.onnx").value
    assert not result.original_data
    assert not any(np.isin(value(name), old).any() for name, old in scales.items())
    assert value("into") == value("back")
    np.testing.assert_array_equal(value("product"), value("into") * value("each"))


@pytest.mark.parametrize("value", [0, -1, 0.5, 6, 1e-5, -1e9, 255, 1 / 255, 2**0.5, 0.044715, 1 / 6, -np.inf])
def test_the_numbers_of_formulas_are_no_secrets(value):
    assert is_textbook(np.float32([value, value]))


@pytest.mark.parametrize(
    "array", [np.float32(0.437), np.float32(1234567), np.int64(31337), np.int8(37), np.float32([1, 2])]
)
def test_any_other_number_is(array):
    assert not is_textbook(np.asarray(array))
