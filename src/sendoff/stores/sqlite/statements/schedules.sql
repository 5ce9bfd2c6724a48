-- schedules.py derives schedule_columns, schedule_values and schedule_fields from ScheduleRecord.

-- name: schedule_page_fields
'records', json((
    SELECT json_group_array(json_object({schedule_fields}, 'revision', revision)) FROM selected)),
'pending_job_ids', json((
    SELECT json_group_array(job.id)
    FROM selected CROSS JOIN sendoff_jobs AS job ON job.id = last_job_id
    WHERE overlap = 'skip' AND job.state NOT IN ('dead', 'done')))

-- name: read_named_schedules
WITH selected AS MATERIALIZED (
    SELECT * FROM sendoff_schedules
    WHERE app = :query ->> 'app' AND name IN (SELECT value FROM json_each(:query, '$.names')))
SELECT json_object({schedule_page_fields});

-- name: read_declared_schedules
WITH selected AS MATERIALIZED (
    SELECT * FROM sendoff_schedules INDEXED BY sendoff_schedules_declared
    WHERE app IN (:query ->> 'app', '') AND declaration <> '')
SELECT json_object({schedule_page_fields});

-- name: schedule_due_by
coalesce(:query ->> 'due_by', :now)

-- name: schedule_is_included
app IN (:query ->> 'app', '')
AND queue NOT IN (SELECT value FROM json_each(:query, '$.excluded_queues'))

-- name: read_due_schedules
WITH candidate AS (
    SELECT * FROM sendoff_schedules INDEXED BY sendoff_schedules_due
    WHERE {schedule_is_included} AND next_run_at <= {schedule_due_by}
    UNION ALL
    SELECT * FROM sendoff_schedules INDEXED BY sendoff_schedules_evaluated
    WHERE {schedule_is_included} AND evaluated_at > :now AND next_run_at > {schedule_due_by}
    LIMIT :query ->> 'limit'
), selected AS MATERIALIZED (
    SELECT * FROM (
        SELECT *, sum(length(job)) OVER (ROWS UNBOUNDED PRECEDING) - length(job) AS job_offset
        FROM candidate)
    WHERE job_offset < :query ->> 'max_job_length')
SELECT json_object({schedule_page_fields}, 'next_due_at', (
    SELECT min((
        SELECT min(next_run_at) FROM sendoff_schedules INDEXED BY sendoff_schedules_due
        WHERE app = column1 AND next_run_at > {schedule_due_by}))
    FROM (VALUES (:query ->> 'app'), (''))));

-- name: read_listed_schedules
WITH selected AS MATERIALIZED (
    SELECT * FROM sendoff_schedules
    WHERE (app, name) > (:query ->> '$.after[0]', :query ->> '$.after[1]')
        AND coalesce(app = :query ->> 'app', true) AND removed_at IS NULL AND NOT is_deleted
        AND (instr(name, :query ->> 'text') OR instr(task, :query ->> 'text'))
    ORDER BY app, name LIMIT :query ->> 'limit')
SELECT json_object({schedule_page_fields});

-- name: schedule_is_current
value ->> 'revision' = coalesce((
    SELECT revision FROM sendoff_schedules
    WHERE app = value ->> 'app' AND name = value ->> 'name'), 0)

-- name: find_current_schedules
SELECT json_group_array(key) FROM json_each(:records) WHERE {schedule_is_current};

-- name: write_schedules
INSERT OR REPLACE INTO sendoff_schedules ({schedule_columns}, revision)
SELECT {schedule_values}, 1 + abs(random() >> 12)
FROM json_each(:records) WHERE {schedule_is_current};

-- name: delete_schedules
DELETE FROM sendoff_schedules WHERE (app, name, revision) IN (
    SELECT value ->> 'app', value ->> 'name', value ->> 'revision' FROM json_each(:records));
