-- Periodic cleanup. Any worker may run it at any time: it works in batches and skips locked rows.

-- Releases the claims of workers that are no longer registered, and counts a crash for their jobs.
CREATE OR REPLACE FUNCTION sendoff.rescue_orphaned_jobs(crashes_before_isolation integer)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sendoff.release_claims(worker_id, '{}', true, '{}', crashes_before_isolation)
    FROM (SELECT DISTINCT worker_id FROM sendoff.claims) AS claimants
    WHERE NOT EXISTS (SELECT FROM sendoff.workers WHERE id = worker_id);
END $$;

-- Ends up to `batch_size` unclaimed jobs whose expires_at has passed. A done job is deleted. A
-- pending job becomes dead with `error`, and is reported in `expired_ids` and `expired_by_queue`.
CREATE OR REPLACE FUNCTION sendoff.expire_jobs(
    batch_size integer, error text, max_failure_count integer,
    OUT expired_ids bigint[], OUT expired_by_queue jsonb, OUT has_more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    job_ids bigint[] := ARRAY(
        SELECT id FROM sendoff.jobs WHERE expires_at <= now AND worker_id IS NULL
        ORDER BY expires_at LIMIT batch_size FOR UPDATE SKIP LOCKED);
    batch record;
BEGIN
    expired_ids := '{}'; expired_by_queue := '{}'; has_more := cardinality(job_ids) = batch_size;
    FOR batch IN
        SELECT queue, array_agg(id) FILTER (WHERE state = 'done') AS done_ids,
            array_agg(id) FILTER (WHERE state <> 'done') AS pending_ids
        FROM sendoff.jobs WHERE id = ANY (job_ids) GROUP BY queue
    LOOP
        PERFORM sendoff.finish_jobs(batch.queue, 'expired', batch.done_ids, ARRAY(
            SELECT (id, 'dead', NULL, NULL, NULL, NULL, NULL, error, NULL, false)::sendoff.final_state
            FROM unnest(batch.pending_ids) AS id), max_failure_count);
        CONTINUE WHEN batch.pending_ids IS NULL;
        PERFORM sendoff.insert_expiry_callback_jobs(batch.pending_ids, error);
        PERFORM sendoff.notify_workers();
        expired_ids := expired_ids || batch.pending_ids;
        expired_by_queue := expired_by_queue
            || jsonb_build_object(batch.queue, cardinality(batch.pending_ids));
    END LOOP;
END $$;

-- Checks up to `batch_size` expired keys, and returns whether more may remain. A key whose job has
-- ended is deleted. Any other gets the negated time of its next check as its expires_at, which is
-- still in the past, and outside the scanned range until an hour after the job is due.
CREATE OR REPLACE FUNCTION sendoff.prune_idempotency_keys(batch_size integer) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    negated_now timestamptz := to_timestamp(-sendoff.to_epoch(now));
    row_ids tid[] := ARRAY(
        SELECT ctid FROM sendoff.idempotency_keys WHERE expires_at > negated_now AND expires_at < now
        LIMIT batch_size FOR UPDATE SKIP LOCKED);
BEGIN
    DELETE FROM sendoff.idempotency_keys WHERE ctid = ANY (row_ids) AND NOT sendoff.is_pending(job);
    -- The upper bound keeps the result within the range of timestamptz.
    UPDATE sendoff.idempotency_keys SET expires_at = to_timestamp(-3600 - sendoff.to_epoch(least(
        greatest(now, (SELECT due_at FROM sendoff.jobs WHERE id = job)), now + interval '1 year')))
    WHERE ctid = ANY (row_ids);
    RETURN cardinality(row_ids) = batch_size;
END $$;

CREATE OR REPLACE FUNCTION sendoff.run_maintenance(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    parameters record;
    expired record;
    has_more boolean;
    queue_name text;
BEGIN
    SELECT * INTO parameters FROM json_to_record(request) AS (
        full_scan boolean, batch_size integer, crashes_before_isolation integer, expired_error text,
        max_failure_count integer);
    PERFORM sendoff.rescue_orphaned_jobs(parameters.crashes_before_isolation);
    PERFORM sendoff.end_interrupted_jobs(NULL);
    has_more := sendoff.merge_debounced_jobs(request);
    PERFORM sendoff.restore_deleted_queues();
    expired := sendoff.expire_jobs(
        parameters.batch_size, parameters.expired_error, parameters.max_failure_count);
    has_more := has_more OR expired.has_more;
    has_more := sendoff.process_workflow_events() OR has_more;
    IF parameters.full_scan THEN
        PERFORM sendoff.delete_expired_cancellations();
        has_more := sendoff.prune_idempotency_keys(parameters.batch_size) OR has_more;
    END IF;
    IF parameters.full_scan AND NOT has_more THEN
        FOR queue_name IN SELECT name FROM sendoff.queues WHERE capacity IS NOT NULL LOOP
            IF pg_try_advisory_xact_lock(sendoff.get_lock_key('capacity', queue_name)) THEN
                PERFORM sendoff.recount_permits(queue_name);
            END IF;
        END LOOP;
    END IF;
    has_more := sendoff.prune_full_buckets(parameters.batch_size) OR has_more;
    RETURN json_build_object(
        'expired_ids', expired.expired_ids, 'expired_by_queue', expired.expired_by_queue,
        'has_more', has_more);
END $$;

CREATE OR REPLACE FUNCTION sendoff.exclude_referenced_prefixes(prefixes text[]) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT prefix FROM unnest(prefixes) AS prefix
        WHERE NOT EXISTS (SELECT FROM sendoff.jobs WHERE attachment_prefix = prefix)));
END $$;

-- `request` is an array of attachment prefixes. An uncommitted enqueue holds its prefix's lock.
CREATE OR REPLACE FUNCTION sendoff.find_unreferenced_prefixes(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    prefixes text[] := ARRAY(
        SELECT prefix FROM json_array_elements_text(request) AS prefix
        WHERE pg_try_advisory_xact_lock(sendoff.get_prefix_lock_key(prefix)));
BEGIN
    RETURN sendoff.exclude_referenced_prefixes(prefixes);
END $$;

CREATE OR REPLACE FUNCTION sendoff.pop_unreferenced_prefixes(request json) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    batch_size integer := request ->> 'batch_size';
    prefixes text[];
BEGIN
    WITH consumed AS (
        DELETE FROM sendoff.attachment_gc_queue WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM sendoff.attachment_gc_queue WHERE attachment_prefix IN (
                SELECT DISTINCT attachment_prefix FROM sendoff.attachment_gc_queue
                ORDER BY attachment_prefix LIMIT batch_size)
            FOR UPDATE SKIP LOCKED))
        RETURNING attachment_prefix
    )
    SELECT array_agg(DISTINCT attachment_prefix) INTO prefixes FROM consumed;
    RETURN sendoff.exclude_referenced_prefixes(prefixes);
END $$;

-- Moves each sequence that is behind its column past the column's maximum, and returns how many it
-- moved. Logical replication copies rows but not sequences, so ids would repeat after a cutover.
-- It runs as its owner, because setval needs a privilege that application roles usually lack.
CREATE OR REPLACE FUNCTION sendoff.repair_sequences(request json) RETURNS integer
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target record;
    max_value bigint;
    repaired_count integer := 0;
BEGIN
    FOR target IN
        SELECT objid::regclass AS sequence, refobjid::regclass AS relation,
            quote_ident(attname) AS expression
        FROM pg_class
            JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = pg_class.oid
            JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
        WHERE relnamespace = 'sendoff'::regnamespace AND relkind = 'S' AND deptype = 'i'
        UNION ALL
        SELECT 'sendoff.extra_permit_slots', 'sendoff.capacity_permits', 'CASE WHEN abs(slot) >= 1024 THEN abs(slot) END'
        UNION ALL
        -- Keys outlive their jobs. The column has no index, so only an unused sequence is checked.
        SELECT 'sendoff.jobs_id_seq', 'sendoff.idempotency_keys', 'job'
        WHERE pg_sequence_last_value('sendoff.jobs_id_seq') IS NULL
    LOOP
        EXECUTE format('SELECT max(%1$s) FROM %2$s WHERE %1$s > $1', target.expression, target.relation)
        INTO max_value USING coalesce(pg_sequence_last_value(target.sequence), 0);
        -- The sequence is read again, because concurrent inserts advance both.
        CONTINUE WHEN max_value IS NULL OR max_value <= pg_sequence_last_value(target.sequence);
        PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('repair', 'sequences'));
        CONTINUE WHEN max_value <= pg_sequence_last_value(target.sequence);
        -- The margin keeps setval ahead of concurrent nextval calls.
        PERFORM setval(target.sequence, max_value + 1000);
        repaired_count := repaired_count + 1;
    END LOOP;
    RETURN repaired_count;
END $$;
