"""The definition, the task object and the handle of a workflow."""

from collections.abc import Callable, Coroutine
from functools import partial
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, cast, overload, override

from msgspec.structs import astuple, replace

from sendoff.app.definition import TaskDefinition
from sendoff.app.handle import Handle
from sendoff.app.options import TaskOptions
from sendoff.app.task import Enqueuer
from sendoff.app.workflows.run import WorkflowRun
from sendoff.app.workflows.runner import WorkflowRunner
from sendoff.app.workflows.signals import send_signal
from sendoff.app.workflows.workflow import Workflow
from sendoff.core.callables import get_signature, is_async_callable
from sendoff.core.codec import Codec
from sendoff.core.workflows import DEFAULT_RESULT_RETENTION, MAX_STEP_COUNT, StepRecord
from sendoff.errors import ConfigurationError, WorkflowNotFound
from sendoff.runtime.operations import Operation, arun_operation, run_operation

if TYPE_CHECKING:
    from sendoff.app.declarations import Declarations


class WorkflowDefinition(TaskDefinition):
    """A function that `owner` registers as a workflow. Its first parameter is not stored."""

    is_workflow = True

    def __init__(
        self, owner: Declarations, function: Callable[..., Any], options: TaskOptions
    ) -> None:
        super().__init__(owner, function, options)
        if "keep" not in options:
            self.policy = replace(self.policy, keep=DEFAULT_RESULT_RETENTION)
        parameters = get_signature(function).parameters.values() if callable(function) else ()
        first = next((item for item in parameters if item.kind <= Parameter.VAR_POSITIONAL), None)
        # One of these annotations shows that the first parameter is meant for an argument.
        if first is None or first.annotation in (int, str, float, bool, "int", "str"):
            raise ConfigurationError(
                f"workflow {self.name} has no parameter for the Workflow object: "
                "declare it as def name(workflow: sendoff.Workflow, ...)"
            )

    @override
    def build_codec(self) -> Codec:
        signature_source = partial(self.function, None)
        codec = Codec(
            self.name, signature_source, self.payload_limit, "task", keep=self._stores_result
        )
        codec.function = partial(self._run_workflow, is_async_callable(self.function))
        return codec

    def _run_workflow(self, is_async: bool, /, *args: Any, **kwargs: Any) -> Any:
        runner = WorkflowRunner(WorkflowRun(self.owner._get_app()))
        function = partial(self.function, Workflow(runner), *args, **kwargs)
        return runner.await_function(function) if is_async else runner.call_function(function)


class WorkflowHandle[Result](Handle[Result], frozen=True):
    """The handle of a workflow, which also sends it signals and lists its steps."""

    def send_signal(self, name: str, value: object = None, *, tx: object = None) -> None:
        """Store a signal for `wait_for_signal`. With `tx`, it commits with that transaction.

        Raises WorkflowNotFound if the workflow has finished or was cancelled.
        """
        run_operation(self._send_signal(name, value, tx))

    async def asend_signal(self, name: str, value: object = None, *, tx: object = None) -> None:
        """Like `send_signal`, without blocking the event loop."""
        await arun_operation(self._send_signal(name, value, tx))

    def list_steps(self) -> list[StepRecord]:
        """Return the stored steps, in the order in which the workflow first reached them."""
        status = self.id and self._client.get_workflow(self.id, limit=MAX_STEP_COUNT)
        return status.steps if status else []

    async def alist_steps(self) -> list[StepRecord]:
        """Like `list_steps`, without blocking the event loop."""
        return await self._client._state.acall_blocking(self.list_steps)

    def _send_signal(self, name: str, value: object, tx: object) -> Operation[None]:
        if self.id is None or self._definition is None:
            raise WorkflowNotFound(f'signal "{name}" was not sent: the workflow was shed')
        return send_signal(self._client._state, self.id, name, value, tx, self._definition.name)


class WorkflowTask[**Arguments, Result](Enqueuer[Arguments, Result]):
    """A function that is registered as a workflow. Only a worker or a sandbox can run it."""

    _handle_class = WorkflowHandle

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    @override
    def enqueue(
        self, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> WorkflowHandle[Result]:
        return cast(WorkflowHandle[Result], super().enqueue(*args, **kwargs))

    @override
    async def aenqueue(
        self, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> WorkflowHandle[Result]:
        return cast(WorkflowHandle[Result], await super().aenqueue(*args, **kwargs))

    @override
    def handle(self, id: int) -> WorkflowHandle[Result]:
        return WorkflowHandle(*astuple(super().handle(id)))


class WorkflowDecorator(Protocol):
    """The type of the decorator that `App.workflow(...)` returns."""

    @overload
    def __call__[**Arguments, Result](
        self, function: Callable[Concatenate[Workflow, Arguments], Coroutine[Any, Any, Result]], /
    ) -> WorkflowTask[Arguments, Result]: ...
    @overload
    def __call__[**Arguments, Result](
        self, function: Callable[Concatenate[Workflow, Arguments], Result], /
    ) -> WorkflowTask[Arguments, Result]: ...
