import os

from hypothesis import HealthCheck, settings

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
