//! A configured replicaset, and short ways to use it.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::Secret;
use bucketry_core::config::{Config, FIRST_LOCAL_SPACE, Phase, Replicaset, Setup};
use bucketry_core::journal::{self, Chunk, Head, Note, Op, Ops, Origin, Position};
use bucketry_core::msgpack::{self, Reader, Token, Write};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::{Field, FieldType, Index, Purpose, SpaceDef, marker_space};
use bucketry_core::{BucketId, ErrorKind, Result, key};
use bucketry_engine::{
    Access, ClusterIdentity, Engine, EngineTxn, Entry, Leader, MemberRole, Outgoing, RecordChange,
    Scan,
};
use bytes::Bytes;

use super::Engines;

pub const WRITE: Access = Access::Write(Origin::User);
pub const MOVE: Access = Access::Write(Origin::Move);

/// Turns a hang into a failure, however loaded the machine is.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(180), future).await.expect("it never finished")
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let met = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    soon(met).await;
}

/// Nothing listens there: a replicaset of one member has nobody to call.
pub fn address(replicaset: &str) -> String {
    format!("{replicaset}.invalid:3311")
}

pub fn identity(cluster: &str, replicaset: &str) -> ClusterIdentity {
    let secret = Secret::new("secret");
    ClusterIdentity { cluster: cluster.into(), replicaset: replicaset.into(), secret }
}

pub fn active(generation: u64) -> Record {
    Record::new(BucketState::Active, generation, 0)
}

pub fn id(n: i64) -> Vec<u8> {
    key::of(&[Token::Int(n.into())])
}

pub fn row(id: i64, n: i64) -> Bytes {
    padded_row(id, n, 0)
}

pub fn padded_row(id: i64, n: i64, padding: usize) -> Bytes {
    let mut row = Vec::new();
    row.map(3).str("id").int(id).str("n").int(n).str("pad").str(&"x".repeat(padding));
    row.into()
}

pub fn number(row: &[u8], field: &str) -> i64 {
    Reader::new(msgpack::field(row, field).unwrap().unwrap()).uint().unwrap()
}

pub fn everything() -> Scan {
    Scan {
        index: None,
        lower: Bound::Unbounded,
        upper: Bound::Unbounded,
        descending: false,
        rows: usize::MAX,
        bytes: usize::MAX,
    }
}

pub async fn leader_of(engine: &Arc<dyn Engine>) -> Arc<dyn Leader> {
    let mut role = engine.role().clone();
    let role = role.wait_for(|role| matches!(role, MemberRole::Leader(_))).await.unwrap().clone();
    let MemberRole::Leader(leader) = role else { unreachable!() };
    leader
}

/// A transaction of the log, with its operations as (space, key, before, after).
#[derive(Clone, Debug, PartialEq)]
pub struct Logged {
    pub position: Position,
    pub head: Head,
    pub note: Option<Note>,
    pub ops: Vec<LoggedOp>,
}

pub type LoggedOp = (String, Vec<u8>, Option<Bytes>, Option<Bytes>);

pub fn decode_ops(ops: &[u8]) -> Vec<LoggedOp> {
    let owned = |row: Option<&[u8]>| row.map(Bytes::copy_from_slice);
    let decoded = Ops::new(ops).map(Result::unwrap).map(|(space, op)| match op {
        Op::Row { key, before, after } => {
            (space.name.to_owned(), key.to_vec(), owned(before), owned(after))
        }
        Op::DropBucket | Op::AlterSpace => (space.name.to_owned(), Vec::new(), None, None),
    });
    decoded.collect()
}

/// The one member of a replicaset.
#[derive(Clone)]
pub struct Fixture {
    pub engine: Arc<dyn Engine>,
    pub leader: Arc<dyn Leader>,
}

impl Fixture {
    /// Starts "rs1" with buckets 1 and 2 active.
    pub async fn source(engines: &dyn Engines) -> Self {
        let member = Self::start(engines, 1).await;
        member.change(1, active(1)).await;
        member.change(2, active(1)).await;
        member
    }

    /// Starts a replicaset that has no bucket. Its spaces are `first` and `second`, of the first
    /// and last kind that the engine has, `rewritable`, `view` and the markers.
    pub async fn start(engines: &dyn Engines, replicaset: u32) -> Self {
        let name = format!("rs{replicaset}");
        let engine = engines.open(&name).await;
        engine.store_identity(identity("cluster", &name)).await.unwrap();
        engine.bootstrap(&address(&name)).await.unwrap();
        let member = Self { leader: leader_of(&engine).await, engine };
        member.leader.configure(Arc::new(setup(member.engine.as_ref(), replicaset))).await.unwrap();
        member
    }

    pub async fn reopen(engines: &dyn Engines, replicaset: &str) -> Self {
        let engine = engines.open(replicaset).await;
        Self { leader: leader_of(&engine).await, engine }
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.engine.setup().borrow().clone()
    }

    pub fn space(&self, name: &str) -> Arc<SpaceDef> {
        self.setup().space_named(name).unwrap().clone()
    }

    pub async fn reconfigure(&self, edit: impl FnOnce(&mut Config)) {
        let mut setup = Setup::clone(&self.setup());
        let config = Arc::make_mut(&mut setup.config);
        config.version += 1;
        edit(config);
        self.leader.configure(Arc::new(setup)).await.unwrap();
    }

    /// Goes through a join, during which `meanwhile` runs and then this feed is created.
    pub async fn rejoin(&self, meanwhile: impl AsyncFnOnce(), feed: &str) {
        self.reconfigure(|config| config.replicasets[0].phase = Phase::Joining(Vec::new())).await;
        meanwhile().await;
        self.reconfigure(|config| {
            config.replicasets[0].phase = Phase::Serving;
            config.feeds.push(feed.to_owned());
        })
        .await;
    }

    /// Changes a record from whatever it is.
    pub async fn change(&self, bucket: BucketId, new: Record) {
        let old = self.engine.record(bucket);
        assert_eq!(
            self.leader.transition(&[RecordChange { bucket, old, new }]).await.unwrap(),
            [true]
        );
    }

    pub async fn begin(&self, bucket: BucketId, access: Access) -> Box<dyn EngineTxn> {
        self.leader.begin(bucket, access).await.unwrap()
    }

    /// Commits puts and deletes by id, in one transaction that is run again after `Busy`.
    pub async fn write(&self, bucket: BucketId, space: &str, rows: &[(i64, Option<Bytes>)]) {
        let space = self.space(space);
        again_if_busy(async || {
            let mut txn = self.leader.begin(bucket, WRITE).await?;
            for (n, row) in rows {
                txn.write(&space, id(*n), row.clone()).await?;
            }
            txn.commit().await
        })
        .await;
    }

    pub async fn put(&self, bucket: BucketId, space: &str, id: i64, n: i64) {
        self.write(bucket, space, &[(id, Some(row(id, n)))]).await;
    }

    /// Adds one to the `n` of row 1, which starts at 0.
    pub async fn increment(&self, bucket: BucketId, space: &Arc<SpaceDef>) -> Result<()> {
        let mut txn = self.leader.begin(bucket, WRITE).await?;
        let n = txn.get(space, &id(1)).await?.map_or(0, |row| number(&row, "n"));
        txn.write(space, id(1), Some(row(1, n + 1))).await?;
        txn.commit().await
    }

    pub async fn scan(&self, bucket: BucketId, space: &str, scan: &Scan) -> Vec<Entry> {
        let mut txn = self.begin(bucket, Access::Read).await;
        let entries = txn.scan(&self.space(space), scan).await.unwrap();
        txn.commit().await.unwrap();
        entries
    }

    pub async fn rows(&self, bucket: BucketId, space: &str) -> Vec<Bytes> {
        self.scan(bucket, space, &everything()).await.into_iter().map(|entry| entry.row).collect()
    }

    pub async fn start_sending(&self, bucket: BucketId) -> Box<dyn Outgoing> {
        let sending = Record::new(BucketState::Sending, 2, 2);
        self.change(bucket, sending).await;
        self.leader.outgoing(bucket, sending).await.unwrap()
    }

    pub async fn start_receiving(&self, bucket: BucketId) {
        self.change(bucket, Record::new(BucketState::Receiving, 2, 1)).await;
    }

    /// Begins a move transaction with a row in the marker space of `kind`.
    pub async fn begin_marked(
        &self,
        bucket: BucketId,
        kind: bucketry_core::space::Engine,
    ) -> Box<dyn EngineTxn> {
        let mut txn = self.begin(bucket, MOVE).await;
        let mut marker = Vec::new();
        marker.map(2).str("bucket").int(bucket).str("event").str("test");
        let markers = self.space(marker_space(kind));
        txn.write(&markers, id(bucket.into()), Some(marker.into())).await.unwrap();
        txn
    }

    pub async fn store(&self, bucket: BucketId, chunk: Chunk) {
        let mut txn = self.begin_marked(bucket, chunk.engine).await;
        let number = txn.record().unwrap().last_chunk + 1;
        txn.store(chunk, number).await.unwrap();
        txn.commit().await.unwrap();
    }

    /// Stores chunks until the source has none left, and says how many there were.
    pub async fn receive(&self, bucket: BucketId, from: &mut dyn Outgoing, bytes: usize) -> u64 {
        let mut chunks = 0;
        while let Some(chunk) = from.next(bytes).await.unwrap() {
            assert!(chunk.rows > 0, "a chunk is never empty");
            self.store(bucket, chunk).await;
            chunks += 1;
        }
        chunks
    }

    pub async fn clean_up(&self, bucket: BucketId) {
        loop {
            let mut txn = self.begin(bucket, Access::Read).await;
            let mut spaces = txn.occupied().await.unwrap();
            txn.commit().await.unwrap();
            let Some(kind) = spaces.first().map(|space| space.engine) else { return };
            spaces.retain(|space| space.engine == kind);
            let mut txn = self.begin_marked(bucket, kind).await;
            txn.clear(&spaces).await.unwrap();
            txn.commit().await.unwrap();
        }
    }

    pub async fn log_end(&self) -> Position {
        self.leader.log_end().await.unwrap().0
    }

    pub async fn page(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
    ) -> Result<(Vec<Logged>, Position)> {
        let filter = Arc::new(|page: &mut Vec<u8>, position, txn: &[u8]| {
            journal::push_to_page(page, position, txn);
            Ok(())
        });
        let page = self.leader.read_log(after, bytes, wait, filter).await?;
        let logged = journal::read_page(&page.page).map(Result::unwrap).map(|(position, txn)| {
            let txn = journal::LoggedTxn::parse(txn).unwrap();
            Logged { position, head: txn.head, note: txn.note().unwrap(), ops: decode_ops(txn.ops) }
        });
        Ok((logged.collect(), page.through))
    }

    /// The log from `after` to its present end, or a little beyond.
    pub async fn log(&self, mut after: Option<Position>) -> Vec<Logged> {
        let (end, mut all) = (self.log_end().await, Vec::new());
        while after.is_none_or(|after| after < end) {
            let (logged, through) =
                self.page(after, 1 << 16, Duration::from_secs(1)).await.unwrap();
            all.extend(logged);
            after = Some(through);
        }
        all
    }
}

pub async fn again_if_busy<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> T {
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Busy => {}
            outcome => return outcome.unwrap(),
        }
    }
}

fn setup(engine: &dyn Engine, replicaset: u32) -> Setup {
    let (first, last) = (engine.kinds()[0], *engine.kinds().last().unwrap());
    let int = |name| vec![Field::new(name, FieldType::Int)];
    let indexed = |id, name: &str, kind| SpaceDef {
        id,
        key: int("id"),
        indexes: vec![Index::new("by_n", int("n"))],
        ..SpaceDef::new(name, kind, Purpose::Sharded)
    };
    let spaces = [
        indexed(1, "first", first),
        indexed(2, "second", last),
        SpaceDef { rewritable: true, ..indexed(3, "rewritable", first) },
        SpaceDef { id: 4, key: int("id"), ..SpaceDef::new("view", last, Purpose::View) },
    ];
    let markers = engine.kinds().iter().zip(FIRST_LOCAL_SPACE..).map(|(kind, id)| SpaceDef {
        id,
        key: int("bucket"),
        ..SpaceDef::new(marker_space(*kind), *kind, Purpose::Local)
    });
    let replicasets = (1..=2).map(|id| Replicaset {
        id,
        name: format!("rs{id}"),
        members: vec![address(&format!("rs{id}"))],
        weight: 1.0,
        locked: false,
        phase: Phase::Serving,
    });
    let config = Config {
        format: 1,
        cluster: "cluster".into(),
        bucket_count: 100,
        version: 1,
        replicasets: replicasets.collect(),
        spaces: spaces.map(Arc::new).into(),
        next_space: 5,
        ..Config::default()
    };
    Setup { replicaset, config: Arc::new(config), local_spaces: markers.map(Arc::new).collect() }
}
