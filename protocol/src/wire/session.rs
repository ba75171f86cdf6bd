//! The server's end of one connection.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::frame::{self, FAREWELL, Frame};
use super::inbox::{Arrival, Inbox};
use super::lane::{Lane, Stub};
use super::message::{self, Ask, ENVELOPE_BYTES, ReplyForm};
use super::outbox::{FULL_BYTES, Outbox};
use super::server::{Answer, Host, Started, new_caller};
use super::{Caller, ReadHalf, Request, Socket, call_16};
use crate::access::{self, GUEST, Identity, Login, Secret};
use crate::call::STORAGE_CALL;
use crate::limits::{self, FRAME_BYTES, LOGIN_FRAME_BYTES};
use crate::{Error, ErrorKind, Result};

/// How long a connection may stay without any right.
const LOGIN_TIME: Duration = Duration::from_secs(10);
const LOGIN_ATTEMPTS: u32 = 5;
/// How long calls wait at the in-flight limit with none ending, before they are refused.
const BACKPRESSURE: Duration = Duration::from_secs(1);
/// Closing a socket that has unread input may destroy the last replies, so the peer closes first.
const LINGER: Duration = Duration::from_millis(500);
/// A connection with this much unread gets short errors in place of long replies.
const UNREAD_BYTES: usize = 256 << 20;
/// A connection without any right is closed with this much unread.
const LOGIN_UNREAD_BYTES: usize = 256 << 10;
const FRAMES_PER_TURN: usize = 256;
/// What stock clients read as they connect: collations, spaces, indexes and sequences.
const SCHEMA_SPACES: [u32; 4] = [277, 281, 289, 341];

/// Serves a connection to its end, or tells it the `refusal`.
pub async fn serve(host: Arc<Host>, socket: Socket, refusal: Option<Error>) -> Option<()> {
    let (socket, certified) = match &host.tls {
        Some(tls) => {
            let handshake = timeout(LOGIN_TIME, tls.accept(socket));
            host.stop.run_until_cancelled(handshake).await?.ok()?.ok()?
        }
        None => (socket, true),
    };
    let mut session = Session {
        host,
        read: socket.read,
        inbox: Inbox::default(),
        replies: Arc::default(),
        caller: new_caller(Identity::Guest, certified),
        salt: Bytes::copy_from_slice(&access::random::<32>().ok()?),
        failed_logins: 0,
        shedding: false,
    };
    let replies = session.replies.clone();
    replies.outbox.open(socket.write);
    replies.outbox.push(|out| out.extend(frame::greeting(&session.salt)));
    let converse = async {
        let farewell = match refusal {
            Some(refusal) => refusal,
            None => session.converse().await.err()?,
        };
        session.part(&farewell).await
    };
    let ended = tokio::select! {
        biased;
        _ = converse => Some(()),
        never = replies.run_lane() => match never {},
        _ = replies.outbox.run() => None,
    };
    session.host.adopt(&replies.lane);
    ended
}

/// What a connection shares with its calls in flight.
#[derive(Default)]
struct Replies {
    outbox: Outbox,
    lane: Lane,
    calls: AtomicUsize,
    bytes: AtomicUsize,
    ended: Notify,
}

impl Replies {
    /// Returns the bytes that the client has yet to take.
    fn answer(&self, sync: u64, form: ReplyForm, mut answer: Answer) -> usize {
        if form.tuples {
            answer = answer.and_then(|values| call_16::tuples(&values));
        }
        let answer = answer.and_then(|values| self.check_reply(values.len()).map(|()| values));
        self.outbox.push(|out| match &answer {
            Ok(values) => message::write_values(out, sync, values),
            Err(error) => message::write_failed_call(out, sync, form.vshard, error),
        })
    }

    /// Answers a call that had to wait, and says whether others still do.
    fn end(&self, Stub { sync, form, size }: Stub, answer: Answer) -> bool {
        self.answer(sync, form, answer);
        self.bytes.fetch_sub(size, SeqCst);
        self.calls.fetch_sub(1, SeqCst) > 1
    }

    /// The answers that one commit releases leave in one write.
    async fn run_lane(&self) -> Infallible {
        std::future::poll_fn(|cx| {
            if self.lane.advance(cx, |stub, answer| _ = self.end(stub, answer)) {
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
        if bytes > LOGIN_FRAME_BYTES && self.outbox.unsent() > UNREAD_BYTES {
            return Err(dropped(Error::invalid("256 MiB of replies are unread; read them sooner")));
        }
        Ok(())
    }

    async fn until(&self, condition: impl Fn(&Self) -> bool) {
        loop {
            let ended = self.ended.notified();
            if condition(self) {
                return;
            }
            ended.await;
        }
    }

    fn is_idle(&self) -> bool {
        self.calls.load(SeqCst) == 0
    }
}

struct Session {
    host: Arc<Host>,
    read: ReadHalf,
    inbox: Inbox,
    replies: Arc<Replies>,
    caller: Arc<Caller>,
    salt: Bytes,
    failed_logins: u32,
    /// The in-flight limit was reached, and waiting did not help.
    shedding: bool,
}

impl Drop for Session {
    fn drop(&mut self) {
        self.caller.closed.cancel();
        self.replies.outbox.close();
    }
}

impl Session {
    /// Ends when the client leaves, or with the reason to send it away.
    async fn converse(&mut self) -> Result<()> {
        let (host, replies) = (self.host.clone(), self.replies.clone());
        let mut review = std::pin::pin!(sleep(LOGIN_TIME));
        let mut drained = std::pin::pin!(async {
            host.stop.cancelled().await;
            replies.until(Replies::is_idle).await;
        });
        loop {
            replies.outbox.send(false);
            let more = async {
                replies.outbox.below(FULL_BYTES).await;
                self.inbox.fill(&mut self.read).await
            };
            tokio::select! {
                biased;
                () = &mut review => {
                    self.check_admitted()?;
                    review.as_mut().reset(Instant::now() + LOGIN_TIME);
                }
                () = &mut drained => return Err(host.stopped()),
                open = more => if !open { break },
            }
            self.take_frames().await?;
        }
        // A client may shut its half and still wait for answers.
        self.caller.closed.cancel();
        let answered = async {
            replies.until(Replies::is_idle).await;
            replies.outbox.below(1).await;
        };
        drop(timeout(LINGER, answered).await);
        Ok(())
    }

    fn check_admitted(&self) -> Result<()> {
        match self.host.service.admits(&self.caller.identity) {
            true => Ok(()),
            false => Err(Error::unavailable(format!(
                "{} closed a connection that had no rights; connect again and log in",
                self.host.address
            ))),
        }
    }

    async fn take_frames(&mut self) -> Result<()> {
        for count in 1.. {
            let (service, identity) = (&self.host.service, &self.caller.identity);
            let accepts = |length| {
                length <= LOGIN_FRAME_BYTES || (length <= FRAME_BYTES && service.admits(identity))
            };
            let unsent = match self.inbox.next(accepts)? {
                None => break,
                Some(Arrival::Frame(frame)) => self.handle(frame).await?,
                Some(Arrival::Refused { length, sync }) => {
                    let refusal = refuse_frame(length);
                    let sync = sync.ok_or_else(|| refusal.clone())?;
                    self.replies.answer(sync, ReplyForm::default(), Err(refusal))
                }
            };
            if unsent > LOGIN_UNREAD_BYTES {
                self.check_admitted()?;
            }
            if unsent >= FULL_BYTES || count % FRAMES_PER_TURN == 0 {
                self.replies.outbox.send(false);
                self.replies.outbox.below(FULL_BYTES).await;
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    /// Returns the bytes that the client has yet to take, if it added to them.
    async fn handle(&mut self, frame: Frame) -> Result<usize> {
        let sync = frame.sync;
        let (code, error) = match Ask::parse(&frame) {
            Ok(Ask::Call { function, arguments, form }) => {
                return Ok(self.call(sync, form, function, arguments).await);
            }
            Ok(Ask::Auth { user, scramble }) => match self.log_in(user, scramble).await {
                Ok(()) => return Ok(self.push(|out| message::write_done(out, sync))),
                Err(error) if self.failed_logins >= LOGIN_ATTEMPTS => return Err(error),
                Err(error) if error.kind() == ErrorKind::AccessDenied => {
                    (message::WRONG_PASSWORD, error)
                }
                Err(error) => (message::RAISED, error),
            },
            Ok(Ask::Ping) => return Ok(self.push(|out| message::write_done(out, sync))),
            Ok(Ask::Id) => return Ok(self.push(|out| message::write_id(out, sync))),
            Ok(Ask::Watch) => return Ok(0),
            Ok(Ask::Select { space }) if SCHEMA_SPACES.contains(&space) => {
                return Ok(self.push(|out| message::write_values(out, sync, message::NO_VALUES)));
            }
            Ok(Ask::Select { space }) => {
                let text = format!("Space '{space}' does not exist; reach rows through calls");
                (message::NO_SUCH_SPACE, Error::of(ErrorKind::NoSuchSpace, text))
            }
            Ok(Ask::Unknown) => {
                let text = format!("Unknown request type {}; Bucketry takes calls", frame.kind);
                (message::UNKNOWN_REQUEST, Error::protocol(text))
            }
            Err(error) => (message::INVALID_REQUEST, error.within("the request is malformed")),
        };
        Ok(self.push(|out| message::write_error(out, sync, code, &error)))
    }

    fn push(&self, write: impl FnOnce(&mut Vec<u8>)) -> usize {
        self.replies.outbox.push(write)
    }

    async fn log_in(&mut self, user: String, scramble: Bytes) -> Result<()> {
        let login = Login { user, salt: self.salt.clone(), scramble };
        let no_password = login.scramble.is_empty() || login.proves(&Secret::new("").hash());
        let identity = if login.user == GUEST && no_password {
            Identity::Guest
        } else {
            let verdict = timeout(LOGIN_TIME, self.host.service.clone().login(login)).await;
            let late = |_| Err(Error::unavailable("the login was not checked in time; try again"));
            verdict.unwrap_or_else(late).inspect_err(|_| self.failed_logins += 1)?
        };
        let Caller { connection, certified, ref closed, .. } = *self.caller;
        self.caller = Arc::new(Caller { connection, identity, certified, closed: closed.clone() });
        Ok(())
    }

    async fn call(
        &mut self,
        sync: u64,
        form: ReplyForm,
        function: Bytes,
        arguments: Bytes,
    ) -> usize {
        let size = arguments.len();
        if let Err(busy) = self.wait_for_turn().await {
            return self.replies.answer(sync, form, Err(busy));
        }
        let of_bucket = (function == STORAGE_CALL).then(|| arguments.clone());
        let request = Request { caller: self.caller.clone(), function, arguments };
        let call = match self.host.start(request) {
            Started::Done(answer) => return self.replies.answer(sync, form, answer),
            Started::Pending(call) => call,
        };
        self.replies.calls.fetch_add(1, SeqCst);
        self.replies.bytes.fetch_add(size, SeqCst);
        let stub = Stub { sync, form, size };
        if of_bucket.is_some_and(|arguments| self.host.service.is_brief(&arguments)) {
            self.host.finish_in(&self.replies.lane, call, stub);
        } else {
            let replies = self.replies.clone();
            self.host.finish(call, move |answer| {
                replies.outbox.send(replies.end(stub, answer));
                replies.ended.notify_waiters();
            });
        }
        0
    }

    /// Waiting for ever could block the very call that would let the others end.
    async fn wait_for_turn(&mut self) -> Result<()> {
        let most = self.host.limits.calls;
        let has_room = |replies: &Replies| {
            replies.calls.load(SeqCst) < most && replies.bytes.load(SeqCst) < FRAME_BYTES
        };
        if has_room(&self.replies) {
            self.shedding = false;
        } else if !self.shedding {
            self.replies.outbox.send(false);
            self.shedding = timeout(BACKPRESSURE, self.replies.until(has_room)).await.is_err();
        }
        match self.shedding {
            true => Err(self.host.busy("calls, or 64 MiB, in flight on a connection", most)),
            false => Ok(()),
        }
    }

    /// Answers every call that ran, then tells the client that no other did.
    async fn part(&mut self, reason: &Error) -> Option<()> {
        let replies = self.replies.clone();
        replies.outbox.send(false);
        timeout(LOGIN_TIME, replies.until(Replies::is_idle)).await.ok()?;
        if reason.is_transient() && !self.host.service.sends_farewells() {
            drop(timeout(LINGER, self.refuse_requests(reason)).await);
        } else {
            replies.outbox.push(|out| message::write_failed_call(out, FAREWELL, false, reason));
        }
        replies.outbox.send(false);
        timeout(LOGIN_TIME, replies.outbox.below(1)).await.ok()?;
        let mut write = replies.outbox.close()?;
        let linger = async {
            write.shutdown().await?;
            tokio::io::copy(&mut self.read, &mut tokio::io::sink()).await
        };
        timeout(LINGER, linger).await.ok()?.ok().map(drop)
    }

    /// Answers each request with `reason`, until the client leaves or stops reading.
    async fn refuse_requests(&mut self, reason: &Error) -> Option<()> {
        loop {
            while let Some(arrival) = self.inbox.next(|length| length <= LOGIN_FRAME_BYTES).ok()? {
                let sync = match arrival {
                    Arrival::Frame(frame) => frame.sync,
                    Arrival::Refused { sync, .. } => sync?,
                };
                let unsent = self.push(|out| message::write_failed_call(out, sync, false, reason));
                (unsent <= LOGIN_UNREAD_BYTES).then_some(())?;
            }
            self.replies.outbox.send(false);
            self.inbox.fill(&mut self.read).await.then_some(())?;
        }
    }
}

fn refuse_frame(length: usize) -> Error {
    limits::check_size("frame", length, FRAME_BYTES).err().unwrap_or_else(|| {
        let message = format!(
            "access denied: the frame is {length} bytes, over the frame limit of 4 KiB before login; log in with a user and password"
        );
        Error::of(ErrorKind::AccessDenied, message)
    })
}
