//! One bucket on its way from `rs2` to `rs3`, stopped where a test wants it.

use bucketry::{BucketEventKind, BucketId, BucketState, Result};
use bucketry_core::record::Record;
use bucketry_rpc::messages::{GetReport, LeaderReport, Sizes};
use bucketry_tasks::deadline_in;
use bucketry_testkit::net::{self, Held, Message, MessageFault};
use bucketry_testkit::{TIME_LIMIT, eventually, within};
use futures::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::simulation::{Client, Shape, Simulation};

pub const BUCKET: BucketId = 2;
pub const CATALOG: &str = "rs1";
pub const SOURCE: &str = "rs2";
pub const TARGET: &str = "rs3";

/// The source's messages, in order. The first two chunks are the rows in memory and on disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MoveMessage {
    Greet,
    Begin,
    FirstChunk,
    SecondChunk,
    Expect,
    FrozenChunk,
    Activate,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The request is on its way.
    Before(MoveMessage),
    /// The reply is on its way.
    After(MoveMessage),
    /// In the source's first or second clean-up transaction.
    CleanUp(usize),
}

impl Step {
    pub fn messages() -> impl Iterator<Item = Self> {
        use MoveMessage::*;
        let all = [Greet, Begin, FirstChunk, SecondChunk, Expect, FrozenChunk, Activate];
        all.into_iter().flat_map(|which| [Self::Before(which), Self::After(which)])
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Self::messages().chain([Self::CleanUp(1), Self::CleanUp(2)])
    }
}

/// The move goes on once this is dropped.
pub enum Stop {
    Message(Held),
    Trigger { _resume: oneshot::Sender<()> },
}

impl Stop {
    pub fn held(self) -> Held {
        let Self::Message(held) = self else { panic!("no message is held") };
        held
    }
}

pub struct Scenario {
    pub sim: Simulation,
    pub client: Client,
}

impl Scenario {
    /// A feed follows from the start. Nobody calls yet, and the rebalancer is paused.
    pub async fn start(members: usize) -> Self {
        let mut sim = Simulation::start(Shape::of(members)).await;
        let (app, reader) = (sim.router("app", 20_000).await, sim.router("reader", 3000).await);
        sim.add_feed(&reader, true, false);
        sim.lab.admin().pause_rebalancer().await.unwrap();
        let client = sim.client(&app, [BUCKET]);
        for key in &client.keys {
            assert!(client.put(*key).await);
        }
        Self { sim, client }
    }

    pub async fn finish(mut self) {
        self.sim.heal_all().await;
        let admin = self.sim.lab.admin();
        eventually("the rebalancer resumes", async || admin.resume_rebalancer().await.ok()).await;
        self.sim.finish().await;
    }

    pub fn keep_calling(&mut self) {
        self.sim.start_client(self.client.clone(), 100);
    }

    pub fn order_move(&self, to: &'static str) -> JoinHandle<Result<()>> {
        let admin = self.sim.lab.admin();
        tokio::spawn(async move { admin.move_bucket(BUCKET, to).await })
    }

    /// Leaves the move to the rebalancer, which tries until it is done.
    pub async fn drain_source(&self) {
        let admin = self.sim.lab.admin();
        admin.set_weight(SOURCE, 0.0).await.unwrap();
        admin.set_weight(TARGET, 2.0).await.unwrap();
        tokio::spawn(async move { admin.resume_rebalancer().await });
    }

    /// Call it before the move has had a chance to run.
    pub async fn reach(&self, step: Step) -> Stop {
        let stop = async {
            match step {
                Step::Before(which) => Stop::Message(self.hold(which, false).await),
                Step::After(which) => Stop::Message(self.hold(which, true).await),
                Step::CleanUp(number) => self.hold_trigger(BucketEventKind::DataGc, number).await,
            }
        };
        within(&format!("{step:?}"), stop).await
    }

    async fn hold(&self, which: MoveMessage, is_reply: bool) -> Held {
        let net = &self.sim.net;
        let (name, mut passing) = match which {
            MoveMessage::Greet => ("greet", 0_usize),
            MoveMessage::Begin => ("begin", 0),
            MoveMessage::FirstChunk => ("store", 0),
            MoveMessage::SecondChunk => ("store", 1),
            MoveMessage::Expect => ("expect", 0),
            MoveMessage::Activate => ("compare", 0),
            MoveMessage::FrozenChunk => {
                let last_moment = net.trap(|message| message.is_reply_to("expect")).await;
                assert!(self.client.put(self.client.keys[0]).await);
                last_moment.release();
                ("store", 0)
            }
        };
        let wanted = move |message: &Message| {
            let is_kind = message.name() == name && message.is_reply == is_reply;
            is_kind && passing.checked_sub(1).inspect(|left| passing = *left).is_none()
        };
        net.trap(wanted).await
    }

    /// Stops inside the trigger, the `number`th time that the event fires.
    pub async fn hold_trigger(&self, kind: BucketEventKind, number: usize) -> Stop {
        let (enter, mut entered) = mpsc::unbounded_channel();
        self.sim.hook(move |_, event| {
            let (resume, resumed) = oneshot::channel::<()>();
            if event.kind() == kind {
                enter.send(resume).ok();
            } else {
                drop(resume);
            }
            resumed.map(|_| Ok(())).boxed()
        });
        for _ in 1..number {
            entered.recv().await;
        }
        Stop::Trigger { _resume: entered.recv().await.unwrap() }
    }

    /// Until the faults end, loses every `compare` that these replicasets ask.
    pub fn mute(&self, replicasets: &'static [&str]) {
        self.sim.net.rule(move |message| {
            let is_muted = replicasets.iter().any(|name| message.from.starts_with(name));
            (is_muted && message.is_request("compare"))
                .then_some(MessageFault::Lose(Default::default()))
        });
    }

    /// What the replicaset's first member reports, which must lead it.
    pub async fn report(&self, replicaset: &str) -> LeaderReport {
        let address = net::address_of(&net::host(replicaset, 0));
        let peer = self.sim.lab.router().inner().dialer().peer(&address);
        let get = GetReport { sizes: Sizes::Exact };
        peer.rpc(&get, deadline_in(TIME_LIMIT)).await.unwrap().leader.unwrap()
    }

    pub async fn record(&self, replicaset: &str) -> Option<Record> {
        let records = self.report(replicaset).await.records;
        records.into_iter().find(|(bucket, _)| *bucket == BUCKET).map(|(_, record)| record)
    }

    pub async fn state(&self, replicaset: &str) -> Option<(BucketState, u64)> {
        self.record(replicaset).await.map(|record| (record.state, record.generation))
    }

    pub async fn await_state(&self, replicaset: &str, state: BucketState, generation: u64) {
        let is_so =
            async || (self.state(replicaset).await == Some((state, generation))).then_some(());
        eventually(&format!("{state}({generation}) on {replicaset}"), is_so).await;
    }

    pub async fn await_arrival(&self) {
        let admin = self.sim.lab.router().with_timeout(crate::runtime::ms(1000)).admin();
        let arrived =
            async || admin.bucket_info(BUCKET).await.ok().filter(|at| at.replicaset == TARGET);
        eventually("the bucket's arrival", arrived).await;
    }
}
