//! Asks every member for its report, past the proxies, to check ownership and to aim faults.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bucketry::{BucketId, BucketState};
use bucketry_rpc::messages::{GetReport, LeaderReport, Sizes};
use bucketry_rpc::wire::{Dialer, Link, Peer};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::injector::{Injector, MEMBERS};

/// An older report says too little of what its member is doing.
const FRESH: Duration = Duration::from_millis(250);

pub const PHASES: [&str; 6] =
    ["preparing", "copying", "catching_up", "handing_over", "sent", "garbage"];

/// A move between two replicasets, by their numbers.
#[derive(Clone, Copy, Debug)]
pub struct Move {
    pub phase: &'static str,
    pub source: usize,
    pub target: usize,
}

#[derive(Default)]
struct Seen {
    /// By replicaset: its leader's number and report, and when that was asked for.
    leads: BTreeMap<usize, (usize, LeaderReport, Instant)>,
    /// By bucket: the highest epoch, its owner, and when that was learned.
    owners: BTreeMap<BucketId, (u64, usize, Instant)>,
    hand_overs: u64,
}

impl Seen {
    /// An epoch has one owner, and nobody owns an earlier epoch once a later one has begun.
    fn note(&mut self, member: usize, lead: LeaderReport, asked: Instant) {
        let replicaset = member / MEMBERS;
        for (bucket, record) in lead.records.iter().filter(|(_, record)| record.is_owned()) {
            let claim = (record.epoch(), replicaset, Instant::now());
            let (epoch, owner, learned) = *self.owners.entry(*bucket).or_insert(claim);
            if claim.0 > epoch {
                self.hand_overs += u64::from(owner != replicaset);
                self.owners.insert(*bucket, claim);
                continue;
            }
            assert!(
                if claim.0 == epoch { owner == replicaset } else { asked < learned },
                "bucket {bucket} is {record:?} on member {member}, and of epoch {epoch} on rs{}",
                owner + 1
            );
        }
        if self.leads.get(&replicaset).is_none_or(|(.., latest)| *latest < asked) {
            self.leads.insert(replicaset, (member, lead, asked));
        }
    }
}

pub struct Watch {
    seen: Arc<Mutex<Seen>>,
    pollers: JoinSet<()>,
}

impl Watch {
    pub fn start(injector: &Injector) -> Self {
        let mut this = Self { seen: Arc::default(), pollers: JoinSet::new() };
        let dialer = Dialer::new(Link::default(), None);
        for (number, member) in injector.cluster.members.iter().enumerate() {
            this.pollers.spawn(poll(number, dialer.peer(&member.address), this.seen.clone()));
        }
        this
    }

    /// Passes on a poller's failure.
    pub fn check(&mut self) {
        assert!(self.pollers.try_join_next().is_none(), "a bucket had two owners");
    }

    pub fn hand_overs(&self) -> u64 {
        self.seen.lock().unwrap().hand_overs
    }

    /// The member that was last seen to lead.
    pub fn leader(&self, replicaset: usize) -> Option<usize> {
        self.seen.lock().unwrap().leads.get(&replicaset).map(|(member, ..)| *member)
    }

    /// Whether a report asked for after `since` has all of the replicaset's members vote.
    pub fn is_whole(&self, replicaset: usize, since: Instant) -> bool {
        let seen = self.seen.lock().unwrap();
        let lead = seen.leads.get(&replicaset);
        lead.is_some_and(|(_, lead, asked)| *asked > since && lead.voters.len() == MEMBERS)
    }

    pub fn catalog(&self) -> Option<usize> {
        self.seen.lock().unwrap().owners.get(&0).map(|(_, owner, _)| *owner)
    }

    pub fn moves(&self) -> Vec<Move> {
        let (seen, mut moves) = (self.seen.lock().unwrap(), Vec::new());
        for (&source, (_, lead, _)) in seen.leads.iter().filter(|(_, l)| l.2.elapsed() < FRESH) {
            for (bucket, record) in &lead.records {
                let running = lead.moves.iter().find(|running| running.bucket == *bucket);
                let (phase, to) = match (record.state, running) {
                    (BucketState::Sent, _) => ("sent", record.peer),
                    (BucketState::Garbage, _) => ("garbage", record.peer),
                    (_, Some(running)) => (&*running.phase, running.to),
                    _ => continue,
                };
                let phase = PHASES.into_iter().find(|known| *known == phase).expect(phase);
                moves.push(Move { phase, source, target: to as usize - 1 });
            }
        }
        moves
    }
}

async fn poll(member: usize, peer: Arc<Peer>, seen: Arc<Mutex<Seen>>) {
    loop {
        let asked = Instant::now();
        let report = peer.rpc(&GetReport { sizes: Sizes::Omit }, asked + 20 * FRESH).await;
        let lead = report.ok().and_then(|report| report.leader);
        let pause = if lead.is_some() { FRESH / 8 } else { FRESH };
        lead.into_iter().for_each(|lead| seen.lock().unwrap().note(member, lead, asked));
        tokio::time::sleep(pause).await;
    }
}
