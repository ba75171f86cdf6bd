-- What Bucketry needs to know of columns' types. With this search path, names come out qualified.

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

-- One `Column` of table.rs.
CREATE OR REPLACE FUNCTION bucketry._column(a pg_attribute)
RETURNS json LANGUAGE plpgsql STABLE SET search_path = pg_catalog AS $$
BEGIN
    RETURN json_build_object(
        'name', a.attname,
        'quoted', quote_ident(a.attname),
        'type', format_type(a.atttypid, a.atttypmod),
        'kind', bucketry._kind(a.atttypid),
        'portable', bucketry._portable(a.atttypid),
        'generated', a.attgenerated <> '',
        'fixed', a.attidentity = 'a',
        'sequence', pg_get_serial_sequence(a.attrelid::regclass::text, a.attname));
END $$;
