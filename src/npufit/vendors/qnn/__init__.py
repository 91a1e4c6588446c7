"""Qualcomm's HTP through ONNX Runtime's QNN provider, which compiles and emulates on a PC."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from npufit.plugins import Vendor

if TYPE_CHECKING:
    from npufit.rules.target import Target
    from npufit.toolchain.interface import Toolchain


class Qualcomm(Vendor):
    known_logs = "QNN's logs"

    def connect(self, target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
        from npufit.vendors.qnn.adapter import Qnn

        return Qnn(target, time_limit, options)

    def installed_sdk(self) -> str | None:
        from importlib import metadata

        try:
            return ".".join(metadata.version("onnxruntime-qnn").split(".")[:2])
        except metadata.PackageNotFoundError:
            return None


vendor = Qualcomm(__file__)
