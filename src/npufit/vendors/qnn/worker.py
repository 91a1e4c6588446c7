"""The child process that holds the QNN provider. It runs as a script, and imports nothing of npufit to start quickly.

It reads one JSON request a line from standard input and answers with one JSON line. Arrays travel as numbered .npy
files in the request's folder. Whatever the libraries print goes to standard error.

Each request is served by a fork. Some of the emulator's kernels crash or read memory that is not theirs, so no two
models share a process, and a crash costs no restart.
"""

import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any, TextIO

import numpy as np


class Provider:
    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime
        import onnxruntime_qnn

        self._runtime, self._plugin = onnxruntime, onnxruntime_qnn
        onnxruntime.register_execution_provider_library(onnxruntime_qnn.EP_NAME, onnxruntime_qnn.get_library_path())
        # On a PC the device calls itself a CPU, so only the provider's name tells it apart.
        self._devices = [one for one in onnxruntime.get_ep_devices() if one.ep_name == onnxruntime_qnn.EP_NAME]
        if not self._devices:
            raise RuntimeError("the provider offers no device on this machine")
        # Loaded once here, so that no fork has to.
        self._backend = ctypes.CDLL(onnxruntime_qnn.get_qnn_htp_path()) if hasattr(os, "fork") else None
        self.version = f"{onnxruntime_qnn.__version__} (ONNX Runtime {onnxruntime.__version__})"

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        os.chdir(request["folder"])  # ONNX Runtime takes no path that is not UTF-8
        folder = Path()
        try:
            session = self._compile(folder, request["level"], request["options"])
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            return {"error": str(error)}
        self._session = session  # never torn down, which takes time and can itself crash
        groups = [
            {"on_npu": group.ep_name == self._plugin.EP_NAME, "nodes": [(n.name, n.op_type) for n in group.get_nodes()]}
            for group in session.get_provider_graph_assignment_info()
        ]
        for number in range(request["samples"]):
            feeds = {name: np.load(folder / f"in{number}_{index}.npy") for index, name in enumerate(request["inputs"])}
            try:
                for index, array in enumerate(session.run(request["outputs"], feeds)):
                    np.save(folder / f"out{number}_{index}.npy", array, allow_pickle=False)
            except Exception as error:
                return {"groups": groups, "error": str(error)}
            (folder / f"done{number}").touch()  # a crash on a later sample leaves no reply
        return {"groups": groups}

    def _compile(self, folder: Path, level: str, provider_options: dict[str, str]) -> Any:
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = getattr(self._runtime.GraphOptimizationLevel, level)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": str(folder)}
        backend = {"backend_path": self._plugin.get_qnn_htp_path()}
        options.add_provider_for_devices(self._devices, backend | provider_options | tracing)
        return self._runtime.InferenceSession(str(folder / "model.onnx"), options, enable_fallback=0)


def _serve(provider: Provider, request: dict[str, Any], replies: TextIO) -> None:
    replies.write(json.dumps(provider.answer(request)) + "\n")
    os._exit(0)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        provider = Provider()
    except Exception as error:
        replies.write(json.dumps({"error": str(error)}) + "\n")
        return
    replies.write(json.dumps({"version": provider.version}) + "\n")
    for line in sys.stdin:
        if not hasattr(os, "fork") or os.fork() == 0:
            _serve(provider, json.loads(line), replies)
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            replies.write(json.dumps({"status": status}) + "\n")


if __name__ == "__main__":
    main()
