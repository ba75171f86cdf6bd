//! The faults that strike single messages and triggers, all through a story.

use std::time::Duration;

use bucketry::{Abort, BucketEventKind};
use bucketry_testkit::net::{Fate, Message};
use futures::FutureExt;

use crate::stage::{any, count, ms, note, one_in};
use crate::world::World;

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
pub fn harass_messages(world: &World) {
    let [moves, raft, others] = [[0, 30, 6], [0, 400, 50], [0, 200, 40]].map(|odds| any(&odds));
    world.net.rule(move |message| {
        if !message.is_reply {
            count(&format!("sent {}", message.name()));
        }
        let odds = match message.name() {
            "peer" => raft,
            _ if message.is_of_a_move() => moves,
            _ => others,
        };
        (odds > 0 && &*message.from != "echo" && one_in(odds)).then(|| fate_of(message))
    });
}

fn fate_of(message: &Message) -> Fate {
    let time = some_time();
    let (kind, fate) = match fastrand::u32(..6) {
        0 => ("lost", Fate::Lose(Duration::ZERO)),
        1 => ("swallowed", Fate::Lose(time)),
        2 | 3 if message.is_reply || REPEATABLE.contains(&message.name()) => {
            ("repeated", Fate::Repeat(time))
        }
        _ => ("late", Fate::Delay(time)),
    };
    let direction = if message.is_reply { "reply" } else { "request" };
    note(&format!("{kind} {direction}"), format_args!("{message:?}, {time:?}"));
    fate
}

pub fn spoil_triggers(world: &World) {
    let odds = any(&[0, 0, 60, 15]);
    world.hook(move |host, event| {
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
