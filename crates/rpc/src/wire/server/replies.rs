//! Queues replies for clients, and bounds the memory that unread ones take.
//!
//! A client that stops reading must not exhaust the server. Near the limit, the connections that
//! hold the most are closed; failing that, a long reply is replaced by a short error.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use bucketry_core::limits::{self, FRAME_BYTES};
use bucketry_core::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::admission::ConnectionUsage;
use super::inline::{InlineCalls, PendingReply};
use crate::wire::call_16;
use crate::wire::message::{self, ENVELOPE_BYTES, ReplyForm};
use crate::wire::outbox::Outbox;
use crate::wire::service::Answer;

/// The unread replies of all of a server's connections.
const UNREAD_BYTES: usize = 256 << 20;
/// A reply up to this size is never replaced by an error, which would save nothing.
const SHORT_BYTES: usize = 4 << 10;
/// What such replies may take beyond the limit, before connections are closed for their sake.
const SHORT_REPLIES_BYTES: usize = 16 << 20;
/// A client that takes longer than this over one write is slow.
const SLOW_TIME: Duration = Duration::from_secs(2);
/// What the replies to one connection's forwarded calls should add up to.
const WINDOW_BYTES: usize = 16 << 20;
const LEAST_WINDOW: usize = 4;

/// A server's connections, and what they have yet to read.
#[derive(Default)]
pub struct ReplyMemory {
    bytes: Arc<AtomicUsize>,
    connections: Mutex<BTreeMap<u64, Weak<Replies>>>,
}

impl ReplyMemory {
    /// Whether `asker` may queue this many bytes more. A connection may hold twice what is left
    /// free, so that some is left for the others. To make room, those that hold more are closed:
    /// slow ones, or any if the asker has read everything or its reply cannot be cut short.
    fn make_room(&self, asker: &Replies, bytes: usize) -> bool {
        while self.bytes.load(SeqCst) + bytes > UNREAD_BYTES / 2 {
            let own = asker.outbox.unsent();
            let free = UNREAD_BYTES.checked_sub(self.bytes.load(SeqCst) + bytes);
            if free.is_some_and(|free| own <= 2 * free) {
                break;
            }
            let is_pressing = free.is_none() && (own <= SHORT_BYTES || bytes == 0);
            let all: Vec<_> = self.connections.lock().values().filter_map(Weak::upgrade).collect();
            let victim = all
                .iter()
                .filter(|other| other.connection != asker.connection)
                .map(|other| {
                    (other.outbox.blocked_for() >= SLOW_TIME, other.outbox.unsent(), other)
                })
                .filter(|(is_slow, held, _)| match is_slow {
                    true => *held > own,
                    false => is_pressing && *held > own + bytes + SHORT_BYTES,
                })
                .max_by_key(|(is_slow, held, _)| (*is_slow, *held));
            let Some((_, held, victim)) = victim else { return false };
            tracing::warn!(unread = held, "closing a connection that does not read its replies");
            victim.outbox.close();
            victim.cut.cancel();
        }
        true
    }
}

/// What a connection shares with its calls in flight.
pub struct Replies {
    connection: u64,
    unread: Arc<ReplyMemory>,
    pub usage: Arc<ConnectionUsage>,
    pub outbox: Outbox,
    pub inline: InlineCalls,
    /// The size of the arguments of the calls in flight.
    pub bytes: AtomicUsize,
    /// How many calls to forward at once. It grows with each reply, and shrinks after a long one.
    pub window: AtomicUsize,
    pub ended: Notify,
    /// This is cancelled when its unread replies are dropped to make room for other connections.
    pub cut: CancellationToken,
}

impl Replies {
    pub fn new(
        connection: u64,
        unread: &Arc<ReplyMemory>,
        usage: Arc<ConnectionUsage>,
    ) -> Arc<Self> {
        let replies = Arc::new(Self {
            connection,
            unread: unread.clone(),
            usage,
            outbox: Outbox::counted_in(unread.bytes.clone()),
            inline: InlineCalls::default(),
            bytes: AtomicUsize::new(0),
            window: AtomicUsize::new(LEAST_WINDOW),
            ended: Notify::new(),
            cut: CancellationToken::new(),
        });
        unread.connections.lock().insert(connection, Arc::downgrade(&replies));
        replies
    }

    /// Queues a frame, and returns the bytes that the client has yet to take.
    pub fn push(&self, write: impl FnOnce(&mut Vec<u8>)) -> usize {
        let unsent = self.outbox.push(write);
        if self.unread.bytes.load(SeqCst) > UNREAD_BYTES + SHORT_REPLIES_BYTES {
            self.unread.make_room(self, 0);
        }
        unsent
    }

    /// Returns the bytes that the client has yet to take.
    pub fn answer(&self, sync: u64, form: ReplyForm, mut answer: Answer) -> usize {
        if form.tuples {
            answer = answer.and_then(|values| call_16::tuples(&values));
        }
        let answer = answer.and_then(|values| self.check_reply(values.len()).map(|()| values));
        self.push(|out| match &answer {
            Ok(values) => message::write_values(out, sync, values),
            Err(error) => message::write_failed_call(out, sync, form.vshard, error),
        })
    }

    /// Answers a call that had to wait, and says whether others still do.
    pub fn end(&self, pending: PendingReply, answer: Answer) -> bool {
        let fitting = WINDOW_BYTES / answer.as_ref().map_or(1, |values| values.len().max(1));
        let window = (self.window.load(SeqCst) + 1).min(fitting).max(LEAST_WINDOW);
        self.window.store(window, SeqCst);
        self.answer(pending.sync, pending.form, answer);
        self.bytes.fetch_sub(pending.size, SeqCst);
        self.usage.calls.fetch_sub(1, SeqCst) > 1
    }

    /// Drives the inline calls. The answers that one commit releases leave in one write.
    pub async fn run_inline(&self) -> Infallible {
        std::future::poll_fn(|cx| {
            if self.inline.advance(cx, |pending, answer| _ = self.end(pending, answer)) {
                self.outbox.send(false);
                self.ended.notify_waiters();
            }
            Poll::Pending
        })
        .await
    }

    fn check_reply(&self, bytes: usize) -> Result<()> {
        let dropped = |cause: Error| {
            cause
                .within("the call ran, and its reply was dropped")
                .as_kind(ErrorKind::UnknownOutcome)
        };
        limits::check_size("frame", bytes + ENVELOPE_BYTES, FRAME_BYTES).map_err(dropped)?;
        if bytes > SHORT_BYTES && !self.outbox.is_closed() && !self.unread.make_room(self, bytes) {
            return Err(dropped(Error::invalid(
                "the server is near its limit of 256 MiB of unread replies; read them sooner",
            )));
        }
        Ok(())
    }

    pub async fn until(&self, condition: impl Fn(&Self) -> bool) {
        loop {
            let ended = self.ended.notified();
            if condition(self) {
                return;
            }
            ended.await;
        }
    }

    pub fn calls(&self) -> usize {
        self.usage.calls.load(SeqCst)
    }

    pub fn is_idle(&self) -> bool {
        self.calls() == 0
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.unread.connections.lock().remove(&self.connection);
    }
}
