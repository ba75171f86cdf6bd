//! The client's end of one pipelined connection.
//!
//! One task connects, reads, writes and enforces the deadlines of all calls, so a call costs no
//! timer. A call that is still in the backlog when it fails is known not to have run; any other has
//! an unknown outcome. A server that has gone silent is pinged, and dropped if it stays silent.

use std::collections::BTreeMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::limits::FRAME_BYTES;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_tasks::OwnedTasks;
use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use crate::wire::frame::{self, CLOSE_NOTICE, GREETING_BYTES};
use crate::wire::inbox::{Arrival, Inbox};
use crate::wire::link::{Credentials, Link};
use crate::wire::message;
use crate::wire::network::{ReadHalf, Socket};
use crate::wire::outbox::{FULL_BYTES, Outbox};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// How long a silent server has to answer a ping.
const PROBE_TIME: Duration = Duration::from_secs(3);
/// How often a connection is checked when no deadline comes sooner.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const BACKLOG_BYTES: usize = 256 << 20;
/// With no more calls in flight, a new one is written at once. Two may be a router's long polls.
const FEW_CALLS: usize = 3;
/// The sync of the login and of pings, which no call waits for.
const UNTRACKED: u64 = 1;

pub fn lost(address: &str) -> Error {
    let message = format!("the connection to {address} was lost before the answer came");
    Error::of(ErrorKind::UnknownOutcome, message)
}

pub fn unanswered(address: &str) -> Error {
    Error::of(ErrorKind::UnknownOutcome, format!("{address} did not answer in time"))
}

fn unreachable(address: &str, cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("cannot reach {address}: {cause}"))
}

fn silent(address: &str) -> Error {
    unreachable(address, "it does not respond; check that it runs, and whether it needs TLS")
}

/// A connection to a server. Dropping it closes the socket.
pub struct ClientConnection {
    shared: Arc<ConnectionState>,
    tasks: OwnedTasks,
}

struct ConnectionState {
    address: String,
    calls: Mutex<PendingCalls>,
    outbox: Outbox,
    /// This is notified when the alarm is set earlier.
    rearmed: Notify,
    backlogged: Notify,
}

struct PendingCalls {
    phase: ConnectionPhase,
    last_sync: u64,
    waiting: FxHashMap<u64, ReplyWaiter>,
    /// The frames, by sync, of calls that wait for the connection or for room in the outbox.
    backlog: BTreeMap<u64, Vec<u8>>,
    backlog_bytes: usize,
    /// The number of reads from the socket, which tells a slow call from a silent server.
    reads: u64,
    /// The deadline of the ping in flight, and the number of reads when it was sent.
    probe: Option<(Instant, u64)>,
    alarm: Instant,
}

enum ConnectionPhase {
    Connecting,
    Open,
    /// The error is for calls that were not sent.
    Closed(Error),
}

struct ReplyWaiter {
    reply: oneshot::Sender<Result<Bytes>>,
    deadline: Instant,
    reads: u64,
}

impl ClientConnection {
    pub fn open(address: &str, link: Link, credentials: Option<Credentials>) -> Self {
        let calls = PendingCalls {
            phase: ConnectionPhase::Connecting,
            last_sync: UNTRACKED,
            waiting: FxHashMap::default(),
            backlog: BTreeMap::new(),
            backlog_bytes: 0,
            reads: 0,
            probe: None,
            alarm: Instant::now() + CHECK_INTERVAL,
        };
        let shared = Arc::new(ConnectionState {
            address: address.to_owned(),
            calls: Mutex::new(calls),
            outbox: Outbox::default(),
            rearmed: Notify::new(),
            backlogged: Notify::new(),
        });
        let (tasks, driver) = (OwnedTasks::default(), ConnectionTask(shared.clone()));
        tasks.spawn(async move { driver.run(&link, credentials.as_ref()).await });
        Self { shared, tasks }
    }

    pub fn is_open(&self) -> bool {
        !matches!(self.shared.calls.lock().phase, ConnectionPhase::Closed(_))
    }

    pub async fn call(&self, function: &str, arguments: &[u8], deadline: Instant) -> Result<Bytes> {
        let reply = self.shared.send(function, arguments, deadline)?;
        reply.await.unwrap_or_else(|_| Err(lost(&self.shared.address)))
    }

    /// Gives up on connecting, or closes the connection unless the server soon answers a ping.
    pub fn check_liveness(&self) {
        let mut calls = self.shared.calls.lock();
        if matches!(calls.phase, ConnectionPhase::Connecting) {
            calls.close(silent(&self.shared.address), &lost(&self.shared.address));
            self.tasks.cancel();
        } else {
            self.shared.probe(&mut calls);
        }
    }
}

impl PendingCalls {
    fn withdraw(&mut self, sync: u64) -> bool {
        self.backlog.remove(&sync).map(|frame| self.backlog_bytes -= frame.len()).is_some()
    }

    fn close(&mut self, unsent: Error, sent: &Error) {
        if matches!(self.phase, ConnectionPhase::Closed(_)) {
            return;
        }
        for (sync, waiter) in std::mem::take(&mut self.waiting) {
            let error = if self.withdraw(sync) { &unsent } else { sent };
            drop(waiter.reply.send(Err(error.clone())));
        }
        self.phase = ConnectionPhase::Closed(unsent);
    }
}

impl ConnectionState {
    fn send(
        &self,
        function: &str,
        arguments: &[u8],
        deadline: Instant,
    ) -> Result<oneshot::Receiver<Result<Bytes>>> {
        let (reply, receiver) = oneshot::channel();
        let mut calls = self.calls.lock();
        calls.last_sync += 1;
        let (sync, reads) = (calls.last_sync, calls.reads);
        let write = |out: &mut Vec<u8>| message::write_call(out, sync, function, arguments);
        let queued = match &calls.phase {
            ConnectionPhase::Closed(error) => return Err(error.clone()),
            ConnectionPhase::Open
                if calls.backlog.is_empty() && self.outbox.unsent() < FULL_BYTES =>
            {
                self.outbox.push(write);
                true
            }
            _ if calls.backlog_bytes > BACKLOG_BYTES => {
                let message = format!("256 MiB of calls wait for {}; send less", self.address);
                return Err(Error::of(ErrorKind::Busy, message));
            }
            _ => {
                let mut frame = Vec::new();
                write(&mut frame);
                calls.backlog_bytes += frame.len();
                calls.backlog.insert(sync, frame);
                self.backlogged.notify_one();
                false
            }
        };
        calls.waiting.insert(sync, ReplyWaiter { reply, deadline, reads });
        self.wake_by(&mut calls, deadline);
        let others = calls.waiting.len() > FEW_CALLS;
        drop(calls);
        if queued {
            self.outbox.send(others);
        }
        Ok(receiver)
    }

    fn wake_by(&self, calls: &mut PendingCalls, moment: Instant) {
        if moment < calls.alarm {
            calls.alarm = moment;
            self.rearmed.notify_one();
        }
    }

    fn probe(&self, calls: &mut PendingCalls) {
        if matches!(calls.phase, ConnectionPhase::Open) && calls.probe.is_none() {
            let by = Instant::now() + PROBE_TIME;
            calls.probe = Some((by, calls.reads));
            self.wake_by(calls, by);
            self.outbox.push(|out| message::write_ping(out, UNTRACKED));
            self.outbox.send(true);
        }
    }

    /// Fails calls at their deadlines. Returns when the server has stayed silent through a ping.
    async fn enforce_deadlines(&self) {
        let mut reads_before = 0;
        loop {
            let alarm = self.calls.lock().alarm;
            tokio::select! {
                biased;
                () = self.rearmed.notified() => continue,
                () = sleep_until(alarm) => {}
            }
            let (mut calls, now) = (self.calls.lock(), Instant::now());
            let reads = calls.reads;
            calls.probe.take_if(|(_, then)| *then != reads);
            if calls.probe.is_some_and(|(by, _)| by <= now) {
                return;
            }
            let mut suspect = reads == reads_before && !calls.waiting.is_empty();
            let late: Vec<_> = calls.waiting.extract_if(|_, call| call.deadline <= now).collect();
            for (sync, waiter) in late {
                let error = if calls.withdraw(sync) { silent } else { unanswered };
                suspect |= waiter.reads == reads;
                drop(waiter.reply.send(Err(error(&self.address))));
            }
            let deadlines = calls.waiting.values().map(|call| call.deadline);
            calls.alarm =
                deadlines.chain(calls.probe.map(|(by, _)| by)).fold(now + CHECK_INTERVAL, Ord::min);
            if suspect {
                self.probe(&mut calls);
            }
            reads_before = reads;
        }
    }

    async fn send_backlog(&self) -> std::convert::Infallible {
        loop {
            self.backlogged.notified().await;
            self.outbox.below(FULL_BYTES).await;
            let mut calls = self.calls.lock();
            while let Some((sync, frame)) = calls.backlog.pop_first() {
                calls.backlog_bytes -= frame.len();
                if calls.waiting.get(&sync).is_some_and(|call| call.reply.is_closed()) {
                    calls.waiting.remove(&sync);
                } else if self.outbox.push(|out| out.extend_from_slice(&frame)) >= FULL_BYTES {
                    self.backlogged.notify_one();
                    break;
                }
            }
            drop(calls);
            self.outbox.send(false);
        }
    }

    /// Hands out replies, and in the end gives the error for the calls that got none.
    async fn receive(&self, mut read: ReadHalf, mut inbox: Inbox) -> Error {
        let mut answered = Vec::new();
        loop {
            let ended = self.match_replies(&mut inbox, &mut answered).err();
            for (waiter, reply) in answered.drain(..) {
                drop(waiter.reply.send(reply));
            }
            if let Some(error) = ended {
                return error;
            } else if !inbox.fill(&mut read).await {
                return lost(&self.address);
            }
        }
    }

    fn match_replies(
        &self,
        inbox: &mut Inbox,
        answered: &mut Vec<(ReplyWaiter, Result<Bytes>)>,
    ) -> Result<()> {
        let mut calls = self.calls.lock();
        calls.reads += 1;
        let accepts = |length| length <= FRAME_BYTES;
        while let Some(arrival) = inbox.next(accepts).map_err(|_| lost(&self.address))? {
            let Arrival::Frame(frame) = arrival else { return Err(lost(&self.address)) };
            if frame.sync == CLOSE_NOTICE {
                message::read_details(&frame.body).map_or(Ok(()), Err)?;
            } else if let Some(reply) = message::read_reply(&frame) {
                answered.extend(calls.waiting.remove(&frame.sync).map(|waiter| (waiter, reply)));
            }
        }
        Ok(())
    }
}

/// The connection's task. However it ends, no call is left waiting.
struct ConnectionTask(Arc<ConnectionState>);

impl Drop for ConnectionTask {
    fn drop(&mut self) {
        self.close(&lost(&self.0.address));
    }
}

impl ConnectionTask {
    fn close(&self, sent: &Error) {
        self.0.calls.lock().close(unreachable(&self.0.address, "the connection closed"), sent);
        self.0.outbox.close();
    }

    async fn run(&self, link: &Link, credentials: Option<&Credentials>) {
        let shared = &*self.0;
        let mut clock = pin!(shared.enforce_deadlines());
        let connected = tokio::select! {
            biased;
            connected = timeout(CONNECT_TIME, connect(&shared.address, link, credentials)) => {
                connected.ok()
            }
            () = &mut clock => None,
        };
        let (socket, inbox) = match connected.unwrap_or_else(|| Err(silent(&shared.address))) {
            Ok(connected) => connected,
            Err(error) => return shared.calls.lock().close(error.clone(), &error),
        };
        shared.outbox.open(socket.write);
        if let phase @ ConnectionPhase::Connecting = &mut shared.calls.lock().phase {
            *phase = ConnectionPhase::Open;
        }
        // After a failed write, answers that are already on their way still count.
        let write = async {
            shared.outbox.run().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        let error = tokio::select! {
            biased;
            error = shared.receive(socket.read, inbox) => error,
            never = shared.send_backlog() => match never {},
            () = write => lost(&shared.address),
            () = clock => unanswered(&shared.address),
        };
        self.close(&error);
    }
}

/// Logs in, or as a guest pings, so that any refusal comes before a call is sent.
async fn connect(
    address: &str,
    link: &Link,
    credentials: Option<&Credentials>,
) -> Result<(Socket, Inbox)> {
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::InvalidData => Error::of(
            ErrorKind::AccessDenied,
            format!(
                "TLS with {address} failed: {cause}; check that it uses TLS, and the certificates"
            ),
        ),
        io::ErrorKind::InvalidInput => {
            Error::invalid(format!("{address:?} is not an address; write it as HOST:PORT"))
        }
        _ => unreachable(address, cause),
    };
    link.check_dial(address).await?;
    let mut socket = link.network().connect(address).await.map_err(failed)?;
    if let Some(tls) = &link.tls {
        socket = tls.connect(address, socket).await.map_err(failed)?;
    }
    let mut greeting = [0; GREETING_BYTES];
    socket.read.read_exact(&mut greeting).await.map_err(failed)?;
    let not_bucketry =
        || Error::protocol(format!("{address} is not a Bucketry server; check the address"));
    let salt = frame::salt_of(&greeting).ok_or_else(not_bucketry)?;
    let mut hello = Vec::new();
    match credentials {
        Some(Credentials { user, password }) => {
            message::write_auth(&mut hello, UNTRACKED, user, &password.scramble(&salt));
        }
        None => message::write_ping(&mut hello, UNTRACKED),
    }
    socket.write.write_all(&hello).await.map_err(failed)?;
    socket.write.flush().await.map_err(failed)?;
    let mut inbox = Inbox::default();
    while inbox.fill(&mut socket.read).await {
        match inbox.next(|length| length <= FRAME_BYTES).map_err(|_| not_bucketry())? {
            None => {}
            Some(Arrival::Refused { .. }) => return Err(not_bucketry()),
            Some(Arrival::Frame(frame)) => {
                message::read_reply(&frame).ok_or_else(not_bucketry)?.map_err(Error::repeatable)?;
                return Ok((socket, inbox));
            }
        }
    }
    Err(unreachable(address, "it closed the connection"))
}
