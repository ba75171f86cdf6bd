//! Text that has no UTF-8 form, which only a database with another encoding can hold.

use bucketry_core::{Error, Result};
use bucketry_pg_client::Connection;

use super::facts::unfit;

pub fn is_fault(error: &Error) -> bool {
    matches!(error.sql_state(), Some("22021" | "22P05"))
}

pub fn explain(error: Error, table: &str) -> Error {
    error.within(format!(
        "text of {table} does not pass between its encoding and UTF-8, so correct that value with SQL"
    ))
}

/// Reads every row, unless the database holds UTF-8.
pub async fn check_rows(connection: &Connection, table: &str) -> Result<()> {
    let sql = format!(
        "SELECT count(convert_to(ROW(t.*)::text, 'UTF8')) FROM {table} t WHERE getdatabaseencoding() <> 'UTF8'"
    );
    match connection.script(&sql).await {
        Err(error) if is_fault(&error) => Err(unfit(explain(error, table).to_string())),
        outcome => outcome.map(drop),
    }
}
