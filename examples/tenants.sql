-- The schema of examples/tenants.rs. Load it into each database.
CREATE TABLE notes (
    bucket_id integer,
    tenant text,
    id uuid DEFAULT gen_random_uuid(),
    body text NOT NULL,
    written timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (bucket_id, tenant, id)
);
ALTER TABLE notes REPLICA IDENTITY FULL;
