//! One connection to a database, logged in as a client's role.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use bucketry_core::config::{Config, PROVEN_IDENTITY};
use bucketry_core::{Error, Result};
use bucketry_pg_client::Database;
use bytes::{Buf, BufMut};
use pgwire::messages::extendedquery::{Bind, Close, Execute, Sync};
use pgwire::messages::simplequery::Query;
use rustc_hash::FxHashMap;
use tokio::time::timeout;

use crate::failure::{Failure, Outcome, database_lost};
use crate::sql::literal;
use crate::statement::Statement;
use crate::wire::{Frame, Wire, put_frame, take_string, values};

/// No message of PostgreSQL's is larger.
pub const MESSAGE_BYTES: usize = i32::MAX as usize;
/// The gateway's own statements use this portal where the unnamed one may be the client's.
pub const OWN_PORTAL: &str = "bucketry";
const OWN_QUERY_TIMEOUT: Duration = Duration::from_secs(30);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

/// The parameters of a startup message. They are the settings to which `RESET` returns.
pub type Startup = BTreeMap<String, String>;
/// The settings that a server reports whenever they change.
pub type Reported = BTreeMap<Vec<u8>, Vec<u8>>;
pub type Rows = Vec<Vec<Option<Vec<u8>>>>;

/// Whose settings a connection has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Fresh,
    /// It has run this session's transaction of this number, and nothing since.
    After {
        session: u64,
        transaction: u64,
    },
    Unknown,
}

pub struct Backend {
    pub wire: Wire,
    server: Database,
    pub process: i32,
    secret: i32,
    pub startup: Arc<Startup>,
    pub reported: Reported,
    pub state: State,
    /// The last `ReadyForQuery` gave this transaction status: `I`, `T` or `E`.
    pub status: u8,
    pub prepared: FxHashMap<u64, Weak<Statement>>,
    /// This is the id of the statement that is prepared as the unnamed one, or 0.
    pub unnamed: u64,
    /// These cursors outlive their transactions, and keep the connection with its session.
    pub cursors: Vec<String>,
    /// A request to cancel may still arrive, so nobody else may have the connection.
    pub is_spoiled: bool,
}

impl Backend {
    /// Connects to the first of the hosts that takes writes.
    pub async fn open(
        database: &Database,
        startup: &Arc<Startup>,
        config: &Config,
    ) -> Result<Self> {
        let (mut read_only, mut failure) = (None, None::<Error>);
        for server in Vec::from_iter(database.servers()) {
            match Self::open_at(server.clone(), startup, config).await {
                // That may be the client's own wish, or a primary that has been replaced.
                Ok(backend) if backend.reports("default_transaction_read_only") == b"on" => {
                    read_only.get_or_insert(backend);
                }
                Ok(backend) => return Ok(backend),
                Err(error) if error.is_transient() => {
                    failure.get_or_insert(error.within(format!("cannot connect to {server}")));
                }
                Err(error) => failure = Some(error),
            }
        }
        read_only
            .ok_or_else(|| failure.unwrap_or_else(|| Error::invalid("the members name no host")))
    }

    async fn open_at(server: Database, startup: &Arc<Startup>, config: &Config) -> Result<Self> {
        let parameters = Vec::from_iter(startup.iter().map(|(name, value)| (&**name, &**value)));
        let mut backend = Self {
            wire: Wire::new(server.log_in(&parameters).await?),
            server,
            process: 0,
            secret: 0,
            startup: startup.clone(),
            reported: Reported::new(),
            state: State::Fresh,
            status: b'I',
            prepared: FxHashMap::default(),
            unnamed: 0,
            cursors: Vec::new(),
            is_spoiled: false,
        };
        backend.answer().await.map_err(|failure| failure.to_error())?;
        if backend.reports("in_hot_standby") == b"on" {
            return Err(Error::unavailable("it is a standby"));
        }
        if config.format >= PROVEN_IDENTITY {
            // A transaction with no key has no guard that would notice another cluster's database.
            let cluster = literal(config.cluster.as_bytes());
            let check =
                format!("BEGIN READ WRITE; SELECT bucketry._guard_in({cluster}, NULL); ROLLBACK");
            backend.script(check).await.map_err(|failure| failure.to_error())?;
        }
        Ok(backend)
    }

    pub fn reports(&self, name: &str) -> &[u8] {
        self.reported.get(name.as_bytes()).map_or(&[], Vec::as_slice)
    }

    /// A server sends an idle connection nothing until it ends it, so silence means that it lives.
    pub fn is_alive(&mut self) -> bool {
        let news = std::pin::pin!(tokio::task::unconstrained(self.wire.progress(false, true)));
        matches!(bucketry_tasks::poll_once(news), Poll::Pending)
    }

    /// Keeps what a message says about the connection itself.
    pub fn note(&mut self, frame: &Frame) {
        let mut body = frame.body();
        match frame.tag() {
            b'S' if let (Some(name), Some(value)) =
                (take_string(&mut body), take_string(&mut body)) =>
            {
                self.reported.insert(name.to_vec(), value.to_vec());
            }
            b'K' if let (Ok(process), Ok(secret)) = (body.try_get_i32(), body.try_get_i32()) => {
                (self.process, self.secret) = (process, secret);
            }
            b'Z' => self.status = body.first().copied().unwrap_or(b'E'),
            _ => {}
        }
    }

    /// pgwire's `Parse` would want the text to be UTF-8.
    pub fn put_parse(&mut self, name: Option<&str>, sql: &[u8], types: &[u32]) {
        put_frame(&mut self.wire.output, b'P', |out| {
            for string in [name.unwrap_or_default().as_bytes(), sql] {
                out.put_slice(string);
                out.put_u8(0);
            }
            out.put_u16(types.len() as u16);
            types.iter().for_each(|oid| out.put_u32(*oid));
        });
    }

    /// Writes a statement of the gateway's own, and returns how many messages will be answered.
    pub fn put_own(&mut self, sql: &[u8], portal: Option<&str>) -> Outcome<usize> {
        let portal = || portal.map(str::to_owned);
        let closes = usize::from(portal().is_some());
        self.put_parse(None, sql, &[]);
        self.unnamed = 0;
        // After an error, the portal of the last such statement is still there.
        (0..closes).try_for_each(|_| self.wire.put(Close::new(b'P', portal())))?;
        self.wire.put(Bind::new(portal(), None, vec![], vec![], vec![]))?;
        self.wire.put(Execute::new(portal(), 0))?;
        (0..closes).try_for_each(|_| self.wire.put(Close::new(b'P', portal())))?;
        Ok(3 + 2 * closes)
    }

    /// Runs one statement, and leaves the client's portals as they are.
    pub async fn query(&mut self, sql: &str) -> Outcome<Rows> {
        // The session's own `statement_timeout` applies, and may be short.
        let mut tries = if self.status == b'I' { 5 } else { 1 };
        loop {
            self.put_own(sql.as_bytes(), Some(OWN_PORTAL))?;
            self.wire.put(Sync::new())?;
            tries -= 1;
            match self.answer().await {
                Err(failure) if failure.code() == "57014" && tries > 0 => {}
                outcome => return outcome,
            }
        }
    }

    /// Runs statements as a simple query.
    pub async fn script(&mut self, sql: String) -> Outcome<Rows> {
        self.unnamed = 0;
        self.wire.put(Query::new(sql))?;
        self.answer().await
    }

    /// Reads up to the next `ReadyForQuery`.
    async fn answer(&mut self) -> Outcome<Rows> {
        // If this is cut short, the rest of the answer is still to come.
        let was_spoiled = std::mem::replace(&mut self.is_spoiled, true);
        let (mut rows, mut failure) = (Rows::new(), None);
        loop {
            let Some(frame) = self.wire.frame(MESSAGE_BYTES)? else {
                let progress = timeout(OWN_QUERY_TIMEOUT, self.wire.progress(true, true)).await;
                progress
                    .map_err(|_| database_lost("it does not answer"))?
                    .map_err(database_lost)?;
                continue;
            };
            self.note(&frame);
            match frame.tag() {
                b'D' => rows.push(values(frame.body()).map(|it| it.map(<[u8]>::to_vec)).collect()),
                b'E' => match Failure::read(frame.body()) {
                    fatal if fatal.is_fatal() => return Err(fatal),
                    error => failure = Some(error),
                },
                b'Z' => {
                    self.is_spoiled = was_spoiled;
                    return failure.map_or(Ok(rows), Err);
                }
                _ => {}
            }
        }
    }

    /// Returns once the server has passed the request on, so that it cannot hit a later statement.
    pub async fn cancel(&mut self) {
        let request = timeout(CANCEL_TIMEOUT, self.server.cancel(self.process, self.secret)).await;
        self.is_spoiled |= !matches!(request, Ok(Ok(())));
    }
}
