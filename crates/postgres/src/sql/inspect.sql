-- Describes an application's table from the catalog, and tells cheaply whether it has changed. The
-- functions fix their search path, so that names come out qualified.

-- Returns the table of each attached space: the one that has its name, or else the one that has its
-- guard.
CREATE OR REPLACE FUNCTION bucketry._find_tables(names text[], guards text[])
RETURNS oid[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog CATALOG_PLANS AS $$
BEGIN
    RETURN ARRAY(
        SELECT coalesce(
            (SELECT oid FROM pg_class WHERE relname = parts[2]::name AND relkind IN ('r', 'p')
                AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = parts[1]::name)),
            (SELECT min(tgrelid) FROM pg_trigger WHERE tgfoid = (SELECT to_regproc(guard)) AND tgparentid = 0),
            0)
        FROM unnest(names, guards) WITH ORDINALITY s (name, guard, place), parse_ident(name) parts ORDER BY place);
END $$;

-- Returns a text for each table, which changes with every catalog row that its description is made
-- of. A changed row has a new xmin.
CREATE OR REPLACE FUNCTION bucketry._versions(relations oid[])
RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog SET enable_nestloop = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        WITH RECURSIVE part (root, relation) AS (
            SELECT root, root FROM unnest(relations) root
            UNION ALL SELECT root, inhrelid FROM part JOIN pg_inherits ON inhparent = relation),
        entry (relation, written) AS (
            SELECT oid, xmin FROM pg_class WHERE oid >= 16384
            UNION ALL SELECT attrelid, xmin FROM pg_attribute WHERE attrelid >= 16384 AND attnum > 0
            UNION ALL SELECT tgrelid, xmin FROM pg_trigger
            UNION ALL SELECT indrelid, xmin FROM pg_index WHERE indrelid >= 16384
            UNION ALL SELECT conrelid, xmin FROM pg_constraint WHERE conrelid >= 16384
            UNION ALL SELECT ev_class, xmin FROM pg_rewrite WHERE ev_class >= 16384
            UNION ALL SELECT adrelid, xmin FROM pg_attrdef
            UNION ALL SELECT inhrelid, xmin FROM pg_inherits
            UNION ALL SELECT prrelid, xmin FROM pg_publication_rel),
        -- A guard also names the tables that its own refers to.
        read (root, relation) AS (
            SELECT * FROM part
            UNION SELECT root, confrelid FROM part JOIN pg_constraint ON conrelid = relation AND contype = 'f'),
        own AS (
            SELECT root, sum(count) AS count, sum(sum) AS sum FROM read
            JOIN (SELECT relation, count(*), sum(written::text::bigint) FROM entry GROUP BY 1) e USING (relation)
            GROUP BY root),
        common AS (
            SELECT format('%s+%s+%s', count(*), sum(written::text::bigint),
                (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user)) AS version
            FROM (
                SELECT xmin FROM pg_enum
                UNION ALL SELECT format::text::xid FROM bucketry._member
                UNION ALL SELECT '0' FROM bucketry._topology WHERE has_peers
                UNION ALL SELECT xmin FROM pg_publication
                UNION ALL SELECT xmin FROM pg_publication_namespace
                UNION ALL SELECT xmin FROM pg_type WHERE oid >= 16384 AND typrelid = 0 AND typelem = 0
                UNION ALL SELECT xmin FROM pg_constraint WHERE contypid >= 16384
                UNION ALL SELECT xmin FROM pg_namespace WHERE NOT starts_with(nspname, 'pg_')
                UNION ALL SELECT xmin FROM pg_class WHERE relkind = 'c'
                UNION ALL SELECT xmin FROM pg_attribute
                    WHERE attrelid = ANY (ARRAY(
                        -- A table's row type can be a column's type too.
                        SELECT typrelid FROM pg_type WHERE typrelid >= 16384 AND oid = ANY (ARRAY(
                            SELECT coalesce(nullif(typelem, 0), oid) FROM pg_type WHERE oid = ANY (ARRAY(
                                SELECT refobjid FROM pg_depend
                                WHERE refclassid = 'pg_type'::regclass AND refobjid >= 16384 AND deptype = 'n'))))))
            ) t (written))
        SELECT ARRAY(
            SELECT format('%s+%s+%s+%s', root, count, sum, (SELECT version FROM common))
            FROM unnest(relations) WITH ORDINALITY r (root, place) LEFT JOIN own USING (root) ORDER BY place));
END $$;

-- Returns the column numbers that a guard's trigger has as its argument.
CREATE OR REPLACE FUNCTION bucketry._trigger_columns(arguments bytea) RETURNS smallint[] LANGUAGE sql STABLE
RETURN nullif(convert_from(rtrim(arguments, decode('00', 'hex')), 'UTF8'), '')::smallint[];

-- Returns the names of these columns, with an empty one for an expression.
CREATE OR REPLACE FUNCTION bucketry._names(relation oid, numbers smallint[])
RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(
        SELECT coalesce((SELECT attname::text FROM pg_attribute WHERE attrelid = relation AND attnum = number), '')
        FROM unnest(numbers) number);
END $$;

-- Returns a type, and all those that its values are made of.
CREATE OR REPLACE FUNCTION bucketry._types_within(type oid)
RETURNS oid[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
BEGIN
    RETURN type || ARRAY(
        SELECT unnest(bucketry._types_within(inner_type)) FROM pg_type t, LATERAL (
            SELECT typbasetype WHERE typbasetype <> 0
            UNION ALL SELECT typelem WHERE typelem <> 0
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped
        ) i (inner_type) WHERE t.oid = type);
END $$;

-- Returns what would make a move fail or change the rows, beyond the keys. Each is a cause and a
-- remedy.
CREATE OR REPLACE FUNCTION bucketry._obstacles(root regclass, parts oid[])
RETURNS SETOF text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
BEGIN
    RETURN QUERY
    WITH typed (name, types) AS (
        SELECT attname, bucketry._types_within(atttypid) FROM pg_attribute
        WHERE attrelid = root AND attnum > 0 AND NOT attisdropped
            AND (atttypid >= 16384 OR atttypid IN ('oid'::regtype, 'oid[]'::regtype)))
    SELECT format('column %1$I of %2$s holds an oid, and the large object that it names would stay behind in a move; keep the data in the row, as with ALTER TABLE %2$s ALTER %1$I TYPE bytea USING lo_get(%1$I), or make a plain number a bigint', name, root)
    FROM typed WHERE 'oid'::regtype::oid = ANY (types)
    UNION ALL
    SELECT format('column %I of %s may hold a value that the target of a move would refuse; run ALTER DOMAIN %s VALIDATE CONSTRAINT %I', name, root, contypid::regtype, conname)
    FROM typed JOIN pg_constraint ON contypid = ANY (types) WHERE NOT convalidated
    UNION ALL
    SELECT format('row-level security hides rows of %s from role %2$I; run ALTER ROLE %2$I BYPASSRLS', root, current_user)
    WHERE row_security_active(root)
    UNION ALL
    -- The two lowest bits mean BEFORE and FOR EACH ROW, and the next two INSERT and DELETE.
    SELECT format('trigger %1$I of %2$s fires on moved rows, and could change or keep them; run ALTER TABLE %2$s ENABLE TRIGGER %1$I', tgname, tgrelid::regclass)
    FROM pg_trigger WHERE tgrelid = ANY (parts) AND tgenabled IN ('A', 'R') AND tgtype & 3 = 3 AND tgtype & 12 <> 0
        AND tgname !~ '^.?bucketry_'
    UNION ALL
    SELECT format('rule %1$I of %2$s applies to moved rows; run ALTER TABLE %2$s ENABLE RULE %1$I', rulename, root)
    FROM pg_rewrite WHERE ev_class = root AND ev_enabled IN ('A', 'R');
END $$;

-- Returns the first constraint that a stored row breaks, as one that is NOT VALID or reads the
-- clock allows. It keeps the role's search path, on which a constraint's functions may rely.
CREATE OR REPLACE FUNCTION bucketry._broken_constraint(root regclass)
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    k record;
    broken boolean;
BEGIN
    FOR k IN
        SELECT conname, conrelid::regclass AS relation, coalesce(
            pg_get_expr(conbin, conrelid), format('%I IS DISTINCT FROM NULL', (bucketry._names(conrelid, conkey))[1])) AS test
        FROM pg_constraint c
        WHERE conrelid = ANY (bucketry._parts(root)) AND (coninhcount = 0 OR conrelid = root)
            AND (contype = 'c' OR (contype = 'n' AND NOT convalidated))
            AND to_jsonb(c) ->> 'conenforced' IS DISTINCT FROM 'false'
    LOOP
        EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE NOT (%s))', k.relation, k.test) INTO broken;
        IF broken THEN
            RETURN format('a row of %s breaks constraint %I, so the target of a move would refuse it; correct the rows and run ALTER TABLE %1$s VALIDATE CONSTRAINT %2$I, or drop the constraint', k.relation, k.conname);
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- Returns a `TableDescription` as JSON. It locks no table.
CREATE OR REPLACE FUNCTION bucketry._describe(relation regclass)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog CATALOG_PLANS AS $$
DECLARE
    parts constant oid[] := bucketry._parts(relation);
BEGIN
    RETURN (SELECT json_build_object(
        'name', relation::text,
        'label', concat_ws('.', (SELECT nspname FROM pg_namespace WHERE oid = c.relnamespace
            AND (nspname <> 'public' OR starts_with(c.relname, '_'))), c.relname),
        'oid', c.oid::bigint,
        'is_partitioned', c.relkind = 'p',
        'plain', c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND NOT c.relispartition
            AND (c.relkind = 'p' OR (cardinality(parts) = 1 AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid))),
        'owned', pg_has_role(c.relowner, 'USAGE'),
        'user', quote_ident(current_user),
        'attributes', c.relnatts,
        'shape', coalesce(bucketry._shape(relation), ''),
        'storage', (
            SELECT string_agg(format('%s:%s:%s', p.oid, p.relfilenode, (
                SELECT xmin FROM pg_trigger WHERE tgrelid = p.oid AND tgname = 'bucketry_guard')), ' ' ORDER BY p.oid)
            FROM pg_class p WHERE p.oid = ANY (parts)),
        'published', EXISTS (
            SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
            WHERE prrelid = c.oid AND pubname = 'bucketry'),
        'columns', ARRAY(
            SELECT bucketry._column(a) FROM pg_attribute a
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'numbers', (
            SELECT coalesce(json_object_agg(attname, attnum), '{}') FROM pg_attribute
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
        'obstacles', ARRAY(SELECT bucketry._obstacles(relation, parts)),
        'log_obstacles', ARRAY(
            SELECT conflict FROM bucketry._identity_conflict(relation) conflict WHERE conflict IS NOT NULL
            UNION ALL
            SELECT format('partition %s is unlogged or foreign, so feeds would miss its changes; make it an ordinary table', p.oid::regclass)
            FROM pg_class p WHERE p.oid = ANY (parts) AND p.oid <> relation AND (p.relpersistence <> 'p' OR p.relkind = 'f')),
        'is_shared', bucketry._is_shared(relation),
        'guard', (
            SELECT json_build_object(
                'function', tgfoid::regproc::text,
                'source', (SELECT prosrc FROM pg_proc WHERE oid = tgfoid),
                'key', bucketry._trigger_columns(tgargs),
                'whole', (bucketry._is_shared(relation)
                        OR EXISTS (SELECT FROM pg_trigger f WHERE f.tgrelid = c.oid AND f.tgfoid = g.tgfoid AND f.oid <> g.oid))
                    AND NOT EXISTS (SELECT FROM bucketry._repairs(relation)))
            FROM pg_trigger g WHERE tgrelid = c.oid AND tgname = 'bucketry_guard'),
        'indexes', ARRAY(
            SELECT json_build_object(
                'name', i.relname,
                'columns', columns,
                -- An exclusion constraint keeps apart only the values that it compares for equality.
                'equal_columns', ARRAY(
                    SELECT name FROM unnest(columns, conexclop) e (name, operator)
                    WHERE operator IS NULL OR (SELECT oprname = '=' FROM pg_operator WHERE oid = operator)),
                'on_partition', indrelid <> c.oid,
                'primary', indisprimary,
                'unique', (indisunique OR indisexclusion) AND indisready,
                'identifies', indisunique AND indimmediate AND indexprs IS NULL,
                'equates_nulls', indnullsnotdistinct,
                'valid', indisvalid,
                'whole', indpred IS NULL AND i.relam = 403)
            FROM pg_index JOIN pg_class i ON i.oid = indexrelid
            CROSS JOIN bucketry._names(indrelid, (indkey::smallint[])[0 : indnkeyatts - 1]) columns
            LEFT JOIN pg_constraint k ON conindid = indexrelid AND conrelid = indrelid AND contype = 'x'
            WHERE indrelid = ANY (parts) AND NOT i.relispartition ORDER BY i.relname),
        -- A foreign key has a trigger on either side, and only those are indexed by table.
        'references', ARRAY(
            SELECT json_build_object(
                'name', conname,
                'child', conrelid::regclass::text,
                'parent', confrelid::regclass::text,
                'roots', roots::bigint[],
                'partitions', CASE WHEN roots[1] <> conrelid THEN bucketry._parts(conrelid)::bigint[] END,
                'child_columns', bucketry._names(conrelid, conkey),
                'parent_columns', bucketry._names(confrelid, confkey),
                'identifying_columns', bucketry._names(conrelid, coalesce((
                    SELECT ARRAY(SELECT conkey[array_position(confkey, number)] FROM unnest(primary_key.numbers) number)
                    FROM (SELECT o.conkey FROM pg_constraint o WHERE o.conrelid = k.confrelid AND o.contype = 'p') primary_key (numbers)
                    WHERE numbers <@ confkey), conkey)),
                'parent_row', bucketry._parent_row(k),
                'parent_key', bucketry._shard_key(roots[2]),
                'name_check', concat_ws(' AND ', bucketry._name_check(conrelid, conkey), bucketry._name_check(confrelid, confkey),
                    bucketry._name_check(roots[2], coalesce((bucketry._bucket_columns(roots[2]))[2:], '{}'))),
                'is_parent_shared', bucketry._is_shared(roots[2]),
                'deferrable', condeferrable,
                'cleared', bucketry._names(conrelid, CASE
                    WHEN confupdtype IN ('n', 'd') AND cardinality(conkey) > 1 THEN conkey
                    WHEN confdeltype IN ('n', 'd') THEN coalesce(confdelsetcols, conkey) END))
            FROM pg_constraint k, LATERAL (SELECT ARRAY[bucketry._root(conrelid), bucketry._root(confrelid)]) r (roots)
            WHERE contype = 'f' AND conparentid = 0
                AND k.oid = ANY (ARRAY(SELECT tgconstraint FROM pg_trigger WHERE tgrelid = ANY (parts)))
            ORDER BY conrelid = confrelid, conname, conrelid::regclass::text)
    )::text FROM pg_class c WHERE c.oid = relation);
END $$;
