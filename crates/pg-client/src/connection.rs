//! One connection, with prepared statements and Bucketry's errors.

use std::error::Error as _;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bucketry_core::{Error, ErrorKind, Result};
use bucketry_tasks::Tasks;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::task::AbortHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{FromSqlOwned, ToSql};
use tokio_postgres::{AsyncMessage, Client, Config, NoTls, Row, SimpleQueryMessage, Statement};

use super::Database;
use super::socket::LoggedIn;

pub type Params<'a> = [&'a (dyn ToSql + Sync)];

const STATEMENTS: usize = 256;
const ROW_SECURITY_REMEDY: &str = "Bucketry must see every row, so as a superuser run ALTER ROLE ... BYPASSRLS for the members' role";

/// Dropping it closes the socket, whatever is under way.
pub struct Connection {
    client: Client,
    driver: AbortHandle,
    statements: Mutex<FxHashMap<String, Statement>>,
    /// The server stopped waiting for its standby, which it reports only as a warning.
    unreplicated: Arc<AtomicBool>,
    /// The last error that broke the open transaction.
    failure: Mutex<Option<Error>>,
    pub(super) refuses_row_security: bool,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

impl Connection {
    /// Connects to the first of the hosts that takes writes.
    pub async fn open(database: &Database, tasks: &Tasks) -> Result<Self> {
        let mut failures = Vec::new();
        for server in Vec::from_iter(database.servers()) {
            match Self::open_at(&server, tasks).await {
                Ok(connection) => return Ok(connection),
                Err(error) => failures.push(error.within(format!("cannot connect to {server}"))),
            }
        }
        let all = failures.into_iter().reduce(|earlier, error| error.within(earlier));
        Err(all.unwrap_or_else(|| Error::invalid("the PostgreSQL URL names no host")))
    }

    async fn open_at(server: &Database, tasks: &Tasks) -> Result<Self> {
        let socket = LoggedIn::new(server.log_in(&[]).await?);
        let mut config = Config::new();
        config.user(server.get("user")).ssl_mode(SslMode::Disable);
        let start = async { config.connect_raw(socket, NoTls).await.map_err(|e| error_of(&e)) };
        let (client, mut link) = server.in_time(start).await?;
        // A server reports both as the session starts.
        let reports = |name| link.parameter(name) == Some("on");
        if reports("in_hot_standby") || reports("default_transaction_read_only") {
            return Err(Error::unavailable("the database does not allow writes"));
        }
        let unreplicated = Arc::new(AtomicBool::new(false));
        let warned = unreplicated.clone();
        let driver = tasks.spawn(async move {
            while let Some(Ok(message)) = poll_fn(|cx| link.poll_message(cx)).await {
                if matches!(message, AsyncMessage::Notice(n) if n.routine() == Some("SyncRepWaitForLSN")) {
                    warned.store(true, Ordering::SeqCst);
                }
            }
        });
        let (statements, failure) = Default::default();
        let (driver, refuses_row_security) = (driver.abort_handle(), server.refuses_row_security);
        Ok(Self { client, driver, statements, unreplicated, failure, refuses_row_security })
    }

    pub(super) fn close(&self) {
        self.driver.abort();
    }

    /// For what has no method here. Pass its errors through [`failed`](Self::failed).
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn failed(&self, cause: tokio_postgres::Error) -> Error {
        let mut error = error_of(&cause);
        let Some(refusal) = cause.as_db_error() else { return error };
        let mut failure = self.failure.lock();
        if *refusal.code() == SqlState::IN_FAILED_SQL_TRANSACTION {
            return failure.clone().unwrap_or(error);
        }
        if refusal.routine() == Some("RevalidateCachedQuery") {
            self.statements.lock().clear();
            error = error.as_kind(ErrorKind::Busy);
        }
        if self.refuses_row_security && refusal.routine() == Some("check_enable_rls") {
            let text = format!("{}; {ROW_SECURITY_REMEDY}", refusal.message());
            error = error_of_state(refusal.code().code(), &text).as_kind(ErrorKind::SchemaMismatch);
        }
        failure.insert(error).clone()
    }

    pub(super) fn take_failure(&self) -> Option<Error> {
        self.failure.lock().take()
    }

    pub async fn prepare(&self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.statements.lock().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.client.prepare(sql).await.map_err(|cause| self.failed(cause))?;
        let mut statements = self.statements.lock();
        if statements.len() >= STATEMENTS {
            statements.clear();
        }
        statements.insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    pub async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
        let rows = self.client.query(&self.prepare(sql).await?, params).await;
        self.replicated(rows.map_err(|cause| self.failed(cause))?)
    }

    pub async fn execute(&self, sql: &str, params: &Params<'_>) -> Result<u64> {
        let count = self.client.execute(&self.prepare(sql).await?, params).await;
        self.replicated(count.map_err(|cause| self.failed(cause))?)
    }

    pub async fn row(&self, sql: &str, params: &Params<'_>) -> Result<Row> {
        let row = self.query(sql, params).await?.into_iter().next();
        row.ok_or_else(|| Error::of(ErrorKind::NotFound, "the statement returned no row"))
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str, params: &Params<'_>) -> Result<T> {
        self.row(sql, params).await?.try_get(0).map_err(|cause| self.failed(cause))
    }

    /// Runs statements in one round trip, and returns the last row of any of them, as text.
    pub async fn script(&self, sql: &str) -> Result<Vec<Option<String>>> {
        let replies = self.client.simple_query(sql).await.map_err(|cause| self.failed(cause))?;
        let last = replies.iter().rev().find_map(|reply| match reply {
            SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| Some(row.try_get(at).ok()??.to_owned())).collect())
            }
            _ => None,
        });
        self.replicated(last.unwrap_or_default())
    }

    /// Runs a script that commits. If the link fails meanwhile, the outcome is unknown.
    pub async fn commit(&self, script: &str) -> Result<()> {
        if self.client.is_closed() {
            return Err(Error::unavailable("the connection to PostgreSQL closed; try again"));
        }
        self.script(script).await.map(drop).map_err(|error| match error.kind() {
            ErrorKind::Unavailable | ErrorKind::Io => error
                .within("the commit may or may not have happened")
                .as_kind(ErrorKind::UnknownOutcome),
            _ => error,
        })
    }

    fn replicated<T>(&self, outcome: T) -> Result<T> {
        if self.unreplicated.swap(false, Ordering::SeqCst) {
            let message = "the wait for PostgreSQL's synchronous standby was cancelled, so a promotion may undo the commit";
            return Err(Error::of(ErrorKind::UnknownOutcome, message));
        }
        Ok(outcome)
    }
}

fn error_of(cause: &tokio_postgres::Error) -> Error {
    if let Some(refusal) = cause.as_db_error() {
        let parts = [Some(refusal.message()), refusal.detail(), refusal.hint()];
        let text = parts.into_iter().flatten().collect::<Vec<_>>().join("; ");
        return error_of_state(refusal.code().code(), &text);
    }
    // The driver tells its kinds of error apart only in words. One that is not known to have
    // arisen on this side may hide a commit.
    let own = cause.to_string();
    let kind = match ["serializing", "parameters", "invalid"].iter().any(|w| own.contains(w)) {
        true => ErrorKind::InvalidInput,
        false => ErrorKind::Unavailable,
    };
    Error::of(kind, cause.source().map_or_else(|| own.clone(), |inner| format!("{own}: {inner}")))
}

/// The error for the body of the server's `ErrorResponse`.
pub fn error_of_response(body: &[u8]) -> Error {
    let field = |tag: &[u8]| {
        let found = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(tag));
        String::from_utf8_lossy(found.unwrap_or_default())
    };
    error_of_state(&field(b"C"), &field(b"M"))
}

fn error_of_state(state: &str, text: &str) -> Error {
    let kind = match (state, state.get(..2).unwrap_or_default()) {
        ("40001" | "40P01" | "55P03" | "53300", _) => ErrorKind::Busy,
        ("BK000", _) => ErrorKind::NotLeader,
        ("23505", _) => ErrorKind::AlreadyExists,
        ("42501", _) | (_, "28") => ErrorKind::AccessDenied,
        ("42P01" | "42703", _) => ErrorKind::SchemaMismatch,
        ("57014", _) => ErrorKind::Timeout,
        ("25P03", _) | (_, "08" | "57") => ErrorKind::Unavailable,
        (_, "54") => ErrorKind::LimitExceeded,
        (_, "53" | "58" | "XX") => ErrorKind::Io,
        (_, "P0") => ErrorKind::Aborted,
        _ => ErrorKind::InvalidInput,
    };
    Error::of(kind, format!("{text} (SQLSTATE {state})")).in_sql_state(state)
}
