//! Calls to a server in this process, without a socket.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Poll;

use bucketry_core::Result;
use bucketry_core::access::{Identity, Login};
use bucketry_tasks::poll_once;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use super::connection::{lost, unanswered};
use super::server::{Host, Started, new_caller};
use super::{Caller, Credentials, Link, Request};

static HOSTS: Mutex<BTreeMap<String, Weak<Host>>> = Mutex::new(BTreeMap::new());

pub fn register(host: &Arc<Host>) {
    if host.link.may_skip_socket() {
        HOSTS.lock().insert(host.address.clone(), Arc::downgrade(host));
    }
}

pub fn unregister(host: &Arc<Host>) {
    let mut hosts = HOSTS.lock();
    if hosts.get(&host.address).is_some_and(|known| known.as_ptr() == Arc::as_ptr(host)) {
        hosts.remove(&host.address);
    }
}

/// Stands in for a connection, and has logged in like one.
pub struct Shortcut {
    host: Weak<Host>,
    caller: Arc<Caller>,
    turns: Arc<Semaphore>,
}

impl Shortcut {
    /// `None` wherever a socket might behave otherwise; it then also reports a failed login.
    pub fn open(address: &str, link: &Link, credentials: Option<&Credentials>) -> Option<Self> {
        let host = HOSTS.lock().get(address).filter(|_| link.may_skip_socket())?.upgrade()?;
        match (&link.tls, &host.link.tls) {
            (None, None) => {}
            (Some(ours), Some(theirs)) if ours.is_same(theirs) => {}
            _ => return None,
        }
        let identity = match credentials {
            None => Identity::Guest,
            Some(Credentials { user, password }) => {
                let salt = Bytes::from_static(&[0; 20]);
                let login =
                    Login { user: user.clone(), scramble: password.scramble(&salt).into(), salt };
                match poll_once(host.service.clone().login(login).as_mut()) {
                    Poll::Ready(Ok(identity)) => identity,
                    _ => return None,
                }
            }
        };
        let turns = Arc::new(Semaphore::new(host.limits.calls.min(Semaphore::MAX_PERMITS)));
        Some(Self { host: Arc::downgrade(&host), caller: new_caller(identity, true), turns })
    }

    pub fn is_open(&self) -> bool {
        let admits = |host: &Host| host.service.admits(&self.caller.identity);
        let is_guest = self.caller.identity == Identity::Guest;
        self.host.upgrade().is_some_and(|host| !host.is_stopping() && (is_guest || admits(&host)))
    }

    pub async fn call(
        &self,
        address: &str,
        function: &str,
        arguments: &[u8],
        deadline: Instant,
    ) -> Result<Bytes> {
        let task = {
            let host = self.host.upgrade().ok_or_else(|| lost(address).repeatable())?;
            let turn = self.turns.clone().try_acquire_owned();
            let turn = turn.map_err(|_| host.busy("calls in flight", host.limits.calls))?;
            let mut arguments = Bytes::from([function.as_bytes(), arguments].concat());
            let function = arguments.split_to(function.len());
            match host.start(Request { caller: self.caller.clone(), function, arguments }) {
                Started::Done(answer) => Err(answer),
                Started::Pending(call) => Ok(host.finish(call, move |answer| {
                    drop(turn);
                    answer
                })),
            }
        };
        let answer = match task {
            Ok(task) => match timeout_at(deadline, task).await {
                Ok(ended) => ended.ok().flatten().unwrap_or_else(|| Err(lost(address))),
                Err(_) => Err(unanswered(address)),
            },
            Err(answer) => {
                // A loop of calls that never wait must still let other tasks run.
                tokio::task::coop::consume_budget().await;
                answer
            }
        };
        answer.map(Bytes::from)
    }
}

impl Drop for Shortcut {
    fn drop(&mut self) {
        self.caller.closed.cancel();
    }
}
