"""Picks the toolchain for --run or --runner."""

from collections.abc import Mapping

from npufit.errors import InputError
from npufit.rules.target import Target
from npufit.toolchain.interface import DEFAULT_TIME_LIMIT, Toolchain
from npufit.toolchain.runner import Runner


def open_toolchain(
    target: Target,
    runner: str | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
    options: Mapping[str, str] | None = None,
) -> Toolchain:
    if runner is not None:
        return Runner(runner, time_limit)
    if target.vendor is None:
        raise InputError("--run needs to know the toolchain. Add -t TARGET, or give a command with --runner.")
    return target.vendor.connect(target, time_limit, options or {})
