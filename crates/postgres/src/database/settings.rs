//! The settings that Bucketry fixes, so that no writer, role or database changes a value's text.

use std::sync::LazyLock;

use bucketry_core::Result;
use bucketry_pg_client::{Connection, Database};

/// These settings change what a type prints. Each value is as `SHOW` gives it, so `SET` needs it
/// quoted.
///
/// `search_path` decides how `regclass` and its kin print. The member's connections keep the
/// role's, on which procedures and triggers rely, and narrow it only to print such a value.
pub const TEXT_SETTINGS: &[(&str, &str)] = &[
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("quote_all_identifiers", "off"),
    (SEARCH_PATH, "pg_catalog"),
];

/// These change only how a value or a statement is read, or which rows are found.
const INPUT_SETTINGS: &[(&str, &str)] = &[
    ("client_encoding", "UTF8"),
    ("timezone_abbreviations", "Default"),
    ("array_nulls", "on"),
    ("xmloption", "content"),
    ("standard_conforming_strings", "on"),
    ("gin_fuzzy_search_limit", "0"),
];

/// The URL may override these. The timeout keeps a hung member from holding its locks for ever.
const DEFAULTS: &str = "-c synchronous_commit=on -c jit=off \
    -c default_transaction_isolation=read\\ committed -c statement_timeout=0 -c lock_timeout=0 \
    -c idle_in_transaction_session_timeout=120s -c idle_session_timeout=0";

const SEARCH_PATH: &str = "search_path";

/// Sets those that differ until the transaction ends, and returns what they were.
const EXCHANGE: &str = "
    SELECT name, current_setting(name), set_config(name, value, true)
    FROM unnest($1::text[], $2::text[]) s (name, value) WHERE current_setting(name) <> value";

/// An SQL condition which holds unless a procedure has changed one of the session's settings.
pub static ARE_FIXED: LazyLock<String> = LazyLock::new(|| {
    let is_fixed = |(name, value)| format!("current_setting('{name}') = '{value}'");
    Vec::from_iter(fixed().map(is_fixed)).join(" AND ")
});

fn fixed() -> impl Iterator<Item = (&'static str, &'static str)> {
    TEXT_SETTINGS.iter().chain(INPUT_SETTINGS).copied().filter(|(name, _)| *name != SEARCH_PATH)
}

/// Sets a connection's `options`, which override the server's, the database's and the role's.
pub fn apply(database: Database) -> Database {
    let option = |(name, value): (&str, &str)| format!("-c {name}={}", value.replace(' ', "\\ "));
    let database = database.refusing_row_security().with_options(DEFAULTS);
    database.with_fixed_options(&Vec::from_iter(fixed().map(option)).join(" "))
}

/// Adds the options that not every server or role would accept, where `connection` shows a need.
///
/// `transaction_timeout` is new in PostgreSQL 17. As a default, `session_replication_role` would keep
/// triggers off the member's writes, and only a role with a grant in the catalog may set it as it logs
/// in; any other is refused at start. A hand-over relies on `synchronous_commit`, so the URL may
/// raise that but not lower it.
pub async fn override_defaults(mut server: Database, connection: &Connection) -> Result<Database> {
    let sql = "
        SELECT format('-c %s=%s', name, set_config(name, value, false))
        FROM (VALUES ('transaction_timeout', '0'), ('session_replication_role', 'origin'),
            ('synchronous_commit', 'on')) s (name, value)
        WHERE current_setting(name, true) <> value AND CASE name
            WHEN 'synchronous_commit' THEN current_setting(name) <> 'remote_apply'
            WHEN 'transaction_timeout' THEN true ELSE has_parameter_privilege(name, 'SET') END";
    for option in connection.query(sql, &[]).await? {
        server = server.with_fixed_options(option.get(0));
    }
    Ok(server)
}

/// Fixes the settings for the rest of a move's transaction. The bytes of a `SQL_ASCII` database
/// pass unchecked, as it stores them.
pub async fn fix(connection: &Connection) -> Result<()> {
    let (names, values): (Vec<&str>, Vec<&str>) = fixed().unzip();
    let sql = "
        SELECT set_config(name, wanted, true) FROM unnest($1::text[], $2::text[]) s (name, value), LATERAL (
            SELECT CASE WHEN name = 'client_encoding' AND getdatabaseencoding() = 'SQL_ASCII'
                THEN 'SQL_ASCII' ELSE value END) w (wanted)
        WHERE current_setting(name) <> wanted";
    connection.execute(sql, &[&names, &values]).await.map(drop)
}

/// Runs `work` under the fixed settings, and with `search_path` if that is given. A procedure or a
/// trigger may have changed them on this connection, and then gets its own back afterwards.
pub async fn with_fixed<T>(
    connection: &Connection,
    search_path: Option<&str>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (mut names, mut values): (Vec<&str>, Vec<&str>) = fixed().unzip();
    names.extend(search_path.map(|_| SEARCH_PATH));
    values.extend(search_path);
    // Once prepared, the statement is sent at the first poll, and so shares a round trip with `work`.
    connection.prepare(EXCHANGE).await?;
    let exchange = async { connection.query(EXCHANGE, &[&names, &values]).await };
    let (changed, outcome) = tokio::join!(biased; exchange, work);
    let changed = changed?;
    if changed.is_empty() {
        return outcome;
    }
    let [names, values] =
        [0, 1].map(|at| Vec::from_iter(changed.iter().map(|row| row.get::<_, &str>(at))));
    let restored = connection.execute(EXCHANGE, &[&names, &values]).await;
    outcome.and_then(|value| restored.map(|_| value))
}
