//! What all connections of a server share, and how a call is started and finished.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Poll;

use bucketry_core::{Error, ErrorKind};
use bucketry_tasks::{Tasks, poll_once};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::admission::Admission;
use super::replies::ReplyMemory;
use super::requests::RequestMemory;
use crate::wire::link::Link;
use crate::wire::service::{Answer, Request, Service, Started, panicked};
use crate::wire::tls::TlsServer;

static LOCAL_SERVERS: Mutex<BTreeMap<String, Weak<ServerState>>> = Mutex::new(BTreeMap::new());

/// Calls outlive their connections, so the whole server has a limit too.
const ALL_CALLS: usize = 1 << 16;

/// How much a server takes on at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    pub(crate) connections: usize,
    pub(crate) calls: usize,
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

pub(crate) struct ServerState {
    pub address: String,
    pub service: Arc<dyn Service>,
    pub limits: Limits,
    pub admission: Admission,
    pub requests: RequestMemory,
    pub unread: Arc<ReplyMemory>,
    pub link: Link,
    pub tls: Option<TlsServer>,
    pub runtime: Handle,
    pub tasks: Tasks,
    /// The connections and calls that a shutdown waits for.
    pub work: TaskTracker,
    /// This mirrors `stop`, so that every call can read it without a lock.
    pub stopping: AtomicBool,
    pub stop: CancellationToken,
}

impl ServerState {
    /// Lets clients in this process find the server by its address.
    pub fn register(self: &Arc<Self>) {
        if self.link.may_skip_socket() {
            LOCAL_SERVERS.lock().insert(self.address.clone(), Arc::downgrade(self));
        }
    }

    pub fn find_local(address: &str) -> Option<Arc<Self>> {
        LOCAL_SERVERS.lock().get(address)?.upgrade()
    }

    pub fn refuse_calls(self: &Arc<Self>) {
        self.stopping.store(true, Ordering::SeqCst);
        self.stop.cancel();
        let mut servers = LOCAL_SERVERS.lock();
        if servers.get(&self.address).is_some_and(|known| known.as_ptr() == Arc::as_ptr(self)) {
            servers.remove(&self.address);
        }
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
            if let Some(started) = self.service.clone().shortcut(&request) {
                return started;
            }
            let mut call = self.service.clone().call(request);
            // tokio's budget could stop the call before it queues, and let a later one pass.
            match poll_once(std::pin::pin!(unconstrained(&mut call))) {
                Poll::Ready(answer) => Started::Done(answer),
                Poll::Pending => Started::Pending(call),
            }
        });
        std::panic::catch_unwind(first_step).unwrap_or_else(|_| Started::Done(Err(panicked())))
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
