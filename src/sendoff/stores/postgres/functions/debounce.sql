-- Debounce. core/debounce.py describes the rules, which the SQLite engine applies in Python.
--
-- An enqueue inserts a held job and a row in debounce_events, and locks nothing. The end, the
-- rescheduling or the retry of a debounced job inserts an event with no key. Only
-- merge_debounce_batch writes debounced_jobs and replaced_jobs.

CREATE OR REPLACE FUNCTION sendoff.qualify_debounce_key(task text, app text, debounce_key text)
RETURNS text LANGUAGE sql IMMUTABLE
AS $$ SELECT task || chr(31) || coalesce(app, '') || chr(31) || debounce_key $$;

-- Renumbers an enqueue's event as its transaction commits, so that events are in commit order.
CREATE OR REPLACE FUNCTION sendoff.renumber_debounce_event() RETURNS trigger LANGUAGE plpgsql
SET enable_seqscan = off AS $$
BEGIN
    UPDATE sendoff.debounce_events SET ordinal = DEFAULT WHERE ctid = new.ctid;
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS renumber_at_commit ON sendoff.debounce_events;
CREATE CONSTRAINT TRIGGER renumber_at_commit AFTER INSERT ON sendoff.debounce_events
DEFERRABLE INITIALLY DEFERRED FOR EACH ROW WHEN (new.key IS NOT NULL)
EXECUTE FUNCTION sendoff.renumber_debounce_event();

-- The condition lets the planner use the index, which skips dead rows faster than a table scan.
CREATE OR REPLACE FUNCTION sendoff.has_debounce_events() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM sendoff.debounce_events WHERE ordinal > 0);
END $$;

-- Returns whether a claim could take a job that one of the oldest `batch_size` events replaces.
CREATE OR REPLACE FUNCTION sendoff.has_outdated_due_job(batch_size integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
BEGIN
    RETURN EXISTS (
        SELECT FROM sendoff.debounced_jobs
        WHERE NOT has_ended AND key = ANY (ARRAY(
            SELECT key FROM sendoff.debounce_events ORDER BY ordinal LIMIT batch_size
        )) AND (
            SELECT worker_id IS NULL AND state IN ('scheduled', 'ready') AND due_at <= now
            FROM sendoff.jobs WHERE id = job_id));
END $$;

-- Applies the oldest `batch_size` events to debounced_jobs, and returns the keys that they affect.
CREATE OR REPLACE FUNCTION sendoff.consume_debounce_events(
    batch_size integer, OUT keys text[], OUT has_more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    job_ids bigint[];
BEGIN
    WITH consumed AS (
        DELETE FROM sendoff.debounce_events WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.debounce_events ORDER BY ordinal LIMIT batch_size))
        RETURNING ordinal, job_id, key
    ), inserted AS (
        INSERT INTO sendoff.debounced_jobs (job_id, key, burst_id, first_at, last_at)
        SELECT job_id, key, job_id, created_at, created_at
        FROM consumed JOIN sendoff.jobs ON id = job_id WHERE key IS NOT NULL ORDER BY ordinal
    )
    SELECT array_agg(DISTINCT job_id), array_agg(DISTINCT key) FILTER (WHERE key IS NOT NULL),
        count(*) = batch_size
    INTO job_ids, keys, has_more FROM consumed;

    WITH changed AS MATERIALIZED (
        SELECT job_id, key, burst_id, has_ended AS had_ended, (
            SELECT state IN ('dead', 'done') FROM sendoff.jobs WHERE id = job_id) AS has_ended
        FROM sendoff.debounced_jobs WHERE job_id = ANY (job_ids)
    ), updated AS (
        UPDATE sendoff.debounced_jobs AS entry SET has_ended = changed.has_ended, first_at = NULL
        FROM changed WHERE entry.job_id = changed.job_id AND changed.has_ended <> had_ended
    ), deleted_entries AS (
        DELETE FROM sendoff.debounced_jobs
        WHERE job_id = ANY (ARRAY(SELECT job_id FROM changed WHERE has_ended IS NULL))
    ), deleted_references AS (
        DELETE FROM sendoff.replaced_jobs
        WHERE burst_id = ANY (ARRAY(SELECT burst_id FROM changed WHERE has_ended IS NULL))
        RETURNING job_id, burst_id
    ), recorded_references AS (
        -- The history leads from the replaced ids to the records of their replacements.
        INSERT INTO sendoff.history (
            min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, records)
        SELECT min(replaced.job_id), max(replaced.job_id), count(*), now, now, retention, concat(
            '{"queue":"","state":"done","base_time":', to_json(now), ',"retention":', retention,
            ',"entries":[],"replacements":[',
            string_agg('[' || replaced.job_id || ',' || changed.job_id || ']', ','), ']}')
        FROM deleted_references AS replaced JOIN changed USING (burst_id),
            sendoff.to_epoch(sendoff.now()) AS now,
            (SELECT retention FROM sendoff.history ORDER BY id DESC LIMIT 1) AS latest
        GROUP BY now, retention
    )
    SELECT ARRAY(SELECT key FROM changed UNION SELECT unnest(keys) COLLATE "C") INTO keys;
    UPDATE sendoff.debounced_jobs AS entry SET key = NULL
    WHERE key = ANY (keys) AND has_ended AND ordinal < (
        SELECT max(ordinal) FROM sendoff.debounced_jobs WHERE key = entry.key
    ) AND EXISTS (
        -- The lock excludes a concurrent retry, after which the job would need its key.
        SELECT FROM sendoff.jobs WHERE id = entry.job_id AND state IN ('dead', 'done')
        FOR UPDATE SKIP LOCKED);
END $$;

-- A suspended workflow counts as running: it is not replaced, and it blocks its key.
CREATE OR REPLACE FUNCTION sendoff.is_started_workflow(job sendoff.jobs) RETURNS boolean
LANGUAGE sql IMMUTABLE
AS $$ SELECT coalesce(job.workflow_state <> 'signalled', false) AND job.state <> 'waiting' $$;

-- Replaces `job_ids`, which are locked and in order of commit, with the last of them.
CREATE OR REPLACE FUNCTION sendoff.replace_debounced_jobs(job_ids bigint[], max_reference_count integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    replaced_ids bigint[] := trim_array(job_ids, 1);
    merged record;
BEGIN
    SELECT min(first_at) FILTER (WHERE attempts = 0) AS first_at, max(last_at) AS last_at,
        sum(enqueue_count)::bigint AS enqueue_count, max(enqueue_count) AS max_enqueue_count,
        array_agg(burst_id ORDER BY enqueue_count DESC, ordinal) AS burst_ids,
        count(*) FILTER (WHERE enqueue_count > 1) AS referenced_burst_count
    INTO merged FROM sendoff.debounced_jobs JOIN sendoff.jobs ON id = job_id
    WHERE job_id = ANY (job_ids);
    IF merged.referenced_burst_count > 1 THEN
        UPDATE sendoff.replaced_jobs SET burst_id = merged.burst_ids[1]
        WHERE burst_id = ANY (merged.burst_ids[2:merged.referenced_burst_count]);
    END IF;
    INSERT INTO sendoff.replaced_jobs SELECT unnest(replaced_ids), merged.burst_ids[1];
    IF merged.enqueue_count / max_reference_count > merged.max_enqueue_count / max_reference_count THEN
        DELETE FROM sendoff.replaced_jobs WHERE job_id <> burst_id AND job_id = ANY (ARRAY(
            SELECT job_id FROM sendoff.replaced_jobs WHERE burst_id = merged.burst_ids[1]
            ORDER BY job_id DESC OFFSET max_reference_count));
    END IF;
    DELETE FROM sendoff.debounced_jobs WHERE job_id = ANY (replaced_ids);
    UPDATE sendoff.debounced_jobs SET
        burst_id = merged.burst_ids[1], enqueue_count = merged.enqueue_count,
        first_at = merged.first_at, last_at = merged.last_at
    WHERE job_id = job_ids[cardinality(job_ids)];
END $$;

-- Merges the unclaimed jobs of each key in one batch of events, and schedules the remaining job
-- unless another job of its key is claimed. `has_more` says that events may remain. It waits for a
-- concurrent merge only if the caller's claims could otherwise take a job that is being replaced.
CREATE OR REPLACE FUNCTION sendoff.merge_debounce_batch(
    request json, OUT has_more boolean, OUT has_scheduled boolean
) LANGUAGE plpgsql AS $$
DECLARE
    batch_size integer := request ->> 'merge_batch_size';
    lock_key bigint := sendoff.get_lock_key('debounce', '');
    events record;
    burst record;
    pending_ids bigint[];
    locked_ids bigint[];
    replaced_ids bigint[] := '{}';
    latest_ids bigint[] := '{}';
    blocked_flags boolean[] := '{}';
    replaced_id bigint;
BEGIN
    has_more := sendoff.has_debounce_events();
    has_scheduled := false;
    IF NOT has_more THEN
        RETURN;
    ELSIF NOT pg_try_advisory_xact_lock(lock_key) THEN
        IF NOT sendoff.has_outdated_due_job(batch_size) THEN
            RETURN;
        END IF;
        PERFORM pg_advisory_xact_lock(lock_key);
    END IF;
    events := sendoff.consume_debounce_events(batch_size);
    pending_ids := ARRAY(
        SELECT job_id FROM sendoff.debounced_jobs WHERE key = ANY (events.keys) AND NOT has_ended);
    locked_ids := ARRAY(
        SELECT id FROM sendoff.jobs
        WHERE id = ANY (pending_ids) AND worker_id IS NULL AND state NOT IN ('dead', 'done')
            AND NOT sendoff.is_started_workflow(jobs)
        FOR UPDATE SKIP LOCKED);
    FOR burst IN
        SELECT array_agg(job_id ORDER BY ordinal) FILTER (WHERE is_locked) AS job_ids,
            bool_or(NOT is_locked) OR events.has_more AND EXISTS (
                SELECT FROM sendoff.debounce_events WHERE key = entry.key) AS is_blocked,
            min(job_id) FILTER (
                WHERE NOT is_locked AND worker_id IS NULL AND NOT sendoff.is_started_workflow(jobs)
            ) AS contended_id
        FROM (
            SELECT id, bool_or(is_locked) AS is_locked FROM (
                SELECT unnest(pending_ids), false UNION ALL SELECT unnest(locked_ids), true
            ) AS listed (id, is_locked) GROUP BY id
        ) AS member JOIN sendoff.debounced_jobs AS entry ON job_id = member.id
            JOIN sendoff.jobs ON jobs.id = member.id
        WHERE state NOT IN ('dead', 'done') GROUP BY entry.key
    LOOP
        -- The transaction that has locked this job may roll back, which would insert no event.
        IF burst.contended_id IS NOT NULL THEN
            INSERT INTO sendoff.debounce_events (job_id) VALUES (burst.contended_id);
        END IF;
        CONTINUE WHEN burst.job_ids IS NULL;
        IF cardinality(burst.job_ids) > 1 THEN
            PERFORM sendoff.replace_debounced_jobs(
                burst.job_ids, (request ->> 'max_reference_count')::integer);
            FOREACH replaced_id IN ARRAY trim_array(burst.job_ids, 1) LOOP
                replaced_ids := replaced_ids || replaced_id;
            END LOOP;
        END IF;
        latest_ids := latest_ids || burst.job_ids[cardinality(burst.job_ids)];
        blocked_flags := blocked_flags || burst.is_blocked;
    END LOOP;
    PERFORM sendoff.finish_jobs(queue, 'replaced', array_agg(id))
    FROM sendoff.jobs WHERE id = ANY (replaced_ids) GROUP BY queue;
    UPDATE sendoff.jobs AS job SET
        state = CASE WHEN is_blocked THEN job.state ELSE 'scheduled' END,
        sequence_key = (SELECT '' FROM sendoff.queues WHERE name = queue AND ordered AND NOT is_blocked),
        due_at = least(
            sendoff.add_seconds(last_at, coalesce(debounce_delay, 0)),
            sendoff.add_seconds(first_at, debounce_max_delay))
    FROM unnest(latest_ids, blocked_flags) AS latest (id, is_blocked)
        JOIN sendoff.debounced_jobs ON job_id = latest.id
    -- The cast keeps the planner from scanning the index of all waiting jobs.
    WHERE job.id = latest.id AND job.state::text = 'waiting' AND job.sequence_key IS NULL;
    has_more := events.has_more;
    has_scheduled := FOUND AND false = ANY (blocked_flags);
    IF has_scheduled THEN
        PERFORM sendoff.notify_workers();
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sendoff.merge_debounced_jobs(request json) RETURNS boolean
LANGUAGE sql AS $$ SELECT has_more FROM sendoff.merge_debounce_batch(request) $$;

-- Implements DebounceStore.resolve_debounced_job. STABLE gives all of its statements one snapshot.
CREATE OR REPLACE FUNCTION sendoff.resolve_debounced_job(request json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    requested_id bigint := request ->> 'job_id';
    job sendoff.jobs;
    qualified_key text COLLATE "C";
    replacement_id bigint := (
        SELECT entry.job_id
        FROM sendoff.replaced_jobs AS replaced JOIN sendoff.debounced_jobs AS entry USING (burst_id)
        WHERE replaced.job_id = requested_id);
BEGIN
    SELECT * INTO job FROM sendoff.jobs WHERE id = coalesce(replacement_id, requested_id);
    IF job.debounce_key IS NULL THEN
        RETURN json_build_object('ended_id', replacement_id);
    ELSIF job.worker_id IS NOT NULL OR job.state IN ('dead', 'done') THEN
        RETURN json_build_object('job_ids', ARRAY[job.id]);
    END IF;
    qualified_key := coalesce(
        (SELECT key FROM sendoff.debounced_jobs WHERE job_id = job.id),
        (SELECT key FROM sendoff.debounce_events WHERE job_id = job.id AND key IS NOT NULL
         ORDER BY ordinal DESC LIMIT 1));
    RETURN json_build_object(
        'job_ids', array_agg(id ORDER BY is_new, ordinal) FILTER (WHERE worker_id IS NULL),
        'claimed_id', min(id) FILTER (WHERE worker_id IS NOT NULL))
    FROM (
        SELECT job_id, false AS is_new, ordinal FROM sendoff.debounced_jobs
        WHERE key = qualified_key AND NOT has_ended
        UNION ALL SELECT job_id, false, ordinal FROM sendoff.debounced_jobs
        WHERE job_id = job.id AND has_ended
        UNION ALL SELECT job_id, true, ordinal FROM sendoff.debounce_events WHERE key = qualified_key
    ) AS entry JOIN sendoff.jobs ON id = job_id WHERE state NOT IN ('dead', 'done');
END $$;
