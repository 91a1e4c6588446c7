"""Quantises one model with ONNX Runtime and AIMET, every operator of it. `quantizers.py` runs this in their own Python.

    python quantizer_peers.py MODEL SAMPLES.npz OUT SCHEME.METHOD ...

Each result is OUT/NAME.SCHEME.METHOD.onnx, or .failed with the error.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def with_onnxruntime(model, samples, scheme, method, path):
    quantization.quantize_static(
        model,
        path,
        Reader(samples),
        per_channel=scheme == "channel",
        op_types_to_quantize=sorted({node.op_type for node in model.graph.node}),
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options={"ForceQuantizeNoInputCheck": True, "ActivationSymmetric": scheme == "symmetric"},
    )


def with_aimet(model, samples, scheme, method, path):
    import aimet_onnx
    from aimet_onnx.cross_layer_equalization import equalize_model

    if "cle" in method:
        equalize_model(model)
    config = "htp_quantsim_config_v75_per_channel_linear.json" if scheme == "channel" else "default_config.json"
    simulation = aimet_onnx.QuantizationSimModel(
        model,
        param_type=aimet_onnx.int8,
        activation_type=aimet_onnx.int8,
        quant_scheme="tf_enhanced",
        config_file=str(Path(aimet_onnx.__file__).parent / "common/quantsim_config" / config),
    )
    if "adaround" in method:
        aimet_onnx.apply_adaround(simulation, samples[:16], num_iterations=100)
    simulation.compute_encodings(samples)
    onnx.save(simulation.to_onnx_qdq(), path)


def main(source, samples_file, out, *jobs):
    arrays = dict(np.load(samples_file))
    samples = [dict(zip(arrays, values)) for values in zip(*arrays.values())]
    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/raw.onnx")
        quantization.quant_pre_process(f"{folder}/raw.onnx", f"{folder}/clean.onnx", skip_symbolic_shape=True)
        for job in jobs:
            scheme, method = job.split(".")
            path = Path(out, f"{Path(source).stem}.{job}.onnx")
            quantize = with_aimet if method.startswith("aimet") else with_onnxruntime
            try:
                quantize(onnx.load(f"{folder}/clean.onnx"), samples, scheme, method, str(path))
            except Exception as error:
                path.with_suffix(".failed").write_text(repr(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
