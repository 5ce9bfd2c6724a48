"""The program that `sendoff worker` runs in each process. It loads no command-line library."""

import logging
import sys
from io import TextIOWrapper

from msgspec import Struct, field, json

from sendoff.app.client import get_state
from sendoff.cli.loading import load_app
from sendoff.stores.backends import StoreUrl
from sendoff.stores.protocol import Store
from sendoff.supervisor.child import run_child
from sendoff.worker.config import WorkerConfig
from sendoff.worker.log_masking import install_log_masking
from sendoff.worker.logs import (
    JobContext,
    JsonFormatter,
    TextFormatter,
    enable_logger,
    is_unprinted,
)


class WorkerOptions(Struct):
    """The options of `sendoff worker` that the supervisor passes to each child."""

    target: str
    queues: list[str] | None
    grace: float
    drain: bool
    log_level: str
    log_format: str = "text"
    max_concurrency: int | None = None
    # The supervisor's sys.path, to which a script such as manage.py has added its project.
    import_path: list[str] = field(default_factory=lambda: list(map(str, sys.path)))

    def build_command(self) -> list[str]:
        """Return the child's command line, which carries these options as JSON."""
        return [sys.executable, "-P", "-m", __name__, json.encode(self).decode()]


def start_logging(level: str, format: str = "text") -> None:
    """Add a root log handler with `level` and `format`, unless the application has one."""
    enable_logger()
    install_log_masking()
    handler = logging.StreamHandler()
    # Django gives its loggers a level of their own, which the root's does not override.
    handler.setLevel(level.upper())
    handler.addFilter(is_unprinted)
    handler.addFilter(JobContext())
    text_formatter = TextFormatter("%(asctime)s %(levelname)s %(name)s: %(job)s%(message)s")
    handler.setFormatter(JsonFormatter() if format == "json" else text_formatter)
    logging.basicConfig(level=level.upper(), handlers=[handler], force=_has_implicit_handler())


def _has_implicit_handler() -> bool:
    """Return whether the root logger is as a library's call of `logging.info` leaves it.

    Such a call runs `basicConfig` with no arguments, though the application configured nothing.
    """
    root = logging.getLogger()
    if root.level != logging.WARNING or len(root.handlers) != 1:
        return False
    handler, record = root.handlers[0], logging.makeLogRecord({"name": "sendoff", "msg": "text"})
    return (
        type(handler) is logging.StreamHandler
        and handler.stream is sys.stderr
        and not (handler.level or handler.filters)
        and type(handler.formatter) is logging.Formatter
        and handler.format(record) == logging.Formatter(logging.BASIC_FORMAT).format(record)
    )


def _log_store_creation(store: Store, *, is_file: bool) -> None:
    store.check_schema()
    if store.was_created:
        # A wrong path creates a file, whereas a wrong PostgreSQL URL usually fails to connect.
        logging.getLogger("sendoff").log(
            logging.WARNING if is_file else logging.INFO,
            "Created a new, empty store at %s. If the application has enqueued jobs already, "
            "they are in another store: check the URL%s",
            store.display_name,
            ", and use an absolute path" if is_file else "",
        )


def _load_application() -> tuple[StoreUrl, Store, WorkerConfig]:
    options = json.decode(sys.argv[1], type=WorkerOptions)
    sys.path[:0] = [directory for directory in options.import_path if directory not in sys.path]
    app_state = get_state(load_app(options.target))
    start_logging(options.log_level, options.log_format)
    # Line buffering shows handlers' output at once, and keeps it if the process is killed.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    config = app_state.build_worker_config(
        options.queues, options.grace, drain=options.drain, max_concurrency=options.max_concurrency
    )
    store = app_state.get_worker_store()
    _log_store_creation(store, is_file=app_state.store_url.backend == "sqlite")
    return app_state.store_url, store, config


if __name__ == "__main__":
    run_child(int(sys.argv[2]), _load_application)
