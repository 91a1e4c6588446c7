"""ONNX's own node test cases, pushed through every rewrite that applies, keep their expected outputs."""

import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

from npufit.errors import InputError
from npufit.graph import load, to_proto
from npufit.graph.runtime import NEWEST_RUNNABLE_OPSET, RunError, ir_version_for
from npufit.numerics.reference import run
from npufit.rewrites.candidate import propose
from npufit.rewrites.reasons import Declined
from npufit.rewrites.registry import Grade, all_rewrites, rewrites_for

LARGEST_INPUT = 20_000
TOLERANCES = {Grade.EXACT: 1e-5, Grade.ROUNDING: 1e-4}


def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated = load_model_tests(kind="node")
    for case in generated:
        inputs, outputs = case.data_sets[0]
        is_plain = all(
            isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf" and value.size <= LARGEST_INPUT
            for value in (*inputs, *outputs)
        )
        if is_plain and inputs and len(case.model.graph.node) == 1 and not case.model.graph.node[0].domain:
            yield case.name, case.model, [np.asarray(value) for value in inputs], outputs


def with_constants(model, inputs, variables):
    """The case with its later inputs as weights, without which rewrites that need constants would never apply."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model)
    proto.opset_import[0].version = min(proto.opset_import[0].version, NEWEST_RUNNABLE_OPSET)
    proto.ir_version = ir_version_for(proto.opset_import[0].version)
    names = [value.name for value in proto.graph.input]
    proto.graph.initializer.extend(map(numpy_helper.from_array, inputs[variables:], names[variables:]))
    del proto.graph.input[variables:]
    return load(proto), dict(zip(names[:variables], inputs))


def matches(graph, feeds, outputs, share):
    results = run(graph, feeds)
    for actual, wanted in zip((results[name] for name in graph.outputs), outputs):
        if (actual.shape, actual.dtype) != (wanted.shape, wanted.dtype):
            return False
        if wanted.dtype.kind != "f":
            is_same = np.array_equal(actual, wanted)
        else:
            allowed = max(share, 4 * float(np.finfo(wanted.dtype).eps))
            peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
            is_same = np.allclose(actual, wanted, 10 * allowed, allowed * peak, equal_nan=True)
        if not is_same:
            return False
    return True


def trials():
    """(case, rewrite id, whether the outputs are kept) for each rewrite that applies."""
    for name, model, inputs, outputs in cases():
        for variables in sorted({1, min(2, len(inputs))}):
            try:
                original, feeds = with_constants(model, inputs, variables)
                # Where ONNX Runtime itself is off, there is nothing to hold a rewrite to.
                if not matches(original, feeds, outputs, TOLERANCES[Grade.EXACT]):
                    break
            except (InputError, RunError):
                break
            for op in list(original.ops()):
                for rewrite in rewrites_for(op.type):
                    # Those for every operator do the same to all, so each case needs them only once.
                    if rewrite.ops or variables == 1:
                        yield from trial(name, original, op, rewrite, feeds, outputs)


def trial(name, original, op, rewrite, feeds, outputs):
    graph = original.copy()
    try:
        graph.apply(propose(rewrite, graph.op(graph.node(op.name))).patch)
        is_kept = matches(graph, feeds, outputs, TOLERANCES.get(rewrite.grade, 0.05))
    except Declined:
        return
    except (RunError, InputError) as error:
        # ONNX Runtime lacks many operators for rarer types. `fix` drops a rewrite that it cannot check.
        if "NOT_IMPLEMENTED" in str(error):
            return
        is_kept = False
    if is_kept:
        onnx.checker.check_model(to_proto(graph))
    yield name, rewrite.id, is_kept


@cache
def outcomes():
    return list(trials())


def test_every_rewrite_keeps_the_expected_outputs():
    assert [(name, rewrite_id) for name, rewrite_id, is_kept in outcomes() if not is_kept] == []


def test_the_cases_reach_most_rewrites():
    reached = Counter(rewrite_id for _, rewrite_id, _ in outcomes())
    print(f"{reached.total()} trials of {len(reached)} rewrites on {len({name for name, *_ in outcomes()})} cases")
    assert reached.total() > 2000
    assert len(reached) > len(all_rewrites()) / 2


def test_every_rewrite_is_named_in_a_test():
    text = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))
    assert [rewrite_id for rewrite_id in all_rewrites() if f'"{rewrite_id}"' not in text] == []
