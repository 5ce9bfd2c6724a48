-- Partitions. A partition is the jobs of a queue that share a partition_key, which is '' for jobs
-- that have none. It has no row of its own: a loose scan of the ready index finds it.

-- Returns the content of a bucket that held `tokens` `elapsed` seconds ago, or `burst` for NULL.
-- A clock that was set back by more than 1 s must not stall the bucket until it catches up.
CREATE OR REPLACE FUNCTION sendoff.refill_tokens(
    tokens float8, elapsed float8, refill float8, burst float8
) RETURNS float8 LANGUAGE sql IMMUTABLE
AS $$ SELECT least(burst, tokens + refill * greatest(0, elapsed, -elapsed - 1)) $$;

-- Merges the request's override into the stored one, and deletes the row if it becomes empty.
CREATE OR REPLACE FUNCTION sendoff.update_partition(request json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    changes jsonb := request -> 'override';
BEGIN
    INSERT INTO sendoff.partition_overrides AS stored
    VALUES (request ->> 'queue', request ->> 'key', jsonb_strip_nulls(changes))
    ON CONFLICT (queue, partition_key)
    DO UPDATE SET settings = jsonb_strip_nulls(stored.settings || changes);
    DELETE FROM sendoff.partition_overrides
    WHERE queue = request ->> 'queue' AND partition_key = request ->> 'key' AND settings = '{}';
    IF NOT FOUND THEN
        -- Lists the queue, even before its first job. Inserting a row for a queue that is listed
        -- already would make other transactions that configure it wait for this one.
        INSERT INTO sendoff.queues (name) SELECT request ->> 'queue'
        WHERE NOT EXISTS (SELECT FROM sendoff.task_queues WHERE queue = request ->> 'queue')
        ON CONFLICT DO NOTHING;
    END IF;
    PERFORM sendoff.notify_workers();
END $$;

-- Returns an object that maps each partition key to its number of claimed jobs.
CREATE OR REPLACE FUNCTION sendoff.count_running_by_partition(queue_name text) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(jsonb_object_agg(partition_key, job_count), '{}') FROM (
        SELECT partition_key, count(*) AS job_count FROM sendoff.claims AS claim, sendoff.jobs AS job
        WHERE claim.queue = queue_name AND job.id = ANY (claim.job_ids) AND partition_key <> ''
            AND job.worker_id = claim.worker_id AND job.claim_token = claim.claim_token
        GROUP BY partition_key) AS counts;
END $$;

-- Finds up to request."limit" partitions that may start a job, from the request's cursor and
-- wrapping around. It sets `resume_cursor` if it stops at one of the request's other limits.
-- `retry_delay` is the seconds until the first skipped partition has a token. `row_ids` lists the
-- jobs of the first two rounds, which are not locked. `has_throttled` is true if a limit ends a
-- partition's turn within those rounds.
CREATE OR REPLACE FUNCTION sendoff.find_eligible_partitions(
    request sendoff.claim_request, config sendoff.queues, has_overrides boolean, now float8,
    OUT quotas sendoff.partition_quota[], OUT row_ids tid[], OUT has_throttled boolean,
    OUT retry_delay float8, OUT resume_cursor text
) LANGUAGE plpgsql AS $$
DECLARE
    running_counts jsonb := CASE WHEN has_overrides OR config.partition_concurrency IS NOT NULL
        THEN sendoff.count_running_by_partition(request.queue) END;
    start text COLLATE "C" := request.partition_cursor;
    -- NULL until the scan wraps around.
    stop text COLLATE "C";
    skipped_count integer := 0;
    second_row_ids tid[];
    page_size integer;
    page record;
BEGIN
    quotas := '{}'; row_ids := '{}'; has_throttled := false;
    WHILE cardinality(quotas) < request."limit" LOOP
        IF skipped_count >= request.max_skipped_partitions
            OR cardinality(quotas) >= request.max_partitions
        THEN
            resume_cursor := start;
            EXIT;
        END IF;
        page_size := greatest(
            least(request."limit", request.max_partitions) - cardinality(quotas), skipped_count);
        -- A loose index scan: each step seeks the next partition and reads two claimable jobs, of
        -- which the second may belong to a later partition.
        WITH RECURSIVE ready (key, jobs) AS (
            SELECT jobs[1].key, jobs FROM (SELECT ARRAY(
                SELECT (partition_key, ctid)::sendoff.scanned_job FROM sendoff.jobs
                WHERE state = 'ready' AND queue = request.queue AND is_isolated = request.isolated
                    AND partition_key >= start AND worker_id IS NULL
                    AND task = ANY (request.tasks) AND (app IS NULL OR app = request.app)
                ORDER BY partition_key, sort_priority, due_at, id LIMIT least(2, request."limit")
            ) OFFSET 0) AS step(jobs) WHERE cardinality(jobs) > 0
            UNION ALL
            SELECT step.jobs[1].key, step.jobs FROM ready, LATERAL (SELECT ARRAY(
                SELECT (partition_key, ctid)::sendoff.scanned_job FROM sendoff.jobs
                WHERE state = 'ready' AND queue = request.queue AND is_isolated = request.isolated
                    AND partition_key > ready.key AND worker_id IS NULL
                    AND task = ANY (request.tasks) AND (app IS NULL OR app = request.app)
                ORDER BY partition_key, sort_priority, due_at, id LIMIT least(2, request."limit")
            ) OFFSET 0) AS step(jobs)
            WHERE (stop IS NULL OR ready.key < stop) AND cardinality(step.jobs) > 0
        ), configured AS (
            SELECT key, jobs, CASE WHEN has_overrides THEN (
                SELECT settings FROM sendoff.partition_overrides
                WHERE queue = request.queue AND partition_key = key) END AS settings
            FROM ready WHERE stop IS NULL OR key < stop LIMIT page_size
        ), limited AS (
            SELECT key, jobs[1].row_id,
                CASE WHEN jobs[2].key = key THEN jobs[2].row_id END AS second_row_id,
                settings ->> 'paused' IS NOT NULL AS is_paused,
                coalesce((settings -> 'concurrency')::integer, config.partition_concurrency)
                    - coalesce((running_counts -> key)::integer, 0) AS free_count,
                coalesce((settings -> 'refill')::float8, config.partition_refill) AS refill,
                coalesce((settings -> 'burst')::float8, config.partition_burst) AS burst
            FROM configured OFFSET 0
        ), refilled AS (
            SELECT limited.*, CASE WHEN refill IS NOT NULL AND key <> '' THEN coalesce((
                SELECT sendoff.refill_tokens(tokens, now - updated_at, refill, burst)
                FROM sendoff.partition_buckets WHERE queue = request.queue AND partition_key = key
            ), burst) END AS tokens
            FROM limited OFFSET 0
        ), allowed AS (
            SELECT refilled.*, CASE WHEN key = '' THEN request."limit" WHEN is_paused THEN 0
                ELSE least(request."limit", free_count, floor(tokens)::integer) END AS start_count
            FROM refilled OFFSET 0
        )
        SELECT count(*) AS key_count, max(key) AS last_key,
            array_agg((key, start_count, second_row_id IS NOT NULL, tokens, refill, burst)
                ::sendoff.partition_quota) FILTER (WHERE start_count > 0) AS quotas,
            array_agg(row_id) FILTER (WHERE start_count > 0) AS row_ids,
            array_agg(second_row_id) FILTER (WHERE start_count > 1 AND second_row_id IS NOT NULL)
                AS second_row_ids,
            count(*) FILTER (WHERE start_count <= 0) AS skipped_count,
            bool_or(start_count <= 1 AND NOT is_paused
                OR start_count = 2 AND second_row_id IS NOT NULL) AS has_throttled,
            min((1 - tokens) / refill) FILTER (WHERE tokens < 1 AND NOT is_paused) AS retry_delay
        INTO page FROM allowed;
        quotas := (quotas || page.quotas)[:request."limit"];
        row_ids := row_ids || page.row_ids;
        second_row_ids := second_row_ids || page.second_row_ids;
        skipped_count := skipped_count + page.skipped_count;
        has_throttled := has_throttled OR page.has_throttled IS TRUE;
        retry_delay := least(retry_delay, page.retry_delay);
        IF page.key_count = page_size THEN
            start := page.last_key || chr(1);
        ELSE
            EXIT WHEN stop IS NOT NULL OR request.partition_cursor = '';
            start := ''; stop := request.partition_cursor;
        END IF;
    END LOOP;
    row_ids := (row_ids || second_row_ids)[:request."limit"];
END $$;

-- Locks jobs of the partitions in `quotas`, and returns them in round-robin order with the size of
-- their payloads. It starts with the scanned `row_ids`, unless another transaction has locked or
-- changed one of them. Each further pass divides the rest of request."limit" equally, rounding up,
-- so it may lock more.
CREATE OR REPLACE FUNCTION sendoff.select_partitioned_jobs(
    request sendoff.claim_request, quotas sendoff.partition_quota[], INOUT row_ids tid[],
    OUT payload_bytes bigint, OUT has_reached_quota boolean
) LANGUAGE plpgsql AS $$
DECLARE
    round_count integer := 0;
    locked_count integer;
    share integer;
    pass record;
BEGIN
    has_reached_quota := false;
    -- The snapshot of the calling statement keeps other jobs from reusing these ctids.
    SELECT count(*), coalesce(sum(size), 0) INTO locked_count, payload_bytes FROM (
        SELECT octet_length(payload) AS size FROM sendoff.jobs
        -- coalesce keeps the planner from scanning the index of all ready jobs.
        WHERE ctid = ANY (row_ids) AND worker_id IS NULL AND coalesce(state = 'ready', false)
        FOR UPDATE SKIP LOCKED) AS job;
    IF locked_count < cardinality(row_ids) THEN
        row_ids := '{}'; payload_bytes := 0;
    ELSIF locked_count < request."limit" THEN
        round_count := 2;
        quotas := ARRAY(
            SELECT quota FROM unnest(quotas) AS quota
            WHERE has_second_job AND start_count > round_count);
    END IF;
    WHILE cardinality(quotas) > 0 AND cardinality(row_ids) < request."limit" LOOP
        share := ceil((request."limit" - cardinality(row_ids))::float8 / cardinality(quotas));
        SELECT array_agg(row_id) AS row_ids, sum(size) AS payload_bytes,
            bool_or(round_count + round = start_count) AS has_reached_quota,
            array_agg((key, start_count, NULL, NULL, NULL, NULL)::sendoff.partition_quota)
                FILTER (WHERE round = share AND round_count + share < start_count) AS quotas
        INTO pass FROM (
            SELECT key, start_count, job.* FROM unnest(quotas) WITH ORDINALITY AS quota, LATERAL (
                SELECT locked.*, row_number() OVER (ROWS UNBOUNDED PRECEDING) AS round FROM (
                    SELECT ctid AS row_id, octet_length(payload) AS size FROM sendoff.jobs
                    WHERE state = 'ready' AND queue = request.queue
                        AND is_isolated = request.isolated AND partition_key = quota.key
                        AND worker_id IS NULL AND task = ANY (request.tasks)
                        AND (app IS NULL OR app = request.app)
                    ORDER BY sort_priority, due_at, id
                    OFFSET round_count LIMIT least(share, quota.start_count - round_count)
                    FOR UPDATE SKIP LOCKED) AS locked) AS job
            ORDER BY round, ordinality) AS sorted;
        row_ids := row_ids || pass.row_ids;
        payload_bytes := payload_bytes + coalesce(pass.payload_bytes, 0);
        has_reached_quota := has_reached_quota OR pass.has_reached_quota IS TRUE;
        quotas := pass.quotas;
        round_count := round_count + share;
    END LOOP;
END $$;

-- Claims up to request."limit" jobs round-robin by partition, within each partition's limits.
-- `retry_delay` is the seconds after which another claim may find a job that this one could not.
CREATE OR REPLACE FUNCTION sendoff.claim_partitioned_jobs(
    claimant_id bigint, request sendoff.claim_request, config sendoff.queues, max_bytes integer,
    OUT jobs_json text, OUT job_count integer, OUT total_wait float8, OUT has_more boolean,
    OUT retry_delay float8, OUT next_cursor text
) LANGUAGE plpgsql AS $$
DECLARE
    has_overrides boolean := EXISTS (
        SELECT FROM sendoff.partition_overrides WHERE queue = request.queue);
    now timestamptz;
    eligible record;
    selected record;
    row_ids tid[];
    claimed_ids bigint[];
    claimed_keys text[];
BEGIN
    job_count := 0; has_more := true;
    IF request."limit" = 0 THEN
        RETURN;
    ELSIF has_overrides OR num_nonnulls(config.partition_concurrency, config.partition_rate) > 0 THEN
        -- The lock is held until the commit, so the next holder counts this claim's jobs.
        IF NOT pg_try_advisory_xact_lock(sendoff.get_lock_key('claim', request.queue)) THEN
            retry_delay := request.scan_resume_delay;
            RETURN;
        END IF;
    END IF;
    now := sendoff.now();
    eligible := sendoff.find_eligible_partitions(
        request, config, has_overrides, sendoff.to_epoch(now));
    selected := sendoff.select_partitioned_jobs(request, eligible.quotas, eligible.row_ids);
    row_ids := selected.row_ids[:request."limit"];
    IF selected.payload_bytes > max_bytes THEN
        row_ids := ARRAY(
            SELECT row_id FROM (
                SELECT row_id, ordinality, sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS byte_count
                FROM unnest(row_ids) WITH ORDINALITY AS row_id, LATERAL (
                    SELECT octet_length(payload) AS size FROM sendoff.jobs WHERE ctid = row_id
                    OFFSET 0) AS job) AS job
            WHERE byte_count <= max_bytes OR ordinality = 1);
    END IF;
    -- Reading the jobs in order is faster than sorting the result of the UPDATE.
    SELECT count(*), array_agg(id), array_agg(partition_key), string_agg(job_json, ','),
        date_part('epoch', sum(now - due_at))
    INTO job_count, claimed_ids, claimed_keys, jobs_json, total_wait
    FROM unnest(row_ids) AS row_id, LATERAL (
        SELECT id, due_at, partition_key, sendoff.encode_claimed_job(jobs, now) AS job_json
        FROM sendoff.jobs WHERE ctid = row_id OFFSET 0) AS job;
    IF job_count > 0 THEN
        UPDATE sendoff.jobs SET worker_id = claimant_id, claim_token = request.claim_token
        WHERE ctid = ANY (row_ids);
        PERFORM sendoff.record_claim(claimant_id, request, claimed_ids);
        IF has_overrides OR config.partition_rate IS NOT NULL THEN
            PERFORM sendoff.consume_partition_tokens(
                request.queue, eligible.quotas, claimed_keys, sendoff.to_epoch(now));
        END IF;
    END IF;
    has_more := eligible.has_throttled OR selected.has_reached_quota
        OR cardinality(eligible.quotas) >= request.max_partitions IS TRUE
        OR job_count = request."limit" OR job_count < cardinality(selected.row_ids);
    retry_delay := least(eligible.retry_delay,
        CASE WHEN eligible.resume_cursor IS NOT NULL THEN request.scan_resume_delay END);
    next_cursor := coalesce(
        CASE WHEN job_count >= cardinality(eligible.quotas) THEN eligible.resume_cursor END,
        claimed_keys[job_count] || chr(1), eligible.resume_cursor);
END $$;

-- Removes a token from its partition's bucket for each element of `claimed_keys`.
CREATE OR REPLACE FUNCTION sendoff.consume_partition_tokens(
    queue_name text, quotas sendoff.partition_quota[], claimed_keys text[], now float8
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    job_counts jsonb := (
        SELECT jsonb_object_agg(key, job_count)
        FROM (SELECT key, count(*) AS job_count FROM unnest(claimed_keys) AS key GROUP BY key) AS counts);
BEGIN
    INSERT INTO sendoff.partition_buckets
    SELECT queue_name, key, remaining, now, now + (burst - remaining) / refill
    FROM unnest(quotas), LATERAL (SELECT tokens - (job_counts -> key)::integer) AS bucket(remaining)
    WHERE remaining IS NOT NULL
    ON CONFLICT (queue, partition_key) DO UPDATE
    SET tokens = excluded.tokens, updated_at = excluded.updated_at, full_at = excluded.full_at;
END $$;

-- Deletes up to `batch_size` buckets that are full again. Returns whether more may remain.
CREATE OR REPLACE FUNCTION sendoff.prune_full_buckets(batch_size integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    now float8 := sendoff.to_epoch(sendoff.now());
    deleted_count integer;
BEGIN
    DELETE FROM sendoff.partition_buckets WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM sendoff.partition_buckets WHERE full_at <= now
        LIMIT batch_size FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted_count = ROW_COUNT;
    RETURN deleted_count = batch_size;
END $$;
