//! Listening, and what all of a server's connections share.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use bucketry_core::access::Identity;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_tasks::{Tasks, poll_once};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::lane::{Lane, Stub};
use super::replies::Unread;
use super::requests::Requests;
use super::tls::TlsServer;
use super::{Acceptor, Admission, Caller, Link, Request, Service, Tls, local, session};

/// How long calls in flight may take to end once a server stops.
const DRAIN: Duration = Duration::from_secs(5);
/// Calls outlive their connections, so the whole server has a limit too.
const ALL_CALLS: usize = 1 << 16;

/// How much a server takes on at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(super) connections: usize,
    pub(super) calls: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 1024, calls: 4096 }
    }
}

impl Limits {
    /// The most open connections: 1,024 by default, and at least 1. All servers of a process
    /// together also take at most half of its limit on open files. Beyond either, a new connection
    /// replaces an idle one, or is refused as busy.
    #[must_use]
    pub fn connections(self, most: usize) -> Self {
        Self { connections: most.clamp(1, Semaphore::MAX_PERMITS), ..self }
    }

    /// The most calls in flight on one connection: 4,096 by default, and at least 1. Later calls
    /// wait their turn; while none ends for a second, they are refused as busy.
    #[must_use]
    pub fn calls_in_flight(self, most: usize) -> Self {
        Self { calls: most.max(1), ..self }
    }
}

/// A bound address that serves nothing yet.
pub struct Listener {
    acceptor: Box<dyn Acceptor>,
    address: String,
    loopback: bool,
    tls: Option<TlsServer>,
    link: Link,
}

impl Listener {
    pub async fn bind(address: &str, link: &Link) -> Result<Self> {
        let tls = link.tls.as_ref().map(Tls::server).transpose()?;
        let loopback = link.is_loopback(address).await?;
        let acceptor = link.network().listen(address).await.map_err(|cause| {
            let remedy = "choose another address, or stop what uses this one";
            Error::io(format_args!("listen on {address}"), format!("{cause}; {remedy}"))
                .with_source(cause)
        })?;
        Ok(Self { address: acceptor.address(), acceptor, loopback, tls, link: link.clone() })
    }

    /// Goes by this address in place of the bound one.
    pub fn advertising(self, address: Option<String>) -> Self {
        Self { address: address.unwrap_or(self.address), ..self }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn is_loopback(&self) -> bool {
        self.loopback
    }

    pub fn serve(self, service: Arc<dyn Service>, limits: Limits) -> Server {
        let admission = match self.link.network {
            None => Admission::new(limits.connections),
            Some(_) => Admission::without_files(limits.connections),
        };
        let host = Arc::new(Host {
            admission,
            requests: Requests::default(),
            unread: Arc::default(),
            address: self.address,
            service,
            limits,
            link: self.link,
            tls: self.tls,
            runtime: Handle::current(),
            tasks: Tasks::default(),
            work: TaskTracker::new(),
            stopping: AtomicBool::new(false),
            stop: CancellationToken::new(),
        });
        local::register(&host);
        host.tasks.spawn(accept(host.clone(), self.acceptor));
        Server(host)
    }
}

/// Dropping it cuts every connection and every call.
pub struct Server(Arc<Host>);

impl Server {
    /// Refuses new calls, gives those in flight a few seconds to end, and frees the address.
    pub async fn shutdown(&self) {
        self.0.refuse_calls();
        self.0.work.close();
        drop(tokio::time::timeout(DRAIN, self.0.work.wait()).await);
        self.0.tasks.stop().await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.tasks.cancel();
        self.0.refuse_calls();
    }
}

pub(super) struct Host {
    pub address: String,
    pub service: Arc<dyn Service>,
    pub limits: Limits,
    pub admission: Admission,
    pub requests: Requests,
    pub unread: Arc<Unread>,
    pub link: Link,
    pub tls: Option<TlsServer>,
    runtime: Handle,
    tasks: Tasks,
    /// Connections and calls, which a shutdown waits for.
    work: TaskTracker,
    /// The same as `stop`, for every call to read without a lock.
    stopping: AtomicBool,
    pub stop: CancellationToken,
}

pub(super) type Answer = Result<Vec<u8>>;

pub(super) enum Started {
    Done(Answer),
    Pending(BoxFuture<'static, Answer>),
}

impl Host {
    fn refuse_calls(self: &Arc<Self>) {
        self.stopping.store(true, Ordering::SeqCst);
        self.stop.cancel();
        local::unregister(self);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    pub fn stopped(&self) -> Error {
        Error::unavailable(format!("{} is shutting down; try again", self.address))
    }

    pub fn busy(&self, what: &str, limit: usize) -> Error {
        let message = format!("{} is at its limit of {limit} {what}; try again", self.address);
        Error::of(ErrorKind::Busy, message)
    }

    /// Runs a call as far as it goes without waiting.
    pub fn start(&self, request: Request) -> Started {
        let most = ALL_CALLS.max(self.limits.calls).saturating_add(self.limits.connections);
        if self.is_stopping() {
            return Started::Done(Err(self.stopped()));
        } else if self.work.len() >= most {
            return Started::Done(Err(self.busy("calls in flight", most)));
        }
        let first_step = AssertUnwindSafe(|| {
            let mut call = self.service.clone().call(request);
            // An exhausted budget would stop it short of its place in a queue, out of order.
            match poll_once(std::pin::pin!(unconstrained(&mut call))) {
                Poll::Ready(answer) => Started::Done(answer),
                Poll::Pending => Started::Pending(call),
            }
        });
        std::panic::catch_unwind(first_step).unwrap_or_else(|_| Started::Done(Err(panicked())))
    }

    /// Lets the rest of a call run on its connection's task.
    pub fn finish_in(&self, lane: &Lane, call: BoxFuture<'static, Answer>, stub: Stub) {
        lane.add(call, stub, self.work.token());
    }

    /// Takes over the calls of a connection that has ended.
    pub fn adopt(&self, lane: &Lane) {
        self.tasks.spawn(lane.abandon());
    }

    /// Runs the rest of a call on a task of its own.
    pub fn finish<T: Send + 'static>(
        &self,
        call: BoxFuture<'static, Answer>,
        deliver: impl FnOnce(Answer) -> T + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let _runtime = self.runtime.enter();
        self.tasks.spawn(self.work.track_future(async move {
            deliver(AssertUnwindSafe(call).catch_unwind().await.unwrap_or_else(|_| Err(panicked())))
        }))
    }
}

pub(super) fn panicked() -> Error {
    let message = "the server panicked during the call, which may have had an effect; see its log";
    Error::of(ErrorKind::UnknownOutcome, message)
}

pub(super) fn new_caller(identity: Identity, certified: bool) -> Arc<Caller> {
    static CONNECTIONS: AtomicU64 = AtomicU64::new(1);
    let connection = CONNECTIONS.fetch_add(1, Ordering::Relaxed);
    Arc::new(Caller { connection, identity, certified, closed: CancellationToken::new() })
}

async fn accept(host: Arc<Host>, mut acceptor: Box<dyn Acceptor>) {
    while let Some(accepted) = host.stop.run_until_cancelled(acceptor.accept()).await {
        let socket = match accepted {
            Ok(socket) => socket,
            Err(cause) => {
                // Usually the process is out of file descriptors, and will be for a while.
                tracing::warn!(address = host.address, %cause, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        if let Some(admitted) = host.stop.run_until_cancelled(host.admission.enter()).await {
            host.tasks.spawn(host.work.track_future(session::serve(
                host.clone(),
                socket,
                admitted,
            )));
        }
    }
}
