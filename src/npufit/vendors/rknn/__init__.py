"""Rockchip's NPUs through RKNN-Toolkit2, which compiles on a PC and simulates its own front end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from npufit.plugins import Vendor

if TYPE_CHECKING:
    from npufit.rules.target import Target
    from npufit.toolchain.build import Reading
    from npufit.toolchain.interface import Toolchain


class Rockchip(Vendor):
    private_options = ("python", "calibration")
    known_logs = "RKNN-Toolkit2's verbose log and the table of its eval_perf"
    compiled_formats = ((".rknn", b"RKNN"),)

    def connect(self, target: Target, time_limit: float, options: Mapping[str, str]) -> Toolchain:
        from npufit.vendors.rknn.adapter import Rknn

        return Rknn(target, time_limit, options)

    def read_log(self, name: str, text: str) -> Reading | None:
        from npufit.vendors.rknn.console import read_log

        return read_log(name, text)


vendor = Rockchip(__file__)
