"""npufit makes an ONNX model run whole and right on an edge NPU. docs/api.md describes these functions."""

import importlib as _importlib
import sys as _sys
import types as _types
import typing as _typing

from npufit.errors import InputError, NpufitError, ToolchainError

if _typing.TYPE_CHECKING:
    from npufit.api.checking import check
    from npufit.api.comparing import compare
    from npufit.api.fixing import fix
    from npufit.api.probing import probe
    from npufit.api.quantizing import quantize
    from npufit.api.reducing import reduce
    from npufit.api.splitting import split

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

_HOMES = {
    "check": "checking",
    "compare": "comparing",
    "fix": "fixing",
    "probe": "probing",
    "quantize": "quantizing",
    "reduce": "reducing",
    "split": "splitting",
}


class _Package(_types.ModuleType):
    """Loads each function on first use, and keeps the subpackage of the same name from taking its place."""

    def __getattr__(self, name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'npufit' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"npufit.api.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: object) -> None:
        # Python binds a subpackage to its parent when it is first imported.
        if not (name in _HOMES and isinstance(value, _types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


_sys.modules[__name__].__class__ = _Package
