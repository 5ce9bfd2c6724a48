"""A group of declarations that needs no App until one includes it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, override

from sendoff.app.declarations import Declaration, Declarations
from sendoff.errors import ConfigurationError
from sendoff.worker.context import current_worker

if TYPE_CHECKING:
    from sendoff.app.app import App
    from sendoff.app.client import Client


class TaskRegistry(Declarations):
    """Declares tasks, queues, schedules and subscribers, for `App.include_registry`.

    Its tasks enqueue through the App that included it last. Inside a handler, they enqueue through
    the App that runs the handler, if that App includes the registry.
    """

    def __init__(self) -> None:
        self._declarations: list[Declaration] = []
        # Weak, because a test suite may call the application's factory for each test.
        self._apps: weakref.WeakSet[App] = weakref.WeakSet()
        self._default_app: App | None = None
        # It takes precedence, so that an App that a test creates cannot bypass the sandbox.
        self._sandbox_app: App | None = None

    def __repr__(self) -> str:
        return f"<TaskRegistry of {len(self._declarations)} declarations>"

    @override
    def _declare(self, declaration: Declaration) -> None:
        for app in list(self._apps):
            declaration(app)
        self._declarations.append(declaration)

    @override
    def _get_app(self) -> App:
        if self._default_app is None:
            raise ConfigurationError(
                "this task or exchange is declared in a TaskRegistry that no App includes: "
                "call app.include_registry(registry) first"
            )
        if len(self._apps) > 1 and (worker := current_worker.get(None)):
            for app in list(self._apps):
                if app._state is worker.config.app_state:
                    return app
        return self._sandbox_app or self._default_app

    @override
    def _is_included_in(self, client: Client) -> bool:
        return client in self._apps

    def _add_app(self, app: App) -> None:
        if app not in self._apps:
            self._apps.add(app)
            app._state.registry.task_registries.append(self)
            for declaration in self._declarations:
                declaration(app)
        self._default_app = app


@contextmanager
def use_app_by_default(app: App) -> Iterator[None]:
    """Until the block exits, enqueue the tasks of each registry in `app` through `app`."""
    previous = {item: item._sandbox_app for item in app._state.registry.task_registries}
    for registry in previous:
        registry._sandbox_app = app
    try:
        yield
    finally:
        for registry, previous_app in previous.items():
            registry._sandbox_app = previous_app
