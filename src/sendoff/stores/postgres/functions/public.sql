-- The documented SQL interface, for triggers and for programs in other languages.

CREATE OR REPLACE FUNCTION sendoff.validate_text(option text, value text, max_bytes integer)
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF octet_length(value) NOT BETWEEN 1 AND max_bytes THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            '%s is %s bytes long: pass from 1 to %s', option, octet_length(value), max_bytes);
    ELSIF option IN ('task', 'queue') AND (value IS NULL OR value ~ '[[:cntrl:]]|^sendoff:') THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            '%s=%L: pass a printable name that does not begin with "sendoff:"', option, value);
    END IF;
    RETURN value;
END $$;

-- Validates its arguments as Python's enqueue does, and calls insert_jobs. `admission` is 'accepted',
-- 'duplicate' or 'shed', or else 'full' or 'contended', in which case nothing was stored.
CREATE OR REPLACE FUNCTION sendoff.try_enqueue(
    task text, arguments anycompatible DEFAULT '{}'::text, queue text DEFAULT NULL,
    priority integer DEFAULT NULL, order_key text DEFAULT NULL, idempotency_key text DEFAULT NULL,
    delay interval DEFAULT NULL, at timestamptz DEFAULT NULL, expires interval DEFAULT NULL,
    headers jsonb DEFAULT NULL, block_for interval DEFAULT '10 s', app text DEFAULT NULL,
    partition_key text DEFAULT NULL, debounce_key text DEFAULT NULL,
    debounce_delay interval DEFAULT NULL, debounce_max_delay interval DEFAULT NULL,
    OUT id bigint, OUT admission text, OUT reason text
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    deadline timestamptz := clock_timestamp() + coalesce(block_for, '0');
    payload text := arguments::text;
    -- The options that the task declares, as a worker last stored them.
    defaults json := coalesce(
        (SELECT min(value) FROM sendoff.metadata WHERE section = 'tasks'
            AND key BETWEEN sendoff.qualify_name(task, coalesce(app, ''))
                        AND sendoff.qualify_name(task, coalesce(app, '~'))
         HAVING count(DISTINCT value) = 1),
        (SELECT value FROM sendoff.metadata WHERE section = 'tasks' AND key = task));
    request json;
    result json;
BEGIN
    IF octet_length(payload) > 1048576 THEN
        RAISE program_limit_exceeded USING MESSAGE = format(
            'the arguments take %s bytes, over the limit of 1 MiB: pass an id', octet_length(payload));
    ELSIF json_typeof(payload::json) IS DISTINCT FROM 'object' THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'the arguments must be one JSON object, like {"user": 7}';
    ELSIF jsonb_typeof(headers) <> 'object' OR octet_length(headers::text) > 16384
        OR headers @? 'strict $.* ? (@.type() == "object" || @.type() == "array")' THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'headers map strings to strings, numbers, booleans or null, in up to 16 KiB';
    ELSIF app !~ '^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$' THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'app=%L is invalid: pass the name of an App, as in App(name="shop")', app);
    ELSIF delay IS NOT NULL AND at IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = 'delay and at are mutually exclusive: pass one';
    ELSIF greatest(delay, expires, debounce_delay, debounce_max_delay) > '100 years'
        OR least(delay, expires, debounce_delay, debounce_max_delay) < '0'
        OR at NOT BETWEEN '1971-01-01' AND '9999-01-01' OR abs(priority::bigint) > 1e9 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'pass a delay or expiry of up to 100 years, '
            || 'a time from 1971 to 9998, and a priority within a billion of 0';
    ELSIF debounce_key IS NULL AND num_nonnulls(debounce_delay, debounce_max_delay) > 0 THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'debounce_delay and debounce_max_delay require debounce_key: pass it too';
    ELSIF debounce_key IS NOT NULL AND num_nonnulls(order_key, idempotency_key, delay, at) > 0 THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'debounce_key is mutually exclusive with order_key, idempotency_key, delay and at';
    ELSIF debounce_max_delay < debounce_delay THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'debounce_max_delay is less than debounce_delay: increase it, or omit it';
    ELSIF expires <= nullif(coalesce(delay, debounce_delay), '0') THEN
        RAISE invalid_parameter_value USING MESSAGE = 'the job would expire before it is due: '
            || 'expires counts from the enqueue, so add the delay to it';
    END IF;
    IF debounce_key IS NOT NULL AND app IS NULL THEN
        -- Debounce keys belong to an App, so the job takes the only App that has declared its task.
        app := split_part(min(key), chr(31) || 'app:', 2) FROM sendoff.metadata
        WHERE section = 'tasks' AND key BETWEEN sendoff.qualify_name(task, '')
            AND sendoff.qualify_name(task, '~')
        HAVING count(*) = 1;
    END IF;
    queue := coalesce(queue, defaults ->> 'queue', (
        SELECT min(route.queue) FROM sendoff.task_queues AS route WHERE route.task = task
        HAVING count(DISTINCT route.queue) = 1), 'default');
    request := json_build_array(json_build_object(
        'task', sendoff.validate_text('task', task, 255),
        'queue', sendoff.validate_text('queue', queue, 255),
        'priority', coalesce(priority, (defaults ->> 'priority')::integer),
        'order_key', sendoff.validate_text('order_key', order_key, 1024),
        'partition_key', sendoff.validate_text('partition_key', partition_key, 1024),
        'idempotency_key', sendoff.validate_text('idempotency_key', idempotency_key, 1024),
        'debounce_key', sendoff.validate_text('debounce_key', debounce_key, 1024),
        'debounce_delay', date_part('epoch', debounce_delay),
        'debounce_max_delay', date_part('epoch', debounce_max_delay),
        'idempotency_window', coalesce((defaults ->> 'idempotency_window')::float8, 86400),
        'delay', date_part('epoch', delay), 'at', sendoff.to_epoch(at),
        'expires_in', date_part('epoch', expires), 'headers', headers::text,
        'aliases', defaults -> 'aliases', 'app', app, 'job_count', 1));
    LOOP
        result := sendoff.insert_jobs(
            request, payload, greatest(0.1, date_part('epoch', deadline - clock_timestamp())));
        EXIT WHEN json_typeof(result) = 'array' OR clock_timestamp() >= deadline
            OR result ->> 'overflow' <> 'block' OR result ->> 'deadlock' = 'true';
        PERFORM pg_sleep(0.02);
    END LOOP;
    id := result -> 0 -> 'ids' ->> 0;
    admission := CASE WHEN result ->> 'type' = 'CapacityExceeded' THEN 'full'
                      WHEN result ->> 'type' = 'LockConflict' THEN 'contended'
                      WHEN result -> 0 ->> 'duplicate' = 'true' THEN 'duplicate'
                      WHEN id IS NULL THEN 'shed' ELSE 'accepted' END;
    reason := CASE admission
        WHEN 'full' THEN format('queue "%s" is full (%2$s of %2$s jobs): retry later, '
            || 'raise capacity, or add workers', queue, result ->> 'capacity')
        WHEN 'contended' THEN 'another open transaction has taken this idempotency key: try again' END;
END $$;

-- Calls try_enqueue and raises an error if nothing was stored, so that a trigger cannot lose a job.
CREATE OR REPLACE FUNCTION sendoff.enqueue(
    task text, arguments anycompatible DEFAULT '{}'::text, queue text DEFAULT NULL,
    priority integer DEFAULT NULL, order_key text DEFAULT NULL, idempotency_key text DEFAULT NULL,
    delay interval DEFAULT NULL, at timestamptz DEFAULT NULL, expires interval DEFAULT NULL,
    headers jsonb DEFAULT NULL, block_for interval DEFAULT '10 s', app text DEFAULT NULL,
    partition_key text DEFAULT NULL, debounce_key text DEFAULT NULL,
    debounce_delay interval DEFAULT NULL, debounce_max_delay interval DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    outcome record := sendoff.try_enqueue(
        task, arguments, queue, priority, order_key, idempotency_key, delay, at, expires, headers,
        block_for, app, partition_key, debounce_key, debounce_delay, debounce_max_delay);
BEGIN
    IF outcome.reason IS NOT NULL THEN
        RAISE USING MESSAGE = outcome.reason, ERRCODE = CASE outcome.admission
            WHEN 'full' THEN 'configuration_limit_exceeded' ELSE 'lock_not_available' END;
    END IF;
    RETURN outcome.id;
END $$;
