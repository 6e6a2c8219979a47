import pytest

from tests.cloud.deployment import Deployment, serve
from tests.cloud.stand_in import Google


@pytest.fixture
def google():
    with Google() as stand_in:
        yield stand_in
    assert stand_in.invalid_requests == []


@pytest.fixture
async def cloud(google, postgres_url):
    """An app on PostgreSQL behind Cloud Tasks, of which no instance runs between requests."""
    async with Deployment(google, postgres_url) as deployment, serve(deployment.front_end) as client:
        deployment.client, deployment.url = client, str(client.base_url)
        yield deployment
