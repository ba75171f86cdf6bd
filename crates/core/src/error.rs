//! The one error type.
//!
//! An error crosses the wire and ends up in logs and alerts as its text alone, so that text is
//! always complete. Its source serves programs, and never repeats the text.

use std::cell::RefCell;
use std::error::Error as StdError;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{fmt, io, iter};

use serde::{Deserialize, Serialize};

use crate::Value;

/// The result of anything in Bucketry that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. The error's text names the cause and the remedy, for people.
///
/// After any kind but [`UnknownOutcome`](Self::UnknownOutcome), a failed call has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, row or key is malformed, or belongs to another bucket.
    InvalidInput,
    /// A key, row, transaction, frame or nesting depth is over its limit.
    LimitExceeded,
    /// No space has this name.
    NoSuchSpace,
    /// No procedure has this name on the member that was called.
    NoSuchProcedure,
    /// No replicaset, member, user, feed or view has this name.
    NotFound,
    /// The key or name is taken.
    AlreadyExists,
    /// A declaration differs from the catalog's, or a table from what it must be.
    SchemaMismatch,
    /// A procedure or trigger returned an error or panicked, and was rolled back.
    Aborted,
    /// The bucket is not here. Routers follow this by themselves.
    WrongBucket,
    /// The member does not lead its replicaset. Routers follow this by themselves.
    NotLeader,
    /// The member is waiting for `init` or `replicaset add`.
    NotInitialized,
    /// Nobody could take the call, and it did not run.
    Unavailable,
    /// The member is overloaded, and the call did not run.
    Busy,
    /// The deadline passed, and the call had no effect.
    Timeout,
    /// A write was sent and no answer came: it may or may not have committed.
    UnknownOutcome,
    /// The login failed, or the user's role does not allow this.
    AccessDenied,
    /// The cluster's state stands in the way: a pin, a veto, a replicaset that still owns buckets.
    Blocked,
    /// The history that a reader needs is gone; take a new snapshot.
    Gap,
    /// A disk, a socket or the database failed.
    Io,
    /// Stored data is damaged.
    Corrupt,
    /// Stored data was written by a newer release.
    UnsupportedVersion,
    /// The peer broke the protocol, or sent a kind of error that this release does not know.
    #[serde(other)]
    Protocol,
}

/// An error: a [kind](ErrorKind) to match on, and a text that names the cause and the remedy.
///
/// If a file or a socket of this process failed, its [`source`](StdError::source) is an
/// [`io::Error`] of that kind. Texts, and the fields of the serialized form, may change in any
/// release.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    code: Option<u32>,
    payload: Option<Value>,
    redirect: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sql_state: Option<String>,
    #[serde(skip)]
    os_code: Option<i32>,
    #[serde(skip)]
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The code that a procedure attached to its abort.
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// The value that a procedure attached to its abort.
    pub fn payload(&self) -> Option<&Value> {
        self.0.payload.as_ref()
    }

    /// PostgreSQL's code for a statement that it refused, such as `23503`.
    pub fn sql_state(&self) -> Option<&str> {
        self.0.sql_state.as_deref()
    }

    /// True if the call did not run, and may succeed later or elsewhere.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::*;
        matches!(self.kind(), WrongBucket | NotLeader | NotInitialized | Unavailable | Busy)
    }
}

#[doc(hidden)]
impl Error {
    pub fn of(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details {
            kind,
            message,
            code: None,
            payload: None,
            redirect: None,
            sql_state: None,
            os_code: None,
            source: None,
        }))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::InvalidInput, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::Unavailable, message)
    }

    pub fn blocked(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::Blocked, message)
    }

    pub fn protocol(message: impl Into<String>) -> Self {
        Self::of(ErrorKind::Protocol, message)
    }

    /// `cause` is an error or a text.
    pub fn io(doing: impl fmt::Display, cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        let cause = cause.into();
        let mut error = Self::of(ErrorKind::Io, format!("cannot {doing}: {cause}"));
        error.0.source = io_kind(&*cause);
        error.0.os_code =
            chain(&*cause).find_map(|link| link.downcast_ref::<io::Error>()?.raw_os_error());
        error
    }

    /// The operating system's code for the cause of an [`io`](Self::io) error of this process.
    pub fn os_code(&self) -> Option<i32> {
        self.0.os_code
    }

    /// Makes `cause` the [source](StdError::source). A report prints each source after the text, so
    /// of a cause that the text already quotes, only the kind of its I/O error is kept.
    pub fn with_source(mut self, cause: impl StdError + Send + Sync + 'static) -> Self {
        let is_quoted = chain(&cause).any(|link| self.0.message.contains(&link.to_string()));
        self.0.source = if is_quoted { io_kind(&cause) } else { Some(Arc::new(cause)) };
        self
    }

    pub fn not_leader(leader: Option<String>) -> Self {
        Self::of(ErrorKind::NotLeader, "this member does not lead its replicaset; try again")
            .redirected(leader)
    }

    /// Where to try instead: a replicaset's name or a leader's address, by the kind.
    pub fn redirect(&self) -> Option<&str> {
        self.0.redirect.as_deref()
    }

    pub fn redirected(mut self, to: Option<String>) -> Self {
        self.0.redirect = to;
        self
    }

    pub fn as_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub fn coded(mut self, code: Option<u32>) -> Self {
        self.0.code = code;
        self
    }

    pub fn in_sql_state(mut self, state: &str) -> Self {
        self.0.sql_state = Some(state.to_owned());
        self
    }

    pub fn carrying(mut self, payload: Option<Value>) -> Self {
        self.0.payload = payload;
        self
    }

    /// The outermost `Error` that `error` is or wraps, with `text` in place of its own.
    pub fn find_in(error: &(dyn StdError + 'static), text: &str) -> Option<Self> {
        SEARCH.set(Some(Vec::new()));
        chain(error).for_each(drop);
        let mut found = SEARCH.take()?.into_iter().next()?;
        found.0.message = text.into();
        Some(found)
    }

    /// Puts `context` in front of the text.
    pub fn within(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// For a call that is safe to repeat, no answer is as good as not having run.
    pub fn repeatable(self) -> Self {
        match self.kind() {
            ErrorKind::UnknownOutcome => self.as_kind(ErrorKind::Unavailable),
            _ => self,
        }
    }
}

thread_local! {
    /// The errors that were asked for their source during [`Error::find_in`]. No downcast finds one
    /// behind `#[error(transparent)]` or in a boxed `anyhow::Error`, but both pass that call on.
    static SEARCH: RefCell<Option<Vec<Error>>> = const { RefCell::new(None) };
}

fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&link| link.source())
}

fn io_kind(cause: &(dyn StdError + 'static)) -> Option<Arc<dyn StdError + Send + Sync>> {
    let kind = chain(cause).find_map(|link| link.downcast_ref::<io::Error>())?.kind();
    Some(Arc::new(io::Error::from(kind)))
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        let _ =
            SEARCH.try_with(|found| found.borrow_mut().as_mut().map(|it| it.push(self.clone())));
        Some(self.0.source.as_deref()?)
    }
}

// The source is only ever read, so a panic cannot leave it half changed.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}
