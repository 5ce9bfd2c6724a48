-- Key leases. When a worker acknowledges a key's job and claims in the same round trip, it can claim
-- that job's successor without making it a head. The successor keeps the state 'waiting', so the
-- claim is a heap-only update, and a row in key_leases holds the key instead.
--
-- At every commit, a key has a row in key_leases exactly if one of its waiting jobs is claimed. That
-- job is *leased*. A leased job is either deleted, or converted to a head before any other change.

CREATE OR REPLACE FUNCTION sendoff.holds_key(job sendoff.jobs) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT job.is_head OR job.state = 'waiting' AND job.worker_id IS NOT NULL
$$;

-- Returns whether `job`, if it is next in its key, can be leased. `first_ready` is the position of
-- the first job that the request could claim otherwise, or NULL.
CREATE OR REPLACE FUNCTION sendoff.can_lease_job(
    job sendoff.jobs, request sendoff.claim_request, first_ready sendoff.claim_cursor
) RETURNS boolean LANGUAGE sql STABLE AS $$
    -- coalesce keeps the planner from scanning the index of all waiting jobs.
    SELECT coalesce(job.state = 'waiting', false)
        AND job.order_group IS NULL AND job.partition_key = '' AND job.debounce_key IS NULL
        -- A job with failures may have been dead, and requeued at the end of its key.
        AND job.failures IS NULL
        AND job.task = ANY (request.tasks) AND (job.app IS NULL OR job.app = request.app)
        AND (first_ready.id IS NULL OR (job.sort_priority, job.due_at, job.id)
            < (first_ready.sort_priority, first_ready.due_at, first_ready.id))
$$;

-- Makes heads of the leased jobs among `job_ids` that the claim holds, and deletes their leases.
CREATE OR REPLACE FUNCTION sendoff.convert_leased_jobs(
    queue_name text, job_ids bigint[], claimant_id bigint, token bigint
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM sendoff.key_leases WHERE queue = queue_name) THEN
        WITH converted AS (
            UPDATE sendoff.jobs SET state = 'ready', is_head = true
            WHERE id = ANY (job_ids) AND state::text = 'waiting'
                AND worker_id = claimant_id AND claim_token = token
            RETURNING sequence_key
        )
        DELETE FROM sendoff.key_leases
        WHERE queue = queue_name AND sequence_key = ANY (ARRAY(SELECT sequence_key FROM converted));
    END IF;
END $$;

-- Makes keys whose jobs were deleted pending, and deletes the leases of `leased_keys`.
CREATE OR REPLACE FUNCTION sendoff.release_keys(queue_name text, head_keys text[], leased_keys text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF leased_keys <> '{}' THEN
        DELETE FROM sendoff.key_leases WHERE queue = queue_name AND sequence_key = ANY (leased_keys);
    END IF;
    PERFORM sendoff.add_pending_keys(queue_name, head_keys || leased_keys);
END $$;

-- Leases the keys among `head_keys` whose first waiting job can be leased, and returns them. The
-- other keys become pending, unless they have no waiting job and the 'claim' lock is free: under
-- that lock, no other worker can consume the pending key of a job that this snapshot does not see.
CREATE OR REPLACE FUNCTION sendoff.acquire_key_leases(
    request sendoff.claim_request, head_keys text[], first_ready sendoff.claim_cursor,
    OUT leased_keys text[], OUT has_pending_keys boolean
) LANGUAGE plpgsql AS $$
DECLARE
    has_claim_lock boolean := pg_try_advisory_xact_lock(sendoff.get_lock_key('claim', request.queue));
    pending_keys text[];
BEGIN
    WITH freed AS MATERIALIZED (
        SELECT key, (
            SELECT sendoff.can_lease_job(jobs, request, first_ready) IS TRUE FROM sendoff.jobs
            WHERE state = 'waiting' AND queue = request.queue AND sequence_key = key
            ORDER BY due_at, id LIMIT 1) AS can_lease
        FROM unnest(head_keys) AS key
    ), pending AS (
        SELECT key FROM freed
        WHERE coalesce(NOT can_lease, NOT has_claim_lock OR EXISTS (
            -- The queue may have just become ordered, and its merged key waits for this one.
            SELECT FROM sendoff.queues WHERE name = request.queue AND ordered))
    ), leased AS (
        INSERT INTO sendoff.key_leases SELECT request.queue, key FROM freed WHERE can_lease
        RETURNING sequence_key
    )
    SELECT array_agg(sequence_key), ARRAY(SELECT key FROM pending)
    INTO leased_keys, pending_keys FROM leased;
    has_pending_keys := pending_keys <> '{}';
    IF has_pending_keys THEN
        PERFORM sendoff.add_pending_keys(request.queue, pending_keys);
    END IF;
END $$;

-- Reads the ids of the first waiting jobs of each key, as JSON arrays. A worker may
-- follow such a run later: a job that this snapshot does not see has no promised order with it.
CREATE OR REPLACE FUNCTION sendoff.read_key_runs(
    queue_name text, keys text[], is_ordered boolean, OUT first_ids bigint[], OUT runs_json json
) LANGUAGE plpgsql AS $$
DECLARE
    max_run_length integer := greatest(32, 512 / cardinality(keys));
BEGIN
    WITH runs AS MATERIALIZED (
        SELECT ARRAY(
            SELECT id FROM sendoff.jobs
            WHERE state = 'waiting' AND queue = queue_name AND sequence_key = key
                -- A scheduled job precedes the waiting jobs of its key that have later due times.
                AND due_at < (
                    SELECT coalesce(min(due_at), 'infinity') FROM sendoff.jobs
                    WHERE state = 'scheduled' AND queue = queue_name)
            ORDER BY due_at, id LIMIT max_run_length) AS job_ids
        FROM unnest(keys) AS key
        WHERE NOT (SELECT sendoff.has_outdated_sequence_keys(queue_name, is_ordered))
    )
    SELECT array_agg(job_ids[1]), json_agg(job_ids) INTO first_ids, runs_json
    FROM runs WHERE job_ids <> '{}';
END $$;

-- Claims those of `successor_ids` that can be leased and that belong to one of `leased_keys`.
CREATE OR REPLACE FUNCTION sendoff.assign_successors(
    claimant_id bigint, request sendoff.claim_request, successor_ids bigint[], leased_keys text[],
    first_ready sendoff.claim_cursor, max_job_bytes integer, now timestamptz,
    OUT claimed_ids bigint[], OUT remaining_keys text[], OUT jobs_json text
) LANGUAGE plpgsql AS $$
DECLARE
    claimed_keys text[];
BEGIN
    WITH claimed AS (
        UPDATE sendoff.jobs SET worker_id = claimant_id, claim_token = request.claim_token
        WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.jobs
            WHERE id = ANY (successor_ids) AND sendoff.can_lease_job(jobs, request, first_ready)
                AND octet_length(payload) <= max_job_bytes
                AND (sequence_key IN (SELECT unnest(leased_keys))) IS TRUE
            LIMIT request."limit" FOR UPDATE SKIP LOCKED))
        RETURNING sort_priority, due_at, id, sequence_key,
            sendoff.encode_claimed_job(jobs, now) AS job_json
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(sequence_key), string_agg(job_json, ',')
    INTO claimed_ids, claimed_keys, jobs_json
    FROM (SELECT * FROM claimed ORDER BY sort_priority, due_at, id) AS sorted;
    IF cardinality(claimed_ids) < cardinality(leased_keys) THEN
        remaining_keys := ARRAY(SELECT unnest(leased_keys) EXCEPT SELECT unnest(claimed_keys));
    END IF;
END $$;

-- Claims the next job of each of `leased_keys` if it can be leased, and releases the other keys.
-- A key's run is read again if `successor_ids` has no job of it that can be leased.
CREATE OR REPLACE FUNCTION sendoff.advance_key_leases(
    claimant_id bigint, request sendoff.claim_request, leased_keys text[], successor_ids bigint[],
    first_ready sendoff.claim_cursor, max_bytes integer, now timestamptz,
    OUT claimed_ids bigint[], OUT jobs_json text, OUT runs_json json, OUT has_released_keys boolean
) LANGUAGE plpgsql AS $$
DECLARE
    max_job_bytes integer := max_bytes / greatest(1, least(request."limit", cardinality(leased_keys)));
    runs record;
    assigned record;
BEGIN
    IF successor_ids <> '{}' THEN
        assigned := sendoff.assign_successors(
            claimant_id, request, successor_ids, leased_keys, first_ready, max_job_bytes, now);
        claimed_ids := assigned.claimed_ids;
        jobs_json := assigned.jobs_json;
        leased_keys := assigned.remaining_keys;
        request."limit" := request."limit" - cardinality(claimed_ids);
    END IF;
    IF leased_keys IS NOT NULL AND request."limit" > 0 THEN
        runs := sendoff.read_key_runs(request.queue, leased_keys, leased_keys[1] = '');
        runs_json := runs.runs_json;
        assigned := sendoff.assign_successors(
            claimant_id, request, runs.first_ids, leased_keys, first_ready, max_job_bytes, now);
        claimed_ids := claimed_ids || assigned.claimed_ids;
        jobs_json := nullif(concat_ws(',', jobs_json, assigned.jobs_json), '');
        leased_keys := assigned.remaining_keys;
    END IF;
    has_released_keys := leased_keys IS NOT NULL;
    IF has_released_keys THEN
        PERFORM sendoff.release_keys(request.queue, NULL, leased_keys);
    END IF;
    IF jobs_json IS NOT NULL THEN
        PERFORM sendoff.record_claim(claimant_id, request, claimed_ids);
    END IF;
END $$;

-- Returns whether `keys` can be leased in a queue with this `config`. A limit is applied only to
-- ready jobs. After `ordered` has changed, the former keys must be released.
CREATE OR REPLACE FUNCTION sendoff.can_lease_keys(config sendoff.queues, keys text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN config.paused IS NOT TRUE
        AND num_nonnulls(config.rate, config.global_concurrency, config.partition_rate) = 0
        -- The lock excludes split_ordered_queue.
        AND CASE WHEN config.ordered
            THEN keys = ARRAY['']
                AND pg_try_advisory_xact_lock(sendoff.get_lock_key('claim', config.name))
            ELSE '' <> ALL (keys) END;
END $$;

-- Serves a ClaimRequest after the same transaction has deleted the jobs that held `freed`'s keys.
-- It claims the successors that precede every ready job, and passes the rest of the request to
-- claim_jobs. Returns that function's JSON object, with the members "successors" and "runs" added.
CREATE OR REPLACE FUNCTION sendoff.claim_successors(
    claimant_id bigint, request sendoff.claim_request, freed sendoff.freed_keys, max_bytes integer
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    queue_state record := sendoff.get_queue_state(request.queue, false);
    leased_keys text[] := freed.leased_keys;
    has_other_jobs boolean := queue_state.has_pending_keys OR queue_state.next_due_at <= now IS TRUE;
    has_new_heads boolean;
    scan_duration float8;
    first_ready sendoff.claim_cursor;
    acquired record;
    advanced record;
    claim_result text;
BEGIN
    IF queue_state.has_partitioned_jobs OR queue_state.has_rate_override
        OR NOT sendoff.can_lease_keys(queue_state.config, freed.head_keys || leased_keys)
    THEN
        PERFORM sendoff.release_keys(request.queue, freed.head_keys, leased_keys);
        RETURN sendoff.claim_jobs(claimant_id, request, max_bytes);
    END IF;
    scan_duration := sendoff.to_epoch(clock_timestamp());
    first_ready := sendoff.find_first_ready(request);
    scan_duration := sendoff.to_epoch(clock_timestamp()) - scan_duration;
    IF freed.head_keys IS NOT NULL THEN
        acquired := sendoff.acquire_key_leases(request, freed.head_keys, first_ready);
        leased_keys := leased_keys || acquired.leased_keys;
        has_other_jobs := has_other_jobs OR acquired.has_pending_keys;
        IF leased_keys IS NULL THEN
            RETURN sendoff.claim_jobs(claimant_id, request, max_bytes);
        END IF;
    END IF;
    IF has_other_jobs THEN
        -- A job that is about to become ready may precede the successors.
        PERFORM sendoff.promote_due_jobs(request.queue, now);
        IF pg_try_advisory_xact_lock(sendoff.get_lock_key('claim', request.queue)) THEN
            has_new_heads := (
                sendoff.promote_key_heads(claimant_id, request, 0, 0, NULL, now)).has_unclaimed;
        END IF;
        first_ready := sendoff.find_first_ready(request);
    END IF;

    advanced := sendoff.advance_key_leases(
        claimant_id, request, leased_keys, freed.successor_ids, first_ready, max_bytes, now);
    IF has_other_jobs OR advanced.has_released_keys OR first_ready.id IS NOT NULL THEN
        max_bytes := max_bytes - coalesce(octet_length(advanced.jobs_json), 0);
        request."limit" := CASE WHEN max_bytes <= 0 THEN 0
            ELSE request."limit" - coalesce(cardinality(advanced.claimed_ids), 0) END;
        claim_result := sendoff.claim_jobs(claimant_id, request, max_bytes);
    ELSE
        claim_result := concat('{"scan_duration":', scan_duration, ',"due_in":'
            || sendoff.to_epoch(queue_state.next_due_at) - sendoff.to_epoch(now), '}');
    END IF;
    -- Of two JSON members with the same name, the client uses the last.
    RETURN concat(
        left(claim_result, -1), CASE WHEN claim_result <> '{}' THEN ',' END,
        '"successors":[', advanced.jobs_json, ']', ',"runs":' || advanced.runs_json,
        CASE WHEN has_new_heads THEN ',"has_new_heads":true' END, '}');
END $$;

-- Combines the elements of `freed_keys` that `request` serves. Its attributes are NULL if none does.
CREATE OR REPLACE FUNCTION sendoff.merge_freed_keys(
    freed_keys sendoff.freed_keys[], request sendoff.claim_request
) RETURNS sendoff.freed_keys LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    freed sendoff.freed_keys;
    merged sendoff.freed_keys;
BEGIN
    FOREACH freed IN ARRAY freed_keys LOOP
        CONTINUE WHEN freed.queue <> request.queue;
        merged := (
            freed.queue, merged.head_keys || freed.head_keys, merged.leased_keys || freed.leased_keys,
            merged.successor_ids || freed.successor_ids);
    END LOOP;
    RETURN merged;
END $$;
