-- The history, which core/history.py describes, and the scan of stored jobs for a search.

-- Repeats Masker.is_sensitive of core/masking.py.
CREATE OR REPLACE FUNCTION sendoff.is_sensitive(name text, sensitive_names text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT lower(name) = ANY (sensitive_names) OR lower(name COLLATE "C")
        ~ 'passw(or)?d|passphrase|secret(?!ar)|(?<!max_)token(?!i[sz]|s?_?count)|api[-_ ]?key|authorization$'
$$;

-- Returns `value`, which is called `name`, with its sensitive values masked. With `cuts_strings`,
-- long strings are cut. An object or array ends at the member that takes it past 1,024 bytes.
CREATE OR REPLACE FUNCTION sendoff.mask_json(
    name text, value json, sensitive_names text[], cuts_strings boolean
) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    kind text := json_typeof(value);
    members text;
    member record;
BEGIN
    IF kind <> 'null' AND sendoff.is_sensitive(name, sensitive_names) THEN
        RETURN '"***"';
    ELSIF kind = 'string' AND cuts_strings AND length(value #>> '{}') > 100 THEN
        RETURN to_json(left(value #>> '{}', 100) || '...');
    ELSIF kind NOT IN ('object', 'array') THEN
        RETURN value;
    END IF;
    FOR member IN
        SELECT to_json(item.key)::text || ':' AS prefix, item.key, item.value
        FROM json_each(CASE kind WHEN 'object' THEN value END) AS item
        UNION ALL SELECT '', name || '.' || item.ordinality - 1, item.value
        FROM json_array_elements(CASE kind WHEN 'array' THEN value END) WITH ORDINALITY AS item
    LOOP
        members := concat_ws(',', members,
            member.prefix || sendoff.mask_json(member.key, member.value, sensitive_names, cuts_strings));
        EXIT WHEN octet_length(members) > 1024;
    END LOOP;
    RETURN CASE kind WHEN 'object' THEN concat('{', members, '}') ELSE concat('[', members, ']') END;
END $$;

-- Repeats summarize_json of core/summary.py, for a value that is called `name`.
CREATE OR REPLACE FUNCTION sendoff.summarize_json(name text, source text, sensitive_names text[])
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    summary text;
    prefix text;
BEGIN
    summary := sendoff.mask_json(name, source::json, sensitive_names, false);
    IF octet_length(summary) > 1024 THEN
        summary := sendoff.mask_json(name, source::json, sensitive_names, true);
    END IF;
    prefix := left(summary, 1024);
    WHILE octet_length(summary) > 1024 LOOP
        summary := '{"...":' || to_json(prefix)::text || '}';
        prefix := left(prefix, length(prefix) * 1024 / octet_length(summary) - 1);
    END LOOP;
    RETURN summary;
EXCEPTION WHEN data_exception OR statement_too_complex THEN
    -- The text is not JSON, or has an escape such as \u0000 that PostgreSQL cannot read.
    RETURN '{"...":"***"}';
END $$;

-- Returns the summary of a job's payload or headers. A message keeps its other fields whole.
CREATE OR REPLACE FUNCTION sendoff.summarize_job_text(source text, sensitive_names text[])
RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    -- Repeats mask_url_passwords of core/masking.py.
    source := regexp_replace(source, E'(://[^ /:"\\\\?#]*:)[^ /"\\\\?#]+@', E'\\1***@', 'g');
    IF source IS NULL OR octet_length(source) <= 1024 AND sensitive_names = '{}'
        AND lower(source COLLATE "C") !~ 'pass|secret|token|api|authorization|"original"'
    THEN
        RETURN source;
    ELSIF NOT starts_with(source, '{"$":"message"') THEN
        RETURN sendoff.summarize_json('', source, sensitive_names);
    END IF;
    BEGIN
        RETURN '{' || string_agg(to_json(key)::text || ':' || CASE
            WHEN key = 'body' THEN sendoff.summarize_json(key, value::text, sensitive_names)
            WHEN key IN ('headers', 'attributes')
                THEN sendoff.summarize_json('', value::text, sensitive_names)
            WHEN key = 'content' THEN (value::jsonb - 'original')::text
            ELSE value::text END, ',') || '}'
        FROM json_each(source::json) WHERE key <> 'hints';
    EXCEPTION WHEN data_exception THEN
        RETURN '{"...":"***"}';
    END;
END $$;

-- Repeats StoredPolicies.get_policy of core/history.py.
CREATE OR REPLACE FUNCTION sendoff.get_history_policy(
    task_name text, app_name text, OUT retention float8, OUT sensitive_names text[]
) LANGUAGE sql STABLE AS $$
    SELECT coalesce(min((metadata.value::json ->> 'retention')::float8), 86400),
        coalesce(array_agg(name) FILTER (WHERE name IS NOT NULL), '{}')
    FROM sendoff.metadata
        LEFT JOIN json_array_elements_text(metadata.value::json -> 'sensitive_names') AS name ON true
    WHERE section = 'history policies' AND (starts_with(task_name, 'sendoff:') OR CASE
        WHEN app_name <> '' THEN key = task_name || E'\x1fapp:' || app_name
        ELSE split_part(key, E'\x1fapp:', 1) = task_name END)
$$;

-- Inserts the records of the pending jobs among `job_ids`, which the caller has locked and is about
-- to delete. Dead jobs and messages leave no record.
CREATE OR REPLACE FUNCTION sendoff.record_cancellations(queue_name text, job_ids bigint[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    now float8 := sendoff.to_epoch(sendoff.now());
BEGIN
    INSERT INTO sendoff.history (
        min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, records)
    SELECT min_job_id, max_job_id, cardinality(ids), now, now, policy.retention, concat(
        '{"queue":', to_json(queue_name), ',"app":' || to_json(app)::text,
        ',"state":"cancelled","base_time":', to_json(now), ',"retention":', policy.retention,
        ',"entries":[', (
            SELECT string_agg(json_build_array(
                id, task, sendoff.summarize_job_text(payload, policy.sensitive_names),
                (sendoff.to_epoch(created_at) * 1e6)::bigint, 0, 0, json_strip_nulls(json_build_object(
                    'order_key', order_key, 'partition_key', nullif(partition_key, ''),
                    'headers', sendoff.summarize_job_text(headers, policy.sensitive_names),
                    'failure_count', nullif(attempts, 0), 'priority', nullif(-sort_priority, 0),
                    'due_after', nullif(date_part('epoch', due_at - created_at), 0),
                    'debounce_key', debounce_key, 'last_failure', sendoff.get_last_failure(failures)
                )))::text, ',')
            FROM sendoff.jobs WHERE id = ANY (ids)), ']}')
    FROM (
        SELECT task, app, min(id) AS min_job_id, max(id) AS max_job_id, array_agg(id) AS ids
        FROM sendoff.jobs
        WHERE id = ANY (job_ids) AND queue = queue_name AND state::text NOT IN ('dead', 'done')
            AND NOT starts_with(queue_name, 'sendoff:')
        GROUP BY task, app) AS cancelled, sendoff.get_history_policy(task, app) AS policy
    WHERE policy.retention > 0;
END $$;

-- Returns `history` for a batch of which only the jobs with `ended_ids` were still held.
CREATE OR REPLACE FUNCTION sendoff.restrict_history_row(history sendoff.history_row, ended_ids bigint[])
RETURNS sendoff.history_row LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    history.record_count := least(history.record_count, coalesce(cardinality(ended_ids), 0));
    history.records := '{"ended_ids":' || to_json(ended_ids)::text || ',' || substr(history.records, 2);
    RETURN history;
END $$;

CREATE OR REPLACE FUNCTION sendoff.list_history_rows(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    job_id bigint := request ->> 'job_id';
BEGIN
    RETURN json_build_object('now', sendoff.to_epoch(sendoff.now()), 'rows', coalesce(json_agg(listed), '[]'))
    FROM (
        SELECT id, min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention
        FROM sendoff.history WHERE job_id IS NULL OR job_id BETWEEN min_job_id AND max_job_id
        ORDER BY id) AS listed;
END $$;

-- Returns the row count on the first line, and then the records.
CREATE OR REPLACE FUNCTION sendoff.read_history_rows(request json) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    row_ids bigint[] := ARRAY(SELECT json_array_elements_text(request -> 'row_ids'));
    terms text[] := ARRAY(SELECT json_array_elements_text(request -> 'terms'));
BEGIN
    RETURN concat(count(*), E'\n', string_agg(records, E'\n')
        FILTER (WHERE terms = '{}' OR EXISTS (
            SELECT FROM unnest(terms) AS term WHERE strpos(lowered, term) > 0)))
    -- OFFSET 0 keeps the planner from repeating lower() for each term.
    FROM sendoff.history, LATERAL (SELECT lower(records) AS lowered OFFSET 0) AS row_text
    WHERE id = ANY (row_ids);
END $$;

CREATE OR REPLACE FUNCTION sendoff.apply_history_compaction(request json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    merged_group json;
BEGIN
    IF NOT pg_try_advisory_xact_lock(sendoff.get_lock_key('history', '')) THEN
        RETURN;
    END IF;
    DELETE FROM sendoff.history
    WHERE id = ANY (ARRAY(SELECT json_array_elements_text(request -> 'deleted_ids')::bigint));
    FOR merged_group IN SELECT json_array_elements(request -> 'merged_groups') LOOP
        WITH merged AS (
            DELETE FROM sendoff.history
            WHERE id = ANY (ARRAY(SELECT json_array_elements_text(merged_group)::bigint))
            RETURNING *
        )
        INSERT INTO sendoff.history (
            min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, records)
        SELECT min(min_job_id), max(max_job_id), sum(record_count), min(min_finished_at),
            max(max_finished_at), max(retention), string_agg(records, E'\n')
        FROM merged HAVING count(*) > 0;
    END LOOP;
END $$;

-- Serves HistoryStore.scan_jobs. Returns the ids, and the lowest id that it covers or 0 at the end.
CREATE OR REPLACE FUNCTION sendoff.scan_search_candidates(request json) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    now timestamptz := sendoff.now();
    -- NULL if there are no terms. LIKE treats _ as a wildcard, which only adds candidates.
    patterns text[] := (
        SELECT array_agg('%' || term || '%') FROM json_array_elements_text(request -> 'terms') AS term);
    query record;
    min_id bigint;
BEGIN
    SELECT * INTO query FROM json_to_record(request) AS (
        task text COLLATE "C", queue text COLLATE "C", states text[], order_key text,
        partition_key text COLLATE "C", since float8, until float8, before bigint, "limit" integer,
        app text COLLATE "C", scan_limit integer);
    min_id := coalesce((
        SELECT id FROM sendoff.jobs WHERE id < query.before
        ORDER BY id DESC OFFSET query.scan_limit - 1 LIMIT 1), 0);
    RETURN json_build_array(ARRAY(
        SELECT id FROM sendoff.jobs AS job
        WHERE id >= min_id AND id < query.before
            AND (query.task IS NULL OR job.task = query.task)
            AND (query.queue IS NULL OR job.queue = query.queue)
            AND (query.order_key IS NULL OR job.order_key = query.order_key)
            AND (query.partition_key IS NULL OR job.partition_key = query.partition_key)
            AND (query.app IS NULL OR job.app IS NULL OR job.app = query.app)
            AND CASE WHEN patterns IS NULL OR lower(payload COLLATE "C") LIKE ANY (patterns)
                OR (job.partition_key <> '' OR num_nonnulls(headers, job.order_key, debounce_key, failures) > 0)
                AND lower(concat(headers, job.order_key, job.partition_key, debounce_key, failures) COLLATE "C")
                    LIKE ANY (patterns)
            THEN sendoff.get_job_state(job, now) = ANY (query.states)
                AND sendoff.to_epoch(CASE WHEN state IN ('dead', 'done') THEN due_at ELSE created_at END)
                    BETWEEN coalesce(query.since, '-infinity') AND coalesce(query.until, 'infinity') END
        ORDER BY id DESC LIMIT query."limit"), min_id);
END $$;
