//! A model of a cluster: logs, records and rows, changed one step of a move at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::{Config, Phase, Replicaset, Setup};
use bucketry_core::journal::{self, Head, Note, Op, OpWriter, Origin, Position};
use bucketry_core::msgpack::Token;
use bucketry_core::record::BucketState::*;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::{Engine, Purpose, SpaceDef};
use bucketry_core::{BucketId, ReplicasetId, SpaceId, key, value};
use bucketry_rpc::messages::{LogEnd, LogSlice, ReadRows, RowPage};
use fastrand::Rng;

pub type RowId = (BucketId, SpaceId, Vec<u8>);
pub type Rows = BTreeMap<RowId, Vec<u8>>;

#[derive(Default)]
struct ReplicasetModel {
    log: Vec<(Position, Vec<u8>)>,
    records: BTreeMap<BucketId, Record>,
    config: Arc<Config>,
}

#[derive(Default)]
pub struct ClusterModel {
    pub config: Arc<Config>,
    members: BTreeMap<ReplicasetId, ReplicasetModel>,
    pub rows: Rows,
    /// Every user's change with the row that it left, oldest first.
    pub history: Vec<(RowId, Option<Vec<u8>>)>,
}

impl ClusterModel {
    /// Two replicasets that have every other bucket, and the spaces `a` and `b`.
    pub fn new(bucket_count: u32) -> Self {
        let config = Config { cluster: "test".into(), bucket_count, ..Config::default() };
        let mut model = Self { config: Arc::new(config), ..Self::default() };
        model.toggle_space("a");
        model.toggle_space("b");
        model.add_replicaset();
        model.add_replicaset();
        model.configure(1);
        for bucket in 1..=bucket_count {
            model.set(2 - bucket % 2, bucket, Record::new(Active, 1, 0));
        }
        model
    }

    pub fn ids(&self) -> Vec<ReplicasetId> {
        self.members.keys().copied().collect()
    }

    fn edit(&mut self) -> &mut Config {
        let config = Arc::make_mut(&mut self.config);
        config.version += 1;
        config
    }

    pub fn add_replicaset(&mut self) {
        let id = self.members.len() as ReplicasetId + 1;
        let (name, members, phase) = (format!("rs{id}"), Vec::new(), Phase::Serving);
        self.edit().replicasets.push(Replicaset {
            id,
            name,
            members,
            weight: 1.0,
            locked: false,
            phase,
        });
        self.members.insert(id, ReplicasetModel::default());
        self.configure(id);
    }

    /// Creates the space, or drops it if it exists. No replicaset knows yet.
    pub fn toggle_space(&mut self, name: &str) {
        let config = self.edit();
        match config.spaces.iter().position(|space| space.name == name) {
            Some(at) => drop(config.spaces.remove(at)),
            None => {
                config.next_space += 1;
                let space = SpaceDef::new(name, Engine::Memory, Purpose::Sharded);
                config.spaces.push(Arc::new(SpaceDef { id: config.next_space, ..space }));
            }
        }
    }

    /// Gives a replicaset the newest config.
    pub fn configure(&mut self, id: ReplicasetId) {
        if self.members[&id].config.version < self.config.version {
            let config = self.config.clone();
            self.members.get_mut(&id).unwrap().config = config.clone();
            let setup = Setup { replicaset: id, config, local_spaces: Vec::new() };
            self.append(id, Origin::System, 0, Some(Note::Setup(Arc::new(setup))), &[]);
        }
    }

    fn append(
        &mut self,
        id: ReplicasetId,
        origin: Origin,
        bucket: BucketId,
        note: Option<Note>,
        ops: &[u8],
    ) {
        let epoch = self.record(id, bucket).map_or(0, |record| record.epoch());
        let mut txn = Vec::new();
        Head { origin, bucket, epoch, time_ms: 1 }.write(&mut txn, note.as_ref()).unwrap();
        txn.extend_from_slice(ops);
        let log = &mut self.members.get_mut(&id).unwrap().log;
        log.push((Position::new(log.len() as u64 / 3 + 1, log.len() as u32 % 3), txn));
    }

    fn record(&self, id: ReplicasetId, bucket: BucketId) -> Option<Record> {
        self.members[&id].records.get(&bucket).copied()
    }

    pub fn set(&mut self, id: ReplicasetId, bucket: BucketId, record: Record) {
        let old = self.members.get_mut(&id).unwrap().records.insert(bucket, record);
        let note = Note::Record(old.map(|old| old.state), record);
        self.append(id, Origin::System, bucket, Some(note), &[]);
    }

    fn owner(&self, bucket: BucketId) -> Option<ReplicasetId> {
        self.ids().into_iter().find(|id| self.record(*id, bucket).is_some_and(|r| r.is_owned()))
    }

    /// One transaction that puts or deletes rows with small ids, if the bucket has an owner.
    pub fn write(&mut self, bucket: BucketId, writes: &[(&str, u8, bool)]) {
        let Some(owner) = self.owner(bucket) else { return };
        let config = self.members[&owner].config.clone();
        let (mut ops, mut writer) = (Vec::new(), OpWriter::default());
        for (space, id, puts) in writes {
            let Ok(space) = config.space_named(space) else { continue };
            let row_id = (bucket, space.id, key::of(&[Token::Int((*id).into())]));
            let after = puts.then(|| value::encode(&self.history.len()).unwrap());
            let before = self.rows.remove(&row_id);
            if before.is_some() || after.is_some() {
                let op =
                    Op::Row { key: &row_id.2, before: before.as_deref(), after: after.as_deref() };
                writer.push(&mut ops, (&**space).into(), op);
                self.rows.extend(after.clone().map(|row| (row_id.clone(), row)));
                self.history.push((row_id, after));
            }
        }
        self.append(owner, Origin::User, bucket, None, &ops);
    }

    pub fn put(&mut self, bucket: BucketId, id: u8) {
        self.write(bucket, &[("a", id, true)]);
    }

    /// A move from start to hand-over, with its traffic.
    pub fn hand_over(&mut self, bucket: BucketId, to: ReplicasetId) {
        let from = self.owner(bucket).unwrap();
        let generation = self.record(from, bucket).unwrap().generation + 1;
        self.set(from, bucket, Record::new(Sending, generation, to));
        self.set(to, bucket, Record::new(Receiving, generation, from));
        self.copy(to, bucket);
        self.set(from, bucket, Record::new(Sent, generation, to));
        self.set(to, bucket, Record::new(Active, generation, from));
    }

    fn copy(&mut self, to: ReplicasetId, bucket: BucketId) {
        let spaces = self.config.spaces.iter().map(|space| space.id).collect();
        let read =
            ReadRows { bucket, spaces, after: None, bytes: 0, stamped: false, by_columns: false };
        let ops = self.page_of(to, &read, usize::MAX).ops;
        self.append(to, Origin::Move, bucket, None, &ops);
    }

    /// The next legal step for a replicaset's record of a bucket, if it has one.
    fn advance(&mut self, rng: &mut Rng, id: ReplicasetId, bucket: BucketId, starts: bool) {
        let Some(own) = self.record(id, bucket) else { return };
        let (generation, peer) = (own.generation, own.peer);
        let theirs = (peer != 0).then(|| self.record(peer, bucket)).flatten();
        let they = |states: &[BucketState]| {
            theirs.is_some_and(|r| r.generation == generation && states.contains(&r.state))
        };
        let they_are_past = theirs.is_some_and(|theirs| theirs.generation > generation);
        let next = match own.state {
            Active if starts => match rng.choice(self.ids()).filter(|to| *to != id) {
                Some(to) => {
                    self.configure(id);
                    self.configure(to);
                    Record::new(Sending, generation + 1, to)
                }
                None => return,
            },
            Sending if rng.u8(..8) == 0 => Record::new(Active, generation, 0),
            Sending if they(&[Receiving]) && rng.bool() => return self.copy(peer, bucket),
            Sending if they(&[Receiving]) => {
                // A target takes no chunk of a schema that it does not know.
                self.configure(peer);
                own.becoming(Sent)
            }
            Sending => {
                let next = match theirs {
                    Some(old) if old.state == Garbage => old.becoming(Gone),
                    Some(old) if old.state != Gone => old.becoming(Garbage),
                    _ => Record::new(Receiving, generation, id),
                };
                return self.set(peer, bucket, next);
            }
            Receiving if they(&[Sent]) => own.becoming(Active),
            Receiving | Sent if they(&[Active]) || they_are_past => own.becoming(Garbage),
            Garbage => own.becoming(Gone),
            _ => return,
        };
        self.set(id, bucket, next);
    }

    pub fn step(&mut self, rng: &mut Rng, changes_schema: bool) {
        let bucket = rng.u32(1..=self.config.bucket_count);
        let id = rng.choice(self.ids()).unwrap();
        let space = |rng: &mut Rng| rng.choice(["a", "a", "b", "c"]).unwrap();
        match rng.u32(..100) {
            0 if self.members.len() < 4 => self.add_replicaset(),
            1..3 if changes_schema => self.toggle_space(space(rng)),
            3..8 => self.configure(id),
            8..45 => {
                let writes = (0..rng.u8(1..5)).map(|_| (space(rng), rng.u8(..4), rng.u8(..4) > 0));
                self.write(bucket, &writes.collect::<Vec<_>>());
            }
            _ => self.advance(rng, id, bucket, true),
        }
    }

    /// Ends every move, and tells every replicaset the config.
    pub fn finish_moves(&mut self, rng: &mut Rng) {
        self.ids().into_iter().for_each(|id| self.configure(id));
        loop {
            let records = self.members.iter().flat_map(|(id, member)| {
                member.records.iter().filter(|(_, r)| r.is_unsettled()).map(|(b, _)| (*id, *b))
            });
            let unsettled: Vec<_> = records.collect();
            if unsettled.is_empty() {
                return;
            }
            unsettled.into_iter().for_each(|(id, bucket)| self.advance(rng, id, bucket, false));
        }
    }

    pub fn log_end(&self, id: ReplicasetId) -> LogEnd {
        let member = &self.members[&id];
        LogEnd {
            era: 0,
            position: member.log.last().unwrap().0,
            records: member.records.clone().into_iter().collect(),
            config: member.config.clone(),
        }
    }

    pub fn log_ends(&self) -> BTreeMap<ReplicasetId, LogEnd> {
        self.ids().into_iter().map(|id| (id, self.log_end(id))).collect()
    }

    /// Unsifted, so that the merge's own filters are what is tested.
    pub fn slice(&self, id: ReplicasetId, after: Position, most: usize) -> Option<LogSlice> {
        let log = &self.members[&id].log;
        let (mut page, mut through) = (Vec::new(), None);
        for (position, txn) in log[log.partition_point(|txn| txn.0 <= after)..].iter().take(most) {
            journal::push_to_page(&mut page, *position, txn);
            through = Some(*position);
        }
        through.map(|through| LogSlice {
            page: page.into(),
            through,
            era: 0,
            has_traffic: true,
            bookkeeping_bytes: 0,
        })
    }

    /// `None` between the two halves of a hand-over.
    pub fn page(&self, read: &ReadRows, most: usize) -> Option<RowPage> {
        Some(self.page_of(self.owner(read.bucket)?, read, most))
    }

    fn page_of(&self, id: ReplicasetId, read: &ReadRows, most: usize) -> RowPage {
        let config = &self.members[&id].config;
        let after = read.after.as_ref().map(|(space, key)| (*space, key.to_vec()));
        let (mut ops, mut writer, mut last) = (Vec::new(), OpWriter::default(), None);
        let rows = self.rows.range((read.bucket, 0, vec![])..(read.bucket + 1, 0, vec![]));
        let rows = rows.filter(|((_, space, key), _)| Some((*space, key.clone())) > after);
        let mut rows =
            rows.filter(|((_, id, _), _)| read.spaces.contains(id) && config.space(*id).is_some());
        for ((_, space, key), row) in rows.by_ref().take(most) {
            let op = Op::Row { key, before: None, after: Some(row) };
            writer.push(&mut ops, (&**config.space(*space).unwrap()).into(), op);
            last = Some((*space, key.clone().into()));
        }
        RowPage {
            epoch: self.record(id, read.bucket).unwrap().epoch(),
            position: self.members[&id].log.last().unwrap().0,
            ops: ops.into(),
            next: rows.next().and(last),
            dropped: read.spaces.iter().any(|id| config.space(*id).is_none()),
        }
    }

    pub fn space_names(&self) -> BTreeSet<String> {
        self.config.spaces.iter().map(|space| space.name.clone()).collect()
    }
}
