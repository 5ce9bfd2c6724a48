-- Schedules and their runs. stores/schedules.py describes the requests and the responses.

CREATE OR REPLACE FUNCTION sendoff.select_due_schedules(request json, due_by float8)
RETURNS sendoff.schedules[] LANGUAGE plpgsql AS $$
DECLARE
    apps text[] := ARRAY[request ->> 'app', ''];
    excluded_queues text[] := ARRAY(SELECT json_array_elements_text(request -> 'excluded_queues'));
    max_count integer := request ->> 'limit';
    max_job_length integer := request ->> 'max_job_length';
    now float8 := sendoff.to_epoch(sendoff.now());
BEGIN
    RETURN ARRAY(
        WITH due AS (
            SELECT schedule FROM sendoff.schedules AS schedule
            WHERE app = ANY (apps) AND next_run_at <= due_by AND queue <> ALL (excluded_queues)
            ORDER BY app, next_run_at LIMIT max_count FOR SHARE SKIP LOCKED
        ), ahead_of_clock AS (
            SELECT schedule FROM sendoff.schedules AS schedule
            WHERE app = ANY (apps) AND evaluated_at > now AND queue <> ALL (excluded_queues)
                -- The negation keeps the planner off the index of next_run_at.
                AND (next_run_at <= due_by) IS FALSE
            ORDER BY app, evaluated_at LIMIT max_count FOR SHARE SKIP LOCKED
        )
        SELECT schedule FROM (
            SELECT schedule, sum(octet_length((schedule).job)) OVER (ROWS UNBOUNDED PRECEDING)
                - octet_length((schedule).job) AS job_offset
            FROM (TABLE due UNION ALL TABLE ahead_of_clock) AS candidate) AS sized
        WHERE job_offset < max_job_length);
END $$;

CREATE OR REPLACE FUNCTION sendoff.read_schedules(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    app_name text := request ->> 'app';
    search_text text := request ->> 'text';
    due_by float8 := coalesce((request ->> 'due_by')::float8, sendoff.to_epoch(sendoff.now()));
    next_due_at float8;
    selected sendoff.schedules[];
BEGIN
    CASE request ->> 'type'
        WHEN 'named' THEN selected := ARRAY(
            SELECT (SELECT schedule FROM sendoff.schedules AS schedule
                    WHERE app = app_name AND name = value)
            FROM json_array_elements_text(request -> 'names'));
            selected := array_remove(selected, NULL);
        WHEN 'declared' THEN selected := ARRAY(
            SELECT schedule FROM sendoff.schedules AS schedule
            WHERE app IN (app_name, '') AND declaration <> '');
        WHEN 'listed' THEN selected := ARRAY(
            SELECT schedule FROM sendoff.schedules AS schedule
            WHERE (app, name) > (request #>> '{after,0}', request #>> '{after,1}')
                AND coalesce(app = app_name, true) AND removed_at IS NULL AND NOT is_deleted
                AND (strpos(name, search_text) > 0 OR strpos(task, search_text) > 0)
            ORDER BY app, name LIMIT (request ->> 'limit')::bigint);
        WHEN 'due' THEN
            selected := sendoff.select_due_schedules(request, due_by);
            SELECT min((SELECT next_run_at FROM sendoff.schedules
                        WHERE app = owner.name AND next_run_at > due_by
                        ORDER BY next_run_at LIMIT 1))
            INTO next_due_at FROM unnest(ARRAY[app_name, '']) AS owner (name);
    END CASE;
    RETURN json_build_object(
        'records', to_json(selected),
        'pending_job_ids', ARRAY(
            SELECT last_job_id FROM unnest(selected)
            WHERE overlap = 'skip' AND sendoff.is_pending(last_job_id)),
        'next_due_at', next_due_at,
        'now', sendoff.to_epoch(sendoff.now()));
END $$;

-- Returns whether `expected` has the stored revision, and locks the row if it has.
CREATE OR REPLACE FUNCTION sendoff.lock_schedule(expected sendoff.schedules, skip_locked boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF skip_locked THEN
        PERFORM FROM sendoff.schedules
        WHERE app = expected.app AND name = expected.name AND revision = expected.revision
        FOR UPDATE SKIP LOCKED;
    ELSE
        PERFORM FROM sendoff.schedules
        WHERE app = expected.app AND name = expected.name AND revision = expected.revision
        FOR UPDATE;
    END IF;
    RETURN FOUND;
END $$;

-- Only a write to an existing row has a batch, so the jobs are admitted before any row changes.
CREATE OR REPLACE FUNCTION sendoff.write_schedules(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    skip_locked boolean := request ->> 'skip_locked';
    writes sendoff.schedule_write[] := ARRAY(
        SELECT entry
        FROM json_populate_recordset(NULL::sendoff.schedule_write, request -> 'writes') AS entry
        WHERE CASE WHEN (entry.schedule).revision = 0 THEN true
                   ELSE sendoff.lock_schedule(entry.schedule, skip_locked) END);
    entry sendoff.schedule_write;
    written sendoff.schedules;
    results jsonb;
    batch_count integer := 0;
    indexes integer[] := '{}';
BEGIN
    SELECT CASE WHEN count(*) = 0 THEN '[]'
        ELSE sendoff.insert_jobs(json_agg(batch), string_agg(payload, chr(29)), 0) END
    INTO results FROM unnest(writes) WHERE payload IS NOT NULL;
    IF jsonb_typeof(results) <> 'array' THEN
        RETURN results;
    END IF;
    FOREACH entry IN ARRAY writes LOOP
        written := entry.schedule;
        written.revision := 1 + floor(random() * 2 ^ 51);
        IF entry.payload IS NOT NULL THEN
            written.last_job_id := results -> batch_count -> 'ids' ->> 0;
            batch_count := batch_count + 1;
        END IF;
        IF entry.is_deletion THEN
            DELETE FROM sendoff.schedules WHERE app = written.app AND name = written.name;
        ELSIF (entry.schedule).revision = 0 THEN
            INSERT INTO sendoff.schedules SELECT written.* ON CONFLICT DO NOTHING;
        ELSE
            UPDATE sendoff.schedules SET
                declaration = written.declaration, task = written.task, queue = written.queue,
                expression = written.expression, zone = written.zone, missed = written.missed,
                overlap = written.overlap, job = written.job, is_named = written.is_named,
                is_upserted = written.is_upserted, is_paused = written.is_paused,
                is_deleted = written.is_deleted, app_tasks = written.app_tasks,
                handled_ranges = written.handled_ranges, anchored_at = written.anchored_at,
                last_run_at = written.last_run_at, last_job_id = written.last_job_id,
                missed_run_at = written.missed_run_at, next_run_at = written.next_run_at,
                evaluated_at = written.evaluated_at, removed_at = written.removed_at,
                revision = written.revision
            WHERE app = written.app AND name = written.name;
        END IF;
        IF FOUND THEN
            indexes := indexes || entry.index;
        END IF;
    END LOOP;
    RETURN json_build_object('type', 'AppliedWrites', 'indexes', indexes, 'results', results);
END $$;
