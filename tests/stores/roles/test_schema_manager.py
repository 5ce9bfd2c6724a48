from contextlib import closing

import pytest

import sendoff
from sendoff.stores.schema import SCHEMA_VERSION


@pytest.mark.stores("sqlite", "postgres")
def test_reading_the_version_creates_no_schema(app):
    store = app._producer.store
    assert store.get_version() is store.get_version() is None
    store.apply_migrations()
    assert store.get_version().version == SCHEMA_VERSION


@pytest.mark.stores("sqlite", "postgres")
def test_ids_are_the_same_for_every_client(backend, url):
    with closing(sendoff.App(url)) as other_app:
        other_store = other_app._producer.store
        assert backend.get_store_id() == other_store.get_store_id()
        assert backend.is_instance(other_store.get_instance_id())


def test_store_differs_from_another_store(backend, tmp_path):
    with closing(sendoff.App(f"sqlite:///{tmp_path}/other.db")) as other_app:
        other_store = other_app._get_store()
        assert backend.get_store_id() != other_store.get_store_id()
        assert not backend.is_instance(other_store.get_instance_id())
