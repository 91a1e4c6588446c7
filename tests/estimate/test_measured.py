import numpy as np
import onnx
import pytest

import npufit
from npufit.confirmation.timing import use_measured_times
from npufit.rules.catalog import read_profile
from npufit.rules.profiles import merge_profile
from npufit.rules.schema import Rule
from npufit.toolchain.build import BuildReport, BuildStep
from tests.support import SHARED, model, needs_shared, run_cli

BUILD = """ST Edge AI Core v2.2.0-20266
Parameters : generate --target stm32n6
Total number of epochs: 2 of which 1 implemented in software
epoch 1 HW
epoch 2 -SW- ( Softmax )
"""
BOARD = """ duration : {total} ms by sample
 Inference time per node
 0 epoch {npu} 50.0% 50.0% [ 1 2 3 ] EpochBlock_1
 1 epoch (SW) 3.000 50.0% 100.0% [ 1 2 3 ] EpochBlock_2
"""


@pytest.fixture
def path(tmp_path):
    text = """(float[1,8,12,12] x) => (float[1,8,12,12] y) {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  [square] m = Mul(d, d)
        r = QuantizeLinear(m, s, z)  e = DequantizeLinear(r, s, z)  [soft] p = Softmax<axis=1>(e)
        t = QuantizeLinear(p, s, z)  y = DequantizeLinear(t, s, z) }"""
    onnx.save(model(text, s=0.1, z=np.int8(0)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def log(path, text):
    (file := path.with_name("log.txt")).write_text(text)
    return file


def test_a_board_replaces_the_estimate_and_a_host_does_not(path):
    result = npufit.check(path, log=log(path, BUILD + BOARD.format(total=3.5, npu=0.5)))
    assert (result.estimate.basis, result.estimate.ms, result.estimate.ms_range) == ("measured", 3.5, (3.5, 3.5))
    assert next(one.ms for one in result.nodes if one.name == "soft") == 3.0
    assert sum(one.ms for one in (*result.nodes, *result.estimate.overheads)) == pytest.approx(3.5)
    assert npufit.check(path, log=log(path, BUILD + " duration : 3.5 ms by sample\n")).estimate.basis == "fitted"


def test_a_hosts_time_does_not_pass_for_that_of_a_board_beside_it():
    host, board = BuildReport(tool="t", milliseconds=9.0), BuildReport(tool="t", platform="board")
    host.absorb(board)
    assert (host.platform, host.milliseconds) == ("board", None)


def test_a_boards_cycles_count_only_where_they_cover_the_model(path):
    def after(platform, placement):
        result = npufit.check(path, log=log(path, BUILD))
        result.toolchain = BuildReport(tool="t", platform=platform, steps=[BuildStep("layer 1", "npu", cycles=500_000)])
        for node in result.nodes:
            node.placement = placement
        use_measured_times(result, counter_ghz=0.5)
        return result.estimate

    assert (after("board", "npu").basis, after("board", "npu").ms) == ("measured", 1.0)
    assert after("emulator", "npu").basis == after("board", "cpu").basis == "fitted"


def test_the_estimate_follows_the_confirmed_placement(path):
    moved = BUILD.replace("2 of which 1", "3 of which 2") + "epoch 3 -SW- ( Mul )\n"
    as_predicted, on_cpu = (npufit.check(path, log=log(path, text)) for text in (BUILD, moved))
    assert on_cpu.estimate.ms > as_predicted.estimate.ms == npufit.check(path, "n6", sdk="2.2").estimate.ms


def test_learned_times_scale_that_chip_only_and_keep_the_profiles_rules(path):
    profile = path.with_name("board.toml")
    rule = Rule(id="mine", ops=["Sin"], placement="npu", evidence="measured", source="npufit probe x")
    for npu in (0.2, 0.5):
        npufit.check(path, log=log(path, BUILD + BOARD.format(total=3 + npu, npu=npu)), learn=profile)
        merge_profile(profile, [rule], "probe")
    assert (len(read_profile(profile).timing), profile.read_text().count("# From `npufit probe`")) == (1, 1)
    assert npufit.check(path, "n6", sdk="2.2", profile=profile).estimate.ms == pytest.approx(3.5, rel=0.01)
    assert npufit.check(path, "mp25", profile=profile).estimate == npufit.check(path, "mp25").estimate


def test_nothing_is_learned_without_a_boards_time(path):
    profile = path.with_name("board.toml")
    for more in (["--log", log(path, BUILD + " duration : 3.5 ms\n")], ["-t", "n6"]):
        refused = run_cli("check", path, *more, "--learn", profile)
        assert (refused.exit_code, "--learn" in refused.stderr, profile.exists()) == (2, True, False)


@needs_shared
def test_a_real_validation_on_a_board():
    folder = SHARED / "samples/st-pairs/mobilenet_v2_224"
    result = npufit.check(folder / "model.onnx", log=folder / "log_2.2.0.txt")
    assert (result.estimate.basis, result.estimate.ms) == ("measured", 20.694)
    assert next(one.ms for one in result.nodes if one.op == "ReduceMean") == pytest.approx(0.555 + 0.394 + 0.012)
