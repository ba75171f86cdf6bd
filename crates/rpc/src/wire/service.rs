//! The interface between a server and the code that answers its calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bucketry_core::access::{Identity, Login};
use bucketry_core::{Error, ErrorKind, Result};
use bytes::Bytes;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

/// One connection, as of its last login.
#[derive(Debug)]
pub struct Caller {
    /// Unique in this process, and the same across logins.
    pub connection: u64,
    pub identity: Identity,
    /// False only where TLS asks members for a client certificate, and this one showed none.
    pub certified: bool,
    /// Cancelled when the connection ends.
    pub closed: CancellationToken,
}

pub struct Request {
    pub caller: Arc<Caller>,
    pub function: Bytes,
    /// The arguments, as an encoded array that is not checked beyond its length.
    pub arguments: Bytes,
}

/// A call that has run as far as it goes without waiting.
pub enum Started {
    Done(Answer),
    /// It only waits for a commit, so it can stay on the connection's task.
    Committing(BoxFuture<'static, Answer>),
    Pending(BoxFuture<'static, Answer>),
}

pub trait Service: Send + Sync + 'static {
    fn login(self: Arc<Self>, login: Login) -> BoxFuture<'static, Result<Identity>>;

    /// Whether this identity has any right. Until it has, frames are small and time is short.
    fn admits(&self, identity: &Identity) -> bool;

    /// Gives the encoded array of return values. An error goes out as the protocol's own: 42 for
    /// `AccessDenied`, 33 for `NoSuchProcedure`, 32 otherwise; a Bucketry client gets its kind.
    ///
    /// The future is polled once on the connection's task, so it must not work long before it
    /// first yields. It runs to its end even if the caller leaves.
    fn call(self: Arc<Self>, request: Request) -> BoxFuture<'static, Result<Vec<u8>>>;

    /// Starts a common call at less cost than [`call`](Self::call) would. It returns `None`, having
    /// had no effect, if the request needs `call`.
    fn shortcut(self: Arc<Self>, _request: &Request) -> Option<Started> {
        None
    }

    /// Whether the `vshard.storage.call` with these arguments never works long between two waits.
    /// Such a call stays on the connection's task to its end.
    fn is_brief(&self, _arguments: &[u8]) -> bool {
        false
    }

    /// Whether this identity gets a connection when all slots are taken.
    fn has_priority(&self, identity: &Identity) -> bool {
        *identity == Identity::Member
    }

    /// Whether calls go on over connections that all clients share. A client then has few calls in
    /// flight until its replies turn out short, or long ones would hold up everybody's.
    fn forwards_calls(&self) -> bool {
        false
    }

    /// Whether clients may be told unasked why their connection ends. That tells a router which of
    /// its calls did not run, but npm's `tarantool-driver` throws on a reply to no request.
    fn sends_close_notice(&self) -> bool {
        true
    }
}

/// The encoded array of a call's return values, or its error.
pub(super) type Answer = Result<Vec<u8>>;

pub(super) fn panicked() -> Error {
    let message = "the server panicked during the call, which may have had an effect; see its log";
    Error::of(ErrorKind::UnknownOutcome, message)
}

pub(super) fn new_caller(identity: Identity, certified: bool) -> Arc<Caller> {
    static CONNECTIONS: AtomicU64 = AtomicU64::new(1);
    let connection = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
    Arc::new(Caller { connection, identity, certified, closed: CancellationToken::new() })
}
