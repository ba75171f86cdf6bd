//! Installs Bucketry's schema, on a server that meets its requirements.

use bucketry_core::limits::check_format;
use bucketry_core::{Error, Result};
use bucketry_pg_client::Connection;

use super::requirements;
use super::settings::TEXT_SETTINGS;

/// This is the newest version of the schema `bucketry`. A database gets it with the catalog's
/// format 2, and from then on an older member cannot start and put its own functions in place.
pub const FORMAT: u32 = 2;
const OLDEST_SERVER: i32 = 150_000;

const FUNCTIONS: &[&str] = &[
    // The files' functions call each other.
    "SET LOCAL check_function_bodies = off;",
    include_str!("../sql/guard.sql"),
    include_str!("../sql/transitions.sql"),
    include_str!("../sql/hash.sql"),
    include_str!("../sql/types.sql"),
    include_str!("../sql/inspect.sql"),
    include_str!("../sql/tenants.sql"),
    include_str!("../sql/sign_up.sql"),
    include_str!("../sql/triggers.sql"),
    include_str!("../sql/cluster_txn.sql"),
    include_str!("../sql/shared.sql"),
    include_str!("../sql/migration.sql"),
    include_str!("../sql/release.sql"),
    include_str!("../sql/copy.sql"),
    include_str!("../sql/chunks.sql"),
    include_str!("../sql/alterations.sql"),
    include_str!("../sql/publication.sql"),
    include_str!("../sql/spool.sql"),
    include_str!("../sql/standbys.sql"),
    include_str!("../sql/sequences.sql"),
    include_str!("../sql/alone.sql"),
    include_str!("../sql/grants.sql"),
];

/// These settings make a function plan its catalog queries once, and use indexes. The catalog's
/// statistics mislead after thousands of tables have been created.
const CATALOG_PLANS: &str =
    "SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off";

/// Origins belong to the whole server, so another database's member may be making them too. Two
/// that each made several in one transaction could deadlock.
const ORIGINS: &str = "
    DO $$ BEGIN FOR n IN 0 .. 2 LOOP
        BEGIN
            PERFORM pg_replication_origin_create('bucketry_move_' || n)
            WHERE NOT EXISTS (SELECT FROM pg_replication_origin WHERE roname = 'bucketry_move_' || n);
        EXCEPTION WHEN unique_violation OR insufficient_privilege THEN NULL;
        END;
        COMMIT;
    END LOOP; END $$";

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
    requirements::check(connection).await?;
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
    let functions = functions.replace("CATALOG_PLANS", CATALOG_PLANS);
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
    connection.script("SELECT bucketry._publish_generated_columns(); COMMIT").await?;
    connection.script(ORIGINS).await.map(drop)
}

/// Returns the CRC-32C of each byte, with neither inversion.
fn crc_table() -> String {
    let entries = (0..=u8::MAX).map(|byte| (!crc32c::crc32c_append(!0, &[byte])).to_string());
    entries.collect::<Vec<_>>().join(",")
}
