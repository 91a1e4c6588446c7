"""Runs in the interpreter that has TI's ONNX Runtime, which may be Python 3.6 and has no npufit."""

import json
import sys
from pathlib import Path

MISSING = 3  # the exit status when TI's providers are not there


def main(provider: str, *archives: str) -> None:
    """Run one inference for each archive of inputs. The last one's outputs are kept, by position."""
    try:
        import numpy as np
        import onnxruntime
    except ImportError:
        sys.exit(MISSING)
    if provider not in onnxruntime.get_available_providers():
        sys.exit(MISSING)
    settings = onnxruntime.SessionOptions()
    # TIDL's node indices are those of the graph after ONNX Runtime's optimisers.
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options = json.loads(Path("options.json").read_text("utf-8"))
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
    for archive in archives:
        with np.load(archive) as inputs:
            outputs = session.run(None, dict(inputs))
    np.savez("outputs.npz", *outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
