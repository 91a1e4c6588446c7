"""TI's TIDL: its adapters, and the readers of its logs, artifacts and traces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npufit.rules.target import Target
    from npufit.toolchain.seam import Toolchain


def connect(target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
    from npufit.toolchain.steps import choice
    from npufit.vendors.tidl.native import NativeTidl
    from npufit.vendors.tidl.providers import OnnxRuntimeTidl

    is_native = choice(options, "flow", ("onnxruntime", "native")) == "native"
    return (NativeTidl if is_native else OnnxRuntimeTidl)(target, time_limit, options)
