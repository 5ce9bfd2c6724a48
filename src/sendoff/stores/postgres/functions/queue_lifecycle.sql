-- Finds the queues that have work, and deletes empty ones.

-- Returns the queues with a ready job, a pending key, or a job that is due by `due_by`. Each loose
-- index scan takes one step for each such queue. Those of ready jobs and keys run backwards,
-- because dead index entries accumulate at the front of a queue.
CREATE OR REPLACE FUNCTION sendoff.find_active_queues(due_by timestamptz) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE ready (name) AS (
            SELECT max(queue) FROM sendoff.jobs WHERE state = 'ready'
            UNION ALL
            SELECT (SELECT max(queue) FROM sendoff.jobs WHERE state = 'ready' AND queue < name)
            FROM ready WHERE name IS NOT NULL
        ), keyed (name) AS (
            SELECT max(queue) FROM sendoff.pending_keys
            UNION ALL
            SELECT (SELECT max(queue) FROM sendoff.pending_keys WHERE queue < name)
            FROM keyed WHERE name IS NOT NULL
        ), scheduled (name, next_due_at) AS (
            (SELECT queue, due_at FROM sendoff.jobs WHERE state = 'scheduled'
             ORDER BY queue, due_at LIMIT 1)
            UNION ALL
            SELECT job.* FROM scheduled, LATERAL (
                SELECT queue, due_at FROM sendoff.jobs WHERE state = 'scheduled' AND queue > name
                ORDER BY queue, due_at LIMIT 1) AS job
        )
        SELECT name FROM ready WHERE name IS NOT NULL
        UNION SELECT name FROM keyed WHERE name IS NOT NULL
        UNION SELECT name FROM scheduled WHERE next_due_at <= due_by);
END $$;

CREATE OR REPLACE FUNCTION sendoff.list_active_queues(request json) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(sendoff.find_active_queues(
        sendoff.add_seconds(sendoff.now(), (request ->> 'due_within')::float8)));
END $$;

-- Deletes a queue's settings and counters. Returns false and changes nothing if it has any job.
-- An open transaction may still commit a job to it without recording its task, so the queue's tasks
-- stay in the metadata section 'deleted queues' for restore_deleted_queues.
CREATE OR REPLACE FUNCTION sendoff.delete_queue(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    queue_name text := request ->> 'name';
BEGIN
    PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('capacity', queue_name));
    IF EXISTS (SELECT FROM sendoff.jobs WHERE queue = queue_name AND state = 'ready')
        OR EXISTS (SELECT FROM sendoff.jobs WHERE queue = queue_name AND state = 'scheduled')
        OR EXISTS (SELECT FROM sendoff.jobs WHERE queue = queue_name AND state = 'waiting')
        OR EXISTS (SELECT FROM sendoff.jobs WHERE queue = queue_name AND state IN ('dead', 'done'))
    THEN
        RETURN 'false';
    END IF;
    WITH deleted AS (DELETE FROM sendoff.task_queues WHERE queue = queue_name RETURNING task)
    INSERT INTO sendoff.metadata
    SELECT DISTINCT 'deleted queues', json_build_array(queue_name, task)::text,
        sendoff.to_epoch(statement_timestamp())::text
    FROM deleted
    ON CONFLICT (section, key) DO UPDATE SET value = excluded.value;
    DELETE FROM sendoff.queues WHERE name = queue_name;
    DELETE FROM sendoff.partition_overrides WHERE queue = queue_name;
    DELETE FROM sendoff.partition_buckets WHERE queue = queue_name;
    PERFORM sendoff.reset_permits(queue_name, NULL);
    RETURN 'true';
END $$;

-- Records the tasks of each deleted queue that has jobs again, so that workers discover it. A queue
-- is watched for 7 days, which outlasts any transaction that was open when it was deleted.
CREATE OR REPLACE FUNCTION sendoff.restore_deleted_queues() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    active_queues text[];
BEGIN
    IF NOT EXISTS (SELECT FROM sendoff.metadata WHERE section = 'deleted queues') THEN
        RETURN;
    END IF;
    active_queues := sendoff.find_active_queues('infinity');
    WITH removed AS (
        DELETE FROM sendoff.metadata WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.metadata
            WHERE CASE WHEN section = 'deleted queues' THEN key::json ->> 0 = ANY (active_queues)
                    OR value::float8 < sendoff.to_epoch(statement_timestamp()) - 7 * 86400 END
                AND section = 'deleted queues'
            FOR UPDATE SKIP LOCKED))
        RETURNING key::json ->> 0 AS queue_name, key::json ->> 1 AS task_name
    )
    INSERT INTO sendoff.task_queues (queue, task)
    SELECT queue_name, task_name FROM removed
    WHERE queue_name = ANY (active_queues) AND NOT EXISTS (
        SELECT FROM sendoff.task_queues WHERE task = task_name AND queue = queue_name);
END $$;
