from contextlib import closing

import pytest

from harness import Postgres, Proxy
from tests.supervisor.cluster import WorkerCluster


@pytest.fixture
def cluster(url, project):
    with closing(WorkerCluster(project, url)) as cluster:
        yield cluster


@pytest.fixture
def own_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def own_cluster(own_postgres, project):
    """On a server that the test may stop."""
    with closing(WorkerCluster(project, own_postgres.url())) as cluster:
        yield cluster


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres.port) as proxy:
        yield proxy
