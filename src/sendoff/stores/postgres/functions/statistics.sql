-- Job counts and database health.

-- Returns JobCounts, by scanning each category of each queue through its index. Above about
-- `exact_up_to` jobs the scans are truncated, and a sample of the table's pages gives estimates.
CREATE OR REPLACE FUNCTION sendoff.count_jobs(exact_up_to integer, now timestamptz) RETURNS json
LANGUAGE plpgsql SET enable_hashjoin = on SET enable_sort = on AS $$
DECLARE
    page_count float8 := pg_relation_size('sendoff.jobs') / current_setting('block_size')::integer;
    sample_fraction float8 := least(1, exact_up_to / 150.0 / greatest(page_count, 1));
BEGIN
    RETURN (
        WITH sampled AS MATERIALIZED (
            SELECT queue, task, sendoff.get_job_state(jobs, now) AS state,
                round(count(*) / sample_fraction)::bigint AS job_count, min(due_at) AS oldest_due_at,
                round(count(*) FILTER (WHERE is_head) / sample_fraction)::bigint AS head_count,
                round(count(*) FILTER (WHERE attempts > 0) / sample_fraction)::bigint AS retrying_count
            FROM sendoff.jobs TABLESAMPLE SYSTEM (100 * sample_fraction)
            WHERE sample_fraction < 1 AND worker_id IS NULL
            GROUP BY 1, 2, 3
        ), queues AS MATERIALIZED (
            SELECT DISTINCT queue FROM sendoff.task_queues
        ), limits AS MATERIALIZED (
            SELECT CASE WHEN coalesce(sum(job_count), 0) <= exact_up_to THEN 2 * exact_up_to
                        ELSE greatest(500, exact_up_to / 10 / (SELECT count(*) + 1 FROM queues))
                   END AS scan_limit FROM sampled
        ), scanned AS MATERIALIZED (
            SELECT queue, counts.*, category <> 'running'
                AND sum(counts.job_count) OVER (PARTITION BY queue, category) >= scan_limit
                AS is_truncated
            FROM limits, queues,
                unnest('{ready,running,due,scheduled,waiting,dead,done}'::text[]) AS category,
                LATERAL (
                    SELECT task, state, count(*) AS job_count, min(due_at) AS oldest_due_at,
                        count(*) FILTER (WHERE is_head) AS head_count,
                        count(*) FILTER (WHERE attempts > 0) AS retrying_count
                    FROM (
                        SELECT task, sendoff.get_job_state(job, now) AS state, due_at, is_head, attempts
                        FROM sendoff.scan_jobs(queues.queue, category, now) AS job
                        WHERE worker_id IS NULL OR category = 'running'
                        LIMIT CASE WHEN category <> 'running' THEN scan_limit END) AS job
                    GROUP BY task, state) AS counts
        ), candidates AS (
            SELECT queue, task, state, sum(job_count) AS job_count,
                min(oldest_due_at) AS oldest_due_at, sum(head_count) AS head_count,
                sum(retrying_count) AS retrying_count, bool_or(is_truncated) AS is_truncated
            FROM scanned GROUP BY 1, 2, 3
            UNION ALL
            SELECT *, true FROM sampled
            WHERE (queue, state) IN (SELECT queue, state FROM scanned WHERE is_truncated)
        )
        SELECT coalesce(json_agg(merged), '[]') FROM (
            SELECT queue, task, state, max(job_count) AS job_count,
                sendoff.to_epoch(min(oldest_due_at)) AS oldest_due_at,
                max(head_count) AS head_count, max(retrying_count) AS retrying_count,
                bool_or(is_truncated) AS estimated
            FROM candidates GROUP BY 1, 2, 3) AS merged);
END $$;

CREATE OR REPLACE FUNCTION sendoff.get_stats(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    counts json := sendoff.count_jobs((request ->> 'exact_up_to')::integer, now);
BEGIN
    RETURN json_build_object(
        'now', sendoff.to_epoch(now), 'counts', counts,
        'last_id', coalesce(pg_sequence_last_value('sendoff.jobs_id_seq'), 0),
        'settings', (SELECT coalesce(json_object_agg(name, json_strip_nulls(to_json(queues))), '{}')
                     FROM sendoff.queues),
        'shed', (SELECT coalesce(json_object_agg(queue, shed), '{}') FROM (
            SELECT queue, sum(shed) AS shed FROM sendoff.task_queues GROUP BY queue) AS totals),
        'tasks_by_queue', (SELECT coalesce(json_object_agg(queue, tasks), '{}') FROM (
            SELECT queue, array_agg(DISTINCT task) AS tasks FROM sendoff.task_queues
            GROUP BY queue) AS queue_tasks),
        'workers', (SELECT coalesce(json_agg(worker), '[]') FROM (
            SELECT id, name, sendoff.to_epoch(now) - sendoff.to_epoch(heartbeat_at) AS heartbeat_age
            FROM sendoff.workers) AS worker));
END $$;

CREATE OR REPLACE FUNCTION sendoff.get_health(request json) RETURNS json LANGUAGE plpgsql
SET enable_seqscan = on SET enable_hashjoin = on SET enable_sort = on AS $$
BEGIN
    RETURN json_strip_nulls(json_build_object(
        'kind', 'postgresql', 'bytes', usage.bytes, 'write_share', usage.write_fraction,
        'notifies', current_setting('sendoff.notify', true) IS DISTINCT FROM 'off',
        'snapshot_age', sendoff.to_epoch(sendoff.now()) - sendoff.to_epoch(oldest.started_at),
        'snapshot_holder', oldest.description))
    FROM (
        SELECT sum(pg_total_relation_size(relid)) FILTER (WHERE schemaname = 'sendoff') AS bytes,
            sum(n_tup_ins + n_tup_upd + n_tup_del) FILTER (WHERE schemaname = 'sendoff')
                / nullif(sum(n_tup_ins + n_tup_upd + n_tup_del), 0)::float8 AS write_fraction
        FROM pg_stat_user_tables
    ) AS usage LEFT JOIN (
        SELECT xact_start AS started_at,
            format('process %s (%s, %s)', pid, usename, state) AS description
        FROM pg_stat_activity
        WHERE pid <> pg_backend_pid() AND xact_start IS NOT NULL AND backend_type = 'client backend'
            AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL AND datname = current_database())
        UNION ALL SELECT prepared, format('prepared transaction %L', gid) FROM pg_prepared_xacts
        ORDER BY started_at LIMIT 1
    ) AS oldest ON true;
END $$;
