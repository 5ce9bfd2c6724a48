-- name: meets_precondition
(:claim_token IS NULL OR worker_id = :worker_id AND claim_token = :claim_token)
    AND (:waiting_in IS NULL OR queue = :waiting_in AND state = 'waiting')

-- name: deduplicated_failures
-- The stored failures, in which a copy of the error in `value` has become a reference to the entry
-- that is about to be appended, as core/failures.py describes. json_each has a `value` of its own.
coalesce((
    SELECT json_set(failures, earlier.fullkey || '.error',
        char(31) || (json_array_length(failures) - earlier.key))
    FROM (SELECT value ->> 'error' AS new_error) CROSS JOIN json_each(failures) AS earlier
    WHERE earlier.key > 0 AND earlier.value ->> 'error' = new_error
    ORDER BY earlier.key DESC LIMIT 1), failures, '[]')

-- name: updated_failures
-- Appends the failure in `value`, if it has one. A full list keeps its first and latest entries.
iif(value ->> 'error' IS NULL, failures, json_insert(
    iif(json_array_length(failures) >= :max_failure_count,
        json_remove({deduplicated_failures}, '$[1]'), {deduplicated_failures}),
    '$[#]', json_object(
        'attempt', coalesce(value ->> 'failed_attempt', attempts + 1),
        'at', :now, 'error', value ->> 'error')))

-- name: delete_jobs
DELETE FROM sendoff_jobs NOT INDEXED WHERE {in_id_list} AND {meets_precondition};

-- name: retain_jobs
UPDATE sendoff_jobs AS job NOT INDEXED SET
    state = value ->> 'state', due_at = :now, expires_at = :now + (value ->> 'retention'),
    attempts = coalesce(value ->> 'attempts', attempts), result = value ->> 'result',
    task = coalesce(value ->> 'task', task), payload = coalesce(value ->> 'payload', payload),
    -- A nested key is released, so that the workflow learns of the failure.
    is_head = is_head AND value ->> 'holds_key' IS TRUE AND NOT {has_nested_key},
    crashes = iif(worker_id IS NULL, crashes, 0),
    undecodable_since = iif(worker_id IS NULL, undecodable_since, NULL),
    worker_id = NULL, claim_token = NULL, is_isolated = 0, timed_out = 0,
    failures = {updated_failures}
FROM json_each(:jobs) WHERE job.id = value ->> 'id' AND {meets_precondition};

-- name: reschedule_jobs
UPDATE sendoff_jobs AS job NOT INDEXED SET
    state = 'scheduled', due_at = :now + (value ->> 'delay'), attempts = value ->> 'attempts',
    payload = coalesce(value ->> 'payload', payload),
    is_head = is_head AND value ->> 'holds_key',
    undecodable_since = iif(value ->> 'is_undecodable', coalesce(undecodable_since, :now), NULL),
    worker_id = NULL, claim_token = NULL, crashes = 0, is_isolated = 0, timed_out = 0,
    failures = {updated_failures}
FROM json_each(:outcomes) WHERE job.id = value ->> 'id' AND {meets_precondition};

-- name: release_jobs
UPDATE sendoff_jobs NOT INDEXED SET worker_id = NULL, claim_token = NULL
WHERE id IN (SELECT value FROM json_each(:ids)) AND {meets_precondition};

-- name: release_worker_jobs
UPDATE sendoff_jobs SET
    worker_id = NULL, claim_token = NULL, crashes = crashes + :crashed,
    is_isolated = is_isolated OR :crashed AND crashes + 1 >= :crashes_before_isolation,
    timed_out = timed_out OR id IN (SELECT value FROM json_each(:timed_out_ids))
WHERE worker_id = :worker_id AND claim_token NOT IN (SELECT value FROM json_each(:held_tokens));

-- name: retry_jobs
-- A debounced job is held for the next merge, unless it blocks an ordered queue.
UPDATE sendoff_jobs SET
    state = iif(debounce_key IS NULL OR is_head, {due_state}, 'waiting'), due_at = :now,
    sequence_key = iif(debounce_key IS NULL OR is_head, sequence_key, NULL),
    attempts = 0, crashes = 0, is_isolated = 0, timed_out = 0, undecodable_since = NULL
WHERE id IN (SELECT value FROM json_each(:ids));

-- name: delete_idempotency_keys
-- A message's key is stored under its publishing task, which it loses when it becomes unroutable.
DELETE FROM sendoff_idempotency_keys WHERE (task, key, job) IN (
    WITH keyed AS MATERIALIZED (
        SELECT id, queue, task, aliases, idempotency_key FROM sendoff_jobs
        WHERE id IN (SELECT value FROM json_each(:ids)) AND idempotency_key IS NOT NULL)
    SELECT task, idempotency_key, id FROM keyed
    UNION ALL
    SELECT value, idempotency_key, keyed.id FROM keyed CROSS JOIN json_each(aliases)
    UNION ALL
    SELECT task_queue.task, idempotency_key, id FROM keyed CROSS JOIN sendoff_task_queues AS task_queue
    WHERE keyed.queue GLOB 'sendoff:*' AND task_queue.task GLOB 'sendoff:*');

-- name: get_depth
SELECT (SELECT depth FROM sendoff_queues WHERE name = :queue);

-- name: set_depth
-- While depth is NULL, the triggers do not count the queue's jobs.
UPDATE sendoff_queues SET depth = :depth WHERE name = :queue;
