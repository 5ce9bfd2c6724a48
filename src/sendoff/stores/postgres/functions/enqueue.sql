-- Job insertion. It runs in the application's transaction, so it takes no lock that a worker needs.

CREATE OR REPLACE FUNCTION sendoff.is_pending(job_id bigint) RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (SELECT FROM sendoff.jobs WHERE id = job_id AND state NOT IN ('dead', 'done'))
$$;

-- Returns the key under which `app` stores an idempotency key or a task's metadata.
CREATE OR REPLACE FUNCTION sendoff.qualify_name(name text, app text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$ SELECT name || coalesce(chr(31) || 'app:' || app, '') $$;

-- Returns the id of the job that has the batch's idempotency key, which is `job_id` if it was free.
-- Waits for a transaction that is inserting the same key, whose outcome decides the result.
CREATE OR REPLACE FUNCTION sendoff.acquire_idempotency_key(
    batch sendoff.insert_batch, job_id bigint, now timestamptz
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    existing sendoff.idempotency_keys;
    stored_key text COLLATE "C" := sendoff.qualify_name(batch.idempotency_key, batch.app);
    -- A key that has no App is shared: it matches that key of every App.
    min_shared_key text COLLATE "C" := CASE WHEN batch.app IS NULL
        THEN sendoff.qualify_name(stored_key, '') ELSE batch.idempotency_key END;
    max_shared_key text COLLATE "C" :=
        min_shared_key || CASE WHEN batch.app IS NULL THEN '~' ELSE '' END;
BEGIN
    SELECT * INTO existing FROM sendoff.idempotency_keys
    WHERE task = batch.task AND key BETWEEN min_shared_key AND max_shared_key
        AND (expires_at >= now OR sendoff.is_pending(job));
    IF FOUND THEN
        RETURN existing.job;
    END IF;
    LOOP
        INSERT INTO sendoff.idempotency_keys
        VALUES (batch.task, stored_key, job_id, sendoff.add_seconds(now, batch.idempotency_window))
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            RETURN job_id;
        END IF;
        SELECT * INTO existing FROM sendoff.idempotency_keys
        WHERE task = batch.task AND key = stored_key;
        IF existing.expires_at >= now OR sendoff.is_pending(existing.job) THEN
            RETURN existing.job;
        END IF;
        DELETE FROM sendoff.idempotency_keys
        WHERE task = existing.task AND key = existing.key AND job = existing.job;
    END LOOP;
END $$;

-- Like acquire_idempotency_key, under the batch's task and each of its aliases. A duplicate takes
-- none of them. The order of names prevents a deadlock between producers.
CREATE OR REPLACE FUNCTION sendoff.acquire_aliased_key(
    batch sendoff.insert_batch, job_id bigint, now timestamptz
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT unnest(batch.aliases || batch.task) COLLATE "C" ORDER BY 1);
    owner_id bigint;
BEGIN
    FOR index IN 1 .. cardinality(names) LOOP
        batch.task := names[index];
        owner_id := sendoff.acquire_idempotency_key(batch, job_id, now);
        IF owner_id <> job_id THEN
            DELETE FROM sendoff.idempotency_keys WHERE job = job_id;
            EXIT;
        END IF;
    END LOOP;
    RETURN owner_id;
END $$;

-- Adds the job_count of each of `shed_batches` to the counter of its task and queue.
CREATE OR REPLACE FUNCTION sendoff.record_shed_jobs(shed_batches sendoff.insert_batch[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    route record;
BEGIN
    FOR route IN
        SELECT task, queue, sum(job_count) AS shed_count FROM unnest(shed_batches) GROUP BY 1, 2
    LOOP
        UPDATE sendoff.task_queues SET shed = shed + route.shed_count WHERE ctid = (
            SELECT ctid FROM sendoff.task_queues WHERE task = route.task AND queue = route.queue
            LIMIT 1 FOR UPDATE SKIP LOCKED);
        IF NOT FOUND THEN
            INSERT INTO sendoff.task_queues VALUES (route.queue, route.task, route.shed_count);
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION sendoff.build_capacity_exceeded(
    config sendoff.queues, batches sendoff.insert_batch[], now timestamptz
) RETURNS json LANGUAGE sql AS $$
    SELECT json_build_object(
        'type', 'CapacityExceeded', 'queue', config.name, 'capacity', config.capacity,
        'overflow', coalesce(config.overflow, 'block'),
        'requested_count', (SELECT sum(job_count) FROM unnest(batches)
                            WHERE queue = config.name AND duplicate_of IS NULL),
        'oldest_age', coalesce((
            SELECT sendoff.to_epoch(now) - sendoff.to_epoch(due_at) FROM sendoff.jobs
            WHERE state = 'ready' AND queue = config.name
            ORDER BY is_isolated, partition_key, sort_priority, due_at LIMIT 1), 0))
$$;

-- Returns the latest due time after `now` among the waiting jobs of a key, or NULL. A new job sorts
-- after them, even if the clock was set back. The planner inlines this function.
CREATE OR REPLACE FUNCTION sendoff.find_future_due_time(
    queue_name text, key text, group_name text, group_key text, now timestamptz
) RETURNS SETOF timestamptz LANGUAGE sql STABLE AS $$
    SELECT greatest(CASE WHEN key IS NOT NULL THEN (
        SELECT due_at FROM sendoff.jobs
        WHERE state = 'waiting' AND queue = queue_name AND sequence_key = key AND due_at > now
        ORDER BY due_at DESC LIMIT 1) END, CASE WHEN group_name IS NOT NULL THEN (
        SELECT due_at FROM sendoff.jobs
        WHERE order_group = group_name AND order_key = group_key COLLATE "default"
            AND (is_head OR state = 'waiting') AND NOT is_head AND due_at > now
        ORDER BY due_at DESC LIMIT 1) END)
$$;

CREATE OR REPLACE FUNCTION sendoff.get_initial_state(is_delayed boolean, has_key boolean)
RETURNS sendoff.state LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN is_delayed THEN 'scheduled'::sendoff.state
        WHEN has_key THEN 'waiting' ELSE 'ready' END
$$;

CREATE OR REPLACE FUNCTION sendoff.get_due_time(
    earliest timestamptz, now timestamptz, delay float8, at float8
) RETURNS timestamptz LANGUAGE sql STABLE
AS $$ SELECT greatest(earliest, sendoff.add_seconds(now, delay), to_timestamp(at)) $$;

-- Assigns job ids, idempotency keys and capacity permits to `batches`. On failure it rolls them all
-- back and sets `rejection`, and the caller's transaction stays usable. It waits for a lock for up to
-- `timeout` seconds, but only until the server has checked for a deadlock.
CREATE OR REPLACE FUNCTION sendoff.admit_batches(
    INOUT batches sendoff.insert_batch[], timeout float8, now timestamptz, OUT rejection json
) LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
    batch sendoff.insert_batch;
    config sendoff.queues;
    previous_route text;
    accepted_count integer;
    -- For each bounded queue: the permits taken so far, how many of them are unused, and whether it
    -- has run out. Each update of a permit row lengthens its version chain until the commit, so a
    -- call takes permits in doubling amounts, and not once for each batch.
    bounded_queues text[] COLLATE "C";
    taken_counts integer[];
    spare_counts integer[];
    exhausted_flags boolean[];
    queue_index integer;
    requested_count integer;
    shed_batch sendoff.insert_batch;
    shed_batches sendoff.insert_batch[];
BEGIN
    -- The SET clause only restores the caller's lock_timeout on return. A nonzero value there would
    -- also apply to compilation and DECLARE, whose errors the EXCEPTION clause does not catch.
    PERFORM set_config('lock_timeout', greatest(1, ceil(least(
        1000 * timeout, 1050 * date_part('epoch', current_setting('deadlock_timeout')::interval),
        nullif(500 * date_part('epoch', current_setting('statement_timeout')::interval), 0)
    )))::text, true);
    FOR index IN 1 .. cardinality(batches) LOOP
        batch := batches[index];
        IF previous_route IS DISTINCT FROM batch.queue || chr(1) || batch.task THEN
            previous_route := batch.queue || chr(1) || batch.task;
            SELECT * INTO config FROM sendoff.queues WHERE name = batch.queue;
            IF NOT EXISTS (
                SELECT FROM sendoff.task_queues WHERE task = batch.task AND queue = batch.queue
            ) THEN
                INSERT INTO sendoff.task_queues VALUES (batch.queue, batch.task);
            END IF;
        END IF;
        IF batch.attachment_prefix IS NOT NULL THEN
            -- Makes find_unreferenced_prefixes skip the prefix until this transaction ends.
            PERFORM pg_advisory_xact_lock_shared(
                sendoff.get_prefix_lock_key(batch.attachment_prefix));
        END IF;
        batch.sequence_key := CASE WHEN batch.debounce_key IS NOT NULL THEN NULL
            WHEN starts_with(batch.sequence_key, chr(31)) THEN batch.sequence_key
            WHEN config.ordered THEN '' ELSE coalesce(batch.sequence_key, batch.order_key) END;
        IF batch.job_count = 1 THEN
            batch.ids := ARRAY[nextval('sendoff.jobs_id_seq')];
        ELSE
            IF (batch.by_job).order_key IS NOT NULL AND batch.sequence_key IS NULL
                AND sendoff.get_due_time(now, now, batch.delay, batch.at) = now
            THEN
                PERFORM sendoff.add_pending_keys(batch.queue, (batch.by_job).order_key);
            END IF;
            -- In a select list, generate_series yields its rows without storing them first.
            batch.ids := ARRAY(
                SELECT nextval('sendoff.jobs_id_seq')
                FROM (SELECT generate_series(1, batch.job_count)) AS series);
        END IF;
        IF batch.idempotency_key IS NOT NULL AND cardinality(batch.aliases) > 0 THEN
            batch.duplicate_of := nullif(
                sendoff.acquire_aliased_key(batch, batch.ids[1], now), batch.ids[1]);
        ELSIF batch.idempotency_key IS NOT NULL THEN
            batch.duplicate_of := nullif(
                sendoff.acquire_idempotency_key(batch, batch.ids[1], now), batch.ids[1]);
        END IF;
        IF batch.duplicate_of IS NOT NULL THEN
            batch.ids := '{}';
        ELSIF config.capacity IS NOT NULL AND batch.workflow_step_id IS NOT NULL THEN
            -- Waiting parents may hold every permit, so their children never wait for one.
            PERFORM sendoff.adjust_permits(batch.queue, -batch.job_count);
        ELSIF config.capacity IS NOT NULL THEN
            queue_index := array_position(bounded_queues, batch.queue);
            IF queue_index IS NULL THEN
                bounded_queues := bounded_queues || batch.queue;
                queue_index := cardinality(bounded_queues);
                taken_counts[queue_index] := 0;
                spare_counts[queue_index] := 0;
                exhausted_flags[queue_index] := false;
            END IF;
            IF spare_counts[queue_index] < batch.job_count AND NOT exhausted_flags[queue_index] THEN
                -- Each remaining batch has at least one job.
                requested_count := batch.job_count - spare_counts[queue_index]
                    + least(taken_counts[queue_index], cardinality(batches) - index);
                accepted_count := sendoff.acquire_permits(
                    batch.queue, config.capacity, requested_count);
                taken_counts[queue_index] := taken_counts[queue_index] + accepted_count;
                spare_counts[queue_index] := spare_counts[queue_index] + accepted_count;
                exhausted_flags[queue_index] := accepted_count < requested_count;
            END IF;
            accepted_count := least(batch.job_count, spare_counts[queue_index]);
            spare_counts[queue_index] := spare_counts[queue_index] - accepted_count;
            -- A debounced job is never shed, which would let earlier arguments run instead.
            IF accepted_count < batch.job_count
                AND (config.overflow IS DISTINCT FROM 'shed' OR batch.debounce_key IS NOT NULL) THEN
                rejection := sendoff.build_capacity_exceeded(config, batches[:index], now);
                RAISE SQLSTATE 'SO001';
            ELSIF accepted_count < batch.job_count THEN
                DELETE FROM sendoff.idempotency_keys
                WHERE task = ANY (batch.aliases || batch.task)
                    AND key = sendoff.qualify_name(batch.idempotency_key, batch.app);
                batch.ids := batch.ids[:accepted_count];
                shed_batch := batch;
                shed_batch.job_count := batch.job_count - accepted_count;
                shed_batches := array_append(shed_batches, shed_batch);
            END IF;
        END IF;
        batches[index] := batch;
    END LOOP;
    IF 0 < ANY (spare_counts) THEN
        PERFORM sendoff.adjust_permits(queue_name, spare_count)
        FROM unnest(bounded_queues, spare_counts) AS spare (queue_name, spare_count)
        WHERE spare_count > 0;
    END IF;
    IF shed_batches IS NOT NULL THEN
        PERFORM sendoff.record_shed_jobs(shed_batches);
    END IF;
EXCEPTION
    WHEN SQLSTATE 'SO001' THEN NULL;
    WHEN lock_not_available THEN rejection := '{"type": "LockConflict"}';
    WHEN deadlock_detected THEN rejection := '{"type": "LockConflict", "deadlock": true}';
END $$;

-- Inserts all of the batches in `request` or none, and returns an EnqueueResult. The payloads are
-- a separate argument, so that the server never parses them. chr(30) separates jobs and chr(29)
-- separates batches; JSON text contains neither.
CREATE OR REPLACE FUNCTION sendoff.insert_jobs(request json, all_payloads text, timeout float8)
RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET work_mem = '64MB'
AS $$
DECLARE
    now timestamptz := sendoff.now();
    batches sendoff.insert_batch[] := ARRAY(
        SELECT batch FROM json_populate_recordset(NULL::sendoff.insert_batch, request) AS batch);
    rejection json;
    has_debounce_key boolean;
    response text;
BEGIN
    SELECT * INTO batches, rejection FROM sendoff.admit_batches(batches, timeout, now);
    IF rejection IS NOT NULL THEN
        RETURN rejection;
    END IF;
    WITH admitted AS MATERIALIZED (
        SELECT batch.*, string_to_table AS payloads,
            sendoff.get_due_time(now, now, delay, at) AS due_at,
            coalesce(sendoff.add_seconds(now, expires_in), to_timestamp(expires_at)) AS expiry,
            (SELECT * FROM sendoff.find_future_due_time(
                queue, sequence_key, order_group, order_key, now)) AS min_due_at
        FROM ROWS FROM (unnest(batches), string_to_table(all_payloads, chr(29))) AS batch
    ), inserted_jobs AS (
        INSERT INTO sendoff.jobs (
            id, due_at, created_at, state, sort_priority, queue, task, payload, expires_at,
            debounce_key, debounce_delay, debounce_max_delay,
            sequence_key, order_key, headers, context, attachment_prefix, app, order_group,
            exchange_key, workflow_step_id, partition_key)
        -- Every job reads its key's due time in this one snapshot, so none overtakes an earlier one.
        SELECT id, greatest(own.due_at, batch.min_due_at, CASE WHEN job.order_key IS NOT NULL THEN (
                SELECT * FROM sendoff.find_future_due_time(
                    batch.queue, CASE WHEN batch.sequence_key IS NULL THEN job.order_key END,
                    batch.order_group, job.order_key, now)) END),
            now,
            sendoff.get_initial_state(
                own.due_at > now, own.sequence_key IS NOT NULL OR debounce_key IS NOT NULL),
            -coalesce(batch.priority, job.priority, 0), queue, task, payload,
            coalesce(expiry, sendoff.add_seconds(now, job.expires_in), to_timestamp(job.expires_at)),
            debounce_key, debounce_delay, debounce_max_delay,
            own.sequence_key, nullif(coalesce(batch.order_key, job.order_key), ''),
            coalesce(batch.headers, job.headers), coalesce(batch.context, job.context),
            attachment_prefix, app, order_group, exchange_key, workflow_step_id,
            coalesce(batch.partition_key, job.partition_key, '')
        -- The subquery copies its select list for every job, so it has no column of the batch.
        FROM admitted AS batch, LATERAL (
            SELECT unnest(ids) AS id, string_to_table(payloads, chr(30)) AS payload,
                unnest((by_job).priority) AS priority, unnest((by_job).order_key) AS order_key,
                unnest((by_job).partition_key) AS partition_key, unnest((by_job).delay) AS delay,
                unnest((by_job).at) AS at, unnest((by_job).expires_in) AS expires_in,
                unnest((by_job).expires_at) AS expires_at, unnest((by_job).headers) AS headers,
                unnest((by_job).context) AS context
        ) AS job, LATERAL (
            SELECT sendoff.get_due_time(batch.due_at, now, job.delay, job.at) AS due_at,
                coalesce(batch.sequence_key, job.order_key) AS sequence_key
        ) AS own WHERE id IS NOT NULL
    ), inserted_keys AS (
        INSERT INTO sendoff.pending_keys
        SELECT DISTINCT queue, sequence_key FROM admitted
        WHERE sequence_key IS NOT NULL AND due_at = now
    )
    SELECT bool_or(debounce_key IS NOT NULL), '[' || string_agg(
        CASE WHEN duplicate_of IS NULL THEN '{"ids":' || to_json(ids)::text || '}'
             ELSE '{"ids":[' || duplicate_of || '],"duplicate":true}' END, ',') || ']'
    INTO has_debounce_key, response FROM admitted;
    IF has_debounce_key THEN
        INSERT INTO sendoff.debounce_events (job_id, key)
        SELECT unnest(ids), sendoff.qualify_debounce_key(coalesce(aliases[1], task), app, debounce_key)
        FROM unnest(batches) WHERE debounce_key IS NOT NULL;
    END IF;
    PERFORM sendoff.notify_workers();
    RETURN response;
END $$;

-- Like insert_jobs, for one job whose request has only the attributes that this function reads. It
-- falls back to insert_jobs if the task is new to the queue, or the queue is full.
CREATE OR REPLACE FUNCTION sendoff.insert_job_with_options(
    request json, arguments text, timeout float8
) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan
AS $$
DECLARE
    now timestamptz := sendoff.now();
    job record;
    min_due_at timestamptz;
    response text;
    was_notified boolean;
BEGIN
    SELECT batch.*, sendoff.get_due_time(now, now, delay, at) AS due_at, capacity,
        CASE WHEN ordered THEN '' ELSE order_key END AS sequence_key
    INTO job FROM json_to_recordset(request) AS batch (
        task text COLLATE "C", queue text COLLATE "C", app text, priority integer,
        order_key text COLLATE "C", partition_key text, delay float8, at float8, expires_in float8,
        expires_at float8, headers text, context text
    ) LEFT JOIN sendoff.queues ON name = queue
    WHERE EXISTS (SELECT FROM sendoff.task_queues WHERE task = batch.task AND queue = batch.queue);
    IF NOT FOUND OR (CASE WHEN job.capacity IS NOT NULL
        THEN sendoff.acquire_permits(job.queue, job.capacity, 1) = 0 END)
    THEN
        RETURN sendoff.insert_jobs(request, arguments, timeout);
    END IF;
    IF job.sequence_key IS NOT NULL THEN
        IF job.due_at = now THEN
            INSERT INTO sendoff.pending_keys VALUES (job.queue, job.sequence_key);
        END IF;
        SELECT * INTO min_due_at
        FROM sendoff.find_future_due_time(job.queue, job.sequence_key, NULL, NULL, now);
    END IF;
    INSERT INTO sendoff.jobs (
        due_at, created_at, state, sort_priority, queue, task, payload, expires_at, sequence_key,
        order_key, headers, context, app, partition_key)
    VALUES (
        greatest(job.due_at, min_due_at), now,
        sendoff.get_initial_state(job.due_at > now, job.sequence_key IS NOT NULL),
        -coalesce(job.priority, 0), job.queue, job.task, arguments,
        coalesce(sendoff.add_seconds(now, job.expires_in), to_timestamp(job.expires_at)),
        job.sequence_key, nullif(job.order_key, ''), job.headers, job.context, job.app,
        coalesce(job.partition_key, ''))
    RETURNING '[{"ids":[' || id::text || ']}]', sendoff.notify_workers() INTO response, was_notified;
    RETURN response;
END $$;

-- The fast path, for one job with no option but its priority. It falls back if the task
-- is new to the queue, or the queue is ordered or full. `app_name` is '' for an App with no name.
CREATE OR REPLACE FUNCTION sendoff.insert_job(
    task_name text, queue_name text, priority integer, arguments text, app_name text, timeout float8
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    now timestamptz := sendoff.now();
    response text;
    was_notified boolean;
BEGIN
    INSERT INTO sendoff.jobs (due_at, created_at, state, sort_priority, queue, task, payload, app)
    SELECT now, now, 'ready', -priority, queue_name, task_name, arguments, nullif(app_name, '')
    WHERE CASE
        WHEN NOT EXISTS (
            SELECT FROM sendoff.task_queues WHERE task = task_name AND queue = queue_name)
        THEN false
        ELSE coalesce((
            SELECT CASE WHEN ordered THEN false WHEN capacity IS NULL THEN true
                        ELSE sendoff.acquire_permits(name, capacity, 1) = 1 END
            FROM sendoff.queues WHERE name = queue_name), true) END
    -- PL/pgSQL would prepare each of these as a separate expression in every transaction.
    RETURNING '[{"ids":[' || id::text || ']}]', sendoff.notify_workers() INTO response, was_notified;
    IF response IS NULL THEN
        RETURN sendoff.insert_job_with_options(json_build_array(json_build_object(
            'task', task_name, 'queue', queue_name, 'priority', priority, 'job_count', 1,
            'app', nullif(app_name, ''))),
            arguments, timeout);
    END IF;
    RETURN response;
END $$;
