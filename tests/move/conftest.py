import pytest

from sendoff.app import store_move


@pytest.fixture
def create_url(tmp_path, request):
    """Returns the URL of a new database of the given engine."""
    paths = (tmp_path / f"it's {index}.db" for index in range(100))

    def create_url(engine):
        if engine == "sqlite":
            return f"sqlite:///{next(paths)}"
        postgres = request.getfixturevalue("postgres")
        url = postgres.create_database()
        request.addfinalizer(lambda: postgres.drop_database(url))
        return url

    return create_url


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(store_move, "LEASE_DURATION", 0.01)
