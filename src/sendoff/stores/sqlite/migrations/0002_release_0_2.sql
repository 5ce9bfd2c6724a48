-- Schema version 2. A new store runs only the "schema" section. An upgrade runs all three.
--
-- The tables are rebuilt, since ALTER TABLE RENAME fails if any view or trigger of the application
-- is invalid, and its effect depends on the connection's legacy_alter_table setting.

-- section: export
CREATE TABLE sendoff_jobs_v1 AS SELECT * FROM sendoff_jobs;
CREATE TABLE sendoff_sequence_v1 AS SELECT * FROM sqlite_sequence WHERE name = 'sendoff_jobs';
CREATE TABLE sendoff_workers_v1 AS SELECT * FROM sendoff_workers;
CREATE TABLE sendoff_queues_v1 AS SELECT * FROM sendoff_queues;
CREATE TABLE sendoff_schedules_v1 AS SELECT * FROM sendoff_schedules;
DROP TABLE sendoff_jobs;
DROP TABLE sendoff_workers;
DROP TABLE sendoff_queues;
DROP TABLE sendoff_schedules;

-- section: schema
-- Times are seconds since the epoch. A running job is a ready job with a worker_id.
CREATE TABLE sendoff_jobs (
    -- insert_simple_job passes 0 to skip its row.
    id INTEGER PRIMARY KEY AUTOINCREMENT CHECK (id <> 0),
    state TEXT NOT NULL,                      -- ready, scheduled, waiting, dead or done
    queue TEXT NOT NULL,
    task TEXT NOT NULL,
    app TEXT,                                 -- NULL lets the worker of any App claim the job
    worker_id INTEGER,
    claim_token INTEGER,
    size INTEGER NOT NULL,                    -- length of payload
    sort_priority INTEGER NOT NULL,           -- negated priority, so that all index keys ascend
    due_at REAL NOT NULL,
    created_at REAL NOT NULL,
    is_head INTEGER NOT NULL DEFAULT 0,       -- holds its sequence_key
    is_isolated INTEGER NOT NULL DEFAULT 0,   -- must run alone in a process
    attempts INTEGER NOT NULL DEFAULT 0,      -- finished attempts
    crashes INTEGER NOT NULL DEFAULT 0,       -- since the last finished attempt
    timed_out INTEGER NOT NULL DEFAULT 0,     -- its process was killed after a timeout
    expires_at REAL,                          -- for a done job: when it is deleted
    undecodable_since REAL,                   -- set while no worker can decode the arguments
    partition_key TEXT NOT NULL DEFAULT '',   -- '' if it has none
    sequence_key TEXT,                        -- its order key, or '' in an ordered queue
    order_key TEXT,
    -- An order group is a set of keyed deliveries that keep their order across queues. A delivery
    -- of an ordered exchange has that exchange's key as its order_key. Any other has it as its
    -- exchange_key, so that the two kinds wait for each other.
    order_group TEXT,
    exchange_key TEXT,
    debounce_key TEXT,
    debounce_delay REAL,
    debounce_max_delay REAL,
    workflow_step_id INTEGER,                 -- set for a child or a compensation
    workflow_state TEXT,                      -- set for a workflow that has stored rows
    idempotency_key TEXT,
    idempotent_until REAL,
    aliases TEXT,                             -- JobAttributes.aliases as a JSON array
    headers TEXT,
    context TEXT,
    attachment_prefix TEXT,
    payload TEXT NOT NULL,
    result TEXT,
    progress TEXT,                            -- a Progress, as JSON
    failures TEXT
);

CREATE INDEX sendoff_jobs_ready
ON sendoff_jobs (queue, is_isolated, partition_key, sort_priority, due_at)
WHERE state = 'ready' AND worker_id IS NULL;
CREATE INDEX sendoff_jobs_running ON sendoff_jobs (worker_id) WHERE worker_id IS NOT NULL;
CREATE INDEX sendoff_jobs_scheduled ON sendoff_jobs (queue, due_at) WHERE state = 'scheduled';
CREATE INDEX sendoff_jobs_scheduled_priority ON sendoff_jobs (queue, sort_priority, due_at)
WHERE state = 'scheduled' AND (sequence_key IS NULL OR is_head);
CREATE INDEX sendoff_jobs_waiting ON sendoff_jobs (queue, sequence_key, due_at)
WHERE state = 'waiting';
CREATE UNIQUE INDEX sendoff_jobs_head ON sendoff_jobs (queue, sequence_key) WHERE is_head;
CREATE INDEX sendoff_jobs_dead ON sendoff_jobs (queue) WHERE state = 'dead';
CREATE INDEX sendoff_jobs_done ON sendoff_jobs (queue) WHERE state = 'done';
CREATE INDEX sendoff_jobs_expiry ON sendoff_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX sendoff_jobs_attachment_prefix ON sendoff_jobs (attachment_prefix)
WHERE attachment_prefix IS NOT NULL;
CREATE INDEX sendoff_jobs_group_key ON sendoff_jobs (order_group, order_key, is_head DESC, due_at)
WHERE order_group IS NOT NULL AND (is_head OR state = 'waiting');
CREATE INDEX sendoff_jobs_group_exchange
ON sendoff_jobs (order_group, exchange_key, is_head DESC, due_at)
WHERE exchange_key IS NOT NULL AND (is_head OR state = 'waiting');

-- For each waiting member of an order group: the job that blocks it, or NULL.
CREATE VIEW sendoff_blockers AS SELECT job.id AS job_id, (
    SELECT other.id FROM sendoff_jobs AS other WHERE other.id IN (
        (SELECT id FROM sendoff_jobs INDEXED BY sendoff_jobs_group_key
         WHERE order_group = job.order_group AND order_key = job.order_key
            AND (is_head OR state = 'waiting') ORDER BY is_head DESC, due_at, id LIMIT 1),
        (SELECT id FROM sendoff_jobs INDEXED BY sendoff_jobs_group_key
         WHERE order_group = job.order_group AND order_key = job.exchange_key
            AND (is_head OR state = 'waiting') ORDER BY is_head DESC, due_at, id LIMIT 1),
        (SELECT id FROM sendoff_jobs INDEXED BY sendoff_jobs_group_exchange
         WHERE order_group = job.order_group AND exchange_key = job.order_key
            AND (is_head OR state = 'waiting') ORDER BY is_head DESC, due_at, id LIMIT 1)
    ) AND (other.is_head OR (other.due_at, other.id) < (job.due_at, job.id))
) AS blocker_id
FROM sendoff_jobs AS job WHERE job.order_group IS NOT NULL AND job.state = 'waiting';

CREATE TABLE sendoff_queues (
    name TEXT PRIMARY KEY,
    settings TEXT NOT NULL,
    declared_at REAL NOT NULL,
    capacity INTEGER AS (json_extract(settings, '$.capacity')) STORED,
    ordered INTEGER AS (json_extract(settings, '$.ordered')) STORED,
    depth INTEGER,                            -- pending job count; NULL without a capacity
    tokens REAL,                              -- the rate limit's token bucket
    tokens_updated_at REAL
) WITHOUT ROWID;

-- settings is a PartitionOverride that is not empty.
CREATE TABLE sendoff_partition_overrides (
    queue TEXT,
    partition_key TEXT,
    settings TEXT NOT NULL,
    PRIMARY KEY (queue, partition_key)
) WITHOUT ROWID;
CREATE INDEX sendoff_partition_overrides_rate ON sendoff_partition_overrides (queue)
WHERE instr(settings, '"rate"');

-- The token buckets of partitions with a rate. A bucket is deleted once it is full again.
CREATE TABLE sendoff_partition_buckets (
    queue TEXT,
    partition_key TEXT,
    tokens REAL NOT NULL,
    updated_at REAL NOT NULL,
    full_at REAL NOT NULL,
    PRIMARY KEY (queue, partition_key)
) WITHOUT ROWID;
CREATE INDEX sendoff_partition_buckets_expiry ON sendoff_partition_buckets (full_at);

-- Each queue in which a task has ever had a job, with the number of shed jobs.
CREATE TABLE sendoff_task_queues (
    task TEXT,
    queue TEXT,
    shed INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (task, queue)
) WITHOUT ROWID;

-- Sequence keys whose first waiting job may be promotable.
CREATE TABLE sendoff_pending_keys (
    queue TEXT,
    sequence_key TEXT,
    PRIMARY KEY (queue, sequence_key)
) WITHOUT ROWID;

-- Keys of order groups in which a job has ended since the last claim.
CREATE TABLE sendoff_pending_group_keys (
    order_group TEXT,
    key TEXT,
    PRIMARY KEY (order_group, key)
) WITHOUT ROWID;

-- One row for each debounced job. core/debounce.py describes the columns.
CREATE TABLE sendoff_debounced_jobs (
    job_id INTEGER PRIMARY KEY,
    key TEXT,                                 -- its task, App and debounce key; NULL if superseded
    burst_id INTEGER NOT NULL,
    enqueue_count INTEGER NOT NULL DEFAULT 1,
    first_at REAL,
    last_at REAL NOT NULL,
    has_changed INTEGER NOT NULL DEFAULT 1,   -- since the last merge
    has_ended INTEGER DEFAULT 0               -- as of the last merge
);
CREATE INDEX sendoff_debounced_jobs_key ON sendoff_debounced_jobs (key, has_changed, has_ended);
CREATE INDEX sendoff_debounced_jobs_burst ON sendoff_debounced_jobs (burst_id);
CREATE INDEX sendoff_debounced_jobs_changed ON sendoff_debounced_jobs (job_id) WHERE has_changed;

-- The burst of each replaced job, while that burst's job is stored.
CREATE TABLE sendoff_replaced_jobs (job_id INTEGER PRIMARY KEY, burst_id INTEGER NOT NULL);
CREATE INDEX sendoff_replaced_jobs_burst ON sendoff_replaced_jobs (burst_id);

-- Unchanged from version 1, so an upgrade keeps it in place.
CREATE TABLE IF NOT EXISTS sendoff_idempotency_keys (
    task TEXT,
    key TEXT,
    job INTEGER NOT NULL,
    expires_at REAL NOT NULL,
    PRIMARY KEY (task, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS sendoff_idempotency_keys_expiry ON sendoff_idempotency_keys (expires_at);

-- Attachment prefixes of deleted jobs, until a worker has checked them for other references.
CREATE TABLE sendoff_attachment_gc_queue (attachment_prefix TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE sendoff_workers (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    heartbeat_count INTEGER NOT NULL,
    heartbeat_at REAL NOT NULL                -- for display only; liveness uses heartbeat_count
);

-- Requests to cancel jobs that a worker holds. core/cancellation.py describes them.
CREATE TABLE sendoff_cancellation_requests (
    request_id INTEGER,
    job_id INTEGER,
    expires_at REAL NOT NULL,
    interrupts INTEGER NOT NULL,
    response TEXT,                            -- NULL, accepted, declined or interrupted
    PRIMARY KEY (request_id, job_id)
) WITHOUT ROWID;
CREATE INDEX sendoff_cancellation_requests_job ON sendoff_cancellation_requests (job_id)
WHERE interrupts;

-- core/schedules.py describes the columns.
CREATE TABLE sendoff_schedules (
    app TEXT NOT NULL,
    name TEXT NOT NULL,
    declaration TEXT NOT NULL,
    task TEXT NOT NULL,
    queue TEXT NOT NULL,
    expression TEXT NOT NULL,
    zone TEXT NOT NULL,
    missed TEXT NOT NULL DEFAULT 'once',
    overlap TEXT NOT NULL DEFAULT 'allow',
    is_named INTEGER NOT NULL DEFAULT 0,
    is_upserted INTEGER NOT NULL DEFAULT 0,
    is_paused INTEGER NOT NULL DEFAULT 0,
    is_deleted INTEGER NOT NULL DEFAULT 0,
    app_tasks TEXT NOT NULL,
    handled_ranges TEXT NOT NULL,
    anchored_at REAL NOT NULL DEFAULT 0,
    last_run_at REAL,
    last_job_id INTEGER,
    missed_run_at REAL,
    next_run_at REAL,
    evaluated_at REAL,
    removed_at REAL,
    revision INTEGER NOT NULL,
    job TEXT,
    PRIMARY KEY (app, name)
) WITHOUT ROWID;
CREATE INDEX sendoff_schedules_declared ON sendoff_schedules (app) WHERE declaration <> '';
CREATE INDEX sendoff_schedules_due ON sendoff_schedules (app, next_run_at)
WHERE next_run_at IS NOT NULL;
CREATE INDEX sendoff_schedules_evaluated ON sendoff_schedules (app, evaluated_at)
WHERE evaluated_at IS NOT NULL;

-- The records of finished jobs. core/history.py describes the columns.
CREATE TABLE sendoff_history (
    id INTEGER PRIMARY KEY,
    min_job_id INTEGER NOT NULL,
    max_job_id INTEGER NOT NULL,
    record_count INTEGER NOT NULL,
    min_finished_at REAL NOT NULL,
    max_finished_at REAL NOT NULL,
    retention REAL NOT NULL,
    records TEXT NOT NULL
);

-- Subscriptions and other small entries, with a revision for each section.
CREATE TABLE sendoff_metadata (
    section TEXT,
    key TEXT,
    value TEXT NOT NULL,
    PRIMARY KEY (section, key)
) WITHOUT ROWID;
CREATE TABLE sendoff_metadata_revisions (
    section TEXT PRIMARY KEY,
    revision INTEGER NOT NULL
) WITHOUT ROWID;

-- The sender that may publish each queue's messages.
CREATE TABLE sendoff_leases (
    queue TEXT PRIMARY KEY,
    holder_id INTEGER NOT NULL,
    acquired_at REAL NOT NULL,
    expires_at REAL NOT NULL
) WITHOUT ROWID;

-- The messages that an inbox has received.
CREATE TABLE sendoff_inbox_dedup_keys (
    scope TEXT,
    key TEXT,
    at REAL NOT NULL,
    fingerprint INTEGER,                      -- checksum of route and body; NULL matches any
    PRIMARY KEY (scope, key)
) WITHOUT ROWID;
CREATE INDEX sendoff_inbox_dedup_keys_age ON sendoff_inbox_dedup_keys (scope, at);

-- Always empty. An insert here is the only way to set a connection's last_insert_rowid().
CREATE TABLE sendoff_last_rowid (id INTEGER PRIMARY KEY);
CREATE TRIGGER sendoff_clear_last_rowid AFTER INSERT ON sendoff_last_rowid
BEGIN
    DELETE FROM sendoff_last_rowid WHERE id = new.id;
END;

-- Triggers maintain depths, pending keys and idempotency keys. Each change to a job is therefore one
-- statement, which is atomic even on a caller's connection in autocommit mode.
CREATE TRIGGER sendoff_job_inserted AFTER INSERT ON sendoff_jobs
WHEN new.sequence_key IS NOT NULL OR new.idempotency_key IS NOT NULL OR new.debounce_key IS NOT NULL
    OR (SELECT depth FROM sendoff_queues WHERE name = new.queue) IS NOT NULL
BEGIN
    UPDATE sendoff_queues SET depth = depth + 1
    WHERE name = new.queue AND depth IS NOT NULL AND new.state <> 'dead';
    INSERT OR IGNORE INTO sendoff_pending_keys
    SELECT new.queue, new.sequence_key WHERE new.state = 'waiting';
    INSERT OR REPLACE INTO sendoff_idempotency_keys
    SELECT new.task, new.idempotency_key, new.id, new.idempotent_until
    WHERE new.idempotency_key IS NOT NULL;
    INSERT OR REPLACE INTO sendoff_idempotency_keys
    SELECT value, new.idempotency_key, new.id, new.idempotent_until FROM json_each(new.aliases)
    WHERE new.idempotency_key IS NOT NULL AND new.aliases IS NOT NULL;
    INSERT INTO sendoff_debounced_jobs (job_id, key, burst_id, first_at, last_at)
    SELECT new.id, coalesce(new.aliases ->> 0, new.task) || char(31) || coalesce(new.app, '')
            || char(31) || new.debounce_key,
        new.id, new.created_at, new.created_at
    WHERE new.debounce_key IS NOT NULL;
END;

CREATE TRIGGER sendoff_job_state_changed AFTER UPDATE OF state ON sendoff_jobs
WHEN new.state IN ('dead', 'done', 'waiting') OR old.state = 'dead'
BEGIN
    UPDATE sendoff_queues
    SET depth = depth + (old.state IN ('dead', 'done')) - (new.state IN ('dead', 'done'))
    WHERE name = new.queue AND depth IS NOT NULL;
    INSERT OR IGNORE INTO sendoff_pending_keys
    SELECT new.queue, new.sequence_key WHERE new.state = 'waiting' OR old.is_head > new.is_head;
END;

CREATE TRIGGER sendoff_job_deleted AFTER DELETE ON sendoff_jobs
WHEN old.is_head OR old.attachment_prefix IS NOT NULL OR old.debounce_key IS NOT NULL
    OR (SELECT depth FROM sendoff_queues WHERE name = old.queue) IS NOT NULL
BEGIN
    UPDATE sendoff_queues SET depth = depth - 1
    WHERE name = old.queue AND depth IS NOT NULL AND old.state NOT IN ('dead', 'done');
    INSERT OR IGNORE INTO sendoff_pending_keys SELECT old.queue, old.sequence_key WHERE old.is_head;
    INSERT OR IGNORE INTO sendoff_attachment_gc_queue
    SELECT old.attachment_prefix WHERE old.attachment_prefix IS NOT NULL;
    UPDATE sendoff_debounced_jobs SET has_changed = 1
    WHERE old.debounce_key IS NOT NULL AND job_id = old.id;
END;

-- A debounced job has ended, or is rescheduled after an attempt, or is retried.
CREATE TRIGGER sendoff_debounced_job_changed AFTER UPDATE OF state ON sendoff_jobs
WHEN new.debounce_key IS NOT NULL
    AND (new.state IN ('dead', 'done') OR old.worker_id IS NOT NULL OR old.state = 'dead')
BEGIN
    UPDATE sendoff_debounced_jobs SET has_changed = 1 WHERE job_id = new.id;
END;

-- A job that its group blocked was first in its sequence, so that key becomes pending too.
CREATE TRIGGER sendoff_grouped_job_deleted AFTER DELETE ON sendoff_jobs
WHEN old.order_group IS NOT NULL AND (old.is_head OR old.state = 'waiting')
BEGIN
    INSERT OR IGNORE INTO sendoff_pending_group_keys
    VALUES (old.order_group, old.order_key), (old.order_group, old.exchange_key);
    INSERT OR IGNORE INTO sendoff_pending_keys VALUES (old.queue, old.sequence_key);
END;

CREATE TRIGGER sendoff_grouped_job_ended AFTER UPDATE OF state ON sendoff_jobs
WHEN new.order_group IS NOT NULL AND new.state IN ('dead', 'done') AND NOT new.is_head
BEGIN
    INSERT OR IGNORE INTO sendoff_pending_group_keys
    VALUES (new.order_group, new.order_key), (new.order_group, new.exchange_key);
    INSERT OR IGNORE INTO sendoff_pending_keys VALUES (new.queue, new.sequence_key);
END;

CREATE TRIGGER sendoff_capacity_changed AFTER UPDATE OF settings ON sendoff_queues
WHEN (old.capacity IS NULL) <> (new.capacity IS NULL)
BEGIN
    UPDATE sendoff_queues SET depth = CASE WHEN new.capacity IS NOT NULL THEN (
        SELECT count(*) FROM sendoff_jobs WHERE queue = new.name AND state NOT IN ('dead', 'done')
    ) END WHERE name = new.name;
END;

-- When a queue stops being ordered, its single sequence splits into one for each order key.
CREATE TRIGGER sendoff_ordering_disabled AFTER UPDATE OF settings ON sendoff_queues
WHEN old.ordered AND new.ordered IS NOT TRUE
BEGIN
    UPDATE sendoff_jobs SET
        sequence_key = order_key, is_head = is_head AND order_key IS NOT NULL,
        state = iif(state = 'waiting' AND order_key IS NULL, 'ready', state)
    WHERE queue = new.name AND sequence_key = ''
        AND NOT (is_head AND order_key IS NOT NULL AND order_key IN (
            SELECT sequence_key FROM sendoff_jobs WHERE is_head AND queue = new.name));
END;

-- core/workflows.py describes the columns of these tables.
CREATE TABLE sendoff_workflow_steps (
    workflow_id INTEGER,
    key TEXT,
    kind TEXT NOT NULL,
    state TEXT NOT NULL,
    position INTEGER NOT NULL,
    attempts INTEGER NOT NULL,
    step_id INTEGER,
    child_count INTEGER NOT NULL DEFAULT 0,
    pending_count INTEGER NOT NULL DEFAULT 0,
    failed_count INTEGER NOT NULL DEFAULT 0,
    -- How many children the workflow's termination has passed over to cancel them.
    swept_count INTEGER NOT NULL DEFAULT 0,
    started_at REAL NOT NULL,
    finished_at REAL,
    wake_at REAL,
    result TEXT,
    error TEXT,
    PRIMARY KEY (workflow_id, key)
) WITHOUT ROWID;
CREATE UNIQUE INDEX sendoff_workflow_steps_id ON sendoff_workflow_steps (step_id)
WHERE step_id IS NOT NULL;

-- The ids of each step's children, in chunks.
CREATE TABLE sendoff_workflow_children (
    step_id INTEGER,
    first_index INTEGER,
    task_runs TEXT NOT NULL,
    job_ids TEXT NOT NULL,
    PRIMARY KEY (step_id, first_index)
);

CREATE TABLE sendoff_workflow_results (
    step_id INTEGER,
    job_id INTEGER,
    result TEXT,
    error TEXT,
    final_error TEXT,
    PRIMARY KEY (step_id, job_id)
) WITHOUT ROWID;
CREATE INDEX sendoff_workflow_results_failed ON sendoff_workflow_results (step_id)
WHERE coalesce(error, final_error) IS NOT NULL;

CREATE TABLE sendoff_workflow_signals (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    workflow_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    value TEXT NOT NULL,
    sent_at REAL NOT NULL,
    error TEXT
);
CREATE INDEX sendoff_workflow_signals_name ON sendoff_workflow_signals (workflow_id, name);

-- pending_delta is added to the pending_count of the step.
CREATE TABLE sendoff_workflow_events (
    id INTEGER PRIMARY KEY,
    workflow_id INTEGER NOT NULL,
    step_id INTEGER,
    pending_delta INTEGER NOT NULL DEFAULT 0,
    is_signal INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX sendoff_workflow_events_workflow ON sendoff_workflow_events (workflow_id);

CREATE TRIGGER sendoff_workflow_job_deleted AFTER DELETE ON sendoff_jobs
WHEN old.workflow_step_id IS NOT NULL OR old.workflow_state IS NOT NULL
BEGIN
    INSERT INTO sendoff_workflow_events (workflow_id, step_id, pending_delta)
    SELECT workflow_id, step_id, -1 FROM sendoff_workflow_steps
    WHERE step_id = old.workflow_step_id AND old.state NOT IN ('dead', 'done');
    INSERT INTO sendoff_workflow_events (workflow_id) SELECT old.id WHERE old.workflow_state NOT NULL;
END;

-- A child has ended, or is retried.
CREATE TRIGGER sendoff_child_state_changed AFTER UPDATE OF state ON sendoff_jobs
WHEN new.workflow_step_id IS NOT NULL
    AND (new.state IN ('dead', 'done')) <> (old.state IN ('dead', 'done'))
BEGIN
    INSERT INTO sendoff_workflow_events (workflow_id, step_id, pending_delta)
    SELECT workflow_id, step_id, iif(old.state = 'dead', 1, -1) FROM sendoff_workflow_steps
    WHERE step_id = new.workflow_step_id;
    INSERT INTO sendoff_workflow_results (step_id, job_id, result, error)
    SELECT step_id, new.id, nullif(new.result, 'null'),
        iif(new.state = 'dead', new.failures ->> '$[#-1].error', NULL)
    FROM sendoff_workflow_steps WHERE step_id = new.workflow_step_id
    ON CONFLICT DO UPDATE SET result = excluded.result, error = excluded.error;
END;

-- A workflow is suspended or dead.
CREATE TRIGGER sendoff_workflow_stopped AFTER UPDATE OF state ON sendoff_jobs
WHEN new.workflow_state IS NOT NULL AND new.state IN ('scheduled', 'dead')
BEGIN
    INSERT INTO sendoff_workflow_events (workflow_id) VALUES (new.id);
    UPDATE sendoff_workflow_steps SET state = 'due'
    WHERE new.state = 'dead' AND workflow_id = new.id AND state = 'registered';
END;

CREATE TRIGGER sendoff_signal_inserted AFTER INSERT ON sendoff_workflow_signals
BEGIN
    INSERT INTO sendoff_workflow_events (workflow_id, is_signal) VALUES (new.workflow_id, 1);
END;

CREATE TRIGGER sendoff_step_deleted AFTER DELETE ON sendoff_workflow_steps
WHEN old.step_id IS NOT NULL
BEGIN
    DELETE FROM sendoff_workflow_children WHERE step_id = old.step_id;
    DELETE FROM sendoff_workflow_results WHERE step_id = old.step_id;
END;

-- Makes the jobs' uids differ from those of every other store.
INSERT INTO sendoff_metadata VALUES ('uid', 'namespace', lower(hex(randomblob(16))));

-- oldest_code is the minimum client version. Release 0.1 reads it by that name to fail clearly.
CREATE TABLE IF NOT EXISTS sendoff_schema (version INTEGER PRIMARY KEY, oldest_code INTEGER NOT NULL);
DELETE FROM sendoff_schema;
INSERT INTO sendoff_schema VALUES (2, 2);

-- section: import
-- Jobs are copied before queues, so that the insert trigger does not count them twice. The trigger
-- must not recreate idempotency keys either, so those columns are set afterwards.
INSERT INTO sendoff_jobs (
    id, state, queue, task, worker_id, claim_token, size, sort_priority, due_at, created_at, is_head,
    is_isolated, attempts, crashes, timed_out, expires_at, sequence_key, order_key, idempotent_until,
    headers, context, attachment_prefix, payload, result, failures)
SELECT id, state, queue, task, owner, token, size, rank, due_at, created_at, head,
    isolated, attempts, crashes, overran, expires_at, line, order_key, idempotent_until,
    headers, context, folder, payload, result, failures
FROM sendoff_jobs_v1;
UPDATE sendoff_jobs SET idempotency_key = previous.idempotency_key
FROM sendoff_jobs_v1 AS previous
WHERE sendoff_jobs.id = previous.id AND previous.idempotency_key IS NOT NULL;

-- The ids of deleted jobs are never reused.
DELETE FROM sqlite_sequence WHERE name = 'sendoff_jobs';
INSERT INTO sqlite_sequence SELECT name, seq FROM sendoff_sequence_v1;

INSERT INTO sendoff_queues (name, settings, declared_at, depth, tokens, tokens_updated_at)
SELECT name, settings, declared_at, depth, allowance, allowance_at FROM sendoff_queues_v1;
INSERT INTO sendoff_workers SELECT id, name, beat, beat_at FROM sendoff_workers_v1;
INSERT INTO sendoff_task_queues SELECT task, queue, shed FROM sendoff_placements;
INSERT OR IGNORE INTO sendoff_pending_keys SELECT queue, line FROM sendoff_wakeups;
INSERT INTO sendoff_attachment_gc_queue SELECT folder FROM sendoff_loose_folders;
INSERT INTO sendoff_leases SELECT queue, holder, since, until FROM sendoff_turns;
INSERT INTO sendoff_inbox_dedup_keys (scope, key, at) SELECT scope, key, at FROM sendoff_seen;
INSERT INTO sendoff_metadata_revisions SELECT section, revision FROM sendoff_revisions;
INSERT OR REPLACE INTO sendoff_metadata
SELECT section, key, value FROM sendoff_registry WHERE section <> 'schedules';

-- Version 1 kept a schedule's definition in the registry, apart from its last run.
INSERT INTO sendoff_schedules (
    app, name, declaration, task, queue, expression, zone, app_tasks, handled_ranges, last_run_at,
    revision)
SELECT '', name, name, coalesce(value ->> 'task', ''), coalesce(value ->> 'queue', ''),
    coalesce(value ->> 'expression', ''), coalesce(value ->> 'zone', ''), '[]',
    json_array(json_array(last_tick, last_tick)), last_tick, 1
FROM sendoff_schedules_v1 LEFT JOIN sendoff_registry ON section = 'schedules' AND key = name;

-- The systems that receive through a bus.
INSERT OR IGNORE INTO sendoff_metadata
SELECT 'bus members', value ->> 'system', 'true' FROM sendoff_registry
WHERE section = 'links' AND key GLOB '* receiving';

-- The existing attachments belong to the file from which the store's identity was derived.
INSERT INTO sendoff_metadata
SELECT 'attachment directories', 'jobs/' || value, value FROM sendoff_registry
WHERE section = 'store' AND key = 'identity';

DROP TABLE sendoff_jobs_v1;
DROP TABLE sendoff_sequence_v1;
DROP TABLE sendoff_workers_v1;
DROP TABLE sendoff_queues_v1;
DROP TABLE sendoff_schedules_v1;
DROP TABLE sendoff_placements;
DROP TABLE sendoff_wakeups;
DROP TABLE sendoff_loose_folders;
DROP TABLE sendoff_turns;
DROP TABLE sendoff_seen;
DROP TABLE sendoff_revisions;
DROP TABLE sendoff_registry;
