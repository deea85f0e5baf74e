import pytest

from fixtures.servers import serving_here


@pytest.fixture(scope="package")
def server(omni):
    with serving_here(omni) as server:
        yield server
