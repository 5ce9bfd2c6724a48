-- Composite types for requests. Their attributes are the fields of the structs in sendoff.core, so
-- that json_populate_record can decode them. They hold no stored data, and every upgrade recreates
-- them, with the functions that depend on them.
DROP TYPE IF EXISTS
    sendoff.insert_batch, sendoff.outcome, sendoff.final_state, sendoff.ack_batch, sendoff.freed_keys,
    sendoff.claim_cursor, sendoff.claim_request, sendoff.partition_quota, sendoff.job_filter,
    sendoff.message_selection, sendoff.rejected_message, sendoff.dedup_keys, sendoff.scanned_job,
    sendoff.history_row, sendoff.job_columns,
    sendoff.schedule_write,
    sendoff.checkpoint, sendoff.workflow_ending
CASCADE;

-- The attributes that differ between the jobs of a batch: see insert_request.py.
CREATE TYPE sendoff.job_columns AS (
    priority integer[], order_key text[] COLLATE "C", partition_key text[], delay float8[],
    at float8[], expires_in float8[], expires_at float8[], headers text[], context text[]
);

-- JobAttributes and the number of payloads. An attribute is NULL if `by_job` has it. admit_batches
-- sets the last two attributes.
CREATE TYPE sendoff.insert_batch AS (
    task text COLLATE "C", queue text COLLATE "C", priority integer, order_key text COLLATE "C",
    idempotency_key text COLLATE "C", idempotency_window float8, delay float8, at float8,
    expires_in float8, expires_at float8, headers text, context text, attachment_prefix text,
    app text COLLATE "C", order_group text COLLATE "C",
    exchange_key text, sequence_key text COLLATE "C", partition_key text, job_count integer,
    debounce_key text, debounce_delay float8, debounce_max_delay float8, workflow_step_id bigint,
    aliases text[], by_job sendoff.job_columns, ids bigint[], duplicate_of bigint
);

CREATE TYPE sendoff.outcome AS (
    id bigint, state sendoff.state, attempts integer, delay float8, error text,
    holds_key boolean, result text, payload text, is_undecodable boolean, reason text,
    callbacks json
);

-- How finish_jobs stores a job that stays in the table as 'dead' or 'done'. NULL in task, payload
-- or attempts keeps the stored value. retention is in seconds, or NULL for no limit.
-- error is recorded for attempt number failed_attempt, which defaults to the stored attempts + 1.
CREATE TYPE sendoff.final_state AS (
    id bigint, state sendoff.state, task text, payload text, attempts integer, result text,
    retention float8, error text, failed_attempt integer, holds_key boolean
);

CREATE TYPE sendoff.history_row AS (
    min_job_id bigint, max_job_id bigint, record_count integer, min_finished_at float8,
    max_finished_at float8, retention float8, records text
);

-- successor_ids is NULL unless the round trip makes one, ordinary claim from the queue. It then has
-- an element for each leased job in finished_ids: the id of its key's next job, or 0 if unknown.
CREATE TYPE sendoff.ack_batch AS (
    claim_token bigint, queue text COLLATE "C", finished_ids bigint[], released_ids bigint[],
    outcomes sendoff.outcome[], closes_claim boolean, child_results jsonb, successor_ids bigint[],
    history sendoff.history_row
);

-- The keys of a queue's deleted heads and leased jobs, which are not released yet.
CREATE TYPE sendoff.freed_keys AS (
    queue text COLLATE "C", head_keys text[], leased_keys text[], successor_ids bigint[]
);

CREATE TYPE sendoff.checkpoint AS (
    workflow_id bigint, worker_id bigint, claim_token bigint, key text COLLATE "C", kind text,
    state text, position integer, attempts integer, result text, error text, elapsed float8,
    wake_in float8, step_id bigint, signal_id bigint, resets_crashes boolean
);

-- A workflow or a child that finish_jobs has ended or deleted.
CREATE TYPE sendoff.workflow_ending AS (
    id bigint, step_id bigint, workflow_state text, was_pending boolean, has_failures boolean,
    result text, error text
);

CREATE TYPE sendoff.claim_cursor AS (sort_priority integer, due_at timestamptz, id bigint);

CREATE TYPE sendoff.claim_request AS (
    claim_token bigint, queue text COLLATE "C", tasks text[], "limit" integer, isolated boolean,
    app text COLLATE "C", cursors sendoff.claim_cursor[], partition_cursor text COLLATE "C",
    max_skipped_partitions integer, scan_resume_delay float8, skips_ready_jobs boolean,
    max_partitions integer
);

-- A claimable job that a scan has read but not locked.
CREATE TYPE sendoff.scanned_job AS (key text COLLATE "C", row_id tid);

-- How many jobs a partition may start, and its token bucket if it has a rate.
CREATE TYPE sendoff.partition_quota AS (
    key text COLLATE "C", start_count integer, has_second_job boolean,
    tokens float8, refill float8, burst float8
);

CREATE TYPE sendoff.job_filter AS (
    id bigint, queue text COLLATE "C", task text COLLATE "C", states text[], after bigint,
    "limit" bigint, ids bigint[], heads_only boolean, sequence_key text COLLATE "C",
    preview_only boolean, rerun_mode text, app text COLLATE "C", app_tasks text[], partition_key text COLLATE "C",
    before bigint, newest_first boolean, retrying boolean, skips_compensations boolean
);

-- The fields that PeekRequest and LeaseRequest share, and the store's limits.
CREATE TYPE sendoff.message_selection AS (
    queue text COLLATE "C", "limit" integer, skip_ids bigint[], max_bytes integer,
    overflow_prefix text COLLATE "C"
);

CREATE TYPE sendoff.rejected_message AS (task text, payload text, error text, attachment_prefix text);

CREATE TYPE sendoff.dedup_keys AS (
    scope text COLLATE "C", keys json, stored_at float8, prune_before float8, duplicate_count integer
);

-- batch is an insert_batch of one job, whose payload is separate. Both are NULL if there is no run.
CREATE TYPE sendoff.schedule_write AS (
    index integer, schedule sendoff.schedules, batch json, payload text, is_deletion boolean
);
