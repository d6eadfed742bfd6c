import os

import pytest


def skip_outside_ci(reason):
    """Skip for want of something that CI must have."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
