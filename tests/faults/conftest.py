import pytest

from tests.support.fleet import Fleet


@pytest.fixture
def fleet(url, tmp_path):
    with Fleet(url, tmp_path) as fleet:
        yield fleet


@pytest.fixture
async def client(open_service):
    """A service that knows no tasks, and so enqueues the fleet's by name."""
    return await open_service(tasks=[])
