//! Text that has no UTF-8 form, which only a database with another encoding can hold.

use bucketry_core::Error;

pub fn is_fault(error: &Error) -> bool {
    matches!(error.sql_state(), Some("22021" | "22P05"))
}

pub fn explain(error: Error, table: &str) -> Error {
    error.within(format!(
        "text of {table} does not pass between its encoding and UTF-8, so correct that value with SQL"
    ))
}
