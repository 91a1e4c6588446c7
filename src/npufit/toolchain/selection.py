"""Picks the adapter for --run or --runner."""

import importlib
from collections.abc import Mapping

from npufit.errors import InputError
from npufit.rules.target import Target
from npufit.toolchain.seam import DEFAULT_TIME_LIMIT, Toolchain


def open_toolchain(
    target: Target,
    runner: str | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    options: Mapping[str, str] | None = None,
) -> Toolchain:
    """A family's data names its adapter module, whose `connect(target, time_limit, options)` makes the Toolchain."""
    if runner is None and not target.family.toolchain:
        raise InputError("--run needs to know the toolchain. Add -t TARGET, or give a command with --runner.")
    adapter = "toolchain.runner" if runner is not None else f"vendors.{target.family.toolchain}"
    settings = {**(options or {}), **({} if runner is None else {"command": runner})}
    toolchain: Toolchain = importlib.import_module(f"npufit.{adapter}").connect(target, time_limit, settings)
    return toolchain
