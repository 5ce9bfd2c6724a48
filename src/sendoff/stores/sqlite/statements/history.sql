-- name: history_columns
min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, records

-- name: history_values
:min_job_id, :max_job_id, :record_count, :min_finished_at, :max_finished_at, :retention, :records

-- name: insert_history_row
INSERT INTO sendoff_history ({history_columns}) VALUES ({history_values});

-- name: insert_history_row_if_held
INSERT INTO sendoff_history ({history_columns}) SELECT {history_values} WHERE :job_count = (
    SELECT count(*) FROM sendoff_jobs NOT INDEXED
    WHERE {in_id_list} AND worker_id = :worker_id AND claim_token = :claim_token);

-- name: list_cancelled_jobs
-- Each array is the queue, the App and a HistoryEntry. Dead jobs and messages leave no record.
SELECT json_group_array(json_array(queue, app, json_array(
    id, task, payload, CAST(created_at * 1e6 + 0.5 AS INTEGER), 0, 0, json_object(
        'order_key', order_key, 'partition_key', nullif(partition_key, ''), 'headers', headers,
        'failure_count', attempts, 'due_after', due_at - created_at, 'priority', -sort_priority,
        'debounce_key', debounce_key, 'last_failure', json({last_failure})))))
FROM sendoff_jobs NOT INDEXED
WHERE {in_id_list} AND {meets_precondition} AND state NOT IN ('dead', 'done')
    AND queue NOT GLOB 'sendoff:*';

-- name: last_failure
json_set(failures -> '$[#-1]', '$.error', substr(
    failures ->> '$[#-1].error', 1, instr((failures ->> '$[#-1].error') || char(10), char(10)) - 1))

-- name: list_history_rows
-- The fields of HistoryRow. JSON would cost several times as much, for formatting the times.
SELECT min_job_id, max_job_id, record_count, min_finished_at, max_finished_at, retention, '', id
FROM sendoff_history WHERE :job_id IS NULL OR :job_id BETWEEN min_job_id AND max_job_id;

-- name: read_history_rows
SELECT CAST(records AS BLOB) FROM sendoff_history WHERE {in_id_list};

-- name: merge_history_rows
INSERT INTO sendoff_history ({history_columns})
SELECT min(min_job_id), max(max_job_id), sum(record_count), min(min_finished_at),
    max(max_finished_at), retention, group_concat(records, char(10))
FROM sendoff_history WHERE {in_id_list} GROUP BY retention;

-- name: delete_history_rows
DELETE FROM sendoff_history WHERE {in_id_list};

-- name: get_last_history_id
SELECT coalesce(max(id), 0) FROM sendoff_history;

-- name: delete_later_history_rows
DELETE FROM sendoff_history WHERE id > :row_id;

-- name: find_scan_start
-- The lowest id among the next :scan_limit jobs, or 0 if fewer remain.
SELECT coalesce((
    SELECT id FROM sendoff_jobs NOT INDEXED WHERE id < :before
    ORDER BY id DESC LIMIT 1 OFFSET :scan_limit - 1), 0);

-- name: scan_jobs
SELECT json_group_array(id) FROM (
    SELECT id FROM (
        SELECT id, payload || coalesce(headers, '') || coalesce(order_key, '') || partition_key
            || coalesce(debounce_key, '') || coalesce(failures, '') AS text
        FROM sendoff_jobs NOT INDEXED
        WHERE id >= :min_id AND id < :before
            AND (:task IS NULL OR task = :task) AND (:queue IS NULL OR queue = :queue)
            AND (:order_key IS NULL OR order_key = :order_key)
            AND (:partition_key IS NULL OR partition_key = :partition_key)
            AND (:app IS NULL OR app IS NULL OR app = :app)
            AND (:since IS NULL OR iif(state IN ('dead', 'done'), due_at, created_at) >= :since)
            AND (:until IS NULL OR iif(state IN ('dead', 'done'), due_at, created_at) <= :until)
            AND instr(:states, {visible_state}))
    -- The first term has a parameter of its own, since a subquery for each job is slow.
    WHERE instr(lower(text), :first_term) OR :other_terms <> '[]' AND EXISTS (
        SELECT 1 FROM json_each(:other_terms) AS term WHERE instr(lower(text), term.value))
    ORDER BY id DESC LIMIT :limit);

-- name: upsert_history_policies
INSERT INTO sendoff_metadata SELECT :section, key, value FROM json_each(:entries) WHERE true
ON CONFLICT DO UPDATE SET value = excluded.value WHERE value <> excluded.value;
