import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets. Tests that need it are skipped without it."""
    folder = os.environ.get("MEDQUORUM_DATA")
    if not folder:
        pytest.skip("set MEDQUORUM_DATA to the folder of public data sets")
    return Path(folder)
