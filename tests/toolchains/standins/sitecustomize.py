"""On PYTHONPATH, this stands in for TI's ONNX Runtime. It computes on the CPU and replays the files in $REPLAY."""

import json
import os
import shutil
import sys
from pathlib import Path

import onnxruntime

REPLAY = Path(os.environ["REPLAY"])
_Session = onnxruntime.InferenceSession


class Session:
    def __init__(self, model, sess_options, providers, provider_options):
        assert sess_options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.providers, self.options, self.runs = providers, provider_options[0], 0
        self.stage = "compile" if providers[0] == "TIDLCompilationProvider" else "infer"
        self.artifacts = Path(self.options["artifacts_folder"])
        assert any(self.artifacts.iterdir()) == (self.stage == "infer")
        self.session = _Session(model, providers=["CPUExecutionProvider"])
        with (REPLAY / "calls.jsonl").open("a") as calls:
            print(json.dumps({"stage": self.stage, "soc": os.environ.get("SOC"), **self.options}), file=calls)
        if (log := REPLAY / f"{self.stage}.log").exists():
            print(log.read_text(), flush=True)

    def get_providers(self):
        return ["TIDLExecutionProvider", "CPUExecutionProvider"]  # TI's one class serves both names

    def disable_fallback(self):
        pass

    def run(self, names, feeds):
        self.runs += 1
        if (REPLAY / f"{self.stage}.crash").exists():
            os.abort()
        if self.stage == "compile" and self.runs == self.options["advanced_options:calibration_frames"]:
            shutil.copytree(REPLAY / "artifacts", self.artifacts, dirs_exist_ok=True)
        if self.options.get("debug_level") == 4:
            shutil.copytree(REPLAY / "traces", os.environ["TRACE_FOLDER"], dirs_exist_ok=True)
        return [array.reshape((1,) * (6 - array.ndim) + array.shape) for array in self.session.run(names, feeds)]

    def __del__(self):
        if self.stage == "compile" and (REPLAY / "exit.crash").exists():
            sys.stdout.flush()
            os.abort()


onnxruntime.InferenceSession = Session
onnxruntime.get_available_providers = lambda: ["TIDLCompilationProvider", "TIDLExecutionProvider"]
