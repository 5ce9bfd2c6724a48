-- Job listings for operators.

-- Returns the JobState of `job`. A scheduled job that is due has the state that it is about to get.
CREATE OR REPLACE FUNCTION sendoff.get_job_state(job sendoff.jobs, now timestamptz) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN job.worker_id IS NOT NULL THEN 'running'
        WHEN job.state <> 'scheduled' OR job.due_at > now THEN job.state::text
        ELSE sendoff.get_due_state(job.sequence_key, job.is_head)::text END
$$;

-- Returns whether the children of a step descend from a dead workflow that has compensations.
CREATE OR REPLACE FUNCTION sendoff.has_compensated_ancestor(parent_step_id bigint) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
    is_compensated boolean;
BEGIN
    WHILE parent_step_id > 0 AND is_compensated IS NOT TRUE LOOP
        SELECT parent.workflow_step_id,
            parent.state = 'dead' AND parent.workflow_state IN ('compensable', 'compensated')
        INTO parent_step_id, is_compensated
        FROM sendoff.workflow_steps JOIN sendoff.jobs AS parent ON parent.id = workflow_id
        WHERE step_id = parent_step_id;
    END LOOP;
    RETURN is_compensated IS TRUE;
END $$;

CREATE OR REPLACE FUNCTION sendoff.matches_filter(
    job sendoff.jobs, job_filter sendoff.job_filter, now timestamptz
) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT job.id > job_filter.after AND job.id < job_filter.before
        AND (job_filter.retrying IS NULL OR (job.attempts > 0) = job_filter.retrying)
        AND (job_filter.queue IS NULL OR job.queue = job_filter.queue)
        AND (job_filter.task IS NULL OR job.task = job_filter.task)
        AND (job_filter.partition_key IS NULL OR job.partition_key = job_filter.partition_key)
        AND (sendoff.holds_key(job) OR NOT job_filter.heads_only)
        AND (job_filter.app IS NULL OR job.app = job_filter.app OR job.app IS NULL AND (
            job_filter.app_tasks IS NULL OR job.task = ANY (job_filter.app_tasks)
            OR starts_with(job.task, 'sendoff:')))
        AND (job_filter.rerun_mode IS NULL OR job.workflow_state IS DISTINCT FROM 'compensable'
            AND (job_filter.rerun_mode = 'restart' OR job.workflow_state IS DISTINCT FROM 'compensated')
            AND (job.workflow_step_id IS NULL
                OR NOT sendoff.has_compensated_ancestor(job.workflow_step_id)))
        AND (job_filter.skips_compensations IS NOT TRUE OR coalesce(job.workflow_step_id, 0) >= 0)
        AND sendoff.get_job_state(job, now) = ANY (job_filter.states)
$$;

-- Returns the value by which `job_id` sorts in the order of `job_filter`. No index has that order.
CREATE OR REPLACE FUNCTION sendoff.get_sort_key(job_id bigint, job_filter sendoff.job_filter)
RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN job_filter.newest_first THEN -job_id ELSE job_id END
$$;

-- Returns a queue's jobs of one category, each of which has its own index. 'ready' includes the
-- running jobs, and 'due' is the jobs that are due but still stored as scheduled.
CREATE OR REPLACE FUNCTION sendoff.scan_jobs(queue_name text, category text, now timestamptz)
RETURNS SETOF sendoff.jobs LANGUAGE sql STABLE AS $$
    SELECT * FROM sendoff.jobs WHERE category = 'ready' AND state = 'ready' AND queue = queue_name
    UNION ALL SELECT * FROM sendoff.jobs
    WHERE category = 'waiting' AND state = 'waiting' AND queue = queue_name
    UNION ALL SELECT * FROM sendoff.jobs
    WHERE category = 'dead' AND state = 'dead' AND queue = queue_name
    UNION ALL SELECT * FROM sendoff.jobs
    WHERE category = 'done' AND state = 'done' AND queue = queue_name
    UNION ALL SELECT * FROM sendoff.jobs
    WHERE category = 'heads' AND is_head AND queue = queue_name
    UNION ALL SELECT * FROM sendoff.jobs
    WHERE category = 'due' AND state = 'scheduled' AND queue = queue_name AND due_at <= now
    UNION ALL SELECT * FROM sendoff.jobs
    WHERE category = 'scheduled' AND state = 'scheduled' AND queue = queue_name AND due_at > now
    UNION ALL SELECT job.* FROM sendoff.claims AS claim, sendoff.jobs AS job
    WHERE category = 'running' AND claim.queue = queue_name AND job.id = ANY (claim.job_ids)
        AND job.worker_id = claim.worker_id AND job.claim_token = claim.claim_token
$$;

-- Restricts scan_jobs to ids in (after_id, max_id]. Each index ends with the id, so a job outside
-- the range costs no heap read. The row comparison keeps the planner from using the primary key,
-- but slows a scan with no range, which therefore has its own branch.
CREATE OR REPLACE FUNCTION sendoff.scan_job_range(
    queue_name text, category text, now timestamptz, after_id bigint, max_id bigint
) RETURNS SETOF sendoff.jobs LANGUAGE sql STABLE AS $$
    SELECT * FROM sendoff.scan_jobs(queue_name, category, now) WHERE after_id = 0 AND max_id IS NULL
    UNION ALL SELECT * FROM sendoff.scan_jobs(queue_name, category, now)
    WHERE (after_id > 0 OR max_id IS NOT NULL) AND (queue, id) > (queue_name, after_id)
        AND (queue, id) <= (queue_name, coalesce(max_id, 9223372036854775807))
$$;

-- Returns the first matching ids up to `max_id`, reading at most `scan_limit` jobs of each
-- category in each queue. NULL means no limit.
CREATE OR REPLACE FUNCTION sendoff.find_job_ids_by_category(
    job_filter sendoff.job_filter, now timestamptz, max_id bigint, scan_limit bigint
) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    task_name text COLLATE "C" := job_filter.task;
BEGIN
    RETURN ARRAY(
        SELECT job.id FROM (
            SELECT DISTINCT queue FROM sendoff.task_queues
            WHERE queue = coalesce(job_filter.queue, queue)
                AND (task = coalesce(task_name, task) OR starts_with(queue, 'sendoff:'))
        ) AS candidate, unnest(CASE
            WHEN job_filter.heads_only THEN '{heads,running}'
            WHEN job_filter.states && '{ready,waiting}' THEN job_filter.states || '{due}'
            ELSE job_filter.states END) AS category,
        LATERAL (
            SELECT id FROM (
                SELECT id, sendoff.matches_filter(job, job_filter, now) AS is_match
                FROM sendoff.scan_job_range(
                    candidate.queue, category, now, job_filter.after, max_id) AS job
                WHERE task_name IS NULL OR task = task_name OR scan_limit IS NOT NULL
                LIMIT scan_limit) AS scanned
            WHERE is_match ORDER BY sendoff.get_sort_key(id, job_filter)
            LIMIT job_filter."limit") AS job
        GROUP BY job.id ORDER BY sendoff.get_sort_key(job.id, job_filter) LIMIT job_filter."limit");
END $$;

-- Returns the highest matching ids, in descending order.
CREATE OR REPLACE FUNCTION sendoff.find_newest_job_ids(job_filter sendoff.job_filter, now timestamptz)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    after_id bigint := job_filter.after;
    max_id bigint := (SELECT max(id) FROM sendoff.jobs WHERE id < job_filter.before);
    range_size numeric := 200000;
    job_ids bigint[] := ARRAY(
        SELECT (job).id FROM (
            SELECT jobs AS job FROM sendoff.jobs WHERE id <= max_id ORDER BY id DESC LIMIT 20000
        ) AS scanned WHERE sendoff.matches_filter(job, job_filter, now) LIMIT job_filter."limit");
BEGIN
    -- A job outside the id range costs no heap read, so the range starts small and grows.
    WHILE cardinality(job_ids) < job_filter."limit" AND max_id IS NOT NULL LOOP
        job_filter.after := greatest(after_id, max_id - range_size);
        job_ids := sendoff.find_job_ids_by_category(job_filter, now, max_id, NULL);
        EXIT WHEN job_filter.after = after_id;
        range_size := range_size * 10;
    END LOOP;
    RETURN job_ids;
END $$;

-- Returns the ids of the jobs that match `job_filter`, in its order.
CREATE OR REPLACE FUNCTION sendoff.find_job_ids(job_filter sendoff.job_filter, now timestamptz)
RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    candidate_ids bigint[] := coalesce(
        job_filter.ids, CASE WHEN job_filter.id > 0 THEN ARRAY[job_filter.id] END);
    job_ids bigint[];
BEGIN
    IF job_filter.sequence_key IS NOT NULL THEN
        candidate_ids := ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE is_head AND queue = job_filter.queue AND sequence_key = job_filter.sequence_key
            UNION ALL SELECT id FROM sendoff.scan_jobs(job_filter.queue, 'running', now)
            WHERE sequence_key = job_filter.sequence_key
            UNION ALL (
                SELECT id FROM sendoff.jobs
                WHERE state = 'waiting' AND queue = job_filter.queue
                    AND sequence_key = job_filter.sequence_key
                ORDER BY due_at, id LIMIT job_filter."limit"));
    END IF;
    IF candidate_ids IS NOT NULL THEN
        RETURN ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE id = ANY (candidate_ids) AND sendoff.matches_filter(jobs, job_filter, now)
            ORDER BY sendoff.get_sort_key(id, job_filter) LIMIT job_filter."limit");
    ELSIF job_filter.newest_first THEN
        RETURN sendoff.find_newest_job_ids(job_filter, now);
    END IF;
    -- The primary key is faster when many jobs match, and the category indexes when few do.
    job_ids := ARRAY(
        SELECT (job).id FROM (
            SELECT jobs AS job FROM sendoff.jobs WHERE id > job_filter.after ORDER BY id LIMIT 20000
        ) AS scanned WHERE sendoff.matches_filter(job, job_filter, now) LIMIT job_filter."limit");
    IF cardinality(job_ids) = job_filter."limit" THEN
        RETURN job_ids;
    END IF;
    -- A short scan of each category may give an upper bound on the ids for the full scan.
    job_ids := sendoff.find_job_ids_by_category(
        job_filter, now, NULL, least(job_filter."limit", 10000) + 1000);
    RETURN sendoff.find_job_ids_by_category(job_filter, now, CASE
        WHEN cardinality(job_ids) = job_filter."limit" THEN job_ids[cardinality(job_ids)] END, NULL);
END $$;

-- Returns JobRecords. STABLE gives all of its statements one snapshot, so every matched job is listed.
CREATE OR REPLACE FUNCTION sendoff.list_jobs(request json) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    job_filter sendoff.job_filter := json_populate_record(NULL::sendoff.job_filter, request);
    preview_length integer := request ->> 'preview_length';
    now timestamptz := sendoff.now();
    job_ids bigint[] := sendoff.find_job_ids(job_filter, now);
BEGIN
    RETURN coalesce(json_agg(job_record), '[]') FROM (
        SELECT id, queue, task, sendoff.get_job_state(jobs, now) AS state,
            -sort_priority AS priority, attempts, crashes,
            sendoff.to_epoch(created_at) AS created_at, sendoff.to_epoch(due_at) AS due_at,
            sendoff.to_epoch(expires_at) AS expires_at, order_key, sendoff.holds_key(jobs) AS holds_key, headers,
            context, sequence_key AS line, worker_id AS worker, app, debounce_key, workflow_state,
            nullif(partition_key, '') AS partition_key, progress::json,
            worker_id IS NOT NULL AND EXISTS (
                SELECT FROM sendoff.cancellation_requests WHERE interrupts AND job_id = id
            ) AS is_cancelled,
            sendoff.to_epoch(undecodable_since) AS undecodable_since,
            CASE WHEN state = 'waiting' AND order_group IS NOT NULL
                 THEN sendoff.find_blocker(jobs) END AS blocked_by,
            CASE WHEN job_filter.preview_only THEN substr(payload, 1, preview_length)
                 ELSE payload END AS payload,
            CASE WHEN NOT job_filter.preview_only THEN result END AS result,
            CASE WHEN failures IS NULL THEN '[]' WHEN NOT job_filter.preview_only THEN failures
                 ELSE jsonb_build_array(failures -> -1 || jsonb_build_object(
                     'error', split_part(failures -> -1 ->> 'error', E'\n', 1))) END AS failures
        FROM sendoff.jobs WHERE id = ANY (job_ids) AND sendoff.matches_filter(jobs, job_filter, now)
        ORDER BY sendoff.get_sort_key(id, job_filter)) AS job_record;
END $$;

CREATE OR REPLACE FUNCTION sendoff.count_undecodable_jobs(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    due_before timestamptz := sendoff.add_seconds(sendoff.now(), (request ->> 'due_within')::float8);
BEGIN
    RETURN coalesce(json_agg(task_count), '[]') FROM (
        SELECT queue, task, count(*) AS job_count, min(id) AS first_job_id FROM sendoff.jobs
        WHERE state = 'scheduled' AND queue = ANY (ARRAY(SELECT queue FROM sendoff.task_queues))
            AND due_at <= due_before AND undecodable_since IS NOT NULL
        GROUP BY queue, task) AS task_count;
END $$;
