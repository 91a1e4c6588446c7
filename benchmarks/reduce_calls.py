"""How many calls `npufit reduce --no-shrink` needs for faults planted in real models.

    python -m benchmarks.reduce_calls MODELS_FOLDER [--samples N] [--validate]

A planted fault is "these nodes are all present". Each sample is a whole reduction, with the check in this process.
The worst case comes from the search alone, run for every rare operator, every Conv and many pairs.
"""

import argparse
import logging
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from npufit.device.cutter import Cutter
from npufit.device.minimize import Minimizer, prior
from npufit.device.piece import Piece
from npufit.graph import load, save, to_proto
from npufit.numerics.samples import random_inputs
from npufit.reduction.checks import UserCheck
from npufit.reduction.proof import PROOF_CALLS
from npufit.toolchain.interface import Outcome
from tests.reduce.helpers import reduce

# File, input shapes, and whether to quantise it to QDQ first.
MODELS = [
    ("fastestdet", {}, False),
    ("yolov8n_320_nudenet", {"images": (1, 3, 320, 320)}, False),
    ("ppocr_cls_mnv3", {"x": (1, 3, 48, 192)}, False),
    ("ultraface_rfb320", {}, False),
    ("xfeat_256", {}, False),
    ("mobilevit_xxs_randw", {}, False),
    ("gtcrn_stream", {}, False),
    ("fastestdet", {}, True),
    ("yunet_s_dynamic", {"input": (1, 3, 160, 160)}, True),
]
SEARCHED_PAIRS = 150
RARE = 5  # operators of one type in the model


class Planted(UserCheck):
    name, reads_inputs = "check", False

    def __init__(self, names, validate):
        super().__init__()
        self.names, self.validate = names, validate

    def _call(self, graph, feeds, scratch, dump_layers):
        if self.validate:
            onnx.checker.check_model(to_proto(graph), full_check=True)
            assert Piece(graph, feeds).expected is not None
        return Outcome("crash" if all(map(graph.node, self.names)) else "ok")


class Counted:
    """The search's questions, answered without building a model."""

    def __init__(self, needed, with_constants):
        self.needed, self.with_constants, self.answers, self.repeats = set(needed), with_constants, {}, 0

    def shows(self, operators, *, is_final=False):
        return self.answers.setdefault((frozenset(operators), is_final), self.needed <= set(operators))

    def shows_as_final(self, operators):
        """Without constants, synthetic values leave the model file as it is."""
        return self.shows(operators, is_final=not self.with_constants.isdisjoint(operators))

    def repeat_last_success(self):
        self.repeats += 1

    def is_irregular(self):
        return False

    def calls(self):
        """With the whole model's call and the proof."""
        self.shows_as_final(self.needed)
        return 1 + len(self.answers) + self.repeats + PROOF_CALLS


def quantized(graph, path):
    from onnxruntime import quantization

    logging.disable(logging.WARNING)

    class OneSample(quantization.CalibrationDataReader):
        samples = iter([random_inputs(graph)])

        def get_next(self):
            return next(self.samples, None)

    save(graph, path)
    quantization.quantize_static(path, path, OneSample(), quant_format=quantization.QuantFormat.QDQ)
    return load(path)


def planted_faults(cutter, generator):
    operators = [number for number, node in enumerate(cutter.operators) if node.op != "Constant"]
    counts = Counter(node.op for node in cutter.operators)
    near = [(one, number) for number in operators for one in cutter.producers(number) if one in operators]
    return {
        "rare": [(number,) for number in operators if counts[cutter.operators[number].op] <= RARE],
        "Conv": [(number,) for number in operators if cutter.operators[number].op == "Conv"],
        "near pair": generator.sample(near, min(len(near), SEARCHED_PAIRS)),
        "any pair": [tuple(generator.sample(operators, 2)) for _ in range(SEARCHED_PAIRS)],
    }


def measure(graph, scratch, samples, validate):
    cutter, generator, cells = Cutter(graph, random_inputs(graph)), random.Random(0), []
    chances, neighbours = prior(cutter), cutter.neighbours()
    with_constants = {
        number
        for number, node in enumerate(cutter.operators)
        if any(tensor and tensor.is_constant for tensor in cutter.graph.op(node).inputs)
    }
    for faults in planted_faults(cutter, generator).values():
        calls = {}
        for needed in faults:
            questions = Counted(needed, with_constants)
            found = Minimizer(chances, neighbours, questions).run(set(chances))
            assert set(found) == set(needed)
            calls[needed] = questions.calls()
        # The costliest faults are also reduced for real, which must take no more calls than counted.
        for needed in sorted(calls, key=calls.get, reverse=True)[:samples]:
            names = {cutter.operators[number].name for number in needed}
            result = reduce(graph, Planted(names, validate), scratch / "bundle", shrink=False)
            assert {node.name for node in result.operators} == names, (names, result.operators)
            assert result.calls <= calls[needed], (names, result.calls, calls[needed])
        cells.append(f"{statistics.median(calls.values()):g} / {max(calls.values())}" if calls else "none")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("--samples", type=int, default=1, help="whole reductions for each model and kind of fault")
    parser.add_argument("--validate", action="store_true", help="also check and run every candidate")
    arguments = parser.parse_args()
    print("Calls, median / worst\n\n| Model | Nodes | Rare | Conv | Near pair | Any pair |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, shapes, as_qdq in MODELS:
            graph = load(arguments.models / f"{name}.onnx", shapes)
            graph = quantized(graph, Path(folder) / f"{name}.onnx") if as_qdq else graph
            cells = measure(graph, Path(folder), arguments.samples, arguments.validate)
            print(f"| {name}{', QDQ' * as_qdq} | {len(graph.nodes):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
