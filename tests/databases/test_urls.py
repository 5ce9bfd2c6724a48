"""Store URLs as deployments and SQLAlchemy write them."""

from contextlib import closing

import pytest

import sendoff
from sendoff.stores.backends import parse_store_url
from sendoff.stores.postgres.url import parse_url


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("ssl=verify-full", {"sslmode": "verify-full"}),
        ("ssl=True&timeout=3", {"sslmode": "require", "connect_timeout": "3"}),
        ("prepared_statement_cache_size=0&statement_cache_size=0", {}),
        ("host=a:1&host=b%3A2", {"host": "a,b", "port": "1,2"}),
        ("host=a&host=[::1]:2", {"host": "a,::1", "port": ",2"}),
        ("host=a,b&port=1,2", {"host": "a,b", "port": "1,2"}),
        ("host=%2Frun%2Fpostgresql&port=1", {"host": "/run/postgresql", "port": "1"}),
        ("host=::1", {"host": "::1"}),
        ("options=-c+a%3D1+-c+b%3Dx+y", {"options": "-c a=1 -c b=x+y"}),
        ("password=a+b c", {"password": "a+b c"}),
    ],
)
def test_query_is_translated_for_libpq(query, expected):
    assert parse_url(f"postgresql:///shop?{query}") == {"dbname": "shop", **expected}


def test_sqlalchemy_url_with_several_hosts_and_white_space_connects(postgres, postgres_url):
    database, host = postgres_url.rpartition("/")[2], f"host=127.0.0.1:{postgres.port}"
    url = f" postgresql+asyncpg://postgres@/{database}?{host}&{host}&ssl=disable \r\n"
    with closing(sendoff.App(url)) as app:
        assert app.status() == []


def test_sqlite_driver_parameters_are_ignored():
    url = "sqlite+aiosqlite:///shop.db?timeout=2.5&check_same_thread=false\n"
    assert parse_store_url(url) == parse_store_url("sqlite:///shop.db")


@pytest.mark.parametrize("value", ["", " \n"])
def test_empty_url_variable_is_refused(value, monkeypatch):
    monkeypatch.setenv("SENDOFF_URL", value)
    with pytest.raises(sendoff.ConfigurationError, match="SENDOFF_URL is set but empty"):
        sendoff.App().status()
    assert sendoff.App("memory://").status() == []
