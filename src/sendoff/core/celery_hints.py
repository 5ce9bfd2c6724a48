"""The remedies that errors give for Celery's options and attributes."""

from collections.abc import Callable, Collection, Mapping

_BACKOFF = "pass retry=sendoff.Retry(base=..., cap=...)"
_WHEN = "pass retry=sendoff.Retry(when=...)"

_TASK_OPTIONS = {
    "bind": "remove it and the parameter `self`, and call sendoff.current()",
    "base": "register an around_job hook, an on_failure callback or a worker_lifespan",
    "acks_late": "remove it, since a job is removed only after it has succeeded",
    "ignore_result": "remove it, and pass keep= if the result must be stored",
    "max_retries": "pass retry=sendoff.Retry(attempts=max_retries + 1)",
    "retry_kwargs": "pass retry=sendoff.Retry(attempts=..., base=...)",
    "autoretry_for": f"every exception is retried, unless you {_WHEN}",
    "dont_autoretry_for": _WHEN,
    "throws": _WHEN,
    "default_retry_delay": _BACKOFF,
    "retry_backoff": _BACKOFF,
    "retry_backoff_max": _BACKOFF,
    "retry_jitter": "remove it, since backoff always has jitter",
    "time_limit": "pass timeout=",
    "soft_time_limit": "pass timeout=",
    "rate_limit": "pass queue=, and declare app.queue(name, rate=...)",
}
_JOB_OPTIONS = {
    "countdown": "pass delay=",
    "eta": "pass at=",
    "task_id": "the store assigns ids, and idempotency_key= prevents duplicates",
}

TASK_ATTRIBUTES = {
    "delay": "call enqueue(arguments)",
    "delay_on_commit": "call using(tx=...).enqueue(arguments)",
    "apply_async": "call using(options).enqueue(arguments)",
    "apply": "call the task like a function",
    "s": "call job(arguments)",
    "si": "call job(arguments)",
    "signature": "call job(arguments)",
    "retry": "raise the exception, or sendoff.RetryIn(seconds)",
    "request": "call sendoff.current()",
    "update_state": "call sendoff.current().set_progress(...)",
}
HANDLE_ATTRIBUTES = {
    "get": "call result()",
    "revoke": "call cancel()",
    "info": "call get_progress()",
    **dict.fromkeys(("state", "status", "ready", "successful", "failed"), "call get_state()"),
}


def find_option_remedy(name: str, valid_names: Collection[str]) -> str | None:
    """Return the remedy if `name` is Celery's, and `valid_names` are task or job options."""
    if "keep" in valid_names:
        return _TASK_OPTIONS.get(name)
    return _JOB_OPTIONS.get(name) if "at" in valid_names else None


def create_getattr(remedies: Mapping[str, str]) -> Callable[[object, str], object]:
    """Return a `__getattr__` whose AttributeError has the remedy for each name in `remedies`."""

    def get_attribute(instance: object, name: str) -> object:
        if name in remedies:
            raise AttributeError(
                f"{instance!r} has no attribute {name!r}, which is Celery's: {remedies[name]}"
            )
        return object.__getattribute__(instance, name)

    return get_attribute
