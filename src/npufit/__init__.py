"""npufit makes an ONNX model run whole and right on an edge NPU."""
