-- The clock, advisory lock keys, notifications, and the entry points that the store calls.

-- Returns the current time. The built-in now() would return the start of the caller's transaction.
CREATE OR REPLACE FUNCTION sendoff.now() RETURNS timestamptz LANGUAGE sql
AS $$ SELECT clock_timestamp() $$;

CREATE OR REPLACE FUNCTION sendoff.add_seconds(start timestamptz, seconds float8)
RETURNS timestamptz LANGUAGE sql STABLE AS $$ SELECT start + seconds * interval '1 second' $$;

CREATE OR REPLACE FUNCTION sendoff.to_epoch(value timestamptz) RETURNS float8
LANGUAGE sql STABLE AS $$ SELECT date_part('epoch', value) $$;

-- Returns the last of `failures` with only the first line of its error, or NULL.
CREATE OR REPLACE FUNCTION sendoff.get_last_failure(failures jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_set(failures -> -1, '{error}', to_jsonb(split_part(failures -> -1 ->> 'error', E'\n', 1)))
$$;

-- Returns the key of a transaction-level advisory lock. A worker never waits for a lock that an
-- application's transaction can hold.
CREATE OR REPLACE FUNCTION sendoff.get_lock_key(purpose text, name text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$ SELECT hashtextextended('sendoff ' || purpose || ' ' || name, 0) $$;

-- Attachment prefixes share 256 locks, because the server's lock table has a fixed size.
CREATE OR REPLACE FUNCTION sendoff.get_prefix_lock_key(prefix text) RETURNS bigint
LANGUAGE sql IMMUTABLE
AS $$ SELECT sendoff.get_lock_key('attachments', (hashtext(prefix) & 255)::text) $$;

-- Identifies the cluster, its timeline, its port and the database. A promotion starts a new
-- timeline, which the checkpoint record shows only after the next checkpoint.
CREATE OR REPLACE FUNCTION sendoff.get_instance_id() RETURNS text LANGUAGE sql AS $$
    SELECT concat_ws(':', system_identifier, greatest(timeline_id, min_recovery_end_timeline),
                     current_setting('port'), oid)
    FROM pg_control_system(), pg_control_checkpoint(), pg_control_recovery(), pg_database
    WHERE datname = current_database()
$$;

-- Runs as its owner, because setval needs a privilege that application roles usually lack.
CREATE OR REPLACE FUNCTION sendoff.record_notify_time(milliseconds bigint) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
AS $$ BEGIN RETURN setval('sendoff.last_notify_time', milliseconds); END $$;

-- Sends NOTIFY, unless the session has disabled it. Returns whether it was sent.
CREATE OR REPLACE FUNCTION sendoff.send_notification() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    milliseconds bigint := date_part('epoch', clock_timestamp()) * 1000;
BEGIN
    IF current_setting('sendoff.notify', true) = 'off' THEN
        RETURN false;
    END IF;
    -- PREPARE TRANSACTION fails after NOTIFY, and the caller may be using two-phase commit.
    IF current_setting('max_prepared_transactions') <> '0'
        AND current_setting('sendoff.notify', true) IS DISTINCT FROM 'on' THEN
        RETURN false;
    END IF;
    PERFORM sendoff.record_notify_time(milliseconds), pg_notify('sendoff', '');
    RETURN true;
END $$;

-- Sends NOTIFY at most every 5 ms, because it serializes commits across the server. A notified
-- worker polls several times, which finds the jobs whose notification was skipped. The planner
-- inlines this function, so a skipped notification costs no PL/pgSQL call.
CREATE OR REPLACE FUNCTION sendoff.notify_workers() RETURNS boolean LANGUAGE sql AS $$
    SELECT CASE WHEN abs(date_part('epoch', clock_timestamp()) * 1000
                         - pg_sequence_last_value('sendoff.last_notify_time')) < 5
        THEN false ELSE sendoff.send_notification() END
$$;

-- Calls the function named `operation` in the current transaction. The statistics of a queue table
-- are always stale, so the settings restrict the planner to index scans and nested loops.
CREATE OR REPLACE FUNCTION sendoff.dispatch_operation(
    operation text, request json, payloads text DEFAULT NULL
) RETURNS text LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off
SET enable_mergejoin = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET work_mem = '64MB'
AS $$
DECLARE
    response text;
BEGIN
    -- EXECUTE plans on every call, so frequent operations are listed, as are those with payloads.
    CASE operation
        WHEN 'ack_and_claim' THEN response := sendoff.ack_and_claim(request, payloads);
        WHEN 'complete_jobs' THEN response := sendoff.complete_jobs(request);
        WHEN 'write_checkpoints' THEN response := sendoff.write_checkpoints(request, payloads);
        WHEN 'insert_children' THEN response := sendoff.insert_children(request, payloads);
        WHEN 'peek_messages' THEN response := sendoff.peek_messages(request);
        WHEN 'lease_messages' THEN response := sendoff.lease_messages(request);
        WHEN 'ack_messages' THEN PERFORM sendoff.ack_messages(request);
        WHEN 'move_messages' THEN response := sendoff.move_messages(request, payloads);
        WHEN 'insert_messages' THEN response := sendoff.insert_messages(request, payloads);
        WHEN 'read_schedules' THEN response := sendoff.read_schedules(request);
        ELSE EXECUTE format('SELECT sendoff.%I($1)', operation) INTO response USING request;
    END CASE;
    RETURN response;
END $$;

-- Calls the function named `operation` in its own transaction. It commits before the response is
-- sent, so that a client that stops reading holds no lock.
CREATE OR REPLACE PROCEDURE sendoff.run_operation(
    operation text, request json, payloads text, INOUT response text
) LANGUAGE plpgsql AS $$
BEGIN
    -- Each statement must see what was committed while the previous one acquired its locks.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    response := sendoff.dispatch_operation(operation, request, payloads);
    COMMIT;
END $$;
