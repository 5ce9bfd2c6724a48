-- name: insert_queues
INSERT OR IGNORE INTO sendoff_queues (name, settings, declared_at)
SELECT key, '{}', 0 FROM json_each(:configs);

-- name: update_queue_settings
UPDATE sendoff_queues SET settings = json_patch(settings, config.value), declared_at = :declared_at
FROM json_each(:configs) AS config
WHERE name = config.key AND (declared_at < :declared_at OR declared_at > :now);

-- name: id_if_admitted
-- If the queue is ordered, full or new to the task, the id is 0, which violates the table's CHECK
-- and is ignored. INSERT ... SELECT would copy the row through a temporary table.
CASE WHEN NOT EXISTS (SELECT 1 FROM sendoff_task_queues WHERE task = :task AND queue = :queue)
    OR EXISTS (SELECT 1 FROM sendoff_queues WHERE name = :queue AND (ordered OR depth >= capacity))
THEN 0 END

-- name: insert_simple_job
INSERT OR IGNORE INTO sendoff_jobs (
    id, state, queue, task, size, sort_priority, due_at, created_at, payload, app)
VALUES (
    {id_if_admitted},
    'ready', :queue, :task, length(:payload), -:priority, :now, :now, :payload, nullif(:app, ''));

-- name: insert_job_with_options
INSERT OR IGNORE INTO sendoff_jobs (
    id, state, queue, task, size, sort_priority, due_at, created_at, payload, app, expires_at,
    sequence_key, order_key, partition_key, headers, context)
VALUES (
    {id_if_admitted},
    CASE WHEN :due_at > :now THEN 'scheduled' WHEN :order_key IS NULL THEN 'ready' ELSE 'waiting' END,
    :queue, :task, length(:payload), -:priority,
    -- A job sorts after the waiting jobs of its key, even if the clock was set back.
    max(:due_at, coalesce((
        SELECT max(due_at) FROM sendoff_jobs
        WHERE state = 'waiting' AND queue = :queue AND sequence_key = :order_key), 0)),
    :now, :payload, :app, :expires_at, :order_key, nullif(:order_key, ''),
    coalesce(:partition_key, ''), :headers, :context);

-- name: insert_buffered_jobs
-- Each of the rows is (index, payload, timestamp). Repeating the statement changes nothing.
INSERT OR IGNORE INTO sendoff_jobs (
    id, queue, task, sort_priority, app, state, size, payload, due_at, created_at)
SELECT ? + column1, ?, ?, -?, nullif(?, ''), 'ready', length(column2), column2, column3, column3
FROM (VALUES {rows});

-- name: get_capacity
SELECT capacity FROM sendoff_queues WHERE name = :queue;

-- name: get_admission_state
SELECT json_object(
    'last_id', {last_job_id},
    'capacities', json((
        SELECT json_group_object(name, json_object(
            'capacity', capacity, 'depth', depth,
            'overflow', coalesce(settings ->> 'overflow', 'block'),
            'oldest_age', coalesce(:now - (
                SELECT due_at FROM sendoff_jobs
                WHERE state = 'ready' AND worker_id IS NULL AND queue = name
                ORDER BY is_isolated, partition_key, sort_priority, due_at LIMIT 1), 0)))
        FROM sendoff_queues
        WHERE name IN (SELECT value FROM json_each(:queues)) AND capacity IS NOT NULL)),
    'existing_keys', json((
        -- Each entry is (task, key qualified by App, bare key). A key with no App matches every App.
        SELECT json_group_array(json_array(stored.task, entry.value ->> 1, stored.job))
        FROM json_each(:keys) AS entry CROSS JOIN sendoff_idempotency_keys AS stored
            ON stored.task = entry.value ->> 0
            AND stored.key BETWEEN entry.value ->> 2 AND (entry.value ->> 2) || char(31) || 'app;'
        WHERE (stored.key IN (entry.value ->> 1, entry.value ->> 2)
                OR instr(stored.key, (entry.value ->> 1) || char(31) || 'app:') = 1)
            AND (stored.expires_at >= :now OR EXISTS (
                SELECT 1 FROM sendoff_jobs
                WHERE id = stored.job AND state NOT IN ('dead', 'done'))))));

-- name: last_job_id
coalesce((SELECT seq FROM sqlite_sequence WHERE name = 'sendoff_jobs'), 0)

-- name: upsert_task_queues
-- Each entry is (task, queue, number of shed jobs).
INSERT INTO sendoff_task_queues (task, queue, shed)
SELECT value ->> 0, value ->> 1, value ->> 2 FROM json_each(:task_queues) WHERE true
ON CONFLICT DO UPDATE SET shed = shed + excluded.shed WHERE excluded.shed > 0;

-- name: insert_jobs
-- Inserts nothing if a job was inserted after get_admission_state. enqueue.py derives
-- copied_columns and copied_values from JobAttributes.
INSERT INTO sendoff_jobs (
    id, state, size, sort_priority, due_at, created_at, expires_at, sequence_key, order_key,
    idempotency_key, idempotent_until, payload, partition_key, {copied_columns})
WITH decoded AS MATERIALIZED (
    SELECT value ->> 'first_id' AS first_id, value -> 'payloads' AS payloads,
        :now + (value ->> 'due_in') AS due_at, :now + (value ->> 'expires_in') AS expires_at,
        value ->> 'idempotency_key' AS idempotency_key,
        :now + (value ->> '$.attributes.idempotency_window') AS idempotent_until,
        coalesce(value ->> '$.attributes.priority', 0) AS priority,
        value ->> '$.attributes.order_key' AS order_key,
        coalesce(value ->> '$.attributes.partition_key', '') AS partition_key,
        value ->> '$.attributes.sequence_key' AS explicit_sequence_key, {copied_values}
    FROM json_each(:batches) WHERE {last_job_id} = :last_id
), sequenced AS MATERIALIZED (
    SELECT decoded.*,
        iif(ordered AND debounce_key IS NULL AND unicode(explicit_sequence_key) IS NOT 31, '',
            coalesce(explicit_sequence_key, order_key)) AS sequence_key
    FROM decoded LEFT JOIN sendoff_queues ON name = queue
), batch AS MATERIALIZED (
    SELECT sequenced.*,
        -- A job sorts after the waiting jobs of its key, even if the clock was set back.
        (SELECT max(due_at) FROM sendoff_jobs WHERE state = 'waiting' AND queue = sequenced.queue
            AND sequence_key = sequenced.sequence_key) AS last_sequence_due_at,
        CASE WHEN order_group IS NOT NULL THEN (
            SELECT max(due_at) FROM sendoff_jobs INDEXED BY sendoff_jobs_group_key
            WHERE order_group = sequenced.order_group AND order_key = sequenced.order_key
                AND (is_head OR state = 'waiting') AND is_head = 0) END AS last_group_due_at
    FROM sequenced
)
SELECT first_id + job.key,
    CASE WHEN due_at > :now THEN 'scheduled'
        WHEN sequence_key IS NULL AND debounce_key IS NULL THEN 'ready' ELSE 'waiting' END,
    length(job.value), -priority,
    max(due_at, coalesce(last_sequence_due_at, 0), coalesce(last_group_due_at, 0)), :now,
    expires_at, sequence_key, nullif(order_key, ''), idempotency_key, idempotent_until, job.value,
    partition_key, {copied_columns}
FROM batch CROSS JOIN json_each(batch.payloads) AS job;
