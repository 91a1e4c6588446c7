"""The child process that holds RKNN-Toolkit2. It is a script for the toolkit's Python, and imports nothing of npufit.

It reads one JSON request a line from standard input and answers with one JSON line. Arrays travel as numbered .npy
files in the request's folder. Whatever the toolkit prints goes to standard error.

The import takes seconds and a small build milliseconds, so each request is served by a fork. A segmentation fault or
a hang then costs no new import.
"""

import importlib.metadata
import json
import os
import select
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any


def _require(status: int, step: str) -> None:
    if status != 0:
        raise RuntimeError(f"{step} returned {status}")


def _build_and_run(rknn_class: Any, request: dict[str, Any], progress: int) -> None:
    import numpy as np

    rknn = rknn_class(verbose=True)  # only the verbose log says where layers run
    _require(rknn.config(**request["config"]), "config")
    Path("configured").touch()
    _require(rknn.load_onnx(model="model.onnx"), "load_onnx")
    _require(rknn.build(do_quantization=bool(request["dataset"]), dataset=request["dataset"]), "build")
    Path("built").touch()
    if request["samples"]:
        _require(rknn.init_runtime(), "init_runtime")  # with no target, this is the simulator
    for number in range(request["samples"]):
        arrays = [np.load(f"in{number}_{index}.npy") for index in range(request["inputs"])]
        outputs = rknn.inference(arrays, data_format=["nchw"] * len(arrays))
        if outputs is None:
            raise RuntimeError("inference returned nothing")
        for index, array in enumerate(outputs):
            np.save(f"out{number}_{index}.npy", array, allow_pickle=False)
        Path(f"done{number}").touch()
        os.write(progress, b".")


def _serve(rknn_class: Any, request: dict[str, Any], progress: int) -> None:
    os.chdir(request["folder"])  # a verbose build writes files into the working directory
    tempfile.tempdir = request["folder"]
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        _build_and_run(rknn_class, request, progress)
    except Exception as error:
        Path("error").write_text(f"{type(error).__name__}: {error}", "utf-8", errors="replace")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _answer(rknn_class: Any, request: dict[str, Any]) -> dict[str, Any]:
    """The fork's end of the pipe closes when it ends. Each sample that it finishes starts the time limit again."""
    watched, progress = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _serve(rknn_class, request, progress)
        finally:
            os._exit(1)  # the toolkit can raise SystemExit
    os.close(progress)
    while (is_awake := bool(select.select([watched], [], [], request["time_limit"])[0])) and os.read(watched, 1):
        pass
    os.close(watched)
    if not is_awake:
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {"status": status} if is_awake else {"timed_out": True}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if Path(sys.path[0]) == Path(__file__).resolve().parent:  # our modules must hide none of the toolkit's
        del sys.path[0]
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    warnings.simplefilter("ignore")
    try:
        from rknn.api import RKNN

        RKNN()  # much is imported only now
        version = importlib.metadata.version("rknn-toolkit2")
    except Exception as error:
        replies.write(json.dumps({"error": str(error)}) + "\n")
        return
    replies.write(json.dumps({"version": version}) + "\n")
    for line in sys.stdin:
        sys.stdout.flush()
        replies.write(json.dumps(_answer(RKNN, json.loads(line))) + "\n")


if __name__ == "__main__":
    main()
