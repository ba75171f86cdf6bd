//! The faults that strike single messages and triggers, all through a case.

use std::time::Duration;

use bucketry::{Abort, BucketEventKind};
use bucketry_testkit::net::{Message, MessageFault};
use futures::FutureExt;

use crate::runtime::{any, count, ms, note, one_in};
use crate::simulation::Simulation;

/// Those that their sender may send again. Like TCP, the network repeats no other request.
const REPEATABLE: [&str; 10] = [
    "greet",
    "begin",
    "store",
    "expect",
    "compare",
    "peer",
    "push",
    "save_cursor",
    "advance_hold",
    "repair_bucket",
];

fn some_time() -> Duration {
    ms(fastrand::u64(..any(&[20, 500, 6000])))
}

/// One in so many messages is hit, for three classes of message, each with odds of its own.
pub fn disturb_messages(sim: &Simulation) {
    let [moves, raft, others] = [[0, 30, 6], [0, 400, 50], [0, 200, 40]].map(|odds| any(&odds));
    sim.net.rule(move |message| {
        if !message.is_reply {
            count(&format!("sent {}", message.name()));
        }
        let odds = match message.name() {
            "peer" => raft,
            _ if message.is_of_a_move() => moves,
            _ => others,
        };
        (odds > 0 && &*message.from != "echo" && one_in(odds)).then(|| fault_for(message))
    });
}

fn fault_for(message: &Message) -> MessageFault {
    let time = some_time();
    let (kind, fault) = match fastrand::u32(..6) {
        0 => ("lost", MessageFault::Lose(Duration::ZERO)),
        1 => ("swallowed", MessageFault::Lose(time)),
        2 | 3 if message.is_reply || REPEATABLE.contains(&message.name()) => {
            ("repeated", MessageFault::Repeat(time))
        }
        _ => ("late", MessageFault::Delay(time)),
    };
    let direction = if message.is_reply { "reply" } else { "request" };
    note(&format!("{kind} {direction}"), format_args!("{message:?}, {time:?}"));
    fault
}

pub fn disturb_triggers(sim: &Simulation) {
    let odds = any(&[0, 0, 60, 15]);
    sim.hook(move |host, event| {
        if odds == 0 || !one_in(odds) {
            return async { Ok(()) }.boxed();
        }
        let kind = match event.kind() {
            BucketEventKind::SendPrepare => "vetoed",
            _ => any(&["failed", "panicked", "hung"]),
        };
        note(&format!("trigger {kind}"), format_args!("{event:?} on {host}"));
        match kind {
            "hung" => std::future::pending().boxed(),
            // This passes by the panic hook, which takes any panic for a failure.
            "panicked" => async { std::panic::resume_unwind(Box::new("on purpose")) }.boxed(),
            _ => async { Err(Abort::new("on purpose")) }.boxed(),
        }
    });
}
