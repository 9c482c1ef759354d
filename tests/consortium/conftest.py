import pytest

from medquorum.runtime.site import attendance, desk, service
from tests.consortium.hospitals import PATIENCE, founded
from tests.transport.network import require_server


@pytest.fixture(scope="module", autouse=True)
def brisk_and_patient():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attendance, "RETRY", 0.2)
        patch.setattr(attendance, "_GRACE", 0.2)
        patch.setattr(service, "RETRY", 0.5)
        patch.setattr(desk, "PATIENCE", PATIENCE)
        yield


@pytest.fixture
def idle(tmp_path):
    """Four founders whose services have not started."""
    require_server()
    with founded(tmp_path) as consortium:
        yield consortium


@pytest.fixture
def consortium(idle):
    return idle.start()
