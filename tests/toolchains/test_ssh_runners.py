"""The shipped runners. `ssh` is a stand-in that runs the command on this machine; nothing connects to anything."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from npufit.errors import ToolchainError
from npufit.numerics.reference import run
from npufit.numerics.samples import random_inputs
from npufit.toolchain.runner import Runner
from tests.toolchains import synthetic
from tests.toolchains.standins import Replay, install

RUNNERS = Path(__file__).parents[2] / "runners"
STAI_MPU = """
import numpy as np

class Info:
    def __init__(self, shape, dtype, qtype):
        self.get_shape, self.get_dtype, self.get_qtype = lambda: shape, lambda: np.dtype(dtype), lambda: qtype
        self.get_scale, self.get_zero_point = lambda: 0.05, lambda: -3

class stai_mpu_network:
    def __init__(self, model_path, use_hw_acceleration):
        assert open(model_path).read() == "VPMN"
        self.inputs = {}
    def get_num_inputs(self):
        return 2
    def get_input_infos(self):
        return [Info((1, 4, 6, 6), "int8", "staticAffine"), Info((1, 4, 1, 1), "float16", "float")]
    def get_output_infos(self):
        return [Info((1, 4, 6, 6), "int8", "staticAffine")]
    def set_input(self, index, array):
        assert array.dtype == np.dtype(self.get_input_infos()[index].get_dtype())
        self.inputs[index] = array
    def run(self):
        self.codes = np.maximum(np.maximum(self.inputs[0] + 3.0, 0) * self.inputs[1], 0) - 3
    def get_output(self, index):
        return np.rint(self.codes).astype(np.int8)
"""


@pytest.fixture
def replay(tmp_path, monkeypatch):
    install(tmp_path / "bin/ssh", '#!/bin/sh\nfor command; do :; done\nexec sh -c "$command"\n')
    install(tmp_path / "bin/python3", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    install(tmp_path / "bin/stedgeai")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    replay = Replay(tmp_path, monkeypatch)
    replay.add("generate/model.nb", "VPMN")
    return replay


def call(script, more=""):
    command = f"{shlex.join([sys.executable, str(RUNNERS / script)])} stand-in.invalid {{model}} {{inputs}} {{outputs}}"
    subject = synthetic.gated()
    feeds = random_inputs(subject)
    return Runner(f"{command} {more}", 60)(subject, feeds), run(subject, feeds)


def test_stm32mp2(replay, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(replay.add("board/stai_mpu.py", STAI_MPU).parent))
    outcome, expected = call("stm32mp2_ssh.py")
    np.testing.assert_allclose(outcome.outputs["y"], expected["y"], atol=0.1)


def test_tidl(replay):
    replay.install_tidl().add("exit.crash", "")
    outcome, expected = call("tidl_ssh.py", "--placement {placement}")
    np.testing.assert_array_equal(outcome.outputs["y"].ravel(), expected["y"].ravel())
    assert outcome.placement == {"first": "npu", "gate": "cpu", "last": "npu"}


@pytest.mark.parametrize("file", ["artifacts/allowedNode.txt", "tools/tidl_model_import_onnx.so"])
def test_tidl_that_is_broken_is_not_the_models_fault(replay, file):
    (replay.install_tidl().folder / file).unlink()
    with pytest.raises(ToolchainError, match=r"Cannot find|setup is at fault"):
        call("tidl_ssh.py")


def test_a_build_that_leaves_nothing_is_not_the_models_fault(replay):
    (replay.folder / "generate/model.nb").unlink()
    with pytest.raises(ToolchainError, match=r"Cannot find the \.nb"):
        call("stm32mp2_ssh.py")


def test_a_board_out_of_reach_is_not_the_models_fault(replay, tmp_path):
    install(tmp_path / "bin/ssh", "#!/bin/sh\necho 'ssh: No route to host' >&2\nexit 255\n")
    with pytest.raises(ToolchainError, match="No route to host"):
        call("stm32mp2_ssh.py")


def test_a_board_without_the_runtime_is_not_the_models_fault(replay):
    with pytest.raises(ToolchainError, match="stai_mpu"):
        call("stm32mp2_ssh.py")


def test_a_failed_build_is_a_crash(replay):
    replay.add("generate.log", "E010(InvalidModelError): Error during NBG compilation")
    replay.add("generate.status", "255")
    outcome, _ = call("stm32mp2_ssh.py")
    assert (outcome.status, outcome.message[:4]) == ("crash", "E010")
