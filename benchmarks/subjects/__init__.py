"""The queues under test. To add one, subclass `Subject` in a module here and list it below."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks.subjects.base import ADDRESS, Handler, Subject, SubjectOptions, generate_text

# Each key names a module here; its value is the module's class.
SUBJECTS = {
    "sendoff": "Sendoff",
    "pgqueuer": "PGQueuer",
    "procrastinate": "Procrastinate",
    "huey": "Huey",
    "dramatiq": "Dramatiq",
    "celery": "Celery",
    "graphile": "Graphile",
    "dbos": "DBOS",
}


@dataclass(frozen=True)
class SubjectConfig:
    """A subject, its store and its handler kind."""

    subject: str
    store: Literal["postgres", "sqlite", "memory", "rabbitmq"]
    handler: Handler = "async"
    # Only Sendoff, PGQueuer and Graphile implement these two.
    text_size: int | None = None
    handler_duration: float = 0

    def __str__(self) -> str:
        return f"{self.subject} on {self.store} ({self.handler} handler)"

    def open(
        self,
        url: str,
        on_start: Callable[[int], object] = lambda number: None,
        *,
        keys: int | None = None,
        capacity: int | None = None,
    ) -> Subject:
        text = generate_text(self.text_size) if self.text_size else ADDRESS
        return self._create_subject(
            SubjectOptions(url, on_start, self.handler, keys, capacity, text, self.handler_duration)
        )

    def _create_subject(self, options: SubjectOptions) -> Subject:
        # Imported only now, so that a process loads no queue but the one that it measures.
        name = f"{__name__}.{self.subject}:{SUBJECTS[self.subject]}"
        subject: type[Subject] = pkgutil.resolve_name(name)
        return subject(options)
