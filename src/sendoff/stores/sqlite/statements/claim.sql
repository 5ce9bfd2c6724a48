-- name: has_handler
task IN (SELECT value FROM json_each(:tasks)) AND coalesce(app, '') IN ('', coalesce(:app, ''))

-- name: is_claimable
state = 'ready' AND worker_id IS NULL AND queue = :queue AND is_isolated = :is_isolated
    AND {has_handler}

-- name: filter_claimed_ids
SELECT json_group_array(job.id) FROM json_each(:ids) AS entry CROSS JOIN sendoff_jobs AS job
    ON job.id = entry.value WHERE worker_id = :worker_id AND claim_token = :claim_token;

-- name: get_queue_state
SELECT json_object(
    'settings', json(coalesce(settings, '{}')),
    'tokens', tokens,
    'tokens_age', coalesce(:now - tokens_updated_at, 0),
    'due_in', (SELECT min(due_at) FROM sendoff_jobs WHERE state = 'scheduled' AND queue = :queue)
        - :now,
    'has_pending_keys', EXISTS (SELECT 1 FROM sendoff_pending_keys WHERE queue = :queue),
    'has_ready_jobs', EXISTS (SELECT 1 FROM sendoff_jobs WHERE {is_claimable} AND partition_key = ''),
    'has_partitioned_jobs', EXISTS (
        SELECT 1 FROM sendoff_jobs
        WHERE {is_unclaimed_in_queue} AND is_isolated = :is_isolated AND partition_key > ''),
    'has_partition_rate', settings ->> 'partition_rate' IS NOT NULL OR EXISTS (
        SELECT 1 FROM sendoff_partition_overrides INDEXED BY sendoff_partition_overrides_rate
        WHERE queue = :queue AND instr(settings, '"rate"')),
    'running_count', CASE WHEN settings ->> 'global_concurrency' THEN (
        SELECT count(*) FROM sendoff_jobs WHERE worker_id IS NOT NULL AND queue = :queue) ELSE 0 END)
FROM (SELECT 1) LEFT JOIN sendoff_queues ON name = :queue;

-- name: select_ready_jobs
SELECT json_object(
    'ids', json_group_array(id), 'total_size', total(size), 'total_wait', total(:now - due_at))
FROM (
    SELECT id, size, due_at FROM sendoff_jobs WHERE {is_claimable} AND partition_key = ''
    ORDER BY sort_priority, due_at, id LIMIT :limit);

-- name: claim_jobs
UPDATE sendoff_jobs SET worker_id = :worker_id, claim_token = :claim_token WHERE {in_id_list};

-- name: has_details
(due_at <> created_at OR sort_priority OR debounce_key NOT NULL)

-- name: read_claimed_jobs
-- Each array is a ClaimedJob. Trailing fields are omitted when all have their defaults.
SELECT json_group_array(
    CASE WHEN attempts OR crashes OR timed_out OR partition_key <> '' OR {has_details}
        OR coalesce(order_key, headers, expires_at, context, undecodable_since) NOT NULL
    THEN json_array(
        job.id, task, payload, CAST(created_at * 1e6 + 0.5 AS INTEGER), attempts, crashes, timed_out,
        order_key, headers, expires_at - :now, context, :now - undecodable_since,
        nullif(partition_key, ''), json(iif({has_details}, json_array(
            due_at - created_at, -sort_priority, debounce_key, json({last_failure})), NULL)))
    ELSE json_array(job.id, task, payload, CAST(created_at * 1e6 + 0.5 AS INTEGER)) END)
FROM {jobs_in_id_list};

-- name: set_tokens
UPDATE sendoff_queues SET tokens = :tokens, tokens_updated_at = :now WHERE name = :queue;
