-- Defines the triggers that all guarded tables share, and restores them after DDL. Each table also
-- has a function of its own, which schema/guard.rs writes.

-- Returns a table and its partitions. Unlike pg_partition_tree, it takes no lock.
CREATE OR REPLACE FUNCTION bucketry._parts(root oid) RETURNS oid[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts oid[] := '{}';
    level oid[] := ARRAY[root];
BEGIN
    WHILE level <> '{}' LOOP
        parts := parts || level;
        level := ARRAY(SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = ANY (level) ORDER BY 1);
    END LOOP;
    RETURN parts;
END $$;

-- A detached partition loses its row triggers, and keeps those on statements.
CREATE OR REPLACE FUNCTION bucketry._is_guarded(relation oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = relation AND tgname = 'bucketry_guard')
$$;

CREATE OR REPLACE FUNCTION bucketry._refuse_truncate() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_TABLE_SCHEMA = 'bucketry' OR bucketry._is_guarded(TG_RELID) THEN
        RAISE 'cannot truncate %, which Bucketry shards', TG_TABLE_NAME
            USING ERRCODE = 'feature_not_supported', HINT = 'Use DELETE, which moves and feeds can see.';
    END IF;
    RETURN NULL;
END $$;

-- A row trigger never hears of the rows that have left, so the statement itself is refused.
CREATE OR REPLACE FUNCTION bucketry._refuse_unnamed()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT has_peers FROM bucketry._topology) AND bucketry._is_guarded(TG_RELID) THEN
        RAISE '% is spread over several databases, so this % could miss rows', TG_TABLE_NAME, TG_OP
            USING ERRCODE = 'BK001',
                HINT = 'Use a router, or begin the transaction with SELECT bucketry.guard(bucket) or, for maintenance, SELECT bucketry.guard_all().';
    END IF;
    RETURN NULL;
END $$;

-- PostgreSQL does not log the whole old row of a table that refuses the full identity, or of a
-- new partition, which inherits this trigger but not the replica identity.
CREATE OR REPLACE FUNCTION bucketry._log_old_row()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    message bytea;
BEGIN
    IF (SELECT relreplident <> 'f' FROM pg_class WHERE oid = TG_RELID) THEN
        BEGIN
            SELECT convert_to(format(
                E'%s %s\n%s', coalesce(pg_partition_root(TG_RELID)::oid, TG_RELID),
                to_json(array_agg(attname ORDER BY attnum)), bucketry._text(OLD)), 'UTF8')
            INTO message FROM pg_attribute WHERE attrelid = TG_RELID AND attnum > 0 AND NOT attisdropped;
        -- The write goes on, and readers are told that they lack it.
        EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN NULL;
        END;
        PERFORM pg_logical_emit_message(true, 'bucketry_old', message);
    END IF;
    IF TG_OP = 'DELETE' THEN
        RETURN OLD;
    END IF;
    RETURN NEW;
END $$;

-- Returns what a table's guard reads of a row, for the moments after DDL in which its own code is
-- out of date. `numbers` are the columns of the bucket and the shard key.
CREATE OR REPLACE FUNCTION bucketry._read_buckets(
    relation oid, numbers smallint[], bucket_count integer, image anyelement,
    OUT name text, OUT given integer, OUT due integer)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    names constant text[] := bucketry._names(coalesce(pg_partition_root(relation)::oid, relation), numbers);
BEGIN
    name := names[1];
    EXECUTE format('SELECT ($1).%I, bucketry.bucket_id(%s, $2)', name, (
        SELECT string_agg(format('bucketry.key_part(($1).%I)', part), ' || ') FROM unnest(names[2:]) part))
    INTO given, due USING image, bucket_count;
END $$;

-- Under REPLICA IDENTITY FULL, PostgreSQL refuses updates unless every publication has every column.
CREATE OR REPLACE FUNCTION bucketry._refuses_full_identity(root oid)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    generated constant "char"[] := ARRAY(
        SELECT attgenerated FROM pg_attribute WHERE attrelid = root AND attgenerated <> '' AND NOT attisdropped);
BEGIN
    RETURN 'v' = ANY (generated) OR EXISTS (
        SELECT FROM pg_publication p
        LEFT JOIN pg_publication_rel r ON prpubid = p.oid AND prrelid = ANY (bucketry._parts(root))
        WHERE pubname <> 'bucketry' AND (pubupdate OR pubdelete) AND (prattrs IS NOT NULL OR (
            generated <> '{}' AND to_jsonb(p) ->> 'pubgencols' = 'n' AND (puballtables OR r.oid IS NOT NULL OR EXISTS (
                SELECT FROM pg_publication_namespace JOIN pg_class c ON relnamespace = pnnspid
                WHERE pnpubid = p.oid AND c.oid = root)))));
END $$;

-- Returns why the table can have no replica identity under which PostgreSQL takes its updates.
CREATE OR REPLACE FUNCTION bucketry._identity_conflict(root regclass)
RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('%s has a deferrable primary key, and a column that a publication leaves out, so PostgreSQL would refuse its updates; make the key NOT DEFERRABLE, or the column STORED and published', root)
    FROM pg_index WHERE indrelid = root AND indisprimary AND NOT indimmediate AND bucketry._refuses_full_identity(root)
$$;

-- The rows of a partition that has just been attached have passed no trigger.
CREATE OR REPLACE FUNCTION bucketry._admit_new_partitions(root oid)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    names constant text[] := bucketry._names(root, (
        SELECT bucketry._trigger_columns(tgargs)
        FROM pg_trigger WHERE tgrelid = root AND tgname = 'bucketry_fill'));
    part regclass;
    given integer;
    is_wrong boolean;
BEGIN
    FOR part IN
        SELECT oid FROM pg_class c WHERE oid = ANY (bucketry._parts(root)) AND relispartition AND relkind = 'r'
            AND names <> '{}' AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'bucketry_truncate')
    LOOP
        FOR given, is_wrong IN EXECUTE format(
            'SELECT %1$I, bool_or(%1$I IS DISTINCT FROM bucketry.bucket_id(%2$s, $1)) FROM %3$s GROUP BY 1', names[1],
            (SELECT string_agg(format('bucketry.key_part(%I)', name), ' || ') FROM unnest(names[2:]) name), part)
            USING bucketry.bucket_count()
        LOOP
            IF is_wrong OR NOT EXISTS (SELECT FROM bucketry._bucket WHERE bucket = given AND state <> 'gone') THEN
                RAISE 'partition % has rows with bucket_id %, which is %', part, given,
                    CASE WHEN is_wrong THEN 'not their shard key''s' ELSE 'not on this server' END
                    USING ERRCODE = 'BK001', HINT = 'Keep it detached, and insert those rows where their buckets are.';
            END IF;
        END LOOP;
    END LOOP;
END $$;

-- Returns the statements that a guarded table needs, as after it has gained a partition or a
-- column.
CREATE OR REPLACE FUNCTION bucketry._repairs(root regclass)
RETURNS SETOF text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts constant oid[] := bucketry._parts(root);
    by_key constant boolean := bucketry._refuses_full_identity(root);
    logs_old constant boolean := by_key OR (SELECT relkind = 'p' FROM pg_class WHERE oid = root);
BEGIN
    RETURN QUERY
    SELECT format('ALTER TABLE %s REPLICA IDENTITY %s', oid::regclass, CASE WHEN by_key THEN 'DEFAULT' ELSE 'FULL' END)
    FROM pg_class WHERE oid = ANY (parts) AND relkind <> 'f' AND relreplident <> CASE WHEN by_key THEN 'd' ELSE 'f' END;

    RETURN QUERY
    SELECT format('CREATE TRIGGER %s ' || definition, name, part::regclass) FROM unnest(parts) part, (VALUES
        ('bucketry_truncate', 'BEFORE TRUNCATE ON %s EXECUTE FUNCTION bucketry._refuse_truncate()'),
        ('bucketry_statement', 'BEFORE UPDATE OR DELETE ON %s
            WHEN (coalesce(current_setting(''bucketry.named'', true), '''') = '''')
            EXECUTE FUNCTION bucketry._refuse_unnamed()')) wanted (name, definition)
    WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = part AND tgname = name::name)
        AND (SELECT relkind <> 'f' FROM pg_class WHERE oid = part);

    IF logs_old <> EXISTS (SELECT FROM pg_trigger WHERE tgrelid = root AND tgname = 'bucketry_old') THEN
        RETURN NEXT format(CASE WHEN logs_old
            THEN 'CREATE TRIGGER bucketry_old BEFORE UPDATE OR DELETE ON %s FOR EACH ROW
                WHEN (current_setting(''session_replication_role'') <> ''replica''
                    OR current_setting(''bucketry.entered'', true) IS DISTINCT FROM ''mover'')
                EXECUTE FUNCTION bucketry._log_old_row()'
            ELSE 'DROP TRIGGER bucketry_old ON %s' END, root);
    END IF;

    -- They also fire in the replica role, as a subscription has, where a condition leaves out moves.
    RETURN QUERY
    SELECT format('ALTER TABLE ONLY %s ENABLE %s TRIGGER %I', tgrelid::regclass, CASE WHEN always THEN 'ALWAYS' END, tgname)
    FROM pg_trigger, LATERAL (SELECT CASE tgname
        WHEN 'bucketry_fill' THEN false
        -- An older member would take the table for unguarded.
        WHEN 'bucketry_truncate' THEN (SELECT format > 1 FROM bucketry._member)
        ELSE tgqual IS NOT NULL END) t (always)
    WHERE tgrelid = ANY (parts) AND starts_with(tgname, 'bucketry_') AND tgenabled <> CASE WHEN always THEN 'A' ELSE 'O' END;
END $$;

CREATE OR REPLACE FUNCTION bucketry._repair(root regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    repair text;
BEGIN
    PERFORM set_config('bucketry.repairing', 'on', true);
    -- The second round enables the triggers that the first has made.
    FOR round IN 1 .. 2 LOOP
        FOREACH repair IN ARRAY ARRAY(SELECT bucketry._repairs(root)) LOOP
            EXECUTE repair;
        END LOOP;
    END LOOP;
    PERFORM set_config('bucketry.repairing', '', true);
END $$;

-- Refuses DDL that cannot be made right, and makes the repairs in the DDL's own transaction. The
-- leader makes those that this cannot.
CREATE OR REPLACE FUNCTION bucketry._repair_after_ddl()
RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    root oid;
BEGIN
    IF current_setting('bucketry.repairing', true) = 'on' THEN
        RETURN;
    END IF;
    FOR root IN
        SELECT DISTINCT coalesce(pg_partition_root(relation)::oid, relation)
        FROM pg_event_trigger_ddl_commands() command, LATERAL (
            SELECT objid WHERE classid = 'pg_class'::regclass
            UNION ALL SELECT tgrelid FROM pg_trigger WHERE command_tag LIKE '%PUBLICATION' AND tgname = 'bucketry_guard'
                AND tgparentid = 0 AND object_identity !~ '(^| )bucketry$') altered (relation)
    LOOP
        IF EXISTS (SELECT FROM pg_inherits WHERE inhrelid = root AND bucketry._is_guarded(inhparent)) THEN
            RAISE '% cannot inherit from a table that Bucketry shards, since moves and feeds would miss its rows', root::regclass
                USING ERRCODE = 'feature_not_supported', HINT = 'Make it a table of its own, and attach that.';
        END IF;
        CONTINUE WHEN NOT bucketry._is_guarded(root)
            OR (SELECT relnamespace = 'bucketry'::regnamespace FROM pg_class WHERE oid = root);
        IF bucketry._identity_conflict(root) IS NOT NULL THEN
            RAISE feature_not_supported USING MESSAGE = bucketry._identity_conflict(root);
        END IF;
        PERFORM bucketry._admit_new_partitions(root);
        BEGIN
            PERFORM bucketry._repair(root);
        EXCEPTION WHEN OTHERS THEN
            RAISE LOG 'Bucketry leaves a repair to its leader: %', SQLERRM;
        END;
    END LOOP;
END $$;

DO $$ BEGIN
    CREATE EVENT TRIGGER bucketry_repair ON ddl_command_end
    WHEN TAG IN ('CREATE TABLE', 'ALTER TABLE', 'CREATE PUBLICATION', 'ALTER PUBLICATION')
    EXECUTE FUNCTION bucketry._repair_after_ddl();
EXCEPTION WHEN insufficient_privilege OR duplicate_object THEN NULL;
END $$;

-- Takes a space's triggers off its table, unless that is `kept`, and the table out of the log.
CREATE OR REPLACE FUNCTION bucketry._release(guard text, kept oid)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    function constant oid := to_regproc(guard);
    step text;
BEGIN
    FOREACH step IN ARRAY ARRAY(
        WITH guarded (root) AS (
            SELECT DISTINCT tgrelid FROM pg_trigger WHERE tgfoid = function AND tgparentid = 0 AND tgrelid <> kept)
        SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass)
        FROM guarded JOIN pg_trigger ON tgrelid = ANY (bucketry._parts(root))
        WHERE starts_with(tgname, 'bucketry_') AND tgparentid = 0
        UNION ALL
        SELECT format('ALTER PUBLICATION bucketry DROP TABLE %s', root::regclass)
        FROM guarded JOIN pg_publication_rel ON prrelid = root
        WHERE prpubid = (SELECT oid FROM pg_publication WHERE pubname = 'bucketry'))
    LOOP
        EXECUTE step;
    END LOOP;
END $$;
