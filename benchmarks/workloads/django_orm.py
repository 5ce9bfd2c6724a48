"""What an enqueue through Django costs, against inserting one row through its ORM."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal
from urllib.parse import urlsplit

from benchmarks.subjects import SubjectConfig
from benchmarks.workloads import Metrics, Workload
from benchmarks.workloads.writes import count_jobs, handle, time_writes


@dataclass(frozen=True)
class DjangoWrite(Workload):
    """Each write commits by itself, or with `atomic` in a transaction of its own."""

    kind: Literal["job", "row"]
    atomic: bool = False

    def measure(self, config: SubjectConfig, url: str, scale: float) -> Metrics:
        _set_up(url)
        from django.db import transaction

        write, count_stored = (
            _prepare_job_writes(url) if self.kind == "job" else _prepare_row_writes()
        )
        block = transaction.atomic if self.atomic else nullcontext

        def write_each(numbers: range) -> None:
            for number in numbers:
                with block():
                    write(number)

        return time_writes(write_each, count_stored, scale)


def _set_up(url: str) -> None:
    import django
    from django.conf import settings
    from django.core.management import call_command

    parts = urlsplit(url)
    database = {
        "ENGINE": f"django.db.backends.{'postgresql' if parts.port else 'sqlite3'}",
        "NAME": parts.path[1:],
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
    }
    settings.configure(
        INSTALLED_APPS=["sendoff.contrib.django"],
        DATABASES={"default": database},
        TASKS={"default": {"BACKEND": "sendoff.contrib.django.Backend"}},
    )
    django.setup()
    call_command("migrate", verbosity=0)


def _prepare_job_writes(url: str) -> tuple[Callable[[int], object], Callable[[], int]]:
    from django.tasks import task

    return task(handle).enqueue, partial(count_jobs, url)


def _prepare_row_writes() -> tuple[Callable[[int], object], Callable[[], int]]:
    from django.db import connection, models

    class Row(models.Model):
        number = models.IntegerField()

        class Meta:
            app_label = "benchmarks"

    with connection.schema_editor() as editor:
        editor.create_model(Row)
    return lambda number: Row.objects.create(number=number), Row.objects.count
