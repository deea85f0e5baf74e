import pytest

from fixtures.servers import serving


@pytest.fixture(scope="session")
def server(smolvlm):
    with serving(smolvlm, "--dtype", "float32", "--allowed-media-domains", "127.0.0.1") as server:
        yield server
