"""One chip of each kind, against the real compiler where it is installed. The chips that are like them are data."""

from contextlib import closing

import numpy as np
import pytest

import npufit
from npufit.graph import load
from npufit.rules import catalog
from npufit.rules.target import resolve
from npufit.toolchain.selection import open_toolchain
from npufit.vendors.qnn import Qualcomm
from tests.targets.cases import one, quantized
from tests.targets.test_qnn import IMAGE, TARGET, WRONG_FROM, as_written, conv, failing, long_slice, needs_qnn, observe

CHIPS = catalog.entry("qnn").family.device
ATTENTION = one("1,8,16", "n = LayerNormalization(x, w)  t = Transpose<perm=[0,2,1]>(n)  y = MatMul(n, t)", 21, w=(16,))
FLOAT_CONV = quantized(one(IMAGE, "c = Conv(x, w)  y = Sigmoid(c)", w=(4, 4, 1, 1)), 128, "uint8", skip=("x", "w"))
NAN_GUARD = one("1,4,8", "s = Softmax(x)  n = IsNaN(s)  y = Where(n, zero, s)", 21, zero=0.0)
# The chip, a model, the rule that it draws, and how the build ends.
CASES = [
    ("sm7750", one(IMAGE, "y = Relu(x)"), "qnn-float-model", "cpu"),
    ("sm7750", quantized(one(IMAGE, "a = Exp(x)  y = Abs(a)"), 128, "uint8", skip=("y",)), "qnn-no-float", "cpu"),
    ("sm7750", as_written(one(IMAGE, "y = ReduceL2<axes=[1]>(x)"), 8), "qnn-no-float-inside", "cpu"),
    ("sm7750", as_written(one(IMAGE, "y = LpPool<kernel_shape=[2,2]>(x)"), 8), "qnn-no-float-inside-layout", "refused"),
    ("sm7750", FLOAT_CONV, "qnn-no-float-layout", "refused"),
    ("sm7750", quantized(long_slice(2**20 + 1), 128, "uint8"), "qnn-defect-slice-exceeds-4-mib", "refused"),
    ("sm7325", quantized(long_slice(2**19 + 1), 128, "uint8"), "qnn-defect-slice-exceeds-2-mib", "refused"),
    ("sm7325", as_written(NAN_GUARD), "qnn-no-float-nan-test", "refused"),
    ("sm7325", as_written(ATTENTION), "qnn-no-signed-16-bit-operand", "cpu"),
]


@pytest.mark.parametrize(("chip", "proto", "rule", "end"), CASES, ids=[case[2] for case in CASES])
def test_a_limit_of_one_chip_is_none_of_another(chip, proto, rule, end):
    assert rule in failing(load(proto), resolve(chip))
    assert failing(load(proto), resolve("sm8750")) == set()


@needs_qnn
@pytest.mark.parametrize("chip", ["sm7750", "sm7325"])
def test_the_compiler_builds_for_that_very_chip(chip):
    target = resolve(chip, TARGET.sdk)
    with closing(open_toolchain(target)) as toolchain:
        for _, proto, rule, end in (case for case in CASES if case[0] == chip):
            outcome = toolchain(load(proto), None)
            assert end in (outcome.status, *(outcome.placement or {}).values()), rule
        own = load(as_written(ATTENTION, target=target))
        outcome, error = observe(toolchain, own)
        assert (failing(own, target), outcome.partitions, error < WRONG_FROM) == (set(), 1, True)
        assert "cpu" not in outcome.placement.values()


def test_a_chip_has_the_rules_and_scheme_of_the_one_that_it_is_like_and_a_soc_model_of_its_own():
    assert len({chip.options["soc_model"] for chip in CHIPS}) == len(CHIPS)
    for chip in (chip for chip in CHIPS if chip.like):
        own, other = resolve(chip.name), resolve(chip.like)
        assert (own.rules, own.scheme, own.usual_precision) == (other.rules, other.scheme, other.usual_precision)


def test_all_leaves_out_the_chips_that_are_like_another():
    checked = {one.target for one in npufit.check(conv("group=1"), ["all"], rank=False).checks}
    assert checked & {chip.name for chip in CHIPS} == {"sm8650", "sm8450", "sm7750", "qcm6690", "qcs6490"}


@needs_qnn
def test_run_goes_by_the_installed_release_and_names_the_chip(monkeypatch):
    monkeypatch.setattr(Qualcomm, "installed_sdk", lambda _: "2.7")
    assert npufit.check(conv("group=1"), "Snapdragon 8 Elite").sdk == "2.9"
    ran = npufit.check(
        conv("group=1"), "Snapdragon 8 Elite", run=True, inputs={"x": np.ones((1, 4, 12, 12), np.float32)}
    )
    assert ran.sdk == "2.7"
    assert any("soc_model 69" in note for note in ran.notes)
    assert any("that ran is 2.7" in note for note in npufit.check(conv("group=1"), "sm8650", sdk="2.9", run=True).notes)
