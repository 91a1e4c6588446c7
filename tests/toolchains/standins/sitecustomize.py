"""On PYTHONPATH, this stands in for TI's ONNX Runtime. It computes on the CPU and replays the files in $REPLAY.

What it demands, and how it fails, follows TI's published source of the provider and of the libraries behind it.
It prints without flushing, as they do.
"""

import json
import os
import shutil
from pathlib import Path

import onnxruntime
from tidl_rt import write_traces

REPLAY = Path(os.environ["REPLAY"])
_Session = onnxruntime.InferenceSession


def _objection(options):
    """Why the compiler rejects its options."""
    folders = [Path(options.get(key) or "missing") for key in ("tidl_tools_path", "artifacts_folder")]
    if not all(folder.is_dir() for folder in folders):
        return "a folder is missing"
    if any(folders[1].iterdir()):
        return "the artifacts' folder holds files"
    if options.get("tensor_bits", "8") not in ("8", "16", "32"):
        return "tensor_bits is not known"
    has_both = "allow_list:layer_name" in options and any(key.startswith("deny_list") for key in options)
    return "a list of each kind" if has_both else None


class Session:
    def __init__(self, model, sess_options, providers, provider_options):
        assert "optimization" not in provider_options[0]
        level = sess_options.graph_optimization_level.name
        self.options = {key: str(value).encode().decode() for key, value in provider_options[0].items()}  # for C++
        self.stage = "compile" if providers[0] == "TIDLCompilationProvider" else "infer"
        self.model, self.runs, self.artifacts = model, 0, Path(self.options["artifacts_folder"])
        self.session = _Session(model, providers=["CPUExecutionProvider"])
        self.providers = ["TIDLExecutionProvider", "CPUExecutionProvider"]  # one class serves both names
        with (REPLAY / "calls.jsonl").open("a") as calls:
            facts = {"stage": self.stage, "soc": os.environ.get("SOC"), "level": level}
            print(json.dumps(facts | self.options), file=calls)
        if self.stage == "compile":
            self._start_compiler()
        if (log := REPLAY / f"{self.stage}.log").exists():
            print(log.read_text())

    def _start_compiler(self):
        library = Path(self.options.get("tidl_tools_path", ""), "tidl_model_import_onnx.so")
        if not library.exists():
            print(f"Error -   {library}: cannot open shared object file: No such file or directory ")
            os.abort()
        if objection := _objection(self.options):  # ONNX Runtime catches this, and goes on without the provider
            print(f"[TIDL Import]  ERROR: {objection}")
            self.stage, self.providers = "cpu", ["CPUExecutionProvider"]
        else:
            self._write(shutil.ignore_patterns("*.bin"))

    def _write(self, ignore=None):
        if (REPLAY / "artifacts").exists():
            shutil.copytree(REPLAY / "artifacts", self.artifacts, dirs_exist_ok=True, ignore=ignore)

    def get_providers(self):
        return self.providers

    def disable_fallback(self):
        pass

    def run(self, names, feeds):
        """Like TI's, it runs on the CPU and ends well when the artifacts list no nodes."""
        self.runs += 1
        calls = len((REPLAY / "calls.jsonl").read_text().splitlines())
        if (crash := REPLAY / f"{self.stage}.crash").exists() and calls >= int(crash.read_text() or 0):
            os.abort()
        if self.stage == "compile" and self.runs == int(self.options.get("advanced_options:calibration_frames", 20)):
            self._write()
        if self.stage == "infer" and self.options.get("debug_level") == "4" and "TRACE_FOLDER" in os.environ:
            for listing in self.artifacts.rglob("*_tidl_net.bin.layer_info.txt"):
                base = f"{os.environ['TRACE_FOLDER']}/tidl_trace_{listing.name.partition('tidl_net')[0]}"
                write_traces(self.model, feeds, listing, base)
        return [array.reshape((1,) * (6 - array.ndim) + array.shape) for array in self.session.run(names, feeds)]

    def __del__(self):
        if self.stage == "compile" and (REPLAY / "exit.crash").exists():
            os.abort()


onnxruntime.InferenceSession = Session
onnxruntime.get_available_providers = lambda: ["TIDLExecutionProvider", "TIDLCompilationProvider"]
