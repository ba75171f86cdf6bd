-- Tracks standbys, even while they are disconnected, so that a move can wait for those that commits
-- do not wait for.

-- This lists who has received the WAL. It is unlogged, so a promoted standby does not find itself.
CREATE UNLOGGED TABLE IF NOT EXISTS bucketry._standby (
    name text,
    address inet,
    slot text,
    flushed pg_lsn,
    seen timestamptz
);

-- Lists whatever streams now, has a physical slot, or streamed in the last ten minutes. Without
-- pg_read_all_stats, a role sees no address, and only a slot tells it how far a standby is.
CREATE OR REPLACE FUNCTION bucketry._receivers() RETURNS SETOF bucketry._standby
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- Each move asks several times, and pg_stat_replication copies the state of every session.
    IF NOT EXISTS (
        SELECT FROM bucketry._standby
        UNION ALL SELECT FROM pg_get_replication_slots() WHERE slot_type = 'physical'
        UNION ALL SELECT FROM pg_stat_get_wal_senders()
            WHERE NOT EXISTS (SELECT FROM pg_get_replication_slots() WHERE active_pid = pid))
    THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH slots AS (
        SELECT CASE WHEN NOT temporary THEN slot_name::text END AS slot, active_pid, restart_lsn
        FROM pg_replication_slots WHERE slot_type = 'physical' AND restart_lsn IS NOT NULL),
    live AS (
        SELECT r.application_name AS name, r.client_addr AS address, slot,
            coalesce(flush_lsn, restart_lsn), now()
        FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) LEFT JOIN slots ON active_pid = pid
        WHERE a.datid IS NULL AND coalesce(r.state, '') NOT IN ('startup', 'backup'))
    SELECT * FROM live
    UNION ALL
    SELECT k.name, k.address, slot, restart_lsn, k.seen FROM slots LEFT JOIN bucketry._standby k USING (slot)
    WHERE slot IS NOT NULL AND NOT EXISTS (SELECT FROM live WHERE live.slot = slots.slot)
    UNION ALL
    SELECT * FROM bucketry._standby k
    WHERE slot IS NULL AND seen > now() - interval '10 min' AND NOT EXISTS (
        SELECT FROM live WHERE live.name = k.name AND coalesce(live.address = k.address, true));
END $$;

CREATE OR REPLACE FUNCTION bucketry._note_receivers() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known constant bucketry._standby[] := ARRAY(SELECT r FROM bucketry._receivers() r);
BEGIN
    DELETE FROM bucketry._standby;
    INSERT INTO bucketry._standby SELECT * FROM unnest(known);
END $$;

-- Commits wait for those in synchronous_standby_names, and nobody promotes a backup tool.
CREATE OR REPLACE FUNCTION bucketry._asynchronous_standbys() RETURNS SETOF bucketry._standby
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY SELECT * FROM bucketry._receivers()
    WHERE coalesce(name, slot) !~ '^(pg_basebackup|pg_receivewal|barman)'
        AND lower(coalesce(name, slot)) NOT IN (
            SELECT lower(coalesce(replace(word[1], '""', '"'), word[2]))
            FROM regexp_matches(current_setting('synchronous_standby_names'),
                '"((?:[^"]|"")*)"|([^[:space:],()"]+)', 'g') word);
END $$;
