"""`check` with several targets ranks them by what they do after `fix` and `quantize`."""

import json
import shlex

import numpy as np
import onnx
import pytest

import npufit
from npufit.api.quantizing import quantize_graph
from npufit.estimation import Estimate
from npufit.graph import to_proto
from npufit.prediction.ranking import Prospect, ranked
from npufit.report.document import Text
from npufit.report.ranking import ranking_section
from npufit.rules.target import resolve
from tests.support import graph, model, run_cli

NETWORK = """(float[1,16,32,32] x) => (float[1,32,32,32] y) {
    [first] a = Conv<pads = [1, 1, 1, 1]>(x, w) [relu] b = Relu(a) [second] y = Conv(b, v)
}"""
WEIGHTS = {"w": (32, 16, 3, 3), "v": (32, 32, 1, 1)}


def timed(index, ms, *, right=True, fits=True, takes_model=True):
    span = ms and (ms / 2, ms * 2)
    estimate = Estimate(ms=ms, ms_range=span, basis="fitted", activation_bytes=1, weight_bytes=1, fits=fits)
    known = {"target": None, "sdk": None, "step": None, "cause": None, "faults": [], "doubts": [], "on_cpu": 0}
    answers = {"right": right, "right_because": "no-defect", "whole": True, "takes_model": takes_model}
    return Prospect(check=index, estimate=estimate, **known, **answers)


def by_target(result):
    return {one.target: one for one in result.ranking}


def test_right_comes_before_fits_and_fits_before_time():
    best_first = [
        timed(0, 50, fits=None),
        timed(1, 90),
        timed(2, None),
        timed(3, 5, fits=False),
        timed(4, 2, right=None),
        timed(5, 1, right=False),
        timed(6, 0.5, takes_model=False),
    ]
    assert [one.check for one in ranked(reversed(best_first))] == list(range(7))


def test_the_order_is_open_only_where_ranges_overlap():
    ranking = ranked([timed(0, 1), timed(1, 3), timed(2, 9), timed(3, 100), timed(4, 1, right=False)])
    assert [one.overlaps for one in ranking] == [[2], [1, 3], [2], [], []]
    texts = [one.text for one in ranking_section(ranking, "abcde").parts if isinstance(one, Text)]
    assert texts[0] == "First by the estimate: a, but b may be as fast."
    assert "among ranks 1 and 2, 2 and 3:" in texts[2]


@pytest.mark.parametrize("chip", ["stm32n6", "stm32mp25"])
def test_a_float_model_is_ranked_by_what_quantize_makes_of_it(chip):
    result = npufit.check(model(NETWORK, **WEIGHTS), [chip, "tda4vm"])
    real = npufit.quantize(model(NETWORK, **WEIGHTS), chip, random_inputs=True).after
    found = by_target(result)[chip]
    assert (result.checks[found.check].whole, found.step, found.whole) == (False, "quantize", True)
    assert found.estimate.ms == pytest.approx(real.estimate.ms)
    assert by_target(result)["tda4vm"].step is None  # its toolchain quantises


def test_a_fault_that_fix_cures_does_not_count_and_the_status_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_cli("example", "tda4vm_resize_width", "-o", tmp_path / "m.onnx").exit_code == 0
    asked = ("check", tmp_path / "m.onnx", "-t", "tda4vm@8.0,stm32mp25-vsinpu")
    done, plain = run_cli(*asked, "--json"), run_cli(*asked, "--json", "--no-rank")
    found = json.loads(done.stdout)
    (cured,) = (one for one in found["ranking"] if one["check"] == 0)
    assert (found["checks"][0]["right"], cured["step"], cured["right"]) == (False, "fix", True)
    assert (done.exit_code, found | {"ranking": []}) == (plain.exit_code, json.loads(plain.stdout))
    printed = run_cli(*asked).stdout
    assert "Accuracy was not measured" in " ".join(printed.split())
    assert max(map(len, printed.splitlines())) <= 80


def test_a_target_that_cannot_take_the_model_comes_last_with_the_cause():
    result = npufit.check(model(NETWORK.replace("32,32]", "h,w]"), **WEIGHTS), ["stm32n6", "stm32mp25-vsinpu"])
    last = result.ranking[-1]
    assert (last.target, last.takes_model) == ("stm32n6", False)
    assert "--shape" in last.cause


def test_a_precision_in_float_is_not_quantised_away():
    result = npufit.check(model(NETWORK, **WEIGHTS), ["sm8650", "stm32mp25"], precision="float16")
    assert "quantize" not in {one.step for one in result.ranking}


def test_per_channel_weights_are_priced_where_the_chip_takes_one_scale(tmp_path):
    samples = [{"x": np.random.default_rng(0).normal(size=(1, 16, 32, 32)).astype(np.float32)}]
    per_channel, path = quantize_graph(graph(NETWORK, **WEIGHTS), resolve("stm32n6"), samples)[0], tmp_path / "a b.onnx"
    onnx.save(to_proto(per_channel), path)
    several = npufit.check(path, ["stm32mp25", "stm32n6"])
    slow, native = several.checks
    assert slow.per_tensor_estimate.ms < slow.estimate.ms
    assert not native.per_tensor_estimate
    assert (by_target(several)["stm32mp25"].step, by_target(several)["stm32n6"].step) == ("quantize", None)
    again = npufit.quantize(path, "stm32mp25", random_inputs=True).after
    assert by_target(several)["stm32mp25"].estimate.ms == pytest.approx(again.estimate.ms)
    for result in (npufit.check(path, "stm32mp25"), npufit.fix(path, "stm32mp25")):
        (command,) = (line for line in result.to_text().splitlines() if line.strip().startswith("npufit quantize"))
        assert shlex.split(command)[2:5] == [str(path), "-t", "stm32mp25"]
