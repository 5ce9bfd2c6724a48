"""`sleep_for`, `sleep_until` and `wait_for_signal`."""

import logging
from typing import Any

from sendoff.app.workflows.run import WorkflowRun, validate_step_name
from sendoff.app.workflows.signals import get_type_name
from sendoff.app.workflows.value_codecs import get_type_codec
from sendoff.core.retry import Permanent
from sendoff.core.text import get_first_line, truncate_text
from sendoff.core.value_codec import ValueCodec
from sendoff.core.workflow_errors import SignalTimeout
from sendoff.core.workflows import SEPARATOR, SignalRecord, StoredStep
from sendoff.runtime.operations import Operation

log = logging.getLogger("sendoff")

MAX_REJECTION_LENGTH = 500


def sleep(
    run: WorkflowRun, name: str, *, seconds: float = 0, end: float | None = None
) -> Operation[None]:
    """Return once `seconds` have passed since the first call, or else at the timestamp `end`."""
    step = run.get_step(run.reserve_name(name), "sleep")
    if step.state == "new":
        if end is not None:
            seconds = end - (yield from run.call_store(run.context.store.get_time))
        yield from run.store_step(step, "pending" if seconds > 0 else "done", wake_in=seconds)
    elif step.state == "pending" and run.is_due(step):
        yield from run.store_step(step, "done")
    if step.state == "pending":
        run.suspend(step)


def wait_for_signal(
    run: WorkflowRun, name: str, value_type: Any, timeout: float | None
) -> Operation[Any]:
    """Return the value of the next signal `name`. Each wait for one name is a step of its own."""
    run.check_is_open()
    name = validate_step_name(name)
    run.signal_counts[name] = wait_count = run.signal_counts.get(name, 0) + 1
    step = run.get_step(f"{name}{SEPARATOR}{wait_count}", "signal")
    try:
        codec = get_type_codec(value_type)
    except (NameError, TypeError) as error:
        raise Permanent(
            f'signal "{name}" has a type that JSON cannot be decoded into: {error}'
        ) from None
    if step.state in ("new", "pending"):
        if signal := (yield from _take_signal(run, step, name, codec)):
            run.add_result_bytes(signal.value)
            step.result = signal.value
            yield from run.store_step(step, "done", signal_id=signal.id)
        elif run.is_due(step) or timeout == 0:
            step.result, step.error = None, f'no signal "{name}" was sent within its timeout'
            yield from run.store_step(step, "failed")
        else:
            yield from _store_wait(run, step, get_type_name(value_type), timeout)
            run.suspend(step)
    if step.state == "failed":
        raise SignalTimeout(step.error or "", name, step.key)
    return run.decode_result(name, step.result, codec.decode)


def _store_wait(
    run: WorkflowRun, step: StoredStep, type_name: str | None, timeout: float | None
) -> Operation[None]:
    """Store the deadline once, and the name of the type by which senders check their values."""
    if step.state == "new" or step.result != type_name or (timeout and not step.wake_at):
        step.result = type_name
        wake_in = step.wake_at - run.now if step.wake_at else timeout
        yield from run.store_step(step, "pending", wake_in=wake_in)


def _take_signal(
    run: WorkflowRun, step: StoredStep, name: str, codec: ValueCodec
) -> Operation[SignalRecord | None]:
    """Return the oldest signal that `codec` accepts, unless it was sent after the deadline."""
    job, after_id = run.attempt.job, 0
    while signal := (yield from run.call_store(run.store.read_signal, job.id, name, after_id)):
        after_id = signal.id
        if step.wake_at and signal.sent_at > step.wake_at:
            # That signal proves that the deadline has passed.
            run.now = max(run.now, signal.sent_at)
            break
        try:
            codec.decode(signal.value)
        except Exception as error:
            if signal.error is None:
                reason = truncate_text(get_first_line(str(error)), MAX_REJECTION_LENGTH)
                yield from run.call_store(run.store.reject_signal, signal.id, reason)
                log.warning(
                    'job %d (%s) keeps waiting for signal "%s", since a sent value has the wrong '
                    "type: %s",
                    *(job.id, job.task, name, reason),
                )
            continue
        # Concurrent waits for one name read the same signals.
        if signal.id not in run.taken_signal_ids:
            run.taken_signal_ids.add(signal.id)
            return signal
    return None
