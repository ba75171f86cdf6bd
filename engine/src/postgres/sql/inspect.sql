-- What Bucketry needs to know of a table. With this search path, names come out qualified.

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
            SELECT bucketry._column(a)
            FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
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
