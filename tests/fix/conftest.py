import pytest

from npufit.rewrites import registry
from npufit.rewrites.registry import Grade, Rewrite


@pytest.fixture
def only(monkeypatch):
    """Replace all rewrites by the given ones: {(id, operator): identity}."""

    def install(identities):
        registry.all_rewrites()
        known = {name: Rewrite(name, (op,), Grade.ROUNDING, identity) for (name, op), identity in identities.items()}
        monkeypatch.setattr(registry, "_REWRITES", known)
        registry.all_rewrites.cache_clear()
        registry.rewrites_for.cache_clear()

    yield install
    monkeypatch.undo()
    registry.all_rewrites.cache_clear()
    registry.rewrites_for.cache_clear()
