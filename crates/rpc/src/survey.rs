//! Puts one request to all members of a replicaset at once.
//!
//! A call through `ReplicasetClient` tries the members one by one, so one that hangs delays it.
//! A survey asks them together, and its caller decides after each answer whether it has enough.

use bucketry_core::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::Instant;

use crate::messages::Rpc;
use crate::wire::Dialer;

/// How a survey goes on after an answer.
pub enum Next<T> {
    Wait,
    /// Puts the request to this address too, under the same deadline.
    AlsoAsk(String),
    /// Ends the survey, and drops the requests that are still unanswered.
    Finish(T),
}

/// Asks each member once, and gives `on_answer` the addresses and answers as they arrive.
/// Returns `None` if all have answered or failed before it finished the survey.
pub async fn ask_members<R: Rpc, T>(
    dialer: &Dialer,
    members: &[String],
    request: &R,
    deadline: Instant,
    mut on_answer: impl FnMut(String, Result<R::Reply>) -> Next<T>,
) -> Option<T> {
    let ask = |address: String| async move {
        let answer = dialer.peer(&address).rpc(request, deadline).await;
        (address, answer)
    };
    let mut answers: FuturesUnordered<_> = members.iter().cloned().map(ask).collect();
    while let Some((address, answer)) = answers.next().await {
        match on_answer(address, answer) {
            Next::Wait => {}
            Next::AlsoAsk(address) => answers.push(ask(address)),
            Next::Finish(outcome) => return Some(outcome),
        }
    }
    None
}
