-- Schema version 2. Release 0.1 reads oldest_code, and stops when it exceeds 1.
UPDATE sendoff.schema SET version = 2, oldest_code = 2;

-- 1. Remove the routines and request types of release 0.1, so that its processes can write nothing.
-- functions/ creates the current ones in the same transaction. A new store has no routines yet.

DROP TRIGGER loosen_folder ON sendoff.jobs;
DROP ROUTINE IF EXISTS
    sendoff.adjust_room, sendoff.admit, sendoff.as_claimed, sendoff.census, sendoff.check_text,
    sendoff.count_jobs, sendoff.count_running, sendoff.count_shed, sendoff.declare,
    sendoff.describe_full, sendoff.dispatch, sendoff.enqueue_bundles, sendoff.enqueue_plain,
    sendoff.epoch, sendoff.exchange, sendoff.finish, sendoff.fire, sendoff.folder_lock,
    sendoff.hint, sendoff.is_pending, sendoff.is_selected, sendoff.jobs_between, sendoff.jobs_of,
    sendoff.join, sendoff.last_ticks, sendoff.later, sendoff.leave_line, sendoff.list_jobs,
    sendoff.lock_key, sendoff.lock_selected, sendoff.look, sendoff.loosen_folder,
    sendoff.lowest_by_kind, sendoff.matching, sendoff.now, sendoff.outlook, sendoff.perform,
    sendoff.pick, sendoff.promote_due, sendoff.promote_lines, sendoff.quota, sendoff.read_section,
    sendoff.recount_room, sendoff.release, sendoff.remove, sendoff.renew, sendoff.rerun,
    sendoff.retire, sendoff.settle, sendoff.shift_room, sendoff.shown_state,
    sendoff.store_outcomes, sendoff.supply, sendoff.survey, sendoff.take,
    sendoff.take_idempotency_key, sendoff.take_room, sendoff.tidy, sendoff.transfer,
    sendoff.unreferenced, sendoff.vacate, sendoff.vitals, sendoff.with_failure,
    sendoff.write_section;
-- The public functions gain a parameter, which CREATE OR REPLACE would make an ambiguous overload.
DROP FUNCTION IF EXISTS
    sendoff.enqueue(text, anycompatible, text, integer, text, text, interval, timestamptz, interval,
        jsonb, interval),
    sendoff.try_enqueue(text, anycompatible, text, integer, text, text, interval, timestamptz,
        interval, jsonb, interval);
DROP TYPE sendoff.bundle, sendoff.settlement, sendoff.outcome, sendoff.ending, sendoff.reject,
    sendoff.memory, sendoff.demand, sendoff.place, sendoff.selection;

-- 2. Rename tables, columns, indexes and sequences.

ALTER TABLE sendoff.jobs RENAME rank TO sort_priority;
ALTER TABLE sendoff.jobs RENAME isolated TO is_isolated;
ALTER TABLE sendoff.jobs RENAME overran TO timed_out;
ALTER TABLE sendoff.jobs RENAME head TO is_head;
ALTER TABLE sendoff.jobs RENAME owner TO worker_id;
ALTER TABLE sendoff.jobs RENAME token TO claim_token;
ALTER TABLE sendoff.jobs RENAME line TO sequence_key;
ALTER TABLE sendoff.jobs RENAME folder TO attachment_prefix;
ALTER INDEX sendoff.jobs_folder RENAME TO jobs_attachment_prefix;

ALTER TABLE sendoff.claims RENAME worker TO worker_id;
ALTER TABLE sendoff.claims RENAME token TO claim_token;
ALTER TABLE sendoff.claims RENAME jobs TO job_ids;

ALTER TABLE sendoff.workers RENAME beat TO heartbeat_count;
ALTER TABLE sendoff.workers RENAME beat_at TO heartbeat_at;

ALTER TABLE sendoff.queues RENAME allowance TO tokens;
ALTER TABLE sendoff.queues RENAME allowance_at TO tokens_updated_at;

ALTER TABLE sendoff.placements RENAME TO task_queues;
ALTER INDEX sendoff.placements_task_queue_idx RENAME TO task_queues_task_queue_idx;

ALTER TABLE sendoff.wakeups RENAME TO pending_keys;
ALTER TABLE sendoff.pending_keys RENAME line TO sequence_key;
ALTER INDEX sendoff.wakeups_queue_idx RENAME TO pending_keys_queue_idx;

ALTER TABLE sendoff.room RENAME TO capacity_permits;
ALTER INDEX sendoff.room_pkey RENAME TO capacity_permits_pkey;
ALTER SEQUENCE sendoff.spare_slots RENAME TO extra_permit_slots;

ALTER TABLE sendoff.loose_folders RENAME TO attachment_gc_queue;
ALTER TABLE sendoff.attachment_gc_queue RENAME folder TO attachment_prefix;
ALTER INDEX sendoff.loose_folders_folder_idx RENAME TO attachment_gc_queue_attachment_prefix_idx;

ALTER TABLE sendoff.registry RENAME TO metadata;
ALTER INDEX sendoff.registry_pkey RENAME TO metadata_pkey;
ALTER TABLE sendoff.revisions RENAME TO metadata_revisions;
ALTER INDEX sendoff.revisions_pkey RENAME TO metadata_revisions_pkey;

ALTER TABLE sendoff.turns RENAME TO leases;
ALTER TABLE sendoff.leases RENAME holder TO holder_id;
ALTER TABLE sendoff.leases RENAME since TO acquired_at;
ALTER TABLE sendoff.leases RENAME until TO expires_at;
ALTER INDEX sendoff.turns_pkey RENAME TO leases_pkey;

ALTER TABLE sendoff.seen RENAME TO inbox_dedup_keys;
ALTER INDEX sendoff.seen_pkey RENAME TO inbox_dedup_keys_pkey;
ALTER INDEX sendoff.seen_scope_at_idx RENAME TO inbox_dedup_keys_scope_at_idx;

ALTER SEQUENCE sendoff.last_hint RENAME TO last_notify_time;

-- 3. Add columns, tables and indexes.

ALTER TABLE sendoff.jobs
    -- The App that owns the job. Any App's worker may claim a job that has none.
    ADD app text COLLATE "C",
    -- functions/ordering.sql describes these two.
    ADD order_group text COLLATE "C",
    ADD exchange_key text,
    -- Set while the job waits for a worker that can decode its arguments.
    ADD undecodable_since timestamptz;
CREATE INDEX jobs_group_key ON sendoff.jobs (order_group, order_key, is_head DESC, due_at, id)
WHERE order_group IS NOT NULL AND (is_head OR state = 'waiting');
CREATE INDEX jobs_group_exchange
ON sendoff.jobs (order_group, exchange_key, is_head DESC, due_at, id)
WHERE exchange_key IS NOT NULL AND (is_head OR state = 'waiting');

-- functions/partitions.sql describes partitions.
ALTER TABLE sendoff.jobs ADD partition_key text COLLATE "C" NOT NULL DEFAULT '';
DROP INDEX sendoff.jobs_ready;
-- Every key is unique, so deduplication before a page split would only take time.
CREATE INDEX jobs_ready ON sendoff.jobs (queue, is_isolated, partition_key, sort_priority, due_at, id)
WITH (deduplicate_items = off) WHERE state = 'ready';
ALTER TABLE sendoff.queues
    ADD partition_concurrency integer,
    ADD partition_rate text,
    ADD partition_refill float8,
    ADD partition_burst float8;

-- settings is a PartitionOverride that is not empty.
CREATE TABLE sendoff.partition_overrides (
    queue text COLLATE "C",
    partition_key text COLLATE "C",
    settings jsonb NOT NULL,
    PRIMARY KEY (queue, partition_key)
);
CREATE INDEX partition_overrides_rate ON sendoff.partition_overrides (queue)
WHERE settings ->> 'rate' IS NOT NULL;

-- The token buckets of partitions with a rate. A bucket is deleted once it is full again. Times are
-- Unix timestamps.
CREATE TABLE sendoff.partition_buckets (
    queue text COLLATE "C",
    partition_key text COLLATE "C",
    tokens float8 NOT NULL,
    updated_at float8 NOT NULL,
    full_at float8 NOT NULL,
    PRIMARY KEY (queue, partition_key)
) WITH (vacuum_truncate = false);
CREATE INDEX partition_buckets_expiry ON sendoff.partition_buckets (full_at);

-- The keys of order groups that a job has released since a worker last claimed.
CREATE TABLE sendoff.pending_group_keys (
    order_group text COLLATE "C" NOT NULL,
    order_key text NOT NULL,
    exchange_key text
) WITH (vacuum_truncate = false);
CREATE INDEX ON sendoff.pending_group_keys (order_group);
ALTER TABLE sendoff.pending_group_keys REPLICA IDENTITY FULL;

-- core/debounce.py and functions/debounce.sql describe these columns and tables.
ALTER TABLE sendoff.jobs ADD debounce_key text, ADD debounce_delay float8, ADD debounce_max_delay float8;

CREATE TABLE sendoff.debounce_events (
    ordinal bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    job_id bigint NOT NULL,
    key text COLLATE "C"                        -- for an enqueue: the task, App and debounce key
) WITH (vacuum_truncate = false);
CREATE INDEX ON sendoff.debounce_events (key) WHERE key IS NOT NULL;

CREATE TABLE sendoff.debounced_jobs (
    job_id bigint PRIMARY KEY,
    ordinal bigint GENERATED BY DEFAULT AS IDENTITY,    -- ascends in order of commit
    burst_id bigint NOT NULL,
    enqueue_count bigint NOT NULL DEFAULT 1,
    first_at timestamptz,
    last_at timestamptz NOT NULL,
    has_ended boolean NOT NULL DEFAULT false,           -- as of the last merge
    key text COLLATE "C"                                -- NULL once it has ended and is superseded
) WITH (vacuum_truncate = false);
CREATE INDEX ON sendoff.debounced_jobs (key, ordinal) WHERE key IS NOT NULL;
CREATE INDEX ON sendoff.debounced_jobs (burst_id);

-- The burst of each replaced job, while that burst's job is stored.
CREATE TABLE sendoff.replaced_jobs (job_id bigint PRIMARY KEY, burst_id bigint NOT NULL)
WITH (vacuum_truncate = false);
CREATE INDEX ON sendoff.replaced_jobs (burst_id, job_id);

-- A bulk enqueue stores up to 100 keys in a row. The key '' always has a row of its own.
ALTER TABLE sendoff.pending_keys ADD other_keys text[] COLLATE "C";

-- The order keys whose running job is not a head. functions/key_leases.sql describes them.
CREATE TABLE sendoff.key_leases (
    queue text COLLATE "C",
    sequence_key text COLLATE "C",
    PRIMARY KEY (queue, sequence_key)
) WITH (vacuum_truncate = false);

-- A Progress, as JSON.
ALTER TABLE sendoff.jobs ADD progress text;

-- Requests to cancel claimed jobs. core/cancellation.py describes them.
CREATE TABLE sendoff.cancellation_requests (
    request_id bigint,
    job_id bigint,
    expires_at timestamptz NOT NULL,
    interrupts boolean NOT NULL,
    response text,                              -- NULL, accepted, declined or interrupted
    PRIMARY KEY (request_id, job_id)
);
CREATE INDEX ON sendoff.cancellation_requests (job_id) WHERE interrupts;

-- Finds the most urgent jobs in a burst of due ones.
CREATE INDEX jobs_scheduled_priority ON sendoff.jobs (queue, sort_priority, due_at, id)
WHERE state = 'scheduled' AND (sequence_key IS NULL OR is_head);

-- Cancelling or purging a job deletes its idempotency key.
CREATE INDEX idempotency_keys_job ON sendoff.idempotency_keys (job);

-- A checksum of the message's route and body. NULL matches any content.
ALTER TABLE sendoff.inbox_dedup_keys ADD fingerprint bigint;

-- core/schedules.py describes the columns.
ALTER TABLE sendoff.schedules RENAME last_tick TO last_run_at;
ALTER TABLE sendoff.schedules
    DROP CONSTRAINT schedules_pkey,
    ALTER last_run_at DROP NOT NULL,
    ADD app text COLLATE "C" NOT NULL DEFAULT '',
    ADD declaration text NOT NULL DEFAULT '',
    ADD task text NOT NULL DEFAULT '',
    ADD queue text NOT NULL DEFAULT '',
    ADD expression text NOT NULL DEFAULT '',
    ADD zone text NOT NULL DEFAULT '',
    ADD missed text NOT NULL DEFAULT 'once',
    ADD overlap text NOT NULL DEFAULT 'allow',
    ADD job text,
    ADD is_named boolean NOT NULL DEFAULT false,
    ADD is_upserted boolean NOT NULL DEFAULT false,
    ADD is_paused boolean NOT NULL DEFAULT false,
    ADD is_deleted boolean NOT NULL DEFAULT false,
    ADD app_tasks jsonb NOT NULL DEFAULT '[]',
    ADD handled_ranges jsonb NOT NULL DEFAULT '[]',
    ADD anchored_at float8 NOT NULL DEFAULT 0,
    ADD last_job_id bigint,
    ADD missed_run_at float8,
    ADD next_run_at float8,
    ADD evaluated_at float8,
    ADD removed_at float8,
    ADD revision bigint NOT NULL DEFAULT 1,
    ADD PRIMARY KEY (app, name);
CREATE INDEX schedules_declared ON sendoff.schedules (app) WHERE declaration <> '';
CREATE INDEX schedules_due ON sendoff.schedules (app, next_run_at) WHERE next_run_at IS NOT NULL;
CREATE INDEX schedules_evaluated ON sendoff.schedules (app, evaluated_at)
WHERE evaluated_at IS NOT NULL;

-- The records of finished jobs. core/history.py describes the columns.
CREATE TABLE sendoff.history (
    id bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    min_job_id bigint NOT NULL,
    max_job_id bigint NOT NULL,
    record_count integer NOT NULL,
    min_finished_at float8 NOT NULL,
    max_finished_at float8 NOT NULL,
    retention float8 NOT NULL,
    records text COLLATE "C" NOT NULL
) WITH (
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false,
    toast.autovacuum_vacuum_cost_delay = 0, toast.vacuum_truncate = false
);
-- The default compression would slow every acknowledgement.
DO $$ BEGIN
    ALTER TABLE sendoff.history ALTER records SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE sendoff.history ALTER records SET STORAGE EXTERNAL;
END $$;

-- core/workflows.py describes these columns and tables. Times are Unix timestamps.
ALTER TABLE sendoff.jobs ADD workflow_step_id bigint, ADD workflow_state text;

CREATE TABLE sendoff.workflow_steps (
    workflow_id bigint,
    key text COLLATE "C",
    kind text NOT NULL,
    state text NOT NULL,
    position integer NOT NULL,
    attempts integer NOT NULL,
    step_id bigint,
    child_count integer NOT NULL DEFAULT 0,
    pending_count integer NOT NULL DEFAULT 0,
    failed_count integer NOT NULL DEFAULT 0,
    -- How many children the workflow's termination has passed over to cancel them.
    swept_count integer NOT NULL DEFAULT 0,
    started_at float8 NOT NULL,
    finished_at float8,
    wake_at float8,
    result text,
    error text,
    PRIMARY KEY (workflow_id, key)
);
CREATE UNIQUE INDEX ON sendoff.workflow_steps (step_id) WHERE step_id IS NOT NULL;

-- The ids of each step's children, in chunks.
CREATE TABLE sendoff.workflow_children (
    step_id bigint,
    first_index integer,
    task_runs text NOT NULL,
    job_ids bigint[] NOT NULL,
    PRIMARY KEY (step_id, first_index)
);
ALTER TABLE sendoff.workflow_children ALTER job_ids SET STORAGE EXTERNAL;

CREATE TABLE sendoff.workflow_results (
    step_id bigint,
    job_id bigint,
    result text,
    error text,
    final_error text,
    PRIMARY KEY (step_id, job_id)
);
CREATE INDEX workflow_results_failed ON sendoff.workflow_results (step_id)
WHERE error IS NOT NULL OR final_error IS NOT NULL;

CREATE TABLE sendoff.workflow_signals (
    id bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    workflow_id bigint NOT NULL,
    name text COLLATE "C" NOT NULL,
    value text NOT NULL,
    sent_at float8 NOT NULL,
    error text
);
CREATE INDEX ON sendoff.workflow_signals (workflow_id, name, id);

-- pending_delta is added to the pending_count of the step.
CREATE TABLE sendoff.workflow_events (
    id bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
    workflow_id bigint NOT NULL,
    step_id bigint,
    pending_delta integer NOT NULL DEFAULT 0,
    is_signal boolean NOT NULL DEFAULT false
) WITH (vacuum_truncate = false);
CREATE INDEX ON sendoff.workflow_events (workflow_id);

-- 4. Convert the stored data.

-- Schedule definitions move from metadata into their rows.
UPDATE sendoff.schedules SET declaration = name,
    handled_ranges = jsonb_build_array(jsonb_build_array(last_run_at, last_run_at));
UPDATE sendoff.schedules SET task = value::json ->> 'task', queue = value::json ->> 'queue',
    expression = value::json ->> 'expression', zone = value::json ->> 'zone'
FROM sendoff.metadata WHERE section = 'schedules' AND key = name;
DELETE FROM sendoff.metadata WHERE section = 'schedules';

-- The systems that receive through a bus.
INSERT INTO sendoff.metadata
SELECT 'bus members', value::json ->> 'system', 'true' FROM sendoff.metadata
WHERE section = 'links' AND key LIKE '% receiving';

-- Makes job uids differ from those of every other store.
INSERT INTO sendoff.metadata VALUES ('uid', 'namespace', gen_random_uuid()::text);

-- This instance owns the existing attachments, unless it was created from a template that had
-- Sendoff's tables, whose oids are then lower than the database's. The value is that of
-- sendoff.get_instance_id(), which does not exist yet.
DO $$ BEGIN
    IF EXISTS (SELECT FROM sendoff.metadata WHERE section = 'file stores')
        OR EXISTS (SELECT FROM sendoff.jobs WHERE attachment_prefix IS NOT NULL)
        OR EXISTS (SELECT FROM sendoff.attachment_gc_queue)
    THEN
        INSERT INTO sendoff.metadata
        SELECT 'attachment directories', 'jobs/' || identity,
            CASE WHEN pg_database.oid < 'sendoff.schema'::regclass::oid
                THEN concat_ws(
                    ':', system_identifier, greatest(timeline_id, min_recovery_end_timeline),
                    current_setting('port'), pg_database.oid)
                ELSE 'unknown' END
        FROM sendoff.schema, pg_control_system(), pg_control_checkpoint(), pg_control_recovery(),
            pg_database
        WHERE datname = current_database();
    END IF;
END $$;
