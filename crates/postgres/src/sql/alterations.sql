-- Some DDL changes rows without a row event, and event triggers would need a superuser. So the
-- leader compares each attached table's catalog rows with those that it recorded last, and logs an
-- alteration wherever rows may have changed.

-- `recorded` and `announced` are log positions: of the last look, and of the last alteration.
CREATE TABLE IF NOT EXISTS bucketry._content (
    space bigint PRIMARY KEY,
    version text NOT NULL,
    content jsonb NOT NULL,
    recorded bigint NOT NULL,
    announced bigint NOT NULL
);

-- Returns a text that changes when a stored value of the type may come to print otherwise.
CREATE OR REPLACE FUNCTION bucketry._spelling(type oid)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF type < 16384 THEN
        RETURN type;
    END IF;
    RETURN (
        SELECT format('%s(%s)', type, CASE
            WHEN typtype = 'd' THEN bucketry._spelling(typbasetype)
            -- A label can be added, stored and renamed between two looks, so any change counts.
            WHEN typtype = 'e' THEN (
                SELECT string_agg(e.oid || ':' || e.xmin, ' ' ORDER BY e.oid) FROM pg_enum e WHERE enumtypid = type)
            WHEN typtype = 'c' THEN (
                SELECT string_agg(bucketry._spelling(atttypid), ' ' ORDER BY attnum)
                FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
            WHEN typtype IN ('r', 'm') THEN (
                SELECT bucketry._spelling(rngsubtype) FROM pg_range WHERE type IN (rngtypid, rngmultitypid))
            ELSE bucketry._spelling(typelem)
        END)
        FROM pg_type WHERE oid = type);
END $$;

-- Returns a `RecordedTable` of log/alterations.rs, which `_is_altered` compares. It locks no table.
CREATE OR REPLACE FUNCTION bucketry._content_of(relation oid)
RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT jsonb_build_object(
        'relation', relation::bigint,
        'deferrable', coalesce(k.condeferrable, false),
        'shape', concat_ws(' ', relation, t.relnatts, k.oid, (
            SELECT r.oid FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
            WHERE prrelid = relation AND pubname = 'bucketry'), (
            SELECT string_agg(format('%s %I %s', attnum, attname, bucketry._spelling(atttypid)), ', ' ORDER BY attnum)
            FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = '')),
        'columns', ARRAY(
            SELECT jsonb_build_object('name', attname, 'type', atttypid::bigint, 'generated', attgenerated <> '',
                'key_part', array_position(guard.key, attnum) - 1)
            FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'parts', (
            WITH RECURSIVE tree (part, link) AS (
                SELECT relation, ''
                UNION ALL SELECT inhrelid, i.xmin::text FROM tree JOIN pg_inherits i ON inhparent = part)
            SELECT jsonb_object_agg(part, (SELECT jsonb_build_object(
                'link', link,
                'persistence', relpersistence,
                'identified', relreplident = 'f',
                'file', relfilenode,
                -- VACUUM FULL and CLUSTER keep the TOAST table, and ALTER TABLE makes a new one.
                'heap', coalesce(nullif(reltoastrelid, 0), relfilenode),
                'columns', (
                    SELECT string_agg(a.xmin::text, ' ' ORDER BY attnum) FROM pg_attribute a
                    WHERE attrelid = part AND attnum > 0 AND attgenerated = ''),
                'guard', (
                    SELECT g.xmin::text FROM pg_trigger g
                    WHERE tgrelid = part AND tgname = 'bucketry_truncate' AND tgenabled IN ('O', 'A')))
                FROM pg_class WHERE oid = part))
            FROM tree))
        FROM pg_class t
        LEFT JOIN pg_constraint k ON conrelid = t.oid AND contype = 'p'
        LEFT JOIN LATERAL (
            SELECT bucketry._trigger_columns(tgargs)
            FROM pg_trigger WHERE tgrelid = t.oid AND tgname = 'bucketry_guard') guard (key) ON true
        WHERE t.oid = relation);
END $$;

-- A table that is locked counts as having rows, so that the leader need not wait for it.
CREATE OR REPLACE FUNCTION bucketry._is_empty(part oid)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
BEGIN
    RETURN coalesce(pg_relation_size(part) = 0, false);
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- ATTACH PARTITION updates every column's row, so none is left from the command that made the table.
CREATE OR REPLACE FUNCTION bucketry._was_made_as_partition(part oid)
RETURNS boolean LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (
        SELECT FROM pg_attribute own JOIN pg_attribute system USING (attrelid)
        WHERE attrelid = part AND system.attnum = -1 AND own.attinhcount > 0
            AND own.xmin = system.xmin AND own.cmin = system.cmin)
$$;

-- Says whether rows may have changed between two results of `_content_of`. In doubt it says yes.
CREATE OR REPLACE FUNCTION bucketry._is_altered(earlier jsonb, later jsonb)
RETURNS boolean LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT earlier -> 'shape' IS DISTINCT FROM later -> 'shape' OR (
        SELECT bool_or(CASE
                WHEN b IS NULL THEN true
                WHEN a IS NULL THEN b ->> 'file' NOT IN ('0', part) OR b ->> 'persistence' <> 'p'
                ELSE (a -> 'link', a -> 'persistence') <> (b -> 'link', b -> 'persistence')
                    -- ALTER TYPE, perhaps to the same type.
                    OR (a -> 'heap' <> b -> 'heap' AND a -> 'columns' <> b -> 'columns')
                    -- TRUNCATE, which is not published for a partition.
                    OR (a -> 'file' <> b -> 'file' AND NOT coalesce(a ->> 'guard' = b ->> 'guard', false))
            END)
            OR (bool_or(a IS NULL AND NOT bucketry._was_made_as_partition(part::oid))
                AND bool_or(a IS NULL AND b -> 'empty' = 'false'))
        FROM jsonb_each(earlier -> 'parts') earlier_parts (part, a)
        FULL JOIN jsonb_each(later -> 'parts') later_parts (part, b) USING (part))
$$;

-- Records each attached table whose catalog rows have changed, and logs those that were altered.
CREATE OR REPLACE FUNCTION bucketry._record_contents(term bigint, spaces bigint[], relations oid[])
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    it record;
    later jsonb;
    here bigint;
    altered boolean;
BEGIN
    PERFORM pg_advisory_xact_lock(1651862388, -6);
    FOR it IN
        SELECT space, f.space IS NULL AS released, f.version, c.content AS earlier, c.announced,
            bucketry._content_of(f.relation) AS later
        FROM unnest(spaces, relations, bucketry._versions(relations)) f (space, relation, version)
        FULL JOIN bucketry._content c USING (space)
        -- Nobody has read a table that has yet to be guarded for the first time.
        WHERE f.version IS DISTINCT FROM c.version AND (c.space IS NOT NULL OR bucketry._is_guarded(f.relation))
    LOOP
        here := bucketry._position();
        IF it.released THEN
            DELETE FROM bucketry._content WHERE space = it.space;
            CONTINUE;
        END IF;
        -- The changes of a dropped table may have yet to be decoded.
        later := coalesce(it.later, it.earlier - 'shape');
        later := jsonb_set(later, '{parts}', (
            SELECT jsonb_object_agg(part, CASE
                WHEN it.earlier IS NULL THEN '{"since": 0, "empty": false}'
                ELSE coalesce(it.earlier -> 'parts' -> part,
                    jsonb_build_object('since', here, 'empty', bucketry._is_empty(part::oid)))
            END || facts)
            FROM jsonb_each(later -> 'parts') parts (part, facts)));
        altered := it.earlier IS NOT NULL AND bucketry._is_altered(it.earlier, later);
        IF altered THEN
            PERFORM pg_logical_emit_message(true, 'bucketry_altered', it.space::text);
        END IF;
        INSERT INTO bucketry._content
        VALUES (it.space, it.version, later, here, CASE WHEN altered THEN here ELSE coalesce(it.announced, 0) END)
        ON CONFLICT (space) DO UPDATE SET (version, content, recorded, announced)
            = (excluded.version, excluded.content, excluded.recorded, excluded.announced);
    END LOOP;
    IF here IS NOT NULL THEN
        PERFORM bucketry._lead(term);
    END IF;
END $$;
