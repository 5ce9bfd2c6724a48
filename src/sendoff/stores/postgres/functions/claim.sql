-- The workers' round trip. A claim sets worker_id and claim_token, which no index covers, so it is
-- a heap-only update. The claims table finds a worker's jobs instead.

-- Returns `job` as a JSON ClaimedJob, without the trailing fields that have their default values.
-- A large payload is left to embed_large_payloads.
CREATE OR REPLACE FUNCTION sendoff.encode_claimed_job(job sendoff.jobs, now timestamptz)
RETURNS text LANGUAGE sql STABLE AS $$
    -- Casts to text are faster than the type lookups of concat and json_build_array.
    SELECT '[' || job.id::text || ',' || to_json(job.task)::text || ',' || CASE
        WHEN octet_length(job.payload) > 1000 THEN E'\x1e' || job.id::text || E'\x1e'
        ELSE to_json(job.payload)::text
    END || ',' || CASE
        WHEN job.attempts > 0 OR job.crashes > 0 OR job.timed_out
            OR job.due_at <> job.created_at OR job.sort_priority <> 0 OR job.debounce_key IS NOT NULL
            OR num_nonnulls(job.headers, job.expires_at, job.context, job.undecodable_since) > 0
        THEN substr(json_build_array(
            (sendoff.to_epoch(job.created_at) * 1e6)::bigint,
            job.attempts, job.crashes, job.timed_out::integer, job.order_key, job.headers,
            sendoff.to_epoch(job.expires_at) - sendoff.to_epoch(now), job.context,
            sendoff.to_epoch(now) - sendoff.to_epoch(job.undecodable_since),
            nullif(job.partition_key, ''), json_build_array(
                date_part('epoch', job.due_at - job.created_at), -job.sort_priority, job.debounce_key,
                sendoff.get_last_failure(job.failures)))::text, 2)
        ELSE (sendoff.to_epoch(job.created_at) * 1e6)::bigint::text
            || coalesce(CASE WHEN job.partition_key = '' THEN ',0,0,0,' || to_json(job.order_key)::text
                ELSE concat(',0,0,0,', coalesce(to_json(job.order_key), 'null'),
                    ',null,null,null,null,', to_json(job.partition_key)) END || ']', ']') END
$$;

-- Replaces each job id that is between two separators with that job's payload, which is then neither
-- escaped nor copied through the steps of a claim. large_payloads.py reads the result.
CREATE OR REPLACE FUNCTION sendoff.embed_large_payloads(response text) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    IF strpos(response, E'\x1e') = 0 THEN
        RETURN response;
    END IF;
    RETURN string_agg(CASE WHEN position % 2 = 1 THEN part
        ELSE (SELECT payload FROM sendoff.jobs WHERE id = part::bigint) END, E'\x1e')
    FROM unnest(string_to_array(response, E'\x1e')) WITH ORDINALITY AS parts (part, position);
END $$;

-- Returns whether `request` can claim `job`, which has no partition key, and whether it is after
-- `start` and has a higher priority than `stop`.
CREATE OR REPLACE FUNCTION sendoff.is_claimable_between(
    job sendoff.jobs, request sendoff.claim_request, start sendoff.claim_cursor,
    stop sendoff.claim_cursor
) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT job.state = 'ready' AND job.queue = request.queue AND job.is_isolated = request.isolated
        AND job.partition_key = ''
        AND (job.sort_priority, job.due_at, job.id) > (start.sort_priority, start.due_at, start.id)
        AND job.sort_priority < stop.sort_priority
        AND job.worker_id IS NULL AND job.task = ANY (request.tasks)
        AND (job.app IS NULL OR job.app = request.app)
$$;

-- Returns the position of the first job that select_ready_jobs would find, or NULL. It takes no
-- lock, which would make a concurrent claim skip that job.
CREATE OR REPLACE FUNCTION sendoff.find_first_ready(request sendoff.claim_request)
RETURNS sendoff.claim_cursor LANGUAGE plpgsql AS $$
DECLARE
    start sendoff.claim_cursor := (-2147483648, '-infinity', 0);
    stop sendoff.claim_cursor;
    first_ready sendoff.claim_cursor;
BEGIN
    FOREACH stop IN ARRAY request.cursors || (2147483647, 'infinity', 0)::sendoff.claim_cursor LOOP
        SELECT sort_priority, due_at, id INTO first_ready FROM sendoff.jobs
        WHERE sendoff.is_claimable_between(jobs, request, start, stop)
        ORDER BY sort_priority, due_at, id LIMIT 1;
        EXIT WHEN FOUND;
        start := stop;
    END LOOP;
    RETURN first_ready;
END $$;

-- Locks the first `max_count` unclaimed ready jobs that have no partition key. Within each priority
-- it starts at the request's cursor, which skips running jobs and the dead index entries that an old
-- snapshot retains.
CREATE OR REPLACE FUNCTION sendoff.select_ready_jobs(
    request sendoff.claim_request, max_count integer,
    OUT row_ids tid[], OUT payload_bytes bigint, OUT cursors sendoff.claim_cursor[]
) LANGUAGE plpgsql AS $$
DECLARE
    start sendoff.claim_cursor := (-2147483648, '-infinity', 0);
    stop sendoff.claim_cursor;
    range_row_ids tid[];
    range_bytes bigint;
BEGIN
    row_ids := '{}'; payload_bytes := 0; cursors := '{}';
    FOREACH stop IN ARRAY request.cursors || (2147483647, 'infinity', 0)::sendoff.claim_cursor LOOP
        SELECT array_agg(ctid), sum(size) INTO range_row_ids, range_bytes FROM (
            SELECT ctid, octet_length(payload) AS size FROM sendoff.jobs
            WHERE sendoff.is_claimable_between(jobs, request, start, stop)
            ORDER BY sort_priority, due_at, id LIMIT max_count - cardinality(row_ids)
            FOR UPDATE SKIP LOCKED) AS job;
        IF range_row_ids IS NOT NULL THEN
            row_ids := row_ids || range_row_ids;
            payload_bytes := payload_bytes + range_bytes;
            cursors := cursors || (
                SELECT (sort_priority, due_at, id)::sendoff.claim_cursor FROM sendoff.jobs
                WHERE ctid = row_ids[cardinality(row_ids)]);
            EXIT WHEN cardinality(row_ids) = max_count;
        END IF;
        start := stop;
    END LOOP;
END $$;

-- Adds `claimed_ids` to the request's claim.
CREATE OR REPLACE FUNCTION sendoff.record_claim(
    claimant_id bigint, request sendoff.claim_request, claimed_ids bigint[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sendoff.claims VALUES (claimant_id, request.claim_token, request.queue, claimed_ids)
    ON CONFLICT (worker_id, claim_token) DO UPDATE SET job_ids = claims.job_ids || excluded.job_ids;
END $$;

-- Returns the position of the last job in each of the 8 highest priorities that `request` cannot
-- claim because of its task or App. After a slow scan, these cursors skip a backlog of such jobs.
CREATE OR REPLACE FUNCTION sendoff.find_foreign_cursors(request sendoff.claim_request)
RETURNS sendoff.claim_cursor[] LANGUAGE plpgsql AS $$
DECLARE
    cursors sendoff.claim_cursor[] := '{}';
    priority integer := -2147483648;
BEGIN
    FOR iteration IN 1 .. 8 LOOP
        SELECT sort_priority INTO priority FROM sendoff.jobs
        WHERE state = 'ready' AND queue = request.queue AND is_isolated = request.isolated
            AND partition_key = '' AND sort_priority > priority
            AND (task <> ALL (request.tasks) OR app <> coalesce(request.app, ''))
        ORDER BY sort_priority LIMIT 1;
        EXIT WHEN NOT FOUND;
        cursors := cursors || ARRAY(
            SELECT (sort_priority, due_at, id)::sendoff.claim_cursor FROM sendoff.jobs
            WHERE state = 'ready' AND queue = request.queue AND is_isolated = request.isolated
                AND partition_key = '' AND sort_priority = priority
                AND (task <> ALL (request.tasks) OR app <> coalesce(request.app, ''))
            ORDER BY due_at DESC, id DESC LIMIT 1);
    END LOOP;
    RETURN cursors;
END $$;

-- Assigns the locked `row_ids` to the worker. `jobs_json` lists them in order, without brackets.
CREATE OR REPLACE FUNCTION sendoff.assign_jobs(
    claimant_id bigint, request sendoff.claim_request, row_ids tid[], now timestamptz,
    OUT jobs_json text, OUT total_wait float8
) LANGUAGE plpgsql AS $$
DECLARE
    claimed_ids bigint[];
BEGIN
    WITH claimed AS (
        UPDATE sendoff.jobs SET worker_id = claimant_id, claim_token = request.claim_token
        WHERE ctid = ANY (row_ids)
        RETURNING sort_priority, due_at, id, sendoff.encode_claimed_job(jobs, now) AS job_json
    )
    SELECT array_agg(id), string_agg(job_json, ','), date_part('epoch', sum(now - due_at))
    INTO claimed_ids, jobs_json, total_wait
    FROM (SELECT id, due_at, job_json FROM claimed ORDER BY sort_priority, due_at, id) AS sorted;
    PERFORM sendoff.record_claim(claimant_id, request, claimed_ids);
END $$;

CREATE OR REPLACE FUNCTION sendoff.count_running_jobs(queue_name text) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN count(*) FROM sendoff.claims AS claim, sendoff.jobs AS job
    WHERE claim.queue = queue_name AND job.id = ANY (claim.job_ids)
        AND job.worker_id = claim.worker_id AND job.claim_token = claim.claim_token;
END $$;

-- Reads a queue's settings, its earliest scheduled job, its pending keys and its use of partitions in
-- one statement.
CREATE OR REPLACE FUNCTION sendoff.get_queue_state(
    queue_name text, isolated boolean DEFAULT false,
    OUT config sendoff.queues, OUT next_due_at timestamptz, OUT has_pending_keys boolean,
    OUT has_partitioned_jobs boolean, OUT has_rate_override boolean
) LANGUAGE plpgsql AS $$
DECLARE
    result record;
BEGIN
    SELECT
        (SELECT queues FROM sendoff.queues WHERE name = queue_name) AS config,
        (SELECT due_at FROM sendoff.jobs WHERE state = 'scheduled' AND queue = queue_name
         ORDER BY due_at LIMIT 1) AS next_due_at,
        EXISTS (SELECT FROM sendoff.pending_keys WHERE queue = queue_name) AS has_pending_keys,
        EXISTS (
            SELECT FROM sendoff.jobs WHERE state = 'ready' AND queue = queue_name
                AND is_isolated = isolated AND partition_key > '') AS has_partitioned_jobs,
        EXISTS (
            SELECT FROM sendoff.partition_overrides
            WHERE queue = queue_name AND settings ->> 'rate' IS NOT NULL) AS has_rate_override
    INTO result;
    config := result.config;
    next_due_at := result.next_due_at;
    has_pending_keys := result.has_pending_keys;
    has_partitioned_jobs := result.has_partitioned_jobs;
    has_rate_override := result.has_rate_override;
END $$;

-- Moves up to 2,500 scheduled jobs that are due to the ready or the waiting state.
CREATE OR REPLACE FUNCTION sendoff.promote_due_jobs(queue_name text, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH promoted AS (
        UPDATE sendoff.jobs SET state = sendoff.get_due_state(sequence_key, is_head)
        WHERE id = ANY (ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE state = 'scheduled' AND queue = queue_name AND due_at <= now
            ORDER BY due_at, id LIMIT 2500 FOR UPDATE SKIP LOCKED))
        RETURNING state, sequence_key
    )
    INSERT INTO sendoff.pending_keys
    SELECT DISTINCT queue_name, sequence_key FROM promoted WHERE state = 'waiting';
END $$;

-- Moves the 2,500 due jobs of the highest priorities to the ready state, so that they do not wait
-- for a burst to be promoted in due order. A job that could overtake its key's others is excluded.
CREATE OR REPLACE FUNCTION sendoff.promote_by_priority(queue_name text, now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    priority integer := -2147483648;
    job_ids bigint[] := '{}';
BEGIN
    WHILE cardinality(job_ids) < 2500 LOOP
        SELECT sort_priority INTO priority FROM sendoff.jobs
        WHERE state = 'scheduled' AND (sequence_key IS NULL OR is_head) AND queue = queue_name
            AND sort_priority > priority
        ORDER BY sort_priority LIMIT 1;
        EXIT WHEN NOT FOUND;
        job_ids := job_ids || ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE state = 'scheduled' AND (sequence_key IS NULL OR is_head) AND queue = queue_name
                AND sort_priority = priority AND due_at <= now
            ORDER BY due_at, id LIMIT 2500 - cardinality(job_ids)
            FOR UPDATE SKIP LOCKED);
    END LOOP;
    UPDATE sendoff.jobs SET state = 'ready' WHERE id = ANY (job_ids);
END $$;

-- Returns how many of `requested_count` jobs the queue's rate and global concurrency allow to
-- start, and the tokens in its bucket.
CREATE OR REPLACE FUNCTION sendoff.compute_quota(
    config sendoff.queues, requested_count integer, now timestamptz,
    OUT start_count integer, OUT tokens float8
) LANGUAGE plpgsql AS $$
DECLARE
    elapsed float8 := sendoff.to_epoch(now) - sendoff.to_epoch(config.tokens_updated_at);
BEGIN
    tokens := sendoff.refill_tokens(config.tokens, elapsed, config.refill, config.burst);
    start_count := greatest(0, least(requested_count, floor(tokens)));
    IF config.global_concurrency IS NOT NULL THEN
        start_count := greatest(0, least(
            start_count, config.global_concurrency - sendoff.count_running_jobs(config.name)));
    END IF;
END $$;

-- Serves one ClaimRequest, and returns a JSON ClaimResult with up to `max_bytes` of payloads.
-- It never waits for another worker, so concurrent calls of ack_and_claim cannot deadlock.
CREATE OR REPLACE FUNCTION sendoff.claim_jobs(
    claimant_id bigint, request sendoff.claim_request, max_bytes integer
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    queue_state record := sendoff.get_queue_state(request.queue, request.isolated);
    config sendoff.queues := queue_state.config;
    is_limited boolean := num_nonnulls(config.rate, config.global_concurrency) > 0;
    has_claim_lock boolean;
    has_more boolean := false;
    has_new_heads boolean := false;
    is_scan_needed boolean := true;
    available_tokens float8;
    scan_duration float8 := 0;
    assigned_count integer := 0;
    retry_delay float8;
    partition_cursor text;
    first_ready sendoff.claim_cursor;
    partitioned record;
    selected record;
    promoted record;
    quota record;
    assigned record;
    jobs_json text;
    total_wait float8;
    cursors sendoff.claim_cursor[] := '{}';
BEGIN
    IF config.paused THEN
        RETURN '{}';
    ELSIF request.skips_ready_jobs THEN
        request."limit" := 0;
    END IF;
    IF queue_state.next_due_at <= now THEN
        PERFORM sendoff.promote_due_jobs(request.queue, now);
        queue_state := sendoff.get_queue_state(request.queue, request.isolated);
        IF queue_state.next_due_at <= now THEN
            PERFORM sendoff.promote_by_priority(request.queue, now);
            queue_state := sendoff.get_queue_state(request.queue, request.isolated);
        END IF;
    END IF;
    IF is_limited OR queue_state.has_pending_keys THEN
        has_claim_lock := pg_try_advisory_xact_lock(sendoff.get_lock_key('claim', request.queue));
        IF has_claim_lock AND queue_state.has_pending_keys THEN
            scan_duration := sendoff.to_epoch(clock_timestamp());
            first_ready := sendoff.find_first_ready(request);
            scan_duration := sendoff.to_epoch(clock_timestamp()) - scan_duration;
            promoted := sendoff.promote_key_heads(claimant_id, request, CASE
                WHEN is_limited OR request.isolated OR queue_state.has_partitioned_jobs THEN 0
                ELSE request."limit" END, max_bytes, first_ready, now);
            has_new_heads := promoted.has_unclaimed IS TRUE;
            IF promoted.jobs_json IS NOT NULL THEN
                jobs_json := promoted.jobs_json;
                max_bytes := max_bytes - octet_length(jobs_json);
                request."limit" := request."limit" - cardinality(promoted.claimed_ids);
                is_scan_needed := first_ready.id IS NOT NULL AND max_bytes > 0;
                has_more := NOT is_scan_needed AND (has_new_heads OR first_ready.id IS NOT NULL);
            END IF;
        END IF;
        IF has_claim_lock THEN
            queue_state := sendoff.get_queue_state(request.queue, request.isolated);
            config := queue_state.config;
        END IF;
        has_more := has_more OR queue_state.has_pending_keys OR NOT has_claim_lock;
    END IF;
    IF is_limited THEN
        quota := sendoff.compute_quota(config, request."limit" * has_claim_lock::integer, now);
        request."limit" := quota.start_count;
        available_tokens := quota.tokens;
    END IF;

    IF queue_state.has_partitioned_jobs THEN
        partitioned := sendoff.claim_partitioned_jobs(claimant_id, request, config, max_bytes);
        jobs_json := concat_ws(',', jobs_json, partitioned.jobs_json);
        assigned_count := partitioned.job_count;
        total_wait := partitioned.total_wait;
        has_more := has_more OR partitioned.has_more;
        retry_delay := partitioned.retry_delay;
        partition_cursor := partitioned.next_cursor;
    ELSIF is_scan_needed AND request."limit" = 0 THEN
        scan_duration := sendoff.to_epoch(clock_timestamp());
        has_more := has_more OR (sendoff.find_first_ready(request)).id IS NOT NULL;
        scan_duration := sendoff.to_epoch(clock_timestamp()) - scan_duration;
    ELSIF is_scan_needed THEN
        scan_duration := sendoff.to_epoch(clock_timestamp());
        selected := sendoff.select_ready_jobs(request, request."limit");
        scan_duration := sendoff.to_epoch(clock_timestamp()) - scan_duration;
        has_more := has_more OR cardinality(selected.row_ids) >= request."limit";
        WHILE selected.payload_bytes > max_bytes AND request."limit" > 1 LOOP
            request."limit" := greatest(1, cardinality(selected.row_ids) / 2);
            selected := sendoff.select_ready_jobs(request, request."limit");
            has_more := true;
        END LOOP;
        IF selected.row_ids <> '{}' THEN
            assigned := sendoff.assign_jobs(claimant_id, request, selected.row_ids, now);
            jobs_json := concat_ws(',', jobs_json, assigned.jobs_json);
            total_wait := assigned.total_wait;
            cursors := selected.cursors;
            assigned_count := cardinality(selected.row_ids);
        END IF;
        IF scan_duration > 0.002 AND NOT has_more THEN
            cursors := cursors || sendoff.find_foreign_cursors(request);
        END IF;
    END IF;
    IF config.rate IS NOT NULL AND assigned_count > 0 THEN
        available_tokens := available_tokens - assigned_count;
        UPDATE sendoff.queues SET tokens = available_tokens, tokens_updated_at = now
        WHERE name = request.queue;
    END IF;
    -- A prefetched job would start later than the time for which it took its partition's token.
    is_limited := is_limited OR config.partition_rate IS NOT NULL OR queue_state.has_rate_override;
    RETURN concat(
        '{"jobs":[', jobs_json,
        '],"has_more":', (has_more OR queue_state.next_due_at <= now IS TRUE)::text,
        ',"is_limited":', is_limited::text, ',"scan_duration":', scan_duration,
        ',"has_new_heads":', has_new_heads::text, ',"total_wait":' || total_wait,
        ',"rate_delay":' || CASE WHEN has_more AND available_tokens < 1
                                 THEN (1 - available_tokens) / config.refill END,
        ',"cursors":', to_json(cursors), ',"partition_cursor":' || to_json(partition_cursor)::text,
        ',"due_in":' || least(
            retry_delay, sendoff.to_epoch(queue_state.next_due_at) - sendoff.to_epoch(now)), '}');
END $$;

-- Checks for both kinds of events in one statement, since every round trip runs it.
CREATE OR REPLACE FUNCTION sendoff.has_unprocessed_events() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM sendoff.debounce_events WHERE ordinal > 0)
        OR EXISTS (SELECT FROM sendoff.workflow_events WHERE workflow_id IS NOT NULL);
END $$;

-- Records a worker's acknowledgements and then serves its claim requests.
-- `history_lines` has the records of each batch that has a history, which JSON would slow.
CREATE OR REPLACE FUNCTION sendoff.ack_and_claim(request json, history_lines text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    history_count integer := 0;
    parameters record;
    batch sendoff.ack_batch;
    claim_request sendoff.claim_request;
    acknowledged record;
    freed_keys sendoff.freed_keys[] := '{}';
    freed sendoff.freed_keys;
    stored_ids bigint[] := '{}';
    locked_ids bigint[] := '{}';
    claim_results text[] := '{}';
    has_debounce_wakeups boolean := false;
BEGIN
    SELECT * INTO parameters FROM json_to_record(request) AS (
        worker_id bigint, ack_batches sendoff.ack_batch[], claim_requests sendoff.claim_request[],
        held_tokens bigint[], max_failure_count integer, max_claim_bytes integer);
    IF sendoff.has_pending_group_keys() THEN
        PERFORM sendoff.forward_pending_group_keys();
    END IF;
    FOREACH batch IN ARRAY parameters.ack_batches LOOP
        IF (batch.history).record_count > 0 THEN
            history_count := history_count + 1;
            batch.history.records := split_part(history_lines, E'\n', history_count);
        END IF;
        acknowledged := sendoff.ack_jobs(parameters.worker_id, batch, parameters.max_failure_count);
        stored_ids := stored_ids || acknowledged.stored_ids;
        locked_ids := locked_ids || acknowledged.locked_ids;
        IF (acknowledged.freed).queue IS NOT NULL THEN
            freed_keys := freed_keys || acknowledged.freed;
        END IF;
    END LOOP;
    IF parameters.held_tokens IS NOT NULL THEN
        PERFORM sendoff.release_claims(parameters.worker_id, parameters.held_tokens, false, '{}', 0);
    END IF;
    IF sendoff.has_unprocessed_events() THEN
        SELECT has_more OR has_scheduled INTO has_debounce_wakeups
        FROM sendoff.merge_debounce_batch(request);
        has_debounce_wakeups := sendoff.process_workflow_events() OR has_debounce_wakeups;
    END IF;
    FOREACH claim_request IN ARRAY parameters.claim_requests LOOP
        freed := sendoff.merge_freed_keys(freed_keys, claim_request);
        claim_results := claim_results || CASE WHEN freed.queue IS NULL
            THEN sendoff.claim_jobs(parameters.worker_id, claim_request, parameters.max_claim_bytes)
            ELSE sendoff.claim_successors(
                parameters.worker_id, claim_request, freed, parameters.max_claim_bytes) END;
    END LOOP;
    RETURN sendoff.embed_large_payloads(concat(
        '{"claim_results":[', array_to_string(claim_results, ','),
        '],"now":', sendoff.to_epoch(sendoff.now()),
        ',"stored_ids":', to_json(stored_ids), ',"locked_ids":', to_json(locked_ids),
        ',"has_debounce_wakeups":', has_debounce_wakeups::text, ',"has_pending_group_keys":',
        (cardinality(parameters.ack_batches) > 0 AND sendoff.has_pending_group_keys())::text, '}'));
END $$;
