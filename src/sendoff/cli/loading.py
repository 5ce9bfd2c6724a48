"""Imports the App that a MODULE:APP argument names."""

import sys
import traceback
from importlib import import_module
from inspect import iscoroutinefunction, isfunction
from pathlib import Path
from types import ModuleType

from sendoff.app.app import App
from sendoff.app.client import Client, get_state
from sendoff.app.naming import locate_module
from sendoff.app.task_registry import TaskRegistry
from sendoff.core.text import format_exception, get_first_line
from sendoff.errors import ConfigurationError, Error

DJANGO_MODULE = "sendoff.contrib.django"


def load_app(target: str) -> App:
    """Import and return the App of `target`: MODULE:APP, MODULE or a path to a .py file.

    In MODULE:FUNCTION(), the function is a factory that returns the App.
    """
    if "://" in target:
        raise ConfigurationError("expected MODULE:APP, such as shop.tasks:app, and not a URL")
    name, _, attribute = target.partition(":")
    root = Path.cwd()
    if name.endswith(".py"):
        root, name = locate_module(Path(name))
    if not all(name.split(".")) or "/" in name:
        raise ConfigurationError(f"{target!r} is not MODULE:APP: write it like shop.tasks:app")
    sys.path.insert(0, str(root))
    module = _import_app_module(name, root)
    if attribute.endswith("()"):
        app = _call_factory(module, attribute.removesuffix("()"))
    else:
        app = _find_app(module, attribute, target)
    require_durable(app)
    return app


def _call_factory(module: ModuleType, attribute: str) -> App:
    target = f"{module.__name__}:{attribute}"
    factory = getattr(module, attribute, None)
    if not callable(factory) or iscoroutinefunction(factory):
        raise ConfigurationError(
            f"{target} is not a factory: name a sync function that returns a sendoff.App"
        )
    try:
        app = factory()
    except Error:
        raise
    except Exception as error:
        raise _report_application_error(f"{target}()", error) from None
    if not isinstance(app, App):
        raise ConfigurationError(
            f"{target}() returned an object of type {type(app).__name__}: "
            "name the function that returns the sendoff.App"
        )
    return app


def _find_app(module: ModuleType, attribute: str, target: str) -> App:
    apps = {key: value for key, value in vars(module).items() if isinstance(value, App)}
    if not attribute and len(set(apps.values())) == 1:
        attribute = next(iter(apps))
    if not isinstance(app := getattr(module, attribute, None), App):
        choices = " or ".join(f"{module.__name__}:{key}" for key in apps)
        remedy = f"did you mean {choices}?" if apps else "name the module that has sendoff.App()"
        if isinstance(app, TaskRegistry):
            remedy = "name an App that includes this TaskRegistry, or the factory that returns one"
        elif isfunction(app):
            remedy = f"if it is a factory that returns one, write '{target}()'"
        raise ConfigurationError(f"{target} is not a sendoff.App: {remedy}")
    return app


def require_durable(client: Client) -> None:
    """Raise ConfigurationError if the store of `client` is in memory."""
    if not get_state(client).store.is_durable:
        raise ConfigurationError(
            "memory:// exists only inside one process, so commands cannot access it: "
            "use app.worker() and app.status() there, or a SQLite or PostgreSQL URL"
        )


def _import_app_module(name: str, root: Path) -> ModuleType:
    try:
        module = import_module(name)
        if name == DJANGO_MODULE:
            get_state(module.app).prepare_for_command()
        return module
    except Error:
        raise
    except SystemExit:
        raise ConfigurationError(
            f'{name} exits when it is imported: put its script under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise ConfigurationError(
                f'there is no module "{name}" in {root} or on the import path: '
                "check its name, and run the command from the project directory"
            ) from None
        raise _report_application_error(f"importing {name}", error) from None


def _report_application_error(action: str, error: Exception) -> ConfigurationError:
    """Print the traceback of `error`, which is in the application's code, and return a summary."""
    traceback.print_exception(error)
    return ConfigurationError(f"{action} raised {get_first_line(format_exception(error))}")
