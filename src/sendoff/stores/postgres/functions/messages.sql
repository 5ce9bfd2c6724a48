-- FIFO queues of messages, such as an outbox. A message waits with sequence_key '', and is read
-- without being claimed.

-- Promotes the due messages of a queue. Returns when the next is due, and whether any may be read.
CREATE OR REPLACE FUNCTION sendoff.promote_messages(
    queue_name text, started_at timestamptz, OUT next_due_at timestamptz, OUT is_readable boolean
) LANGUAGE plpgsql AS $$
DECLARE
    queue_state record;
BEGIN
    queue_state := sendoff.get_queue_state(queue_name);
    IF queue_state.next_due_at <= started_at THEN
        PERFORM sendoff.promote_due_jobs(queue_name, started_at);
        queue_state := sendoff.get_queue_state(queue_name);
    END IF;
    next_due_at := queue_state.next_due_at;
    -- A due message that is still scheduled could precede the waiting ones.
    is_readable := ((queue_state.config).paused OR next_due_at <= started_at) IS NOT TRUE;
END $$;

-- Returns a MessageBatch. It is one statement, so all of its parts come from one snapshot.
CREATE OR REPLACE FUNCTION sendoff.select_message_batch(
    selection sendoff.message_selection, row_limit integer, started_at timestamptz,
    next_due_at timestamptz
) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN concat(
        '{"now":', sendoff.to_epoch(started_at),
        ',"due_in":' || sendoff.to_epoch(next_due_at) - sendoff.to_epoch(started_at),
        ',"overflow_queues":', to_json(ARRAY(
            SELECT queue FROM (
                SELECT DISTINCT queue FROM sendoff.task_queues
                WHERE task >= 'sendoff:' AND task < 'sendoff;'
                    AND starts_with(queue, selection.overflow_prefix)
            ) AS overflow WHERE EXISTS (
                SELECT FROM sendoff.jobs WHERE state = 'waiting' AND queue = overflow.queue))),
        ',"held_keys":', to_json(ARRAY(
            SELECT sequence_key FROM sendoff.jobs WHERE is_head AND queue = selection.queue)),
        ',"jobs":[', string_agg(concat(
            '[', id, ',', to_json(payload), ',', sendoff.to_epoch(created_at), ',',
            coalesce(sendoff.to_epoch(expires_at)::text, 'null'), ']'), ','), ']}')
    FROM (
        SELECT id, payload, created_at, expires_at, sum(octet_length(payload)) OVER (
            ROWS UNBOUNDED PRECEDING) - octet_length(payload) AS preceding_bytes
        FROM (
            SELECT id, payload, created_at, expires_at FROM sendoff.jobs
            WHERE state = 'waiting' AND queue = selection.queue AND sequence_key = ''
                AND id NOT IN (SELECT unnest(selection.skip_ids))
            ORDER BY due_at, id LIMIT row_limit) AS selected
    ) AS measured WHERE preceding_bytes < selection.max_bytes;
END $$;

CREATE OR REPLACE FUNCTION sendoff.peek_messages(request json) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    started_at timestamptz := sendoff.now();
    selection sendoff.message_selection :=
        json_populate_record(NULL::sendoff.message_selection, request);
    promotion record := sendoff.promote_messages(selection.queue, started_at);
BEGIN
    RETURN sendoff.select_message_batch(
        selection, CASE WHEN promotion.is_readable THEN selection."limit" ELSE 0 END, started_at,
        promotion.next_due_at);
END $$;

CREATE OR REPLACE FUNCTION sendoff.lease_messages(request json) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    started_at timestamptz := sendoff.now();
    selection sendoff.message_selection :=
        json_populate_record(NULL::sendoff.message_selection, request);
    promotion record := sendoff.promote_messages(selection.queue, started_at);
BEGIN
    IF NOT (promotion.is_readable AND selection."limit" > 0 AND EXISTS (
        SELECT FROM sendoff.jobs
        WHERE state = 'waiting' AND queue = selection.queue AND sequence_key = ''
            AND id NOT IN (SELECT unnest(selection.skip_ids))
    )) THEN
        RETURN sendoff.select_message_batch(selection, 0, started_at, promotion.next_due_at);
    END IF;
    IF NOT sendoff.upsert_lease(
        selection.queue, (request ->> 'holder_id')::bigint, (request ->> 'duration')::float8
    ) THEN
        RETURN json_build_object('now', sendoff.to_epoch(started_at), 'is_leased_by_other', true);
    END IF;
    RETURN sendoff.select_message_batch(
        selection, selection."limit", started_at, promotion.next_due_at);
END $$;

CREATE OR REPLACE FUNCTION sendoff.count_delivery_attempt(request json) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    previous_attempts integer;
BEGIN
    UPDATE sendoff.jobs SET attempts = attempts + 1 WHERE id = (request ->> 'job_id')::bigint
    RETURNING attempts - 1 INTO previous_attempts;
    RETURN coalesce(previous_attempts, 0);
END $$;

-- Ends those of the listed messages that are still waiting in the queue.
CREATE OR REPLACE FUNCTION sendoff.remove_messages(
    queue_name text, deleted_ids bigint[], final_states sendoff.final_state[],
    max_failure_count integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    finished_count bigint;
BEGIN
    -- A FinalState's error is always recorded as attempt 1.
    FOR index IN 1 .. coalesce(cardinality(final_states), 0) LOOP
        final_states[index].failed_attempt := coalesce(final_states[index].failed_attempt, 1);
    END LOOP;
    finished_count := (sendoff.finish_jobs(
        queue_name, 'processed', deleted_ids, final_states, max_failure_count,
        expected_state => 'waiting')).finished_count;
    -- No worker promotes keys in a message queue, so its pending keys are only deleted.
    DELETE FROM sendoff.pending_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM sendoff.pending_keys WHERE queue = queue_name
        LIMIT 2 * finished_count FOR UPDATE SKIP LOCKED));
END $$;

CREATE OR REPLACE FUNCTION sendoff.ack_messages(request json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sendoff.remove_messages(queue, deleted_ids, final_states, max_failure_count)
    FROM json_to_record(request) AS (
        queue text COLLATE "C", deleted_ids bigint[], final_states sendoff.final_state[],
        max_failure_count integer);
    INSERT INTO sendoff.history (
        min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, records)
    SELECT (history).* FROM json_to_record(request) AS (history sendoff.history_row)
    WHERE (history).record_count > 0;
END $$;

CREATE OR REPLACE FUNCTION sendoff.move_messages(request json, payloads text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    fields record;
    removed_ids bigint[];
    result text := '[]';
BEGIN
    SELECT * INTO fields FROM json_to_record(request) AS (
        queue text COLLATE "C", finished_ids bigint[], final_states sendoff.final_state[],
        batches json, expected_revision text[], max_failure_count integer);
    IF sendoff.is_revision_outdated(fields.expected_revision) THEN
        RETURN '{"type": "StaleRequest", "is_revision_outdated": true}';
    END IF;
    removed_ids := fields.finished_ids || ARRAY(SELECT id FROM unnest(fields.final_states));
    IF cardinality(removed_ids) > cardinality(ARRAY(
        SELECT id FROM sendoff.jobs WHERE id = ANY (removed_ids) AND state::text = 'waiting'
        FOR UPDATE SKIP LOCKED
    )) THEN
        RETURN '{"type": "StaleRequest", "is_revision_outdated": false}';
    END IF;
    IF fields.batches IS NOT NULL THEN
        result := sendoff.insert_jobs(fields.batches, payloads, 0);
    END IF;
    -- An array means that the batches were inserted.
    IF starts_with(result, '[') THEN
        PERFORM sendoff.remove_messages(
            fields.queue, fields.finished_ids, fields.final_states, fields.max_failure_count);
    END IF;
    RETURN result;
END $$;

CREATE OR REPLACE FUNCTION sendoff.insert_messages(request json, payloads text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    received_at timestamptz := sendoff.now();
    fields record;
    dedup sendoff.dedup_keys;
    duplicate_keys json;
    result text := '[]';
BEGIN
    SELECT * INTO fields FROM json_to_record(request) AS (
        dead_letter_queue text COLLATE "C", batches json,
        rejected_messages sendoff.rejected_message[], dedup_keys sendoff.dedup_keys,
        expected_revision text[], app text, prune_batch_size integer);
    dedup := fields.dedup_keys;
    IF sendoff.is_revision_outdated(fields.expected_revision) THEN
        RETURN '{"type": "StaleRequest", "is_revision_outdated": true}';
    END IF;
    IF dedup.scope IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(sendoff.get_lock_key('dedup keys', dedup.scope));
        -- LIMIT keeps this one index lookup for each key, whatever the statistics say.
        SELECT json_object_agg(requested_key, fingerprint) INTO duplicate_keys
        FROM json_object_keys(dedup.keys) AS requested_key, LATERAL (
            SELECT fingerprint FROM sendoff.inbox_dedup_keys
            WHERE scope = dedup.scope AND key = requested_key LIMIT 1
        ) AS stored;
        IF duplicate_keys IS NOT NULL THEN
            RETURN json_build_object('type', 'DuplicateKeys', 'keys', duplicate_keys);
        END IF;
    END IF;
    IF fields.batches IS NOT NULL THEN
        result := sendoff.insert_jobs(fields.batches, payloads, 0);
        IF NOT starts_with(result, '[') THEN
            RETURN result;
        END IF;
    END IF;
    IF cardinality(fields.rejected_messages) > 0 THEN
        INSERT INTO sendoff.jobs (
            due_at, created_at, state, sort_priority, queue, task, payload, sequence_key,
            attachment_prefix, app, failures)
        SELECT received_at, received_at, 'dead', 0, fields.dead_letter_queue, task, payload, '',
            attachment_prefix, fields.app, sendoff.append_failure(NULL, 1, error, 1)
        FROM unnest(fields.rejected_messages);
        INSERT INTO sendoff.task_queues SELECT fields.dead_letter_queue, 'sendoff:'
        WHERE NOT EXISTS (
            SELECT FROM sendoff.task_queues
            WHERE task = 'sendoff:' AND queue = fields.dead_letter_queue);
    END IF;
    IF dedup.scope IS NOT NULL THEN
        PERFORM sendoff.store_dedup_keys(dedup, fields.prune_batch_size);
    END IF;
    RETURN result;
END $$;

-- Inserts the keys, counts the duplicates, and prunes more old keys than it inserts.
CREATE OR REPLACE FUNCTION sendoff.store_dedup_keys(
    dedup sendoff.dedup_keys, prune_batch_size integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    key_count integer;
BEGIN
    INSERT INTO sendoff.inbox_dedup_keys (scope, key, at, fingerprint)
    SELECT dedup.scope, key, dedup.stored_at, value::bigint FROM json_each_text(dedup.keys);
    GET DIAGNOSTICS key_count = ROW_COUNT;
    DELETE FROM sendoff.inbox_dedup_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM sendoff.inbox_dedup_keys
        WHERE scope = dedup.scope AND at < dedup.prune_before
        ORDER BY at LIMIT prune_batch_size + key_count));
    IF dedup.duplicate_count > 0 THEN
        INSERT INTO sendoff.metadata VALUES ('duplicates', dedup.scope, dedup.duplicate_count)
        ON CONFLICT (section, key) DO UPDATE
        SET value = metadata.value::bigint + dedup.duplicate_count;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sendoff.find_dedup_keys(request json) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT key FROM sendoff.inbox_dedup_keys WHERE scope = request ->> 'scope'
            AND key = ANY (ARRAY(SELECT json_array_elements_text(request -> 'keys')))));
END $$;

-- Dead-letters a waiting message. If it has an order key, it becomes that key's head.
CREATE OR REPLACE FUNCTION sendoff.dead_letter_message(request json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    message record;
BEGIN
    SELECT * INTO message FROM json_to_record(request) AS (
        queue text COLLATE "C", id bigint, order_key text COLLATE "C", attempts integer, error text,
        max_failure_count integer);
    -- The cast keeps the planner from scanning the index of all waiting jobs.
    UPDATE sendoff.jobs SET
        is_head = message.order_key IS NOT NULL, sequence_key = coalesce(message.order_key, ''),
        order_key = message.order_key
    WHERE id = message.id AND queue = message.queue AND state::text = 'waiting' AND NOT EXISTS (
        SELECT FROM sendoff.jobs
        WHERE is_head AND queue = message.queue AND sequence_key = message.order_key);
    IF FOUND THEN
        PERFORM sendoff.remove_messages(message.queue, NULL, ARRAY[(
            message.id, 'dead', NULL, NULL, message.attempts, NULL, NULL, message.error,
            message.attempts, true)::sendoff.final_state], message.max_failure_count);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION sendoff.defer_messages(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    queue_name text COLLATE "C" := request ->> 'queue';
    held_keys text[];
BEGIN
    -- The lock makes a concurrent retry or deletion of the dead message see the deferred ones.
    held_keys := ARRAY(
        SELECT sequence_key FROM sendoff.jobs WHERE is_head AND queue = queue_name
            AND sequence_key = ANY (ARRAY(SELECT value FROM json_each_text(request -> 'order_keys')))
        ORDER BY id FOR SHARE);
    UPDATE sendoff.jobs SET sequence_key = value, order_key = value, attempts = 0
    FROM json_each_text(request -> 'order_keys')
    WHERE id = key::bigint AND queue = queue_name AND state::text = 'waiting'
        AND value = ANY (held_keys);
    RETURN 'null';
END $$;

-- Returns the messages that were deferred behind `job_ids` to the queue's FIFO order, since no worker
-- promotes keys in a message queue. A retried holder returns too. A dead one is about to be deleted.
CREATE OR REPLACE FUNCTION sendoff.restore_deferred_messages(job_ids bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    holder record;
BEGIN
    FOR holder IN
        SELECT id, queue, sequence_key FROM sendoff.jobs
        WHERE id = ANY (job_ids) AND is_head::integer = 1 AND starts_with(queue, 'sendoff:')
    LOOP
        UPDATE sendoff.jobs SET sequence_key = ''
        WHERE state = 'waiting' AND queue = holder.queue AND sequence_key = holder.sequence_key;
        UPDATE sendoff.jobs SET
            sequence_key = '', is_head = false, state = 'waiting', due_at = created_at
        WHERE id = holder.id AND state::text = 'ready';
    END LOOP;
END $$;
