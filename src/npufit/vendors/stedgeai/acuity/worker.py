"""Runs in Acuity's own interpreter, without npufit: imports the model and exports it as C sources."""

import json
import sys
from pathlib import Path

MISSING = 3  # the exit status when Acuity is not installed


def export(archives: list[str]) -> None:
    """With archives of inputs, the model is first quantised on them."""
    try:
        import acuitylib
        import numpy as np
        from acuitylib.interface.exporter import OvxlibExporter
        from acuitylib.interface.importer import OnnxLoader, TFLiteLoader
        from acuitylib.interface.quantization import Quantization
    except ImportError as error:
        print(error, file=sys.stderr)  # noqa: T201
        sys.exit(MISSING)
    sdk = Path(acuitylib.__file__).parent / "vsi_sdk/prebuilt-sdk/x86_64_linux"
    model = (TFLiteLoader("model.tflite") if Path("model.tflite").exists() else OnnxLoader("model.onnx")).load()
    if archives:
        Quantization(model).quantize(
            input_generator_func=lambda: (dict(np.load(archive)) for archive in archives),
            quantizer="asymmetric_affine",
            qtype="uint8",
            iterations=len(archives),
        )
    OvxlibExporter(model).export("case/net")
    # The driver and the emulator are unpacked only by the first export of a binary.
    if not sdk.is_dir():
        OvxlibExporter(model).export("binary/net", pack_nbg_only=True)
    layers = [{"name": layer.name, "op": layer.op} for layer in model.get_layers().values()]
    Path("exported.json").write_text(json.dumps({"sdk": str(sdk), "layers": layers}), "utf-8")


if __name__ == "__main__":
    export(sys.argv[1:])
