//! Brief calls that wait on their connection's task.
//!
//! A task for each would cost more than such a call does, and would spread the calls that share
//! one commit over all the cores.

use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::{BoxFuture, CatchUnwind};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::budget::Share;
use super::message::ReplyForm;
use super::server::{Answer, panicked};

/// What a call's answer needs to be sent.
pub struct Stub {
    pub sync: u64,
    pub form: ReplyForm,
    /// Of its arguments.
    pub size: usize,
    /// Of the server's room for requests.
    pub _share: Option<Share>,
}

struct Waiting {
    call: CatchUnwind<AssertUnwindSafe<BoxFuture<'static, Answer>>>,
    /// Until the call ends.
    stub: Option<Stub>,
    _counted: TaskTrackerToken,
}

impl Future for Waiting {
    type Output = Option<(Stub, Answer)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!(self.call.poll_unpin(cx)).unwrap_or_else(|_| Err(panicked()));
        Poll::Ready(self.stub.take().map(|stub| (stub, answer)))
    }
}

/// Adding a call wakes nobody, so the task that adds it must poll the lane before it sleeps.
#[derive(Default)]
pub struct Lane(Mutex<FuturesUnordered<Waiting>>);

impl Lane {
    pub fn add(&self, call: BoxFuture<'static, Answer>, stub: Stub, counted: TaskTrackerToken) {
        let call = AssertUnwindSafe(call).catch_unwind();
        self.0.lock().push(Waiting { call, stub: Some(stub), _counted: counted });
    }

    /// Delivers the answers that are ready, and says whether there were any.
    pub fn advance(&self, cx: &mut Context<'_>, deliver: impl Fn(Stub, Answer)) -> bool {
        let (mut calls, mut any) = (self.0.lock(), false);
        while let Poll::Ready(Some(Some((stub, answer)))) = calls.poll_next_unpin(cx) {
            deliver(stub, answer);
            any = true;
        }
        any
    }

    /// Runs the calls that are left to their ends, for a caller that has gone.
    pub fn abandon(&self) -> impl Future<Output = usize> + use<> {
        std::mem::take(&mut *self.0.lock()).count()
    }
}
