"""npufit makes an ONNX model run whole and right on an edge NPU. docs/api.md describes these functions."""

import importlib as _importlib
import typing as _typing

from npufit.errors import InputError, NpufitError, ToolchainError

__all__ = [
    "InputError",
    "NpufitError",
    "ToolchainError",
    "check",
    "compare",
    "fix",
    "probe",
    "quantize",
    "reduce",
    "split",
]

_MODULES = {
    "check": "checking",
    "compare": "comparing",
    "fix": "fixing",
    "probe": "probing",
    "quantize": "quantizing",
    "reduce": "reducing",
    "split": "splitting",
}

if _typing.TYPE_CHECKING:
    from npufit.api.checking import check
    from npufit.api.comparing import compare
    from npufit.api.fixing import fix
    from npufit.api.probing import probe
    from npufit.api.quantizing import quantize
    from npufit.api.reducing import reduce
    from npufit.api.splitting import split
else:

    def __getattr__(name: str) -> object:
        """Imports each function on first use, so that a command loads only what it needs."""
        if name not in _MODULES:
            raise AttributeError(f"module 'npufit' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"npufit.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
