-- Creates what one replicaset stores, once. Names that begin with `_` are Bucketry's; a local space
-- has its own.

CREATE SCHEMA IF NOT EXISTS bucketry;

-- It has one row, whose lock puts changes of records and of the setup in one order. `enrolment` is
-- the identity, `founder` the first member, and `heir` the member to which the leader steps down.
CREATE TABLE bucketry._member (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    format integer NOT NULL,
    enrolment bytea,
    founder text,
    term bigint NOT NULL DEFAULT 0,
    leader text,
    heir text,
    heir_until timestamptz,
    bucket_count integer
);

CREATE TABLE bucketry._setup (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    revision bigint NOT NULL DEFAULT 0,
    setup bytea
);
ALTER TABLE bucketry._setup REPLICA IDENTITY FULL;
INSERT INTO bucketry._setup DEFAULT VALUES;

CREATE TABLE bucketry._bucket (
    bucket integer PRIMARY KEY,
    state text NOT NULL,
    generation bigint NOT NULL,
    peer bigint NOT NULL,
    last_chunk bigint NOT NULL,
    pinned boolean NOT NULL,
    placed bigint NOT NULL,
    frozen boolean NOT NULL,
    version bigint NOT NULL
) WITH (fillfactor = 70);
ALTER TABLE bucketry._bucket REPLICA IDENTITY FULL;

-- A crash empties these two, and the leader that follows aborts every move.
CREATE UNLOGGED TABLE bucketry._changed (
    bucket integer NOT NULL,
    space bigint NOT NULL,
    key text[] NOT NULL
);
CREATE INDEX ON bucketry._changed (bucket);

CREATE UNLOGGED TABLE bucketry._slowed (
    bucket integer PRIMARY KEY,
    seconds double precision NOT NULL
);

-- Each row holds decoded transactions up to (lsn, part). `offset_after` counts the bytes of all
-- pages so far.
CREATE TABLE bucketry._log (
    lsn bigint NOT NULL,
    part bigint NOT NULL,
    offset_before bigint NOT NULL,
    offset_after bigint NOT NULL UNIQUE,
    page bytea NOT NULL,
    PRIMARY KEY (lsn, part)
);
DO $$ BEGIN
    ALTER TABLE bucketry._log ALTER page SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    ALTER TABLE bucketry._log ALTER page SET STORAGE EXTERNAL;
END $$;

-- `_log` is whole after the floor and up to (lsn, part); the rest is as of that position.
CREATE TABLE bucketry._log_state (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    floor_lsn bigint NOT NULL,
    floor_part bigint NOT NULL,
    lsn bigint NOT NULL,
    part bigint NOT NULL,
    offset_after bigint NOT NULL,
    sent_lsn bigint NOT NULL,
    sent_part bigint NOT NULL,
    setup bytea
);

CREATE TABLE bucketry._log_epoch (bucket integer PRIMARY KEY, epoch bigint NOT NULL);

CREATE TABLE bucketry._hold (reader text PRIMARY KEY, lsn bigint NOT NULL, part bigint NOT NULL);

-- A dump of another replicaset's schema may have brought one along.
DROP PUBLICATION IF EXISTS bucketry;
CREATE PUBLICATION bucketry FOR TABLE bucketry._setup, bucketry._bucket
    WITH (publish_via_partition_root = true);

-- Applications need the functions. No table is granted to them.
GRANT USAGE ON SCHEMA bucketry TO PUBLIC;
