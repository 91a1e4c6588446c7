import os

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

pytest_plugins = ["tests.rewrites.audit"]

# Seeded, so that a run can be repeated. NPUFIT_EXAMPLES=2000 searches harder.
settings.register_profile(
    "npufit",
    max_examples=int(os.environ.get("NPUFIT_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("npufit")
# Hypothesis also draws the constants of whichever modules are loaded, which would tie the examples to the tests' order.
providers._get_local_constants = Constants


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch, request):
    """Keeps every test out of the user's own cache. The folder is made only when something is written."""
    folder = tmp_path_factory.getbasetemp() / "caches" / str(abs(hash(request.node.nodeid)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder
