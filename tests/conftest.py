import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.environment import skip_outside_ci

# Test workers and the processes that they start share few cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.accelerator.is_available():
            pytest.skip("needs an accelerator")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["OPSCOPE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus():
    """The folder of public traces, which are not ours to ship."""
    default = Path(__file__).parents[2] / "shared" / "traces"
    folder = Path(os.environ.get("OPSCOPE_TRACE_CORPUS", default))
    if not folder.is_dir():
        skip_outside_ci("no public traces: set OPSCOPE_TRACE_CORPUS to their folder")
    return folder
