-- name: callback_jobs
-- Each element of :deaths has the id, reason, error and callbacks of an Outcome.
WITH callback_jobs AS MATERIALIZED (
    SELECT callback.value ->> 'task' AS task, callback.value ->> 'app' AS app,
        -(callback.value ->> 'priority') AS sort_priority, context, attachment_prefix,
        coalesce(callback.value ->> 'queue',
            iif(queue GLOB 'sendoff:*', callback.value ->> 'default_queue', queue)) AS queue,
        '{"id":' || job.id || ',"task":' || json_quote(task)
            || ',"reason":' || (death.value -> 'reason') || ',"error":' || (death.value -> 'error')
            || iif(callback.value ->> 'sensitive_names' IS NULL,
                ',"headers":' || coalesce(headers, '{}') || ',"arguments":' || payload,
                ',"secret_headers":' || coalesce(headers, '{}') || ',"secret_arguments":' || payload
                    || ',"$sensitive":' || (callback.value -> 'sensitive_names'))
            || '}' AS payload
    FROM json_each(:deaths) AS death CROSS JOIN sendoff_jobs AS job ON job.id = death.value ->> 'id'
        CROSS JOIN json_each(death.value, '$.callbacks') AS callback
    WHERE {meets_precondition})

-- name: insert_callback_task_queues
INSERT OR IGNORE INTO sendoff_task_queues (task, queue)
{callback_jobs} SELECT task, queue FROM callback_jobs;

-- name: insert_callback_jobs
-- They have no sequence key, even in an ordered queue, which the dead job may be holding.
INSERT INTO sendoff_jobs (
    state, queue, task, app, size, sort_priority, due_at, created_at, context, attachment_prefix,
    payload)
{callback_jobs}
SELECT 'ready', queue, task, app, length(payload), sort_priority, :now, :now, context,
    attachment_prefix, payload
FROM callback_jobs;

-- name: list_expiry_deaths
-- The :deaths of those jobs in :ids whose task has stored callbacks, or NULL. A job that has no App
-- takes the callbacks of any App that has its task.
SELECT nullif(json_group_array(json_object(
    'id', id, 'reason', 'expired', 'error', :error, 'callbacks', json(callbacks))), '[]')
FROM (
    SELECT id, (
        SELECT value FROM sendoff_metadata
        WHERE section = 'failure callbacks' AND key >= task AND key < task || ' '
            AND (app IS NULL OR key = task || char(31) || 'app:' || app)
        ORDER BY key LIMIT 1) AS callbacks
    FROM sendoff_jobs WHERE id IN (SELECT value FROM json_each(:ids)))
WHERE callbacks IS NOT NULL;
