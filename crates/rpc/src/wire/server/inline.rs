//! Runs brief calls on their connection's task.
//!
//! A task for each would cost more than such a call does, and would spread the calls that share one
//! commit over all the cores.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::{BoxFuture, CatchUnwind};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::budget::Share;
use crate::wire::message::ReplyForm;
use crate::wire::service::{Answer, panicked};

/// What is kept of a call in flight, to send its answer.
pub struct PendingReply {
    pub sync: u64,
    pub form: ReplyForm,
    /// The size of the call's arguments.
    pub size: usize,
    /// The call's share of the server's memory for requests.
    pub _share: Option<Share>,
}

struct InlineCall {
    call: CatchUnwind<AssertUnwindSafe<BoxFuture<'static, Answer>>>,
    /// This is taken when the call ends.
    pending: Option<PendingReply>,
    _counted: TaskTrackerToken,
}

impl Future for InlineCall {
    type Output = Option<(PendingReply, Answer)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!(self.call.poll_unpin(cx)).unwrap_or_else(|_| Err(panicked()));
        Poll::Ready(self.pending.take().map(|pending| (pending, answer)))
    }
}

/// Adding a call wakes nobody, so the task that adds one must poll these calls before it sleeps.
#[derive(Default)]
pub struct InlineCalls(Mutex<FuturesUnordered<InlineCall>>);

impl InlineCalls {
    pub fn add(
        &self,
        call: BoxFuture<'static, Answer>,
        pending: PendingReply,
        counted: TaskTrackerToken,
    ) {
        let call = AssertUnwindSafe(call).catch_unwind();
        self.0.lock().push(InlineCall { call, pending: Some(pending), _counted: counted });
    }

    /// Delivers the answers that are ready, and says whether there were any.
    pub fn advance(&self, cx: &mut Context<'_>, deliver: impl Fn(PendingReply, Answer)) -> bool {
        let (mut calls, mut any) = (self.0.lock(), false);
        while let Poll::Ready(Some(Some((pending, answer)))) = calls.poll_next_unpin(cx) {
            deliver(pending, answer);
            any = true;
        }
        any
    }

    /// Runs the calls that are left to their ends, for a caller that has gone.
    pub fn abandon(&self) -> impl Future<Output = usize> + use<> {
        std::mem::take(&mut *self.0.lock()).count()
    }
}
