"""The URL and credentials of an App's store, which can change until the store is first used."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import quote

from sendoff.errors import ConfigurationError
from sendoff.stores.backends import StoreUrl, parse_store_url

type PasswordProvider = Callable[[], str]


class StoreSettings:
    """Holds `url` and `password_provider`. Without `url`, SENDOFF_URL is read at first use."""

    def __init__(self, url: str | None) -> None:
        self._url: StoreUrl | None = None
        self._password_provider: PasswordProvider | None = None
        self._frozen_url: StoreUrl | None = None
        # A later change of directory, or removal of the variable, must not select another store.
        self._initial_variable = os.environ.get("SENDOFF_URL")
        self._initial_url: StoreUrl | None = None
        if url is None:
            with suppress(ConfigurationError):  # `configure` may still supply a valid URL.
                self._initial_url = parse_store_url(None)
                _load_backend(self._initial_url)
        self.configure(url, None)

    @property
    def is_frozen(self) -> bool:
        """Whether the store has been used, after which the settings cannot change."""
        return self._frozen_url is not None

    def configure(self, url: str | None, password_provider: PasswordProvider | None) -> None:
        """Replace the settings that are not None."""
        store_url = self._url if url is None else parse_store_url(url)
        if password_provider is not None and not callable(password_provider):
            raise ConfigurationError(
                "password_provider is not callable: pass a function that returns the password"
            )
        if self._frozen_url:
            if password_provider not in (None, self._password_provider) or (
                url is not None and store_url != self._frozen_url._replace(get_url=None)
            ):
                raise create_in_use_error()
            return
        if url is not None and store_url:
            _load_backend(store_url)
        self._url = store_url
        self._password_provider = password_provider or self._password_provider

    def resolve_url(self) -> StoreUrl:
        """Return the URL that a first use would select now."""
        if self._frozen_url:
            return self._frozen_url
        is_variable_unchanged = os.environ.get("SENDOFF_URL") in (None, self._initial_variable)
        url = self._url or (is_variable_unchanged and self._initial_url) or parse_store_url(None)
        # The other stores have no password, so that development settings need no special case.
        if self._password_provider and url.backend == "postgresql":
            return url._replace(get_url=partial(_add_password, url.url, self._password_provider))
        return url

    def freeze_url(self) -> StoreUrl:
        """Return the URL, which no longer changes afterwards."""
        self._frozen_url = self.resolve_url()
        return self._frozen_url


def create_in_use_error() -> ConfigurationError:
    """Return the error for a change of settings after the App's first use."""
    return ConfigurationError(
        "this App has used its store already, so its settings cannot change: call configure() "
        "before the first enqueue, query or worker, or create another App"
    )


def _load_backend(url: StoreUrl) -> None:
    """Import the backend, and raise for an invalid parameter or a missing driver. No connection.

    At first use would be too late: a process that forks while another thread imports a module
    leaves its child blocked on that module's lock.
    """
    url.open_store()


def _add_password(url: str, password_provider: PasswordProvider) -> str:
    if not isinstance(password := password_provider(), str):
        raise TypeError("password_provider must return a str")
    # A query parameter overrides a password in the URL's user information.
    return f"{url}{'&' if '?' in url else '?'}password={quote(password, safe='')}"
