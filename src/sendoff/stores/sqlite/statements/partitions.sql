-- name: upsert_override
INSERT INTO sendoff_partition_overrides VALUES (:queue, :key, json_patch('{}', :override))
ON CONFLICT DO UPDATE SET settings = json_patch(settings, :override);

-- name: insert_overridden_queue
-- Lists the queue of an override, even before its first job.
INSERT OR IGNORE INTO sendoff_queues (name, settings, declared_at)
SELECT queue, '{}', 0 FROM sendoff_partition_overrides WHERE queue = :queue AND partition_key = :key;

-- name: delete_empty_override
DELETE FROM sendoff_partition_overrides
WHERE queue = :queue AND partition_key = :key AND settings = '{}';

-- name: running_partitions
SELECT partition_key, count(*) AS running_count FROM sendoff_jobs INDEXED BY sendoff_jobs_running
WHERE worker_id IS NOT NULL AND queue = :queue AND partition_key <> '' GROUP BY partition_key

-- name: is_unclaimed_in_queue
state = 'ready' AND worker_id IS NULL AND queue = :queue

-- name: sample_partitions
WITH RECURSIVE ready (partition_key) AS (
    SELECT '' UNION ALL
    SELECT (
        SELECT partition_key FROM sendoff_jobs
        WHERE {is_unclaimed_in_queue} AND is_isolated = 0 AND partition_key > ready.partition_key
        ORDER BY partition_key LIMIT 1)
    FROM ready WHERE partition_key IS NOT NULL LIMIT :sample_size + 1
), numbers (number) AS (
    SELECT 0 UNION ALL SELECT number + 1 FROM numbers LIMIT :sample_size
), id_range AS MATERIALIZED (
    SELECT min_id, ((SELECT max(id) FROM sendoff_jobs) - min_id + 1.0) / :sample_size AS stride
    FROM (SELECT min(id) AS min_id FROM sendoff_jobs))
SELECT json_object(
    'keys', json((SELECT json_group_array(partition_key) FROM (
        SELECT partition_key FROM ready WHERE partition_key <> ''
        UNION SELECT * FROM (SELECT partition_key FROM ({running_partitions}) LIMIT :sample_size)
        UNION SELECT * FROM (
            SELECT partition_key FROM sendoff_partition_buckets WHERE queue = :queue
            LIMIT :sample_size)
        UNION SELECT * FROM (
            SELECT partition_key FROM sendoff_partition_overrides
            WHERE queue = :queue AND instr(settings, '"paused"') LIMIT :sample_size)))),
    'estimated_counts', json((SELECT json_group_object(partition_key, job_count) FROM (
        SELECT partition_key, sum(stride) AS job_count
        FROM id_range CROSS JOIN numbers CROSS JOIN sendoff_jobs NOT INDEXED ON id = min_id
            + CAST((number + number * number * 7919 % 1009 / 1009.0) * stride AS INTEGER)
        WHERE {is_unclaimed_in_queue} AND partition_key <> '' GROUP BY partition_key))));

-- name: read_partitions
WITH running AS MATERIALIZED ({running_partitions})
SELECT json_object(
    'config', json(coalesce((SELECT settings FROM sendoff_queues WHERE name = :queue), '{}')),
    'partitions', json_group_array(json_object(
        'key', entry.value, 'override', json(coalesce(settings, '{}')), 'tokens', tokens,
        'tokens_age', coalesce(:now - updated_at, 0), 'running_count', coalesce(running_count, 0),
        'ready_count', (SELECT count(*) FROM (
            SELECT 1 FROM sendoff_jobs
            WHERE {is_unclaimed_in_queue} AND is_isolated IN (0, 1) AND partition_key = entry.value
            LIMIT :count_limit)),
        'oldest_age', :now - (
            SELECT due_at FROM sendoff_jobs
            WHERE {is_unclaimed_in_queue} AND is_isolated IN (0, 1) AND partition_key = entry.value
            ORDER BY is_isolated, sort_priority, due_at LIMIT 1))))
FROM json_each(:keys) AS entry
    LEFT JOIN running ON running.partition_key = entry.value
    LEFT JOIN sendoff_partition_overrides AS override
        ON override.queue = :queue AND override.partition_key = entry.value
    LEFT JOIN sendoff_partition_buckets AS bucket
        ON bucket.queue = :queue AND bucket.partition_key = entry.value;

-- name: count_running_by_partition
SELECT json_group_object(partition_key, running_count) FROM ({running_partitions});

-- name: scan_partitions
-- A loose index scan: each step seeks the first claimable job of the next partition.
WITH RECURSIVE ready (key) AS (
    SELECT (
        SELECT partition_key FROM sendoff_jobs WHERE {is_claimable} AND partition_key >= :start
        ORDER BY partition_key LIMIT 1)
    UNION ALL
    SELECT (
        SELECT partition_key FROM sendoff_jobs WHERE {is_claimable} AND partition_key > ready.key
        ORDER BY partition_key LIMIT 1)
    FROM ready WHERE key IS NOT NULL AND (:stop IS NULL OR key < :stop) LIMIT :limit)
SELECT json_group_array(CASE WHEN settings IS NULL AND tokens IS NULL THEN json_object('key', key)
    ELSE json_object(
        'key', key, 'override', json(coalesce(settings, '{}')), 'tokens', tokens,
        'tokens_age', coalesce(:now - updated_at, 0)) END)
FROM ready
    LEFT JOIN sendoff_partition_overrides AS override
        ON override.queue = :queue AND override.partition_key = key
    LEFT JOIN sendoff_partition_buckets AS bucket
        ON bucket.queue = :queue AND bucket.partition_key = key
WHERE key IS NOT NULL AND (:stop IS NULL OR key < :stop);

-- name: select_partition_jobs
-- Returns an array of jobs for each of :keys. Formatting an integer is faster than a float.
SELECT '[' || group_concat((
    SELECT json_group_array(json_array(id, size, CAST((:now - due_at) * 1e6 AS INTEGER), entry.value))
    FROM (
        SELECT id, size, due_at FROM sendoff_jobs WHERE {is_claimable} AND partition_key = entry.value
        ORDER BY sort_priority, due_at, id LIMIT :limit OFFSET :offset))) || ']'
FROM json_each(:keys) AS entry;

-- name: upsert_bucket
INSERT OR REPLACE INTO sendoff_partition_buckets
VALUES (:queue, :key, :tokens, :now, :now + :full_in);

-- name: has_full_buckets
SELECT EXISTS (SELECT 1 FROM sendoff_partition_buckets WHERE full_at <= :now);

-- name: prune_full_buckets
DELETE FROM sendoff_partition_buckets WHERE (queue, partition_key) IN (
    SELECT queue, partition_key FROM sendoff_partition_buckets WHERE full_at <= :now LIMIT :limit);
