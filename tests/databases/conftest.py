import secrets
from contextlib import closing

import psycopg
import pytest


@pytest.fixture
def admin(postgres_url):
    """A superuser's autocommit connection to the test's database."""
    with closing(psycopg.connect(postgres_url, autocommit=True)) as connection:
        yield connection


@pytest.fixture
def create_role(admin, postgres_url):
    """Creates a role without privileges, and returns its name and its URL."""
    names = []

    def create_role(name=None):
        names.append(name := name or f"role_{secrets.token_hex(4)}")
        admin.execute(f"CREATE ROLE {name} LOGIN")
        return name, postgres_url.replace("//postgres@", f"//{name}@")

    yield create_role
    for name in names:
        admin.execute(f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")
