//! Runs an operator's SQL, and gives its rows as text.

use std::pin::Pin;
use std::time::Duration;

use bucketry_core::{Error, Result, limits};
use bucketry_pg_client::Connection;
use bucketry_rpc::messages::SqlPage;
use futures::TryStreamExt;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow, SimpleQueryStream};

const PAGE_BYTES: usize = 256 << 10;
/// The rows at hand are sent if the next takes this long.
const PAGE_DELAY: Duration = Duration::from_millis(100);

/// Converts a statement's error. It keeps SQLSTATE 25001 only if the statement cannot run in a
/// transaction.
fn failed(connection: &Connection, cause: tokio_postgres::Error) -> Error {
    match cause.as_db_error() {
        None if !connection.client().is_closed() => Error::invalid(format!(
            "{cause}; COPY needs a client of its own, so use INSERT or SELECT"
        )),
        Some(refusal)
            if *refusal.code() == SqlState::ACTIVE_SQL_TRANSACTION
                && refusal.routine() != Some("PreventInTransactionBlock") =>
        {
            Error::invalid(format!("{}; Bucketry begins the transaction", refusal.message()))
        }
        _ => connection.failed(cause),
    }
}

fn cell(row: &SimpleQueryRow, at: usize) -> Result<Option<String>> {
    let text = row.try_get(at).map_err(|cause| Error::invalid(cause.to_string()))?;
    Ok(text.map(str::to_owned))
}

/// Runs statements, and returns the first column of their last row. It keeps no other row.
pub async fn value(connection: &Connection, sql: &str) -> Result<Option<String>> {
    let failed = |cause| failed(connection, cause);
    let mut replies = Box::pin(connection.client().simple_query_raw(sql).await.map_err(failed)?);
    let mut last = None;
    while let Some(reply) = replies.try_next().await.map_err(failed)? {
        if let SimpleQueryMessage::Row(row) = reply {
            last = cell(&row, 0).ok().flatten();
        }
    }
    connection.replicated(last)
}

/// Has PostgreSQL tell which semicolons end a statement. In a failed transaction it only parses.
pub async fn split(connection: &Connection, sql: &str) -> Result<Vec<String>> {
    if !sql.trim_end().trim_end_matches(';').contains(';') {
        return Ok(vec![sql.to_owned()]);
    }
    connection.script("BEGIN; SELECT 1 / 0").await.ok();
    let parses = async |text: &str| match connection.client().prepare(text).await {
        Err(cause) if cause.as_db_error().is_none() => Err(connection.failed(cause)),
        outcome => Ok(!outcome.is_err_and(|it| it.code() == Some(&SqlState::SYNTAX_ERROR))),
    };
    let (mut statements, mut start) = (Vec::new(), 0);
    for (at, _) in sql.match_indices(';') {
        let text = &sql[start..=at];
        // If the text still parses with a stray parenthesis, the semicolon is inside a comment.
        if parses(text).await? && !parses(&format!("{text})")).await? {
            statements.push(text.trim().to_owned());
            start = at + 1;
        }
    }
    statements.extend(Some(sql[start..].trim().to_owned()).filter(|rest| !rest.is_empty()));
    connection.script("ROLLBACK").await.map(|_| statements)
}

/// The rest of one statement's result. The server waits while nobody reads it.
pub struct Rows {
    columns: Vec<(String, u32)>,
    replies: Pin<Box<SimpleQueryStream>>,
}

impl Rows {
    pub async fn start(connection: &Connection, sql: &str) -> Result<Self> {
        let failed = |cause| failed(connection, cause);
        let described = connection.client().prepare(sql).await.map_err(failed)?;
        let columns = described.columns().iter().map(|it| (it.name().into(), it.type_().oid()));
        let replies = Box::pin(connection.client().simple_query_raw(sql).await.map_err(failed)?);
        Ok(Self { columns: columns.collect(), replies })
    }

    pub async fn next_page(&mut self, connection: &Connection) -> Result<SqlPage> {
        let (mut page, mut bytes) =
            (SqlPage { columns: self.columns.clone(), ..SqlPage::default() }, 0);
        while bytes < PAGE_BYTES {
            let reply = match page.rows.is_empty() || page.count.is_some() {
                true => self.replies.try_next().await,
                false => match timeout(PAGE_DELAY, self.replies.try_next()).await {
                    Ok(reply) => reply,
                    Err(_) => break,
                },
            };
            match reply.map_err(|cause| failed(connection, cause))? {
                Some(SimpleQueryMessage::Row(row)) => {
                    let cells =
                        (0..row.len()).map(|at| cell(&row, at)).collect::<Result<Vec<_>>>()?;
                    let size = cells.iter().flatten().map(String::len).sum::<usize>() + cells.len();
                    limits::check_size("row", size, limits::FRAME_BYTES - 4 * PAGE_BYTES)?;
                    bytes += size + 1;
                    page.rows.push(cells);
                }
                Some(SimpleQueryMessage::CommandComplete(count)) => page.count = Some(count),
                Some(_) => {}
                None => {
                    page.count.get_or_insert(0);
                    break;
                }
            }
        }
        Ok(page)
    }
}
