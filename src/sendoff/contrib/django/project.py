"""The Django project's App, which stores its jobs in the project's database."""

from collections.abc import Iterable
from typing import Any, override

from asgiref.sync import sync_to_async
from django.tasks import Task

from sendoff.app.app import App
from sendoff.app.client import set_state
from sendoff.app.job_factory import Job
from sendoff.contrib.django.state import DjangoAppState


class ProjectApp(App):
    """An App that Django's settings configure, and that also runs the tasks of django.tasks."""

    def __init__(self) -> None:
        """Do nothing, since this module installs the state of the only instance."""

    def job[**Arguments](
        self, task: Task[Arguments, Any], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Job[Any]:
        """Return a job that calls the Django task `task`, for `cron` or `enqueue_many`."""
        definition = app_state.register_task(task, task.get_backend())
        payload = definition.codec.encode_call(definition.build_call(task, args, kwargs))
        return Job(definition.get_enqueuer(task), payload)

    @override
    def drain(self, *, queues: Iterable[str] | None = None) -> None:
        """Run the due jobs. In a test or a transaction, they run serially in the calling thread."""
        if app_state.must_drain_inline():
            app_state.drain_inline(queues)
        else:
            super().drain(queues=queues)

    @override
    async def adrain(self, *, queues: Iterable[str] | None = None) -> None:
        if await sync_to_async(app_state.must_drain_inline)():
            await sync_to_async(self.drain)(queues=queues)
        else:
            await super().adrain(queues=queues)


app = ProjectApp()
app_state = DjangoAppState(app)
set_state(app, app_state)
