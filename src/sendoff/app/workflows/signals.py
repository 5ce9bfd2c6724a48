"""Sends a signal to a workflow, after checking its value."""

import sys
from functools import partial, reduce
from typing import Any

from sendoff.app.state import AppState
from sendoff.app.workflows.value_codecs import encode_signal, get_type_codec
from sendoff.core import validation
from sendoff.core.job import MAX_JOB_ID
from sendoff.core.text import get_first_line
from sendoff.core.value_codec import explain_error
from sendoff.core.workflows import SignalTarget
from sendoff.errors import InvalidJob, WorkflowNotFound
from sendoff.runtime.operations import Operation
from sendoff.stores.transactions import TransactionAdapter

# The types that this process's workflows have waited for. Some cannot be found in a module.
_types_by_name: dict[str, Any] = {}


def get_type_name(value_type: Any) -> str | None:
    """Return the name by which a sender finds `value_type`, or None if it accepts any value."""
    if value_type is Any:
        return None
    is_class = isinstance(value_type, type)
    name = f"{value_type.__module__}:{value_type.__qualname__}" if is_class else repr(value_type)
    _types_by_name[name] = value_type
    return name


def send_signal(
    state: AppState, workflow_id: int, name: str, value: object, tx: object, task: str | None = None
) -> Operation[None]:
    """Store a signal for the workflow, which must be a job of `task` if that is given."""
    workflow_id = validation.validate_int("id", workflow_id, 1, MAX_JOB_ID)
    name = validation.validate_name("name", name)
    try:
        text = encode_signal(value, state.payload_limit)
    except Exception as error:
        raise InvalidJob(f'the value of signal "{name}" {explain_error(error)}') from None
    send = partial(_check_and_insert, state, workflow_id, name, text, task)
    yield from state.producer.run_in_transaction(send, tx)


def _check_and_insert(
    state: AppState,
    workflow_id: int,
    name: str,
    value: str,
    task: str | None,
    transaction: TransactionAdapter | None,
) -> Operation[None]:
    store = state.store if transaction else state.get_checked_store()
    target = yield from store.workflows.find_signal_target(transaction, workflow_id, name)
    if not target or not _is_expected_job(target, state, task):
        raise WorkflowNotFound(
            f'signal "{name}" was not sent: job {workflow_id} is not a pending or dead '
            f"workflow{f' of {task}' if task else ''}. It has finished or was cancelled, or its "
            "transaction has not committed"
        )
    if target.type_name and (value_type := _find_type(target.type_name)):
        try:
            get_type_codec(value_type).decode(value)
        except Exception as error:
            raise InvalidJob(
                f'signal "{name}" was not sent: job {workflow_id} waits for a value of type '
                f"{target.type_name.rpartition(':')[2]} ({get_first_line(str(error))})"
            ) from None
    yield from store.workflows.insert_signal(transaction, workflow_id, name, value)
    store.notify_listeners()


def _is_expected_job(target: SignalTarget, state: AppState, task: str | None) -> bool:
    app_name, definition = state.system.name, state.registry.find_definition(target.task)
    if app_name and target.app not in (None, app_name):
        return False
    if definition is None:
        return not task
    return definition.is_workflow and task in (None, definition.name)


def _find_type(type_name: str) -> Any:
    """Return the named type, or None. A stored name never causes an import."""
    module_name, _, path = type_name.partition(":")
    module = sys.modules.get(module_name)
    value = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)
    return value if isinstance(value, type) else _types_by_name.get(type_name)
