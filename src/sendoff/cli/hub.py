"""The `hub` commands that run a hub. The others are in hub_registry and hub_routes."""

import signal
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Literal

import cyclopts
from cyclopts import Parameter

from sendoff.attachments.collector import delete_orphaned_files
from sendoff.attachments.storage import FileStore
from sendoff.cli import hub_registry, hub_routes
from sendoff.cli.child import start_logging
from sendoff.cli.hub_registry import MEBIBYTE, parse_upload_quota
from sendoff.cli.options import Age, Flag, Integer, Url
from sendoff.cli.probes import serve_metrics
from sendoff.core import validation
from sendoff.core.attachment_reference import BUS_PREFIX
from sendoff.core.hub_registry import FILES_SECTION
from sendoff.core.text import escape_control_characters
from sendoff.errors import ConfigurationError
from sendoff.monitoring.formatting import format_count
from sendoff.runtime.extras import require_extra
from sendoff.stores.backends import parse_store_url

Files = Annotated[
    str | None,
    Parameter(help="A directory or s3://bucket for attachments. With SQLite, next to the store."),
]

hub = cyclopts.App(name="hub", help="Run and manage a bus over HTTP.", sort_key=100)
for _group in (hub_registry.company, hub_registry.system, hub_registry.token, hub_routes.route):
    hub.command(_group)


@hub.command
def serve(
    *,
    url: Url = None,
    host: str = "127.0.0.1",
    port: Integer = 8750,
    allow_host: list[str] | None = None,
    root_path: str = "",
    certificate: Path | None = None,
    key: Path | None = None,
    files: Files = None,
    largest_attachment: Integer = 1024,
    upload_quota: Integer | None = None,
    metrics_port: Integer | None = None,
    metrics_host: str = "127.0.0.1",
    bus: Annotated[str | None, Parameter(env_var="SENDOFF_HUB_BUS")] = None,
    log_format: Literal["text", "json"] = "text",
) -> None:
    """Serve the hub's API. The store is created if it is missing.

    Parameters
    ----------
    host
        The address to listen on. 0.0.0.0 opens the hub to the network.
    port
        The port to listen on. 0 selects a free port.
    allow_host
        A name by which clients reach the hub, or * for any. May be repeated.
    root_path
        The path prefix under which a proxy serves the hub, such as /hub.
    certificate
        A PEM file, to serve HTTPS.
    key
        The certificate's private key, unless it is in the same file.
    largest_attachment
        The maximum size of an attachment, in MiB.
    upload_quota
        The maximum total size of each system's files, in MiB. By default 10 times
        --largest-attachment.
    metrics_port
        Serve Prometheus metrics on this port, at /metrics.
    metrics_host
        The address on which to serve the metrics.
    bus
        RabbitMQ's URL, to put it behind the hub.
    """
    require_extra("the hub", "hub")
    from sendoff.hub.attachments import AttachmentService
    from sendoff.hub.proxy import parse_path_prefix
    from sendoff.hub.server import HubServer
    from sendoff.hub.service import Hub

    validation.validate_int("--port", port, 0, 65535)
    validation.validate_int("--largest-attachment", largest_attachment, 1, MEBIBYTE)
    if key and not certificate:
        raise ConfigurationError("--key requires --certificate: pass both")
    path_prefix = parse_path_prefix("--root-path", root_path)
    start_logging("info", log_format)
    attachments = AttachmentService(
        _open_file_store(url, files),
        largest_attachment * MEBIBYTE,
        parse_upload_quota(upload_quota),
    )
    service = Hub(hub_registry.open_store(url, create=True), attachments, bus)
    server = HubServer(service, host, port, allow_host or (), certificate, key, path_prefix)
    # After a clean shutdown, uvicorn raises the signal again under the previous handler.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
    with ExitStack() as stack:
        if metrics_port is not None:
            require_extra("--metrics-port", "metrics")
            from sendoff.hub.metrics import HubCollector

            validation.validate_int("--metrics-port", metrics_port, 1, 65535)
            store, collectors = service.database.store, [HubCollector(service)]
            stack.enter_context(
                serve_metrics(lambda: store, metrics_host, metrics_port, collectors=collectors)
            )
        server.run()


@hub.command
def purge_files(*, older_than: Age, url: Url = None, files: Files = None) -> None:
    """Delete old attachments. Only a hub that runs with --bus needs this.

    Parameters
    ----------
    older_than
        The minimum age, such as 30d. It must exceed the longest outage of any receiver.
    """
    store = hub_registry.open_store(url)
    min_age = validation.validate_duration("--older-than", older_than)
    if not (file_store := _open_file_store(url, files)):
        raise ConfigurationError("--files is required: pass the value that the hub runs with")
    deleted_count = delete_orphaned_files(store, file_store, BUS_PREFIX, min_age)
    print(f"Deleted {format_count(deleted_count, 'file')}.")


@hub.command(name="backup")
def back_up_hub(directory: Path, /, *, url: Url = None, files: Files = None) -> None:
    """Copy a running hub's store and files into a new directory."""
    from sendoff.hub.backup import create_backup

    with closing(hub_registry.open_store(url)) as store:
        recorded_files = store.read_entries(FILES_SECTION).entries.get("")
    file_store = _open_file_store(url, files or recorded_files)
    manifest = create_backup(parse_store_url(url), file_store, directory)
    origin = f" from {file_store.display_name}" if file_store else ""
    file_count = format_count(manifest.file_count, "file")
    print(escape_control_characters(f"Backed up {store.display_name} and {file_count}{origin}."))


@hub.command(name="restore")
def restore_hub(
    directory: Path, /, *, keep_tokens: Flag = False, url: Url = None, files: Files = None
) -> None:
    """Create a hub's store and files from a backup, and revoke the backup's tokens.

    Parameters
    ----------
    keep_tokens
        Keep the backup's tokens valid, including those that were revoked after it was made.
    """
    from sendoff.hub.backup import restore_backup

    manifest, tokens = restore_backup(
        parse_store_url(url), _open_file_store(url, files), directory, keep_tokens=keep_tokens
    )
    created_at = hub_registry.format_utc_seconds(manifest.created_at)
    print(f"Restored the store and {format_count(manifest.file_count, 'file')} of {created_at}.")
    token_count = format_count(len(tokens), "token")
    if keep_tokens:
        print(f"Kept {token_count}. Revoke again any that was revoked after the backup.")
    else:
        print(f"Revoked {token_count}. Create new ones with `sendoff hub token add SYSTEM`.")


def _open_file_store(url: str | None, files: str | None) -> FileStore | None:
    # Processes that share PostgreSQL may not share a disk, so there is no default directory.
    if files is None and (location := parse_store_url(url)).backend == "sqlite":
        files = f"{location.target}-files"
    return None if files is None else FileStore(files)
