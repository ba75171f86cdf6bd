-- What Bucketry needs to know of a table. With this search path, names come out qualified.

-- How values of a type map to MessagePack.
CREATE OR REPLACE FUNCTION bucketry._kind(type oid)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN CASE
        WHEN t.typtype = 'd' THEN bucketry._kind(t.typbasetype)
        WHEN t.typoutput = 'array_out'::regproc AND t.typdelim = ','
            THEN bucketry._kind(t.typelem) || '[]'
        WHEN type IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'int'
        WHEN type IN ('float4'::regtype, 'float8'::regtype) THEN 'float'
        WHEN type IN ('json'::regtype, 'jsonb'::regtype) THEN 'json'
        WHEN type IN ('text'::regtype, 'varchar'::regtype) THEN 'text'
        WHEN type IN ('bool'::regtype, 'bytea'::regtype, 'uuid'::regtype) THEN t.typname::text
        WHEN t.typcategory = 'S' THEN 'textual'
        ELSE 'other'
    END;
END $$;

-- Equal on two servers if rows can pass between them. The order of columns does not matter.
CREATE OR REPLACE FUNCTION bucketry._shape(relation regclass)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
BEGIN
    RETURN (
        SELECT string_agg(
            format('%I %s', attname, format_type(atttypid, atttypmod))
                || CASE WHEN attgenerated <> '' THEN ' generated' ELSE '' END
                || CASE WHEN atttypid >= 16384 THEN bucketry._definition(atttypid) ELSE '' END,
            ', ' ORDER BY attname)
        FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped);
END $$;

CREATE OR REPLACE FUNCTION bucketry._definition(type oid)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN coalesce(CASE
        WHEN t.typtype = 'd' THEN ' over ' || format_type(t.typbasetype, t.typtypmod)
            || bucketry._definition(t.typbasetype)
        WHEN t.typtype = 'e' THEN (
            SELECT ' (' || string_agg(enumlabel, ' ' ORDER BY enumlabel) || ')'
            FROM pg_enum WHERE enumtypid = type)
        WHEN t.typtype = 'c' THEN (
            SELECT ' (' || string_agg(
                format_type(atttypid, atttypmod) || bucketry._definition(atttypid), '; ' ORDER BY attnum) || ')'
            FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)
        WHEN t.typelem <> 0 THEN bucketry._definition(t.typelem)
    END, '');
END $$;

-- False if a type has no binary form, or one that means something else on another server.
CREATE OR REPLACE FUNCTION bucketry._portable(type oid)
RETURNS boolean LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
DECLARE
    t pg_type;
BEGIN
    SELECT * INTO t FROM pg_type WHERE oid = type;
    RETURN CASE
        WHEN t.typsend = 0 OR (type < 16384 AND t.typname LIKE 'reg%') THEN false
        WHEN t.typtype = 'd' THEN bucketry._portable(t.typbasetype)
        WHEN t.typtype = 'c' THEN (
            SELECT coalesce(bool_and(bucketry._portable(atttypid)), true)
            FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)
        WHEN t.typelem <> 0 THEN bucketry._portable(t.typelem)
        ELSE true
    END;
END $$;

-- With an empty name for an expression.
CREATE OR REPLACE FUNCTION bucketry._names(relation oid, numbers smallint[])
RETURNS text[] LANGUAGE sql STABLE SET search_path = pg_catalog AS $$
    SELECT array_agg(coalesce(attname::text, '') ORDER BY place)
    FROM unnest(numbers) WITH ORDINALITY n (number, place)
    LEFT JOIN pg_attribute ON attrelid = relation AND attnum = number
$$;

CREATE OR REPLACE FUNCTION bucketry._inspect(relation regclass)
RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
BEGIN
    RETURN (SELECT json_build_object(
        'name', relation::text,
        'oid', c.oid::bigint,
        'plain', c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND NOT c.relispartition
            AND (c.relkind = 'p' OR NOT EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhparent, inhrelid))),
        'owned', pg_has_role(c.relowner, 'USAGE'),
        'user', quote_ident(current_user),
        'attributes', c.relnatts,
        'shape', coalesce(bucketry._shape(relation), ''),
        'published', EXISTS (
            SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
            WHERE prrelid = c.oid AND pubname = 'bucketry'),
        'columns', ARRAY(
            SELECT json_build_object(
                'name', attname,
                'quoted', quote_ident(attname),
                'type', format_type(atttypid, atttypmod),
                'kind', bucketry._kind(atttypid),
                'portable', bucketry._portable(atttypid),
                'generated', attgenerated <> '',
                'fixed', attidentity = 'a',
                'sequence', pg_get_serial_sequence(relation::text, attname))
            FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'parts', ARRAY(
            SELECT json_build_object(
                'name', p.oid::regclass::text,
                'identified', p.relreplident = 'f',
                'guards', ARRAY(
                    SELECT tgfoid::regproc::text FROM pg_trigger
                    WHERE tgrelid = p.oid AND tgenabled = 'O' AND tgname LIKE 'bucketry\_%'))
            FROM pg_class p
            WHERE p.oid = c.oid OR p.oid IN (SELECT relid FROM pg_partition_tree(relation))),
        'indexes', ARRAY(
            SELECT json_build_object(
                'name', indexrelid::regclass::text,
                'columns', bucketry._names(c.oid, (indkey::smallint[])[0 : indnkeyatts - 1]),
                'primary', indisprimary,
                'unique', indisunique OR indisexclusion,
                'whole', indisvalid AND indpred IS NULL AND (SELECT relam = 403 FROM pg_class WHERE oid = indexrelid),
                'constraint', quote_ident(conname),
                'definition', coalesce(pg_get_constraintdef(k.oid), pg_get_indexdef(indexrelid)))
            FROM pg_index
            LEFT JOIN pg_constraint k ON conindid = indexrelid AND conrelid = c.oid AND contype IN ('p', 'u', 'x')
            WHERE indrelid = c.oid ORDER BY indexrelid),
        'references', ARRAY(
            SELECT json_build_object(
                'name', quote_ident(conname),
                'child', conrelid::regclass::text,
                'parent', confrelid::regclass::text,
                'child_columns', bucketry._names(conrelid, conkey),
                'parent_columns', bucketry._names(confrelid, confkey),
                'definition', pg_get_constraintdef(oid))
            FROM pg_constraint
            WHERE contype = 'f' AND conparentid = 0 AND c.oid IN (conrelid, confrelid) ORDER BY oid)
    )::text FROM pg_class c WHERE c.oid = relation);
END $$;

-- Chunks differ in age, so a row may meet an older one that has since given up a unique value.
-- The older row has changed at the source and will come again, so it can go.
CREATE OR REPLACE FUNCTION bucketry._make_room(relation regclass, staged regclass, bucket integer)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    i record;
BEGIN
    FOR i IN
        SELECT coalesce(pg_get_expr(indpred, indrelid), 'true') AS predicate,
            string_agg(format('%s AS _key_%s', value, n), ', ') AS keys,
            string_agg(format('%s %s s._key_%s', value, operator, n), ' AND ') AS conflict
        FROM pg_index
        LEFT JOIN pg_constraint ON conindid = indexrelid AND contype = 'x'
        CROSS JOIN generate_series(1, indnkeyatts) n
        CROSS JOIN LATERAL (SELECT
            -- Arrays compare by their elements' own equality, and take nulls as equal.
            format(CASE WHEN indnullsnotdistinct THEN 'ARRAY[%s]' ELSE '(%s)' END,
                pg_get_indexdef(indexrelid, n, false)) AS value,
            coalesce(CASE WHEN NOT indnullsnotdistinct THEN (
                SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) FROM pg_operator
                WHERE oid = coalesce(conexclop[n], (
                    SELECT amopopr FROM pg_amop JOIN pg_opclass o ON opcfamily = amopfamily
                    WHERE o.oid = indclass[n - 1] AND amopstrategy = 3
                        AND amoplefttype = opcintype AND amoprighttype = opcintype))) END, '=') AS operator
        ) part
        WHERE indrelid = relation AND (indisunique OR indisexclusion)
        GROUP BY indexrelid, 1
    LOOP
        EXECUTE format(
            'DELETE FROM %s WHERE bucket_id = $1 AND %s AND EXISTS (SELECT FROM (SELECT %s FROM %s WHERE %s) s WHERE %s)',
            relation, i.predicate, i.keys, staged, i.predicate, i.conflict) USING bucket;
    END LOOP;
END $$;

-- Moves a sequence past the numbers that another server's has given out, if they are in its range.
CREATE OR REPLACE FUNCTION bucketry._keep_ahead(sequence regclass, taken bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    s pg_sequence;
    steps numeric;
    latest bigint := pg_sequence_last_value(sequence);
BEGIN
    SELECT * INTO s FROM pg_sequence WHERE seqrelid = sequence AND taken BETWEEN seqmin AND seqmax;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    latest := coalesce(latest, nextval(sequence));
    steps := div(taken::numeric - latest, s.seqincrement);
    -- Over a short way, setval could undo a concurrent nextval.
    IF steps > 10000 THEN
        PERFORM setval(sequence, (latest + steps * s.seqincrement)::bigint);
    ELSE
        PERFORM nextval(sequence) FROM generate_series(1, steps);
    END IF;
END $$;
