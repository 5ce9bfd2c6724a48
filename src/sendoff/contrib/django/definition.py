"""Registers a Django task as a Sendoff task, with Django's rules for arguments and results."""

import inspect
from annotationlib import Format
from collections.abc import Mapping, Sequence, Set
from json import dumps, loads
from typing import Any, override

from django.tasks import Task
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask
from django.utils.json import normalize_json
from msgspec import DecodeError, json

from sendoff.app.app import App
from sendoff.app.definition import TaskDefinition
from sendoff.app.task import Enqueuer
from sendoff.contrib.django.attempt import DjangoAttempt
from sendoff.contrib.django.results import TaskCall, TaskReturn
from sendoff.contrib.django.scripts import SCRIPT_MODULES, locate_script
from sendoff.contrib.django.task import build_task_options
from sendoff.core.codec import Codec
from sendoff.core.encoding import create_decoder, encode_checked
from sendoff.core.masking import Masker
from sendoff.errors import InvalidJob

# Checking arguments against a signature is slow, and depends only on their number and names.
MAX_CACHED_CALL_SHAPES = 64

_PAYLOAD_KEYS: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "args",
    inspect.Parameter.VAR_KEYWORD: "kwargs",
}
_decode_call = create_decoder(TaskCall)


class DjangoDefinition(TaskDefinition):
    """The TaskDefinition of a Django task, which all of its `using()` variants share."""

    codec: CallCodec

    def __init__(self, app: App, task: Task[..., Any], backend: BaseTaskBackend) -> None:
        super().__init__(app, task.func, build_task_options(task, backend.options))
        self.task = task
        self.sender = type(backend)
        self._enqueuer = Enqueuer[..., Any](self)
        self._signature = inspect.signature(
            task.func, follow_wrapped=False, annotation_format=Format.FORWARDREF
        )
        self._valid_call_shapes: set[tuple[object, ...]] = set()

    @override
    def build_codec(self) -> CallCodec:
        return CallCodec(self)

    def get_enqueuer(self, task: Task[..., Any]) -> Enqueuer[..., Any]:
        """Return an Enqueuer with the options that `using()` set on the variant `task`."""
        if task is self.task and not (task.run_after or getattr(task, "extra_options", None)):
            return self._enqueuer
        # A naive time is allowed when USE_TZ is off, and is then local.
        at = task.run_after and task.run_after.astimezone()
        options: dict[str, Any] = {
            "queue": task.queue_name,
            "priority": int(task.priority),
            "at": at,
        }
        return self._enqueuer.using(**options | getattr(task, "extra_options", {}))

    def bind_arguments(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> inspect.BoundArguments:
        """Bind the arguments to the signature, with None for a `context` parameter."""
        return self._signature.bind(*[None] * self.task.takes_context, *args, **kwargs)

    def list_parameters(self) -> list[inspect.Parameter]:
        """Return the parameters that receive a call's arguments, in order."""
        return list(self._signature.parameters.values())[self.task.takes_context :]

    def check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise TypeError if the function's signature does not accept the arguments."""
        if (shape := (len(args), *kwargs)) not in self._valid_call_shapes:
            self.bind_arguments(args, kwargs)
            if len(self._valid_call_shapes) < MAX_CACHED_CALL_SHAPES:
                self._valid_call_shapes.add(shape)

    def build_call(
        self, task: Task[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> TaskCall:
        """Return the payload of a call. Raises TypeError for non-JSON values, as Django does."""
        if self.task.func.__module__ in SCRIPT_MODULES:
            self._check_importable()
        try:
            self.check_arguments(args, kwargs)
        except TypeError as error:
            raise InvalidJob(f"{self.name}: {error}") from None
        return TaskCall(
            [normalize_json(value) for value in args],
            {name: normalize_json(value) for name, value in kwargs.items()},
            priority=int(task.priority),
            run_after=task.run_after.timestamp() if task.run_after else None,
            backend=task.backend,
        )

    def _check_importable(self) -> None:
        script = locate_script(self.task.func.__module__)
        import_error = script.import_error
        if not import_error and not self.name.startswith(f"{script.name}."):
            import_error = "it was declared for another backend"
        if import_error:
            raise InvalidTask(
                f"{self.name} is defined in the running script, and no worker can import it: "
                f"{import_error}. Move the task to a module such as an installed app's tasks.py"
            )


class CallCodec(Codec):
    """Encodes a Django task's arguments and result as plain JSON, ignoring annotations."""

    def __init__(self, definition: DjangoDefinition) -> None:
        super().__init__(
            definition.name, _payload_signature, definition.payload_limit, "task", keep=False
        )
        self._definition = definition
        self._is_async = inspect.iscoroutinefunction(definition.function)

    def encode_call(self, call: TaskCall) -> str:
        """Return `call` as a payload. Raises InvalidJob if it does not round-trip or fit."""
        try:
            return encode_checked(call, _decode_call, self.payload_limit)
        except Exception as error:
            raise self.build_encode_error(
                {"args": call.args, "kwargs": call.kwargs}, error
            ) from None

    @override
    def encode_result(self, result: object) -> str:
        # complete(tx=..., result=...) passes a bare value instead of a TaskReturn.
        task_return = (
            result if isinstance(result, TaskReturn) else TaskReturn(normalize_json(result))
        )
        try:
            super().encode_result(task_return.value)
        except InvalidJob:
            # Django allows keys such as 1 and None, which JSON converts to strings.
            task_return.value = loads(dumps(task_return.value))
            super().encode_result(task_return.value)
        return json.encode(task_return).decode()

    @override
    def decode_result(self, text: str) -> Any:
        return json.decode(text, type=TaskReturn).value

    @override
    def decode_arguments(self, payload: str) -> dict[str, Any]:
        call, definition = _decode_call(payload), self._definition
        arguments = definition.bind_arguments(call.args, call.kwargs).arguments
        return dict(list(arguments.items())[definition.task.takes_context :])

    @override
    def list_sensitive_names(self, declared_names: Set[str]) -> Set[str]:
        # A payload has the positional arguments in an array, without their names.
        masker, names = Masker(declared_names), set(declared_names)
        for index, parameter in enumerate(self._definition.list_parameters()):
            if masker.is_sensitive(parameter.name):
                names.add(_PAYLOAD_KEYS.get(parameter.kind, f"args.{index}"))
        return names

    @override
    def call_handler(self, payload: str) -> Any:
        try:
            call = _decode_call(payload)
            self._definition.check_arguments(call.args, call.kwargs)
        except (TypeError, DecodeError) as error:
            raise self.build_decode_error(error) from None
        attempt = DjangoAttempt(self._definition.task, call, self._definition.sender)
        return attempt.arun() if self._is_async else attempt.run()


def _payload_signature(args: list[Any] = [], kwargs: dict[str, Any] = {}) -> Any:  # noqa: B006
    """The signature against which `sendoff enqueue` validates a Django task's payload."""
