//! Checks the server's settings and the role's privileges, and installs Bucketry's schema.

use bucketry_core::limits::check_format;
use bucketry_core::{Error, Result};
use bucketry_pg_client::Connection;

use super::settings::TEXT_SETTINGS;

/// This is the newest version of the schema `bucketry`. A database gets it with the catalog's
/// format 2, and from then on an older member cannot start and put its own functions in place.
pub const FORMAT: u32 = 2;
const OLDEST_SERVER: i32 = 150_000;

const FUNCTIONS: &[&str] = &[
    include_str!("../sql/guard.sql"),
    include_str!("../sql/transitions.sql"),
    include_str!("../sql/hash.sql"),
    include_str!("../sql/types.sql"),
    include_str!("../sql/inspect.sql"),
    include_str!("../sql/triggers.sql"),
    include_str!("../sql/occupied.sql"),
    include_str!("../sql/chunks.sql"),
    include_str!("../sql/alterations.sql"),
    include_str!("../sql/standbys.sql"),
    include_str!("../sql/sequences.sql"),
];

/// Each row names a missing setting or privilege, and the SQL that supplies it.
const MISSING_SETUP: &str = r#"
    WITH me AS (SELECT quote_ident(current_user) AS role)
    SELECT format(E'-- %s\n%s;', what, mend) FROM me, LATERAL (
        VALUES
        (current_setting('wal_level') <> 'logical', 'wal_level must be logical; restart the server after this',
            'ALTER SYSTEM SET wal_level = logical'),
        (current_setting('max_replication_slots')::int = 0, 'no replication slot is allowed; restart the server after this',
            'ALTER SYSTEM SET max_replication_slots = 10'),
        (current_setting('max_wal_senders')::int = 0, 'no WAL sender is allowed; restart the server after this',
            'ALTER SYSTEM SET max_wal_senders = 10'),
        (current_setting('synchronous_standby_names') ~ '\*',
            'synchronous_standby_names has a *, which would count a change reader as a standby; name the standbys, and reload',
            'ALTER SYSTEM SET synchronous_standby_names = ''standby1'''),
        ((SELECT NOT (rolsuper OR rolreplication) FROM pg_roles WHERE rolname = current_user),
            'the role cannot read the change log', format('ALTER ROLE %s REPLICATION', role)),
        (NOT has_database_privilege(current_database(), 'CREATE') OR NOT has_database_privilege(current_database(), 'TEMP'),
            'the role cannot create its schema, its publication and temporary tables',
            format('GRANT CREATE, TEMP ON DATABASE %I TO %s', current_database(), role)),
        (NOT has_parameter_privilege('session_replication_role', 'SET'),
            'the role cannot keep triggers from firing on moved rows',
            format('GRANT SET ON PARAMETER session_replication_role TO %s', role))
        UNION ALL
        SELECT NOT has_function_privilege(f, 'EXECUTE'), 'the role cannot tag moves with a replication origin',
            format('GRANT EXECUTE ON FUNCTION %s TO %s', f, role)
        FROM unnest(ARRAY['pg_replication_origin_create(text)', 'pg_replication_origin_session_setup(text)',
            'pg_replication_origin_session_reset()']) f
    ) checks (missing, what, mend) WHERE missing"#;

/// Origins belong to the whole server, so another database's member may be making them too.
const ORIGINS: &str = "
    DO $$ BEGIN FOR n IN 0 .. 2 LOOP
        BEGIN
            PERFORM pg_replication_origin_create('bucketry_move_' || n)
            WHERE NOT EXISTS (SELECT FROM pg_replication_origin WHERE roname = 'bucketry_move_' || n);
        EXCEPTION WHEN unique_violation THEN NULL;
        END;
    END LOOP; END $$";

/// From version 18 on, a table whose old rows are logged whole takes no update without this.
const GENERATED_COLUMNS: &str = "
    DO $$ BEGIN
        IF (SELECT to_jsonb(p) ->> 'pubgencols' = 'n' FROM pg_publication p WHERE pubname = 'bucketry') THEN
            EXECUTE 'ALTER PUBLICATION bucketry SET (publish_generated_columns = stored)';
        END IF;
    END $$";

/// Returns the SQL that a superuser must still run on this server, if any.
pub async fn missing_setup(connection: &Connection) -> Result<Option<String>> {
    let rows = connection.query(MISSING_SETUP, &[]).await?;
    let lines: Vec<&str> = rows.iter().map(|row| row.get(0)).collect();
    Ok((!lines.is_empty()).then(|| lines.join("\n")))
}

pub async fn server_version(connection: &Connection) -> Result<i32> {
    connection.value("SELECT current_setting('server_version_num')::int", &[]).await
}

pub async fn install(connection: &Connection) -> Result<()> {
    let version = server_version(connection).await?;
    if version < OLDEST_SERVER {
        let found = version / 10_000;
        return Err(Error::invalid(format!(
            "this is PostgreSQL {found}; upgrade it to 15 or later"
        )));
    }
    if let Some(sql) = missing_setup(connection).await? {
        let message = format!("PostgreSQL is not set up for Bucketry; as a superuser, run:\n{sql}");
        return Err(Error::invalid(message));
    }
    connection.script("BEGIN; SELECT pg_advisory_xact_lock(1651862388, -2)").await?;
    if connection.value("SELECT to_regclass('bucketry._member') IS NULL", &[]).await? {
        connection.script(include_str!("../sql/tables.sql")).await?;
        connection.script("INSERT INTO bucketry._member (format) VALUES (1)").await?;
    }
    let found: Option<i32> =
        connection.value("SELECT max(format) FROM bucketry._member", &[]).await?;
    let found = found.ok_or_else(|| {
        Error::invalid("the schema `bucketry` is an empty copy of another database's; run:\nDROP SCHEMA bucketry CASCADE;")
    })?;
    check_format("the schema `bucketry`", found.cast_unsigned(), FORMAT)?;

    // Current functions are left alone, so that a restart commits nothing.
    let functions = FUNCTIONS.concat().replace("CRC_TABLE", &crc_table());
    let set = |(name, value): &(&str, &str)| format!("SET {name} = '{value}' ");
    let functions =
        functions.replace("TEXT_SETTINGS", &String::from_iter(TEXT_SETTINGS.iter().map(set)));
    let checksum =
        format!("Bucketry member, functions {:08x}", crc32c::crc32c(functions.as_bytes()));
    let stale = "SELECT obj_description('bucketry._member'::regclass) IS DISTINCT FROM $1";
    if connection.value(stale, &[&checksum]).await? {
        let comment = format!("COMMENT ON TABLE bucketry._member IS '{checksum}'");
        connection.script(&format!("{functions}; {comment}")).await?;
    }
    connection.script(&format!("{ORIGINS}; {GENERATED_COLUMNS}; COMMIT")).await.map(drop)
}

/// Returns the CRC-32C of each byte, with neither inversion.
fn crc_table() -> String {
    let entries = (0..=u8::MAX).map(|byte| (!crc32c::crc32c_append(!0, &[byte])).to_string());
    entries.collect::<Vec<_>>().join(",")
}
