-- Text values by section and key, and each section's revision.

CREATE OR REPLACE FUNCTION sendoff.get_time(request json) RETURNS json
LANGUAGE sql AS $$ SELECT to_json(sendoff.to_epoch(sendoff.now())) $$;

CREATE OR REPLACE FUNCTION sendoff.get_section_revision(section_name text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT revision FROM sendoff.metadata_revisions WHERE section = section_name), 0);
END $$;

CREATE OR REPLACE FUNCTION sendoff.get_revision(request json) RETURNS bigint
LANGUAGE sql AS $$ SELECT sendoff.get_section_revision(request ->> 'section') $$;

-- `expected` is a section and its revision, or NULL for no condition.
-- The lock keeps update_subscriptions from changing the section until this transaction ends.
CREATE OR REPLACE FUNCTION sendoff.is_revision_outdated(expected text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF expected IS NULL THEN
        RETURN false;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(sendoff.get_lock_key('section', expected[1]));
    RETURN expected[2]::bigint <> sendoff.get_section_revision(expected[1]);
END $$;

CREATE OR REPLACE FUNCTION sendoff.read_entries(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    section_name text := request ->> 'section';
    start_key text := request ->> 'start';
    stop_key text := request ->> 'stop';
BEGIN
    RETURN json_build_object(
        'now', sendoff.to_epoch(sendoff.now()),
        'revision', sendoff.get_section_revision(section_name),
        'entries', coalesce(json_object_agg(key, value), '{}'))
    FROM sendoff.metadata WHERE section = section_name AND key >= start_key AND key < stop_key;
END $$;

CREATE OR REPLACE FUNCTION sendoff.write_entries(request json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    section_name text := request ->> 'section';
    expected_revision bigint := request ->> 'expected_revision';
BEGIN
    -- A section has no row until its first write. The row's lock serializes later writers.
    INSERT INTO sendoff.metadata_revisions SELECT section_name, 1
    WHERE coalesce(expected_revision, 0) = 0 OR sendoff.get_section_revision(section_name) > 0
    ON CONFLICT (section) DO UPDATE SET revision = metadata_revisions.revision + 1
    WHERE expected_revision IS NULL OR metadata_revisions.revision = expected_revision;
    IF NOT FOUND THEN
        RETURN 'false';
    END IF;
    DELETE FROM sendoff.metadata WHERE section = section_name
        AND key = ANY (ARRAY(SELECT json_object_keys(request -> 'entries')));
    INSERT INTO sendoff.metadata
    SELECT section_name, key, value FROM json_each_text(request -> 'entries') WHERE value IS NOT NULL;
    RETURN 'true';
END $$;
