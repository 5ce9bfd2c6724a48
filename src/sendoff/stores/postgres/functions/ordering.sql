-- Order keys. Jobs of a queue that share a sequence_key run one at a time: the job with is_head is
-- ready, running, scheduled for a retry or dead, and the others are waiting. sequence_key is the
-- order key, or '' for every job of an ordered queue. pending_keys lists the keys that may need a
-- new head. A key can also be held by a lease: see key_leases.sql.
--
-- The children of a workflow that holds their key share a nested key, which starts with chr(31).
-- They run during that workflow's turn, even in an ordered queue.

-- An order group extends a key's order across queues, for message deliveries. A delivery of an
-- ordered exchange has the exchange's key as its order_key. Any other delivery has it as its
-- exchange_key, so that the two kinds wait for each other.

-- Returns the state of a job that becomes due.
CREATE OR REPLACE FUNCTION sendoff.get_due_state(sequence_key text, is_head boolean)
RETURNS sendoff.state LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN sequence_key IS NULL OR is_head
        THEN 'ready'::sendoff.state ELSE 'waiting'::sendoff.state END
$$;

-- Makes `keys` pending, in rows of up to 100. Ordered queues treat '' and nested keys differently, so
-- neither shares a row with other keys.
CREATE OR REPLACE FUNCTION sendoff.add_pending_keys(queue_name text, keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(keys) < 8 THEN
        INSERT INTO sendoff.pending_keys
        SELECT queue_name, key FROM unnest(keys) AS key WHERE key IS NOT NULL;
        RETURN;
    END IF;
    INSERT INTO sendoff.pending_keys
    SELECT queue_name, members[index], members[index + 1 : index + 99] FROM (
        SELECT array_agg(DISTINCT key COLLATE "C") AS members FROM unnest(keys) AS key
        WHERE key IS NOT NULL GROUP BY key = '', starts_with(key, chr(31))
    ) AS kind, generate_series(1, cardinality(members), 100) AS index;
END $$;

-- Returns the id of the job that a waiting member of an order group must wait for, or NULL.
CREATE OR REPLACE FUNCTION sendoff.find_blocker(job sendoff.jobs) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN id FROM (
        (SELECT id, is_head, due_at FROM sendoff.jobs
         WHERE order_group = job.order_group AND order_key = job.order_key
            AND (is_head OR state = 'waiting') ORDER BY is_head DESC, due_at, id LIMIT 1)
        UNION ALL
        (SELECT id, is_head, due_at FROM sendoff.jobs
         WHERE order_group = job.order_group AND order_key = job.exchange_key
            AND (is_head OR state = 'waiting') ORDER BY is_head DESC, due_at, id LIMIT 1)
        UNION ALL
        (SELECT id, is_head, due_at FROM sendoff.jobs
         WHERE order_group = job.order_group AND exchange_key = job.order_key
            AND (is_head OR state = 'waiting') ORDER BY is_head DESC, due_at, id LIMIT 1)
    ) AS candidate WHERE is_head OR (due_at, id) < (job.due_at, job.id) LIMIT 1;
END $$;

-- The condition lets the planner use the index, which skips dead rows faster than a table scan.
CREATE OR REPLACE FUNCTION sendoff.has_pending_group_keys() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM sendoff.pending_group_keys WHERE order_group >= '');
END $$;

-- Replaces the rows of pending_group_keys with the pending keys of the deliveries that follow them.
-- It must not run in the transaction that inserted the rows, which would miss a concurrent delivery.
CREATE OR REPLACE FUNCTION sendoff.forward_pending_group_keys() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH consumed AS (
        DELETE FROM sendoff.pending_group_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.pending_group_keys ORDER BY order_group FOR UPDATE SKIP LOCKED))
        RETURNING order_group, order_key, exchange_key
    ), released AS (
        SELECT DISTINCT order_group, key
        FROM consumed, unnest(ARRAY[order_key, exchange_key]) AS key WHERE key IS NOT NULL
    )
    INSERT INTO sendoff.pending_keys
    SELECT DISTINCT follower.queue, follower.sequence_key FROM released LEFT JOIN LATERAL (
        SELECT queue, sequence_key, due_at FROM sendoff.jobs
        WHERE order_group = released.order_group AND order_key = released.key
            AND (is_head OR state = 'waiting') AND NOT is_head
        ORDER BY due_at, id LIMIT 1
    ) AS next_job ON true, LATERAL (
        SELECT next_job.queue, next_job.sequence_key WHERE next_job.queue IS NOT NULL
        UNION ALL SELECT queue, sequence_key FROM sendoff.jobs
        WHERE order_group = released.order_group AND exchange_key = released.key
            AND (is_head OR state = 'waiting') AND NOT is_head
            AND due_at <= coalesce(next_job.due_at, 'infinity')
    ) AS follower;
    IF FOUND THEN
        PERFORM sendoff.notify_workers();
    END IF;
END $$;

-- Gives each job of a queue that is no longer ordered its order key as its sequence_key.
-- The caller holds the queue's 'claim' lock.
CREATE OR REPLACE FUNCTION sendoff.split_ordered_queue(queue_name text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM sendoff.key_leases WHERE queue = queue_name AND sequence_key = '') THEN
        PERFORM sendoff.convert_leased_jobs(queue_name, job_ids, worker_id, claim_token)
        FROM sendoff.claims WHERE queue = queue_name;
    END IF;
    WITH updated AS (
        UPDATE sendoff.jobs AS job SET
            sequence_key = order_key, is_head = is_head AND order_key IS NOT NULL,
            state = CASE WHEN state = 'waiting' AND order_key IS NULL THEN 'ready' ELSE state END
        WHERE queue = queue_name AND sequence_key = '' AND NOT (is_head AND EXISTS (
            SELECT FROM sendoff.jobs
            WHERE is_head AND queue = queue_name AND sequence_key = job.order_key))
        RETURNING sequence_key
    )
    INSERT INTO sendoff.pending_keys
    SELECT DISTINCT queue_name, sequence_key FROM updated WHERE sequence_key IS NOT NULL;
END $$;

-- Makes the sequence_key of waiting jobs agree with `is_ordered`. They were pending, delayed or
-- uncommitted when the setting changed. The caller holds the queue's 'claim' lock.
CREATE OR REPLACE FUNCTION sendoff.reassign_sequence_keys(queue_name text, is_ordered boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- Each statement deletes the old pending keys in the snapshot in which it updates their jobs.
    IF is_ordered THEN
        WITH consumed AS (
            DELETE FROM sendoff.pending_keys WHERE queue = queue_name AND sequence_key <> ''
                AND NOT starts_with(sequence_key, chr(31))
            RETURNING sequence_key
        ), updated AS (
            UPDATE sendoff.jobs SET sequence_key = ''
            WHERE state = 'waiting' AND queue = queue_name AND sequence_key > ''
                AND worker_id IS NULL AND NOT starts_with(sequence_key, chr(31))
            RETURNING id
        )
        INSERT INTO sendoff.pending_keys SELECT queue_name, ''
        WHERE EXISTS (SELECT FROM consumed) OR EXISTS (SELECT FROM updated);
    ELSE
        WITH consumed AS (
            DELETE FROM sendoff.pending_keys WHERE queue = queue_name AND sequence_key = ''
        ), updated AS (
            UPDATE sendoff.jobs SET sequence_key = order_key,
                state = CASE WHEN order_key IS NULL THEN 'ready' ELSE state END
            WHERE state = 'waiting' AND queue = queue_name AND sequence_key = ''
            RETURNING sequence_key
        )
        INSERT INTO sendoff.pending_keys
        SELECT DISTINCT queue_name, sequence_key FROM updated WHERE sequence_key <> '';
    END IF;
END $$;

-- Returns whether reassign_sequence_keys would update a job.
CREATE OR REPLACE FUNCTION sendoff.has_outdated_sequence_keys(queue_name text, is_ordered boolean)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF is_ordered THEN
        RETURN EXISTS (SELECT FROM sendoff.jobs
                       WHERE state = 'waiting' AND queue = queue_name AND sequence_key > ''
                           AND worker_id IS NULL AND NOT starts_with(sequence_key, chr(31)));
    END IF;
    RETURN EXISTS (SELECT FROM sendoff.jobs
                   WHERE state = 'waiting' AND queue = queue_name AND sequence_key = '');
END $$;

-- Makes the first waiting job of each pending key ready, if no job holds the key. The caller holds
-- the queue's 'claim' lock. A key stays pending if its first job is locked, or if an earlier job
-- may be due but still scheduled.
--
-- A head keeps its due time, and so its position among the queue's other ready jobs. Up to
-- `max_count` heads that precede `first_ready` are claimed by the same UPDATE, which saves a write
-- of each row. `first_ready` is NULL if the request can claim no ready job.
CREATE OR REPLACE FUNCTION sendoff.promote_key_heads(
    claimant_id bigint, request sendoff.claim_request, max_count integer, max_bytes integer,
    first_ready sendoff.claim_cursor, now timestamptz,
    OUT jobs_json text, OUT claimed_ids bigint[], OUT has_unclaimed boolean
) LANGUAGE plpgsql AS $$
DECLARE
    is_ordered boolean := EXISTS (SELECT FROM sendoff.queues WHERE name = request.queue AND ordered);
BEGIN
    IF is_ordered OR sendoff.has_outdated_sequence_keys(request.queue, is_ordered) THEN
        PERFORM sendoff.reassign_sequence_keys(request.queue, is_ordered);
    END IF;
    WITH consumed AS (
        DELETE FROM sendoff.pending_keys WHERE ctid = ANY (ARRAY(
            -- The series repeats a row for each of its keys, so that LIMIT counts keys.
            SELECT ctid FROM (
                SELECT ctid, generate_series(0, coalesce(cardinality(other_keys), 0))
                FROM sendoff.pending_keys
                WHERE queue = request.queue
                    AND (sequence_key = '' OR NOT is_ordered OR starts_with(sequence_key, chr(31)))
                    -- A job may have committed with an outdated key since the previous statement.
                    AND NOT (SELECT sendoff.has_outdated_sequence_keys(request.queue, is_ordered))
                LIMIT 5000) AS pending))
        RETURNING sequence_key || other_keys AS keys
    ), candidates AS MATERIALIZED (
        SELECT pending.sequence_key, job.*
        FROM (SELECT DISTINCT unnest(keys) AS sequence_key FROM consumed) AS pending, LATERAL (
            SELECT ctid AS row_id, id, due_at,
                CASE WHEN order_group IS NOT NULL THEN sendoff.find_blocker(jobs) END AS blocker_id
            FROM sendoff.jobs
            WHERE state = 'waiting' AND queue = request.queue AND sequence_key = pending.sequence_key
                AND NOT EXISTS (
                    SELECT FROM sendoff.key_leases
                    WHERE queue = request.queue AND sequence_key = pending.sequence_key)
                AND NOT EXISTS (
                    SELECT FROM sendoff.jobs
                    WHERE is_head AND queue = request.queue AND sequence_key = pending.sequence_key)
            ORDER BY due_at, id LIMIT 1) AS job
        -- After a queue becomes ordered, the jobs that hold its former keys finish first.
        WHERE job.blocker_id IS NULL AND NOT (is_ordered AND pending.sequence_key = '' AND (
            EXISTS (SELECT FROM sendoff.jobs WHERE is_head AND queue = request.queue)
            OR EXISTS (SELECT FROM sendoff.key_leases WHERE queue = request.queue)))
    ), locked AS MATERIALIZED (
        SELECT ctid AS row_id, sort_priority, due_at, id, octet_length(payload) AS size,
            partition_key <> '' AS is_partitioned,
            task = ANY (request.tasks) AND NOT is_isolated
                AND (app IS NULL OR app IS NOT DISTINCT FROM request.app)
                AND ((sort_priority, due_at, id) > (
                    first_ready.sort_priority, first_ready.due_at, first_ready.id)) IS NOT TRUE
                AS is_claimable
        FROM sendoff.jobs
        -- The cast keeps the planner from scanning the index of all waiting jobs.
        WHERE state::text = 'waiting' AND ctid = ANY (ARRAY(
            SELECT row_id FROM candidates WHERE ((due_at, id) > (
                SELECT due_at, id FROM sendoff.jobs
                -- This statement sees jobs that were enqueued after `now`, so it reads the clock.
                WHERE state = 'scheduled' AND queue = request.queue
                    AND due_at <= (SELECT sendoff.now())
                ORDER BY due_at, id LIMIT 1)) IS NOT TRUE))
        FOR UPDATE SKIP LOCKED
    ), ranked AS MATERIALIZED (
        SELECT row_id, is_claimable AND count(*) OVER preceding_jobs <= max_count
            AND sum(size) OVER preceding_jobs - size < max_bytes
            -- If any head has a partition, they are all left to the round-robin.
            AND NOT EXISTS (SELECT FROM locked WHERE is_partitioned) AS is_claimed
        FROM locked WINDOW preceding_jobs AS (
            ORDER BY is_claimable DESC, sort_priority, due_at, id ROWS UNBOUNDED PRECEDING)
    ), promoted AS (
        UPDATE sendoff.jobs SET
            state = 'ready', is_head = true, due_at = least(due_at, now),
            worker_id = CASE WHEN is_claimed THEN claimant_id END,
            claim_token = CASE WHEN is_claimed THEN request.claim_token END
        FROM ranked WHERE jobs.ctid = row_id
        RETURNING id, is_claimed,
            CASE WHEN is_claimed THEN sendoff.encode_claimed_job(jobs, now) END AS job_json
    ), still_pending AS (
        INSERT INTO sendoff.pending_keys SELECT request.queue, sequence_key FROM candidates
        WHERE (SELECT count(*) FROM promoted) < (SELECT count(*) FROM candidates)
            AND id NOT IN (SELECT id FROM promoted)
    )
    SELECT array_agg(id) FILTER (WHERE is_claimed), string_agg(job_json, ','), bool_or(NOT is_claimed)
    INTO claimed_ids, jobs_json, has_unclaimed FROM promoted;
    IF claimed_ids IS NOT NULL THEN
        PERFORM sendoff.record_claim(claimant_id, request, claimed_ids);
    END IF;
END $$;
