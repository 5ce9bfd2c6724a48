"""Rejects a process in which gevent or eventlet has replaced threads with greenlets."""

import sys

from sendoff.errors import ConfigurationError


def reject_monkey_patching() -> None:
    """Raise ConfigurationError if threads are greenlets, which cannot preempt a handler."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_anything_patched():
        library = "gevent"
    elif eventlet and eventlet.already_patched:
        library = "eventlet"
    else:
        return
    raise ConfigurationError(
        f"a worker cannot run in a process that {library} has monkey-patched. Run `sendoff worker` "
        "as a separate process, and move the patching from the modules that it imports to the web "
        "server's entry point"
    )
