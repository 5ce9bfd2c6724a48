-- The jobs of failure callbacks. core/failure_callbacks.py describes them.

-- Each element of `deaths` has the id, reason, error and callbacks of an Outcome. The caller has
-- locked those jobs, and makes them dead. The new jobs may exceed their queue's capacity, and have
-- no sequence key, even in an ordered queue, which the dead job may be holding.
CREATE OR REPLACE FUNCTION sendoff.insert_callback_jobs(deaths json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    route record;
BEGIN
    FOR route IN
        WITH inserted AS (
            INSERT INTO sendoff.jobs (
                state, queue, task, app, sort_priority, due_at, created_at, context,
                attachment_prefix, payload)
            SELECT 'ready', coalesce(callback.queue, CASE WHEN starts_with(job.queue, 'sendoff:')
                    THEN callback.default_queue ELSE job.queue END),
                callback.task, callback.app, -callback.priority, now, now, job.context,
                job.attachment_prefix, concat(
                    '{"id":', job.id, ',"task":', to_json(job.task),
                    ',"reason":', to_json(death.reason), ',"error":', to_json(death.error),
                    ',"', key_prefix, 'headers":', coalesce(job.headers, '{}'),
                    ',"', key_prefix, 'arguments":', job.payload,
                    ',"$sensitive":' || callback.sensitive_names, '}')
            FROM json_to_recordset(deaths)
                    AS death (id bigint, reason text, error text, callbacks json)
                JOIN sendoff.jobs AS job ON job.id = death.id,
                json_to_recordset(death.callbacks) AS callback (
                    task text, queue text COLLATE "C", default_queue text COLLATE "C",
                    priority integer, app text, sensitive_names text),
                LATERAL (SELECT CASE WHEN callback.sensitive_names IS NOT NULL THEN 'secret_' END)
                    AS prefixes (key_prefix)
            RETURNING queue, task
        )
        SELECT queue, task, count(*) AS job_count FROM inserted GROUP BY queue, task
    LOOP
        INSERT INTO sendoff.task_queues SELECT route.queue, route.task WHERE NOT EXISTS (
            SELECT FROM sendoff.task_queues WHERE task = route.task AND queue = route.queue);
        PERFORM sendoff.adjust_permits(route.queue, -route.job_count), sendoff.notify_workers();
    END LOOP;
END $$;

-- Inserts the stored callbacks of `job_ids`, which expire with `error`. A job that has no App takes
-- the callbacks of any App that has its task.
CREATE OR REPLACE FUNCTION sendoff.insert_expiry_callback_jobs(job_ids bigint[], error text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sendoff.insert_callback_jobs(json_agg(json_build_object(
        'id', job.id, 'reason', 'expired', 'error', error, 'callbacks', stored.value::json)))
    FROM sendoff.jobs AS job, LATERAL (
        SELECT value FROM sendoff.metadata
        WHERE section = 'failure callbacks' AND key >= job.task AND key < job.task || ' '
            AND (job.app IS NULL OR key = sendoff.qualify_name(job.task, job.app))
        ORDER BY key LIMIT 1) AS stored
    WHERE job.id = ANY (job_ids);
END $$;
