"""ST Edge AI Core: its adapter, and the readers of its reports and validation files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npufit.rules.target import Target
    from npufit.toolchain.seam import Toolchain


def connect(target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
    """The STM32MP2 has a second toolchain, which is used when the user names its environment."""
    from npufit.vendors import acuity
    from npufit.vendors.stedgeai.adapter import NeuralArt, Stm32Mpu

    if target.family_name != "stm32mp2":
        return NeuralArt(time_limit, options)
    return acuity.connect(target, time_limit, options) if acuity.is_chosen(options) else Stm32Mpu(time_limit, options)
