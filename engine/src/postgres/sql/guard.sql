-- A writer holds the advisory lock (1651862388, bucket) shared. Whatever must wait for writers
-- takes it exclusively.

-- Returns the bucket's record, and keeps the bucket as it is, owned or not, until the transaction ends.
CREATE OR REPLACE FUNCTION bucketry._enter(wanted integer, mover boolean)
RETURNS bucketry._bucket LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    record bucketry._bucket;
    fresh constant boolean := current_setting('transaction_isolation') LIKE 'read %';
    since timestamptz;
BEGIN
    IF mover THEN
        PERFORM set_config('bucketry.entered', 'mover', true);
    ELSIF current_setting('bucketry.entered', true) = 'mover' THEN
        RAISE 'a bucket event cannot write to a sharded table, since feeds would miss it'
            USING HINT = 'Write to a local space, or to a table that is not attached.';
    ELSIF current_setting('bucketry.entered', true) IS DISTINCT FROM wanted::text THEN
        PERFORM set_config('bucketry.entered', wanted::text, true);
        PERFORM pg_sleep(seconds) FROM bucketry._slowed WHERE bucket = wanted;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(1651862388, wanted);
    LOOP
        SELECT * INTO record FROM bucketry._bucket WHERE bucket = wanted;
        EXIT WHEN mover OR record.frozen IS NOT TRUE;
        PERFORM pg_sleep(0.002);
        since := coalesce(since, clock_timestamp());
        -- An old snapshot would never see the freeze end.
        IF NOT fresh OR clock_timestamp() > since + interval '10 s' THEN
            RAISE 'bucket % is being handed over', wanted
                USING ERRCODE = 'serialization_failure', HINT = 'Run the transaction again.';
        END IF;
    END LOOP;
    IF NOT fresh THEN
        -- Fails if a change that waits for writers, and so locks FOR UPDATE, came after the snapshot.
        PERFORM FROM bucketry._bucket WHERE bucket = wanted FOR KEY SHARE;
    END IF;
    RETURN record;
END $$;

-- Refuses a bucket that is not here. Says whether its changed keys must be recorded.
CREATE OR REPLACE FUNCTION bucketry._admit(wanted integer)
RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
DECLARE
    state constant text := (bucketry._enter(wanted, false)).state;
BEGIN
    IF state IS NULL OR state NOT IN ('active', 'sending') THEN
        RAISE 'bucket % is not on this server', wanted USING ERRCODE = 'BK001',
            HINT = format('Write to the replicaset that `bucketry bucket info %s` names.', wanted);
    END IF;
    RETURN state = 'sending';
END $$;

-- For applications: call it first, and the bucket stays here until the transaction ends.
CREATE OR REPLACE FUNCTION bucketry.guard(bucket_id integer)
RETURNS void LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM bucketry._admit(bucket_id);
END $$;

-- For routers, which know a database only by its address. The enrolment is MessagePack, and its
-- first field is the cluster's id.
CREATE OR REPLACE FUNCTION bucketry._guard_in(cluster text, bucket_id integer)
RETURNS void LANGUAGE plpgsql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM bucketry._member WHERE substring(enrolment FROM 12 FOR 36) = convert_to(cluster, 'UTF8');
    IF NOT FOUND THEN
        RAISE 'this database belongs to another cluster' USING ERRCODE = 'BK001',
            HINT = 'Put the replicaset''s own database back at this address.';
    END IF;
    PERFORM bucketry._admit(bucket_id);
END $$;

CREATE OR REPLACE FUNCTION bucketry._refuse_truncate() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE 'cannot truncate %, which Bucketry shards', TG_TABLE_NAME
        USING ERRCODE = 'feature_not_supported', HINT = 'Use DELETE, which moves and feeds can see.';
END $$;

CREATE OR REPLACE FUNCTION bucketry._check_term(expected bigint)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT term FROM bucketry._member) <> expected THEN
        RAISE 'another member leads' USING ERRCODE = 'BK000';
    END IF;
END $$;

-- Take it after every other lock. It also makes the commit wait for synchronous standbys.
CREATE OR REPLACE FUNCTION bucketry._lead(expected bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT term FROM bucketry._member FOR UPDATE) <> expected THEN
        RAISE 'another member leads' USING ERRCODE = 'BK000';
    END IF;
END $$;

-- Commit records are aligned, so one byte back lies after every earlier one and before the next.
CREATE OR REPLACE FUNCTION bucketry._position() RETURNS bigint LANGUAGE sql VOLATILE AS $$
    SELECT (pg_current_wal_insert_lsn() - '0/1')::bigint
$$;

-- Puts a commit in the log, so that readers get at least this far.
CREATE OR REPLACE FUNCTION bucketry._tick() RETURNS void LANGUAGE sql VOLATILE AS $$
    SELECT pg_logical_emit_message(true, 'bucketry', '')
$$;

-- Waits for the bucket's writers. Those that come later queue behind it, so the wait is short.
CREATE OR REPLACE FUNCTION bucketry._exclude(wanted integer, wait_ms integer, session boolean)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = 0 AS $$
BEGIN
    IF wait_ms = 0 THEN
        RETURN pg_try_advisory_xact_lock(1651862388, wanted);
    END IF;
    PERFORM set_config('lock_timeout', wait_ms::text, true);
    BEGIN
        IF session THEN
            PERFORM pg_advisory_lock(1651862388, wanted);
        ELSE
            PERFORM pg_advisory_xact_lock(1651862388, wanted);
        END IF;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        RETURN false;
    END;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION bucketry._same(a bucketry._bucket, b bucketry._bucket)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT (a.state, a.generation, a.peer, a.last_chunk, a.pinned, a.placed)
        IS NOT DISTINCT FROM (b.state, b.generation, b.peer, b.last_chunk, b.pinned, b.placed)
$$;

-- Compares and sets. `made` is null for a change that writers held up.
CREATE OR REPLACE FUNCTION bucketry._transition(term bigint, olds text[], news text[], wait_ms integer)
RETURNS TABLE (made boolean, stored text) LANGUAGE plpgsql SET lock_timeout = '5s' AS $$
DECLARE
    was bucketry._bucket;
    wish bucketry._bucket;
    held bucketry._bucket;
    harmless boolean[];
    free boolean[];
BEGIN
    FOR i IN 1 .. cardinality(news) LOOP
        was := olds[i]::bucketry._bucket;
        wish := news[i]::bucketry._bucket;
        -- An abort or a pin harms no writer. A frozen bucket has none, only those that wait for this.
        harmless[i] := coalesce(was.generation = wish.generation
            AND (was.state = wish.state OR (was.state, wish.state) = ('sending', 'active')), false);
        free[i] := harmless[i] OR EXISTS (
            SELECT FROM bucketry._bucket b
            WHERE b.bucket = wish.bucket AND b.frozen AND bucketry._same(b, was));
        IF NOT free[i] THEN
            free[i] := bucketry._exclude(wish.bucket, wait_ms, false);
        END IF;
    END LOOP;
    PERFORM bucketry._lead(term);
    FOR i IN 1 .. cardinality(news) LOOP
        was := olds[i]::bucketry._bucket;
        wish := news[i]::bucketry._bucket;
        IF harmless[i] AND NOT bucketry._same(was, wish) THEN
            -- A freeze under way must not give its row the same version as this change.
            PERFORM FROM bucketry._bucket WHERE bucket = wish.bucket FOR NO KEY UPDATE;
        END IF;
        SELECT * INTO held FROM bucketry._bucket WHERE bucket = wish.bucket;
        made := bucketry._same(held, was);
        IF made AND NOT free[i] THEN
            made := NULL;
        ELSIF made AND NOT bucketry._same(was, wish) THEN
            IF NOT harmless[i] THEN
                PERFORM FROM bucketry._bucket WHERE bucket = wish.bucket FOR UPDATE;
            END IF;
            IF held.state = 'sending' AND (wish.state, wish.generation) = (held.state, held.generation) THEN
                wish.frozen := held.frozen;
            ELSIF 'sending' IN (held.state, wish.state) THEN
                DELETE FROM bucketry._changed WHERE bucket = wish.bucket;
                DELETE FROM bucketry._slowed WHERE bucket = wish.bucket;
            END IF;
            wish.version := coalesce(held.version, 0) + 1;
            INSERT INTO bucketry._bucket SELECT wish.* ON CONFLICT (bucket) DO UPDATE
            SET (state, generation, peer, last_chunk, pinned, placed, frozen, version) = (
                wish.state, wish.generation, wish.peer, wish.last_chunk, wish.pinned, wish.placed,
                wish.frozen, wish.version);
            held := wish;
        END IF;
        stored := CASE WHEN held.bucket IS NOT NULL THEN held::text END;
        RETURN NEXT;
    END LOOP;
END $$;

-- Returns the record, frozen if it is still being sent, or null if writers held it up.
CREATE OR REPLACE FUNCTION bucketry._freeze(term bigint, wanted integer, sending bigint, wait_ms integer)
RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bucketry._check_term(term);
    PERFORM FROM bucketry._bucket
    WHERE bucket = wanted AND state = 'sending' AND generation = sending AND NOT frozen;
    IF FOUND THEN
        IF NOT bucketry._exclude(wanted, wait_ms, false) THEN
            RETURN NULL;
        END IF;
        -- The change that ends the freeze is durable, and with it all that came before.
        SET LOCAL synchronous_commit = off;
        PERFORM FROM bucketry._bucket WHERE bucket = wanted FOR UPDATE;
        UPDATE bucketry._bucket SET frozen = true, version = version + 1
        WHERE bucket = wanted AND state = 'sending' AND generation = sending;
    END IF;
    RETURN (SELECT b::text FROM bucketry._bucket b WHERE bucket = wanted);
END $$;

-- An origin serves one session at a time, so a mover takes one only for its commit.
CREATE OR REPLACE FUNCTION bucketry._take_origin() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    FOR attempt IN 0 .. 20000 LOOP
        BEGIN
            PERFORM pg_replication_origin_session_setup('bucketry_move_' || attempt % 3);
            RETURN;
        EXCEPTION WHEN object_in_use OR configuration_limit_exceeded THEN
            IF attempt % 3 = 2 THEN
                PERFORM pg_sleep(0.001);
            END IF;
        END;
    END LOOP;
    RAISE 'no replication origin is free' USING ERRCODE = 'lock_not_available',
        HINT = 'Raise max_replication_slots, or on PostgreSQL 18 max_active_replication_origins.';
END $$;
