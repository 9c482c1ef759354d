import pytest

from medquorum.runtime.broker import local_brokers
from tests.transport.network import CARDS, require_server


@pytest.fixture(scope="session")
def single(tmp_path_factory):
    """One broker that tests share, and so leave running."""
    require_server()
    with local_brokers(tmp_path_factory.mktemp("single"), CARDS, 1, websocket=True) as local:
        yield local.brokers
