"""Runs in the interpreter that has TI's runtimes, which may be Python 3.6 and has no npufit."""

import json
import sys
from pathlib import Path
from typing import Any

MISSING = 3  # the exit status when TI's providers or delegates are not there


def main(provider: str, *archives: str) -> None:
    """Run one inference for each archive of inputs. The last one's outputs are kept, by position.

    For a TFLite file, `provider` is the library of a delegate.
    """
    options = json.loads(Path("options.json").read_text("utf-8"))
    try:
        import numpy as np

        run = (_tflite if Path("model.tflite").exists() else _onnx_runtime)(provider, options)
    except ImportError:
        sys.exit(MISSING)
    for archive in archives:
        with np.load(archive) as inputs:
            outputs = run(dict(inputs))
    np.savez("outputs.npz", *outputs)


def _onnx_runtime(provider: str, options: Any) -> Any:
    import onnxruntime

    if provider not in onnxruntime.get_available_providers():
        sys.exit(MISSING)
    settings = onnxruntime.SessionOptions()
    # TIDL's node indices are those of the graph after ONNX Runtime's optimisers, so both stages need the same level.
    if options.pop("optimization") == "none":
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        "model.onnx",
        sess_options=settings,
        providers=[provider, "CPUExecutionProvider"],
        provider_options=[options, {}],
    )
    # After an error ONNX Runtime would go on with the CPU alone, whose perfect results would pass for TIDL's.
    # A session that compiles lists the execution provider too: TI's one class serves both names.
    if "TIDLExecutionProvider" not in session.get_providers():
        sys.exit(MISSING)
    session.disable_fallback()
    return lambda feeds: session.run(None, feeds)


def _tflite(library: str, options: Any) -> Any:
    from tflite_runtime.interpreter import Interpreter, load_delegate  # type: ignore[import-not-found]

    try:
        delegate = load_delegate(library, options)
    except (OSError, ValueError) as error:  # the library is not there, or it refuses an option
        print("ERROR:", error)  # noqa: T201
        sys.exit(MISSING)
    interpreter = Interpreter(model_path="model.tflite", experimental_delegates=[delegate])
    interpreter.allocate_tensors()

    def run(feeds: Any) -> Any:
        for details, array in zip(interpreter.get_input_details(), feeds.values()):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    return run


if __name__ == "__main__":
    main(*sys.argv[1:])
