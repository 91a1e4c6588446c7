"""Acuity, the compiler and emulator that VeriSilicon makes for the NPU of the STM32MP2."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npufit.rules.target import Target
    from npufit.toolchain.seam import Toolchain


def is_chosen(options: Mapping[str, str]) -> bool:
    """An option that is meant for `stedgeai` outranks the environment variable."""
    return "acuity" in options or (bool(os.environ.get("NPUFIT_ACUITY")) and not options)


def connect(target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
    from npufit.toolchain.steps import check_options
    from npufit.vendors.acuity.adapter import Acuity

    check_options(options, ("acuity",), "Acuity")
    python = options.get("acuity") or os.environ.get("NPUFIT_ACUITY", "")
    return Acuity(time_limit, python, quantize=target.precision == "int8")
