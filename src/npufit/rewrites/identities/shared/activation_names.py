"""Activations that another operator names in an attribute, as recurrent layers and FusedConv do."""

from collections.abc import Iterator
from dataclasses import dataclass

from npufit.graph import Op, Tensor
from npufit.rewrites.builder import Builder
from npufit.rewrites.registry import found

# The parameters of each, with their defaults.
_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish")},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Clip": {"min": 0.0, "max": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "ThresholdedRelu": {"alpha": 1.0},
}
_SPELLINGS = {name.lower(): name for name in _PARAMETERS}
_RECURRENT_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}


@dataclass(frozen=True)
class Activation:
    name: str
    settings: dict[str, float]

    @classmethod
    def named(cls, name: str, **values: Iterator[float]) -> "Activation":
        """Takes each parameter that this activation has from the iterator of that name, while it lasts."""
        name = found(_SPELLINGS.get(name.lower()), f"its activation {name!r} is not known")
        return cls(name, {key: next(values.get(key, iter(())), default) for key, default in _PARAMETERS[name].items()})

    def apply(self, g: Builder, x: Tensor) -> Tensor:
        if self.name == "Affine":
            return g.affine(x, self.settings["alpha"], self.settings["beta"])
        if self.name == "ScaledTanh":
            return g.affine(g.op("Tanh", g.affine(x, self.settings["beta"])), self.settings["alpha"])
        return g.op(self.name, x, **self.settings)


def recurrent_activations(op: Op, directions: int) -> list[list[Activation]]:
    """The activations of each direction of a recurrent layer."""
    usual = _RECURRENT_DEFAULTS[op.type]
    alphas, betas = iter(op.attrs.get("activation_alpha", ())), iter(op.attrs.get("activation_beta", ()))
    names = op.given.get("activations") or usual * directions
    every = [Activation.named(name, alpha=alphas, beta=betas) for name in names]
    return [every[index * len(usual) : (index + 1) * len(usual)] for index in range(directions)]
