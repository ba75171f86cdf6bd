-- Changes bucket records for the leader. Each change compares and sets a whole record under the
-- leader's term, and one that could harm a writer first waits for those that guard.sql admitted.

CREATE OR REPLACE FUNCTION bucketry._check_term(expected bigint)
RETURNS void LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT term FROM bucketry._member) <> expected THEN
        RAISE 'another member leads' USING ERRCODE = 'BK000';
    END IF;
END $$;

-- Checks the term under a lock, which must come after every other lock. The lock also makes the
-- commit wait for synchronous standbys.
CREATE OR REPLACE FUNCTION bucketry._lead(expected bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT term FROM bucketry._member FOR UPDATE) <> expected THEN
        RAISE 'another member leads' USING ERRCODE = 'BK000';
    END IF;
END $$;

-- Returns the end of the WAL, less one byte. Commit records are aligned, so that position lies after
-- every earlier commit and before the next.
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
        IF made AND NOT harmless[i] AND wish.state IN ('sending', 'receiving') THEN
            -- No move starts while a transaction is in `guard_all`.
            free[i] := free[i] AND pg_try_advisory_xact_lock(1651862388, -3);
        END IF;
        IF made AND NOT harmless[i] AND wish.state = 'sending' THEN
            free[i] := free[i] AND pg_try_advisory_xact_lock(1651862388, -4);
            -- This reads only once the lock is held, and so sees every migration that has ended.
            free[i] := free[i] AND NOT EXISTS (SELECT FROM bucketry._space_changes);
        END IF;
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

-- Gives up the session's origin, if it has one. Says whether the role may do that.
CREATE OR REPLACE FUNCTION bucketry._release_origin() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_replication_origin_session_reset();
    RETURN true;
EXCEPTION
    WHEN object_not_in_prerequisite_state THEN RETURN true;
    WHEN insufficient_privilege THEN RETURN false;
END $$;

-- An origin serves one session at a time, so a mover takes one only for its commit. Only outside
-- readers need it, so a role that may not use origins goes without.
CREATE OR REPLACE FUNCTION bucketry._take_origin() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT bucketry._release_origin() THEN
        RETURN;
    END IF;
    FOR attempt IN 0 .. 20000 LOOP
        BEGIN
            PERFORM pg_replication_origin_session_setup('bucketry_move_' || attempt % 3);
            RETURN;
        EXCEPTION WHEN insufficient_privilege OR undefined_object THEN
            RETURN;
        WHEN object_in_use OR configuration_limit_exceeded THEN
            IF attempt % 3 = 2 THEN
                PERFORM pg_sleep(0.001);
            END IF;
        END;
    END LOOP;
    RAISE 'no replication origin is free' USING ERRCODE = 'lock_not_available',
        HINT = 'Raise max_replication_slots, or on PostgreSQL 18 max_active_replication_origins.';
END $$;
