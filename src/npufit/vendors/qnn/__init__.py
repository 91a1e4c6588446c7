"""Qualcomm's HTP through ONNX Runtime's QNN provider, which compiles and emulates on a PC."""

from npufit.vendors.qnn.adapter import connect

__all__ = ["connect"]
