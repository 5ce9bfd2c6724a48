-- The queries that report the status of partitions.

-- Returns a PartitionSample.
CREATE OR REPLACE FUNCTION sendoff.sample_partitions(request json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    queue_name text := request ->> 'queue';
    sample_size integer := request ->> 'sample_size';
    min_id bigint := (SELECT min(id) FROM sendoff.jobs);
    stride float8 := ((SELECT max(id) FROM sendoff.jobs) - min_id + 1.0) / sample_size;
BEGIN
    RETURN json_build_object(
        'keys', ARRAY(
            WITH RECURSIVE ready (partition_key) AS (
                SELECT '' COLLATE "C" UNION ALL
                SELECT next_job.partition_key FROM ready, LATERAL (
                    SELECT partition_key FROM sendoff.jobs
                    WHERE state = 'ready' AND queue = queue_name AND NOT is_isolated
                        AND partition_key > ready.partition_key
                    ORDER BY partition_key LIMIT 1) AS next_job)
            (SELECT partition_key FROM ready OFFSET 1 LIMIT sample_size)
            UNION ALL (
                SELECT jsonb_object_keys(sendoff.count_running_by_partition(queue_name))
                LIMIT sample_size)
            UNION ALL (
                SELECT partition_key FROM sendoff.partition_buckets WHERE queue = queue_name
                LIMIT sample_size)
            UNION ALL (
                SELECT partition_key FROM sendoff.partition_overrides
                WHERE queue = queue_name AND settings ->> 'paused' IS NOT NULL LIMIT sample_size)),
        'estimated_counts', (SELECT coalesce(json_object_agg(partition_key, job_count), '{}') FROM (
            -- The offset in each stride varies, since jobs may be enqueued in a regular pattern.
            SELECT partition_key, sum(stride) AS job_count
            FROM generate_series(0::bigint, sample_size - 1) AS number, LATERAL (
                SELECT partition_key, state, queue, worker_id FROM sendoff.jobs WHERE id = min_id
                    + floor((number + number * number * 7919 % 1009 / 1009.0) * stride)::bigint
                LIMIT 1) AS job
            WHERE state = 'ready' AND queue = queue_name AND worker_id IS NULL
                AND partition_key <> ''
            GROUP BY partition_key) AS counts));
END $$;

-- Returns PartitionStates.
CREATE OR REPLACE FUNCTION sendoff.read_partitions(request json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    queue_name text := request ->> 'queue';
    count_limit integer := request ->> 'count_limit';
    now float8 := sendoff.to_epoch(sendoff.now());
    running_counts jsonb := sendoff.count_running_by_partition(queue_name);
BEGIN
    RETURN json_strip_nulls(json_build_object(
        'config', coalesce((SELECT to_json(queues) FROM sendoff.queues WHERE name = queue_name), '{}'),
        'partitions', ARRAY(
            SELECT json_build_object(
                'key', key, 'override', settings, 'tokens', tokens, 'tokens_age', now - updated_at,
                'running_count', running_counts -> key, 'ready_count', ready.job_count,
                'oldest_age', now - sendoff.to_epoch(ready.oldest_due_at))
            FROM json_array_elements_text(request -> 'keys') AS key
                LEFT JOIN sendoff.partition_overrides AS override
                    ON override.queue = queue_name AND override.partition_key = key
                LEFT JOIN sendoff.partition_buckets AS bucket
                    ON bucket.queue = queue_name AND bucket.partition_key = key,
                LATERAL (
                    SELECT count(*) AS job_count, min(due_at) AS oldest_due_at FROM (
                        SELECT due_at FROM unnest('{f,t}'::boolean[]) AS isolated, LATERAL (
                            SELECT due_at FROM sendoff.jobs
                            WHERE state = 'ready' AND queue = queue_name AND is_isolated = isolated
                                AND partition_key = key AND worker_id IS NULL
                            ORDER BY sort_priority, due_at LIMIT count_limit) AS job
                        LIMIT count_limit) AS job) AS ready)));
END $$;
