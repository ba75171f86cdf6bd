//! The server's end of one connection.
//!
//! One task reads frames and starts their calls in order. It stops reading while the client has too
//! many calls in flight or too many replies unread, which pushes back through TCP. Before the
//! server closes a connection, it answers every call that ran and then sends a close notice, so the
//! client knows that its other calls did not run.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bucketry_core::access::{self, GUEST, Identity, Login, Secret};
use bucketry_core::limits::{self, FRAME_BYTES, LOGIN_FRAME_BYTES};
use bucketry_core::{Error, ErrorKind, Result};
use bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::admission::{Admitted, OVERFLOW_TIME, Rank};
use super::budget::Share;
use super::inline::PendingReply;
use super::replies::Replies;
use super::requests::{PACE_BYTES, PACE_TIME, REQUEST_BYTES};
use super::state::ServerState;
use crate::call::{PROCEDURE_ERROR, STORAGE_CALL};
use crate::wire::frame::{self, CLOSE_NOTICE, Frame};
use crate::wire::inbox::{Arrival, Inbox};
use crate::wire::message::{self, ClientRequest, ReplyForm};
use crate::wire::network::{ReadHalf, Socket};
use crate::wire::outbox::FULL_BYTES;
use crate::wire::service::Started;
use crate::wire::service::{Caller, Request, new_caller};

/// How long a connection may stay without any right.
const LOGIN_TIME: Duration = Duration::from_secs(10);
const LOGIN_ATTEMPTS: u32 = 5;
/// How long calls wait at the in-flight limit with none ending, before they are refused.
const BACKPRESSURE: Duration = Duration::from_secs(1);
/// Closing a socket that has unread input may destroy the last replies, so the peer closes first.
const LINGER: Duration = Duration::from_millis(500);
/// A window that stays full for this long is doubled, since its calls may wait for later ones.
const WINDOW_TIME: Duration = Duration::from_millis(250);
/// A connection without any right is closed with this much unread.
const LOGIN_UNREAD_BYTES: usize = 256 << 10;
const FRAMES_PER_YIELD: usize = 256;
/// What stock clients read as they connect: collations, spaces, indexes and sequences.
const SCHEMA_SPACES: [u32; 4] = [277, 281, 289, 341];

/// Serves a connection to its end.
pub async fn serve(server: Arc<ServerState>, socket: Socket, admitted: Admitted) -> Option<()> {
    let has_slot = server.stop.run_until_cancelled(admitted.find_slot()).await?;
    let first_check = if has_slot { LOGIN_TIME } else { OVERFLOW_TIME };
    let usage = admitted.usage().clone();
    let (socket, certified) = match &server.tls {
        Some(tls) => {
            let handshake = usage.evicted.run_until_cancelled(tls.accept(socket));
            server.stop.run_until_cancelled(timeout(first_check, handshake)).await?.ok()??.ok()?
        }
        None => (socket, true),
    };
    let caller = new_caller(Identity::Guest, certified);
    let replies = Replies::new(caller.connection, &server.unread, usage);
    let mut this = ServerConnection {
        server,
        read: socket.read,
        inbox: Inbox::default(),
        upload: None,
        replies: replies.clone(),
        caller,
        salt: Bytes::copy_from_slice(&access::random::<32>().ok()?),
        failed_logins: 0,
        shedding: false,
        has_noted_call: false,
        admitted,
    };
    replies.outbox.open(socket.write);
    replies.push(|out| out.extend(frame::greeting(&this.salt)));
    let serve_requests = async {
        let reason = this.serve_requests(first_check).await.err()?;
        this.close_with(&reason).await
    };
    let ended = tokio::select! {
        biased;
        _ = serve_requests => Some(()),
        never = replies.run_inline() => match never {},
        _ = replies.outbox.run() => None,
        () = replies.cut.cancelled() => None,
    };
    this.server.tasks.spawn(replies.inline.abandon());
    ended
}

struct ServerConnection {
    server: Arc<ServerState>,
    read: ReadHalf,
    inbox: Inbox,
    upload: Option<Upload>,
    replies: Arc<Replies>,
    caller: Arc<Caller>,
    salt: Bytes,
    failed_logins: u32,
    /// Whether calls are refused, because the in-flight limit was reached and waiting did not help.
    shedding: bool,
    /// The calls of one read count as one activity.
    has_noted_call: bool,
    /// This field is last, so that it is dropped once the socket is closed.
    admitted: Admitted,
}

/// A large frame that is arriving, and for which memory is reserved.
struct Upload {
    share: Share,
    /// What it lacked when its pace was last checked, and when that is due again.
    missing: usize,
    due: Instant,
}

impl Drop for ServerConnection {
    fn drop(&mut self) {
        self.caller.closed.cancel();
        self.replies.outbox.close();
    }
}

impl ServerConnection {
    /// Serves requests until the client leaves, or returns the reason to close the connection.
    async fn serve_requests(&mut self, first_check: Duration) -> Result<()> {
        let (server, replies) = (self.server.clone(), self.replies.clone());
        let mut check = std::pin::pin!(sleep(first_check));
        let mut evicted = std::pin::pin!(replies.usage.evicted.cancelled());
        let mut drained = std::pin::pin!(async {
            server.stop.cancelled().await;
            replies.until(Replies::is_idle).await;
        });
        loop {
            replies.outbox.send(false);
            let pace_due = self.upload.as_ref().map(|upload| upload.due);
            let pace = async {
                match pace_due {
                    Some(due) => sleep_until(due).await,
                    None => std::future::pending().await,
                }
            };
            let more = async {
                replies.outbox.below(FULL_BYTES).await;
                self.inbox.fill(&mut self.read).await
            };
            tokio::select! {
                biased;
                () = &mut check => {
                    self.check_kept()?;
                    self.check_admitted()?;
                    check.as_mut().reset(Instant::now() + LOGIN_TIME);
                }
                () = &mut drained => return Err(server.stopped()),
                () = &mut evicted => return Err(self.no_slot()),
                () = pace => self.check_pace()?,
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

    fn no_slot(&self) -> Error {
        let (limit, what) = self.server.admission.limit();
        self.server.busy(what, limit)
    }

    fn check_kept(&self) -> Result<()> {
        if self.admitted.is_kept() { Ok(()) } else { Err(self.no_slot()) }
    }

    fn no_room(&self) -> Error {
        self.server.busy("MiB of requests in flight", REQUEST_BYTES >> 20)
    }

    /// Members are exempt from the memory limit, or replication would wait behind its own writes.
    fn counts_requests(&self) -> bool {
        self.caller.identity != Identity::Member
    }

    /// Takes room for a large frame that has begun to arrive, or refuses the frame.
    async fn begin_upload(&mut self) -> Result<()> {
        let Some((length, missing)) = self.inbox.large_frame() else { return Ok(()) };
        self.replies.outbox.send(false);
        let room = self.server.stop.run_until_cancelled(self.server.requests.reserve(length)).await;
        match room.flatten() {
            Some(share) => {
                self.upload = Some(Upload { share, missing, due: Instant::now() + PACE_TIME });
                Ok(())
            }
            None => self.refuse_upload(self.no_room()),
        }
    }

    fn check_pace(&mut self) -> Result<()> {
        let (Some(upload), Some((_, missing))) = (&mut self.upload, self.inbox.large_frame())
        else {
            self.upload = None;
            return Ok(());
        };
        let arrived = std::mem::replace(&mut upload.missing, missing) - missing;
        upload.due = Instant::now() + PACE_TIME;
        if arrived < PACE_BYTES && self.server.requests.is_short() {
            return self.refuse_upload(self.no_room().within("the request arrives too slowly"));
        }
        Ok(())
    }

    fn refuse_upload(&mut self, refusal: Error) -> Result<()> {
        self.upload = None;
        let sync = self.inbox.skip_frame().ok_or_else(|| refusal.clone())?;
        self.replies.answer(sync, ReplyForm::default(), Err(refusal));
        Ok(())
    }

    fn check_admitted(&self) -> Result<()> {
        match self.server.service.admits(&self.caller.identity) {
            true => Ok(()),
            false => Err(Error::unavailable(format!(
                "{} closed a connection that had no rights; connect again and log in",
                self.server.address
            ))),
        }
    }

    async fn take_frames(&mut self) -> Result<()> {
        self.has_noted_call = false;
        for count in 1.. {
            let (service, identity) = (&self.server.service, &self.caller.identity);
            let accepts = |length| {
                length <= LOGIN_FRAME_BYTES || (length <= FRAME_BYTES && service.admits(identity))
            };
            let unsent = match self.inbox.next(accepts)? {
                None if self.upload.is_none() && self.counts_requests() => {
                    return self.begin_upload().await;
                }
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
            if unsent >= FULL_BYTES || count % FRAMES_PER_YIELD == 0 {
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
        let (request, share) =
            (ClientRequest::parse(&frame), self.upload.take().map(|upload| upload.share));
        if !self.admitted.is_kept() {
            return self.handle_without_slot(sync, request).await;
        }
        let (code, error) = match request {
            Ok(ClientRequest::Call { function, arguments, form }) => {
                if !std::mem::replace(&mut self.has_noted_call, true) {
                    self.replies.usage.note(Rank::Caller);
                }
                return Ok(self.call(sync, form, function, arguments, share).await);
            }
            Ok(ClientRequest::Auth { user, scramble }) => match self.log_in(user, scramble).await {
                Ok(()) => return Ok(self.push(|out| message::write_done(out, sync))),
                Err(error) if self.failed_logins >= LOGIN_ATTEMPTS => return Err(error),
                Err(error) if error.kind() == ErrorKind::AccessDenied => {
                    (message::WRONG_PASSWORD, error)
                }
                Err(error) => (PROCEDURE_ERROR, error),
            },
            Ok(ClientRequest::Ping) => return Ok(self.push(|out| message::write_done(out, sync))),
            Ok(ClientRequest::Id) => return Ok(self.push(|out| message::write_id(out, sync))),
            Ok(ClientRequest::Watch) => return Ok(0),
            Ok(ClientRequest::Select { space }) if SCHEMA_SPACES.contains(&space) => {
                return Ok(self.push(|out| message::write_values(out, sync, message::NO_VALUES)));
            }
            Ok(ClientRequest::Select { space }) => {
                let text = format!("Space '{space}' does not exist; reach rows through calls");
                (message::NO_SUCH_SPACE, Error::of(ErrorKind::NoSuchSpace, text))
            }
            Ok(ClientRequest::Unknown) => {
                let text = format!("Unknown request type {}; Bucketry takes calls", frame.kind);
                (message::UNKNOWN_REQUEST, Error::protocol(text))
            }
            Err(error) => (message::INVALID_REQUEST, error.within("the request is malformed")),
        };
        Ok(self.push(|out| message::write_error(out, sync, code, &error)))
    }

    /// A connection without a slot stays open only if it logs in with priority.
    async fn handle_without_slot(
        &mut self,
        sync: u64,
        request: Result<ClientRequest>,
    ) -> Result<usize> {
        if let Ok(ClientRequest::Auth { user, scramble }) = request
            && self.log_in(user, scramble).await.is_ok()
            && self.server.service.has_priority(&self.caller.identity)
            && self.admitted.take_reserved()
        {
            return Ok(self.push(|out| message::write_done(out, sync)));
        }
        self.replies.answer(sync, ReplyForm::default(), Err(self.no_slot()));
        Err(self.no_slot())
    }

    fn push(&self, write: impl FnOnce(&mut Vec<u8>)) -> usize {
        self.replies.push(write)
    }

    async fn log_in(&mut self, user: String, scramble: Bytes) -> Result<()> {
        let login = Login { user, salt: self.salt.clone(), scramble };
        let no_password = login.scramble.is_empty() || login.proves(&Secret::new("").hash());
        let identity = if login.user == GUEST && no_password {
            Identity::Guest
        } else {
            let verdict = timeout(LOGIN_TIME, self.server.service.clone().login(login)).await;
            let late = |_| Err(Error::unavailable("the login was not checked in time; try again"));
            verdict.unwrap_or_else(late).inspect_err(|_| self.failed_logins += 1)?
        };
        if self.server.service.has_priority(&identity) {
            self.replies.usage.note(Rank::Priority);
        }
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
        share: Option<Share>,
    ) -> usize {
        let size = arguments.len();

        if self.server.service.forwards_calls() {
            self.wait_for_window().await;
        }
        let needs_room = share.is_none() && self.counts_requests();
        if let Err(busy) = self.wait_for_capacity(needs_room).await {
            return self.replies.answer(sync, form, Err(busy));
        }
        let of_bucket = (function == STORAGE_CALL).then(|| arguments.clone());
        let request = Request { caller: self.caller.clone(), function, arguments };
        let is_brief = |arguments: Bytes| self.server.service.is_brief(&arguments);
        let (call, is_brief) = match self.server.start(request) {
            Started::Done(answer) => return self.replies.answer(sync, form, answer),
            Started::Committing(call) => (call, true),
            Started::Pending(call) => (call, of_bucket.is_some_and(is_brief)),
        };
        self.replies.usage.calls.fetch_add(1, SeqCst);
        self.replies.bytes.fetch_add(size, SeqCst);
        let share = share.or_else(|| needs_room.then(|| self.server.requests.count(size)));
        let pending = PendingReply { sync, form, size, _share: share };
        if is_brief {
            self.replies.inline.add(call, pending, self.server.work.token());
        } else {
            let replies = self.replies.clone();
            self.server.finish(call, move |answer| {
                replies.outbox.send(replies.end(pending, answer));
                replies.ended.notify_waiters();
            });
        }
        0
    }

    async fn wait_for_window(&mut self) {
        let is_open = |replies: &Replies| replies.calls() < replies.window.load(SeqCst);
        let replies = &self.replies;
        while !is_open(replies) {
            replies.outbox.send(false);
            if timeout(WINDOW_TIME, replies.until(is_open)).await.is_err() {
                replies.window.store(2 * replies.window.load(SeqCst), SeqCst);
            }
            replies.outbox.below(FULL_BYTES).await;
        }
    }

    /// Waits a limited time for room to start a call. Waiting for ever could block the very call
    /// that would let the others end.
    async fn wait_for_capacity(&mut self, needs_room: bool) -> Result<()> {
        let (most, requests) = (self.server.limits.calls, &self.server.requests);
        let within_own_limits =
            |replies: &Replies| replies.calls() < most && replies.bytes.load(SeqCst) < FRAME_BYTES;
        let may_begin = |replies: &Replies| {
            within_own_limits(replies)
                && (!needs_room || requests.has_room(replies.bytes.load(SeqCst)))
        };
        if may_begin(&self.replies) {
            self.shedding = false;
        } else if !self.shedding {
            self.replies.outbox.send(false);
            self.shedding = timeout(BACKPRESSURE, self.replies.until(may_begin)).await.is_err();
        }
        match self.shedding {
            false => Ok(()),
            true if within_own_limits(&self.replies) => Err(self.no_room()),
            true => Err(self.server.busy("calls, or 64 MiB, in flight on a connection", most)),
        }
    }

    /// Answers every call that ran, then tells the client that no other did.
    async fn close_with(&mut self, reason: &Error) -> Option<()> {
        let replies = self.replies.clone();
        let is_evicted = replies.usage.evicted.is_cancelled();
        if self.upload.take().is_some() {
            self.inbox.skip_frame();
        }
        replies.outbox.send(false);
        timeout(LOGIN_TIME, replies.until(Replies::is_idle)).await.ok()?;
        if self.server.service.sends_close_notice() || !reason.is_transient() {
            replies.push(|out| message::write_failed_call(out, CLOSE_NOTICE, false, reason));
        } else if !is_evicted {
            drop(timeout(LINGER, self.refuse_requests(reason)).await);
        }
        replies.outbox.send(false);
        timeout(LOGIN_TIME, replies.outbox.below(1)).await.ok()?;
        let mut write = replies.outbox.close()?;
        if is_evicted && replies.usage.is_silent() {
            // It has no reply to lose, and the next connection waits for its file.
            return None;
        }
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
