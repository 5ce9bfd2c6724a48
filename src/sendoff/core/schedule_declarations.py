"""Decides which stored row each schedule that a worker declares continues."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from sendoff.core.schedules import ScheduleDefinition, ScheduleRecord, build_record

MAX_APP_TASKS = 8


def reconcile_schedules(
    app: str,
    tasks: Collection[str],
    declared: Mapping[str, ScheduleDefinition],
    stored: Sequence[ScheduleRecord],
    now: float,
) -> tuple[dict[str, str], list[ScheduleRecord]]:
    """Match the schedules that a worker of `app` declares to the `stored` rows.

    `tasks` are the names that the worker knows. Returns the row name for each key of `declared`,
    and the rows to write.
    """
    known_tasks = {*tasks, *(schedule.batch.attributes.task for schedule in declared.values())}
    app_tasks = tuple(sorted(known_tasks)[:MAX_APP_TASKS])
    declarations = {schedule.declaration for schedule in declared.values()}
    explicit_names = {schedule.name for schedule in declared.values() if schedule.name}
    rows = {row.name: row for row in stored if row.app == app}
    owned = [
        row
        for row in stored
        if row.is_declared
        and not (row.app == app and row.name in explicit_names)
        and (
            _is_owned(row, app, known_tasks)
            or (_is_unclaimed(row) and row.declaration in declarations)
        )
    ]
    unnamed = {key: schedule for key, schedule in declared.items() if not schedule.name}
    matches, unmatched = _match_rows(unnamed, [row for row in owned if not row.is_named])
    # A declaration that has just been given a name takes over its unnamed row.
    newly_named = {
        key: schedule
        for key, schedule in declared.items()
        if schedule.name and schedule.name not in rows
    }
    renamed, _ = _match_rows(newly_named, [row for row in unmatched if row.removed_at is None])
    get_free_name = _create_name_generator({*rows, *explicit_names})
    names, writes = {}, []
    for key, schedule in declared.items():
        previous = renamed.get(key, rows.get(schedule.name)) if schedule.name else matches.get(key)
        names[key] = name = schedule.name or (
            previous.name
            if previous and previous.app_tasks
            else get_free_name(schedule.batch.attributes.task)
        )
        row = rows.get(name)
        if row and _has_override(row, schedule):
            continue
        record = build_record(app, name, schedule, previous, now)
        record = replace(record, app_tasks=app_tasks, revision=row.revision if row else 0)
        if record != row:
            writes.append(record)
    continued = {(app, name) for name in names.values()}
    superseded = set(renamed.values())
    return names, writes + [
        _remove_declaration(row, row in superseded, now)
        for row in owned
        if row.removed_at is None and (row.app, row.name) not in continued
    ]


def _has_override(row: ScheduleRecord, schedule: ScheduleDefinition) -> bool:
    """Return whether `row` was upserted since `schedule` was first declared."""
    return row.is_upserted and not row.is_deleted and row.declaration == schedule.declaration


def _remove_declaration(row: ScheduleRecord, is_superseded: bool, now: float) -> ScheduleRecord:
    if is_superseded:
        # Workers of the previous release would otherwise repeat the runs of the new row.
        return replace(row, removed_at=now, is_deleted=True, next_run_at=None, evaluated_at=None)
    if row.is_upserted and not row.is_deleted:
        return replace(row, declaration="")
    return replace(row, removed_at=now)


def _is_unclaimed(row: ScheduleRecord) -> bool:
    return not row.app_tasks and row.removed_at is None


def _is_owned(row: ScheduleRecord, app: str, tasks: set[str]) -> bool:
    if not row.app_tasks:
        return _is_unclaimed(row) and row.task in tasks
    return row.app == app and bool(app or not tasks.isdisjoint((row.task, *row.app_tasks)))


# From the closest match to the loosest: unchanged, new times, a new job, and both. The parameters
# are a declaration, which ends with its job's fingerprint, a task, and an (expression, zone) pair.
_MATCH_KEYS: tuple[Callable[[str, str, tuple[str, str]], Hashable], ...] = (
    lambda declaration, task, times: declaration,
    lambda declaration, task, times: (task, declaration.rpartition(" ")[2]),
    lambda declaration, task, times: (task, times),
    lambda declaration, task, times: task,
)


def _match_rows(
    declared: Mapping[str, ScheduleDefinition], rows: Sequence[ScheduleRecord]
) -> tuple[dict[str, ScheduleRecord], list[ScheduleRecord]]:
    """Return the most similar row for each key of `declared`, and the remaining rows."""
    matches: dict[str, ScheduleRecord] = {}
    # The preferred candidate is last: an active row, and then the most recently handled.
    rows = sorted(rows, key=lambda row: (not row.removed_at, max(row.handled_ranges), row.name))
    for get_key in _MATCH_KEYS:
        candidates = defaultdict(list)
        for row in rows:
            candidates[get_key(row.declaration, row.task, (row.expression, row.zone))].append(row)
        for key, schedule in declared.items():
            times = (schedule.recurrence.expression, str(schedule.recurrence.zone))
            match_key = get_key(schedule.declaration, schedule.batch.attributes.task, times)
            if key not in matches and (group := candidates.get(match_key)):
                matches[key] = group.pop()
        matched = set(matches.values())
        rows = [row for row in rows if row not in matched]
    return matches, rows


def _create_name_generator(used_names: set[str]) -> Callable[[str], str]:
    """Return a function that gives a task's next free row name: "task", "task#2" and so on."""
    counters: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(1))

    def get_free_name(task: str) -> str:
        names = (task if number == 1 else f"{task}#{number}" for number in counters[task])
        return next(name for name in names if name not in used_names)

    return get_free_name
