//! One term of leadership, as the [`Leader`] that `storage` calls.
//!
//! Raft orders entries, but knows nothing of transactions. The leader makes them serializable: it
//! runs a bucket's writers one at a time (`txn`, `bucket`), commits them in batches (`queue`), and
//! serves reads only while no other member can lead (`lease`). It also copies buckets out and in
//! (`outgoing`, `chunk`), and looks after the other members (`reconfigure`, `compare`).
//!
//! Nothing here is replicated, and all of it ends with the term.

mod batch;
mod bucket;
mod chunk;
mod compare;
mod lease;
mod outgoing;
mod queue;
mod reconfigure;
mod txn;
mod write_set;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use batch::OpenBatch;
use bucket::Effect;
use bucketry_core::config::Setup;
use bucketry_core::journal::{Note, Position};
use bucketry_core::record::Record;
use bucketry_core::replica::Comparison;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, ErrorKind, LOCAL_BUCKET, Result};
use bucketry_engine::{
    Access, BucketSize, Commit, EngineTxn, Hold, Leader, LogFilter, LogPage, MemberRole, Outgoing,
    RecordChange, gap,
};
use bucketry_tasks::deadline_in;
use lease::LeaderLease;
use openraft::async_runtime::WatchReceiver;
use outgoing::OutgoingBucket;
use queue::{CommitQueue, note_only, propose};
use reconfigure::Reconfigurer;
use tokio::time::timeout_at;
use txn::WriteTxn;

use crate::log::entry::{LeaderId, TxnBatch, transactions};
use crate::raft::config::LEASE;
use crate::raft::member::RaftMember;
use crate::state::bucket::BucketData;
use crate::state::per_bucket::check_bucket;
use crate::store::MemberStore;
use crate::store::read::ReadTxn;

/// One read of the log stops after this much, even if its filter has kept almost nothing.
const SCAN_BYTES: usize = 8 << 20;
/// How long the member that is to take the lead may take to catch up.
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);

pub struct RaftLeader {
    pub queue: Arc<CommitQueue>,
    pub members: Arc<Reconfigurer>,
    /// The index of the entry that began the term.
    first_entry: u64,
    era: u64,
}

impl RaftLeader {
    /// Commits an entry first: once that is applied, so is all that came before.
    pub async fn start(member: Arc<RaftMember>, leader: LeaderId) -> Option<Arc<Self>> {
        // A sole voter needs no peer, so nothing else would keep it from leading.
        while member.transport.guard.exclusion().is_some() {
            tokio::time::sleep(LEASE / 2).await;
        }
        let era = fastrand::u64(1..);
        let first_entry = propose(&member.raft, leader, TxnBatch::of_era(era)).await.ok()?;
        member.transport.guard.note_leading();
        let queue = Arc::new(CommitQueue::new(LeaderLease::new(member.clone(), leader)));
        let members = Arc::new(Reconfigurer { member, queue: queue.clone(), alert: None.into() });
        queue.lease.tasks.spawn(queue.clone().keep_proposing(first_entry));
        queue.lease.tasks.spawn(members.clone().run());
        Some(Arc::new(Self { queue, members, first_entry, era }))
    }

    /// Tells the member's watchers that it leads, unless the term has ended already.
    pub fn announce(self: &Arc<Self>) {
        let lease = &self.queue.lease;
        lease.member.role.send_if_modified(|role| {
            (!lease.is_over()).then(|| *role = MemberRole::Leader(self.clone())).is_some()
        });
    }

    /// Queues each change whose `old` is the bucket's latest record, and says which those are.
    fn place_changes(
        &self,
        batch: &mut OpenBatch,
        changes: &[RecordChange],
        txns: &[Vec<u8>],
    ) -> Vec<bool> {
        let place = |(change, txn): (&RecordChange, &Vec<u8>)| {
            let mut pending = self.queue.pending(change.bucket);
            let matches = self.queue.latest_record(change.bucket, &pending) == change.old;
            if matches && change.old != Some(change.new) {
                batch.push(&[txn]);
                pending.record = Some(change.new);
                pending.push(change.bucket, batch, Effect::None);
            }
            matches
        };
        changes.iter().zip(txns).map(place).collect()
    }

    /// Filters the transactions after `after` in the first `end` entries.
    async fn filter_log(
        &self,
        after: Position,
        end: u64,
        bytes: usize,
        filter: &LogFilter,
    ) -> Result<LogPage> {
        let (mut page, mut through, mut scanned) = (Vec::new(), after, 0);
        while through.entry() < end && scanned < SCAN_BYTES {
            let entries = self.queue.store.history.read(through.entry()..end).await?;
            if entries.first().is_none_or(|entry| entry.log_id.index != through.entry()) {
                return Err(gap(after, "has been trimmed"));
            }
            for entry in &entries {
                for txn in transactions(entry) {
                    let (position, txn) = txn?;
                    if position <= through {
                        continue;
                    }
                    if page.len() >= bytes.max(1) {
                        return Ok(LogPage { page, through });
                    }
                    filter(&mut page, position, txn)?;
                    (through, scanned) = (position, scanned + txn.len());
                }
                (through, scanned) = (Position::new(entry.log_id.index + 1, 0), scanned + 64);
            }
        }
        Ok(LogPage { page, through })
    }
}

#[async_trait]
impl Leader for RaftLeader {
    fn term(&self) -> u64 {
        self.first_entry
    }

    async fn configure(&self, setup: Arc<Setup>) -> Result<()> {
        self.queue.commit_note(&Note::Setup(setup)).await
    }

    fn voters(&self) -> Vec<String> {
        let metrics = self.members.member.raft.server_metrics();
        let members = metrics.borrow_watched().committed_membership_config.clone();
        // A change of members may yet fail, so the voters from before it count until it ends.
        let before_change = members.get_joint_config().first().into_iter().flatten();
        let located = before_change.filter_map(|node| Some((*node, &members.get_node(node)?.addr)));
        let present = located.filter(|(node, address)| !self.members.is_replaced(*node, address));
        let mut addresses: Vec<_> = present.map(|(_, address)| address.clone()).collect();
        addresses.sort_unstable();
        addresses
    }

    async fn compare_replicas(&self, buckets: &[BucketId]) -> Result<Vec<(String, Comparison)>> {
        compare::compare(&self.queue, buckets).await
    }

    async fn step_down_for(&self, address: &str) -> Result<()> {
        let deadline = deadline_in(CATCH_UP_WAIT);
        loop {
            self.queue.lease.check()?;
            let view = self.members.member.membership();
            let is_there = |node: &u64| view.addresses.get(node).is_some_and(|at| at == address);
            if is_there(&view.leader) {
                return Ok(());
            }
            let successor = view.successors().find(is_there);
            if let Some(node) = successor {
                return self.members.hand_over(node).await;
            }
            if tokio::time::Instant::now() >= deadline {
                return Err(Error::blocked(format!(
                    "{address} cannot take the lead: it is down, catching up or no member; choose another"
                )));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn shapes(&self) -> Result<BTreeMap<String, String>> {
        self.queue.lease.check().map(|()| BTreeMap::new())
    }

    async fn begin(&self, bucket: BucketId, access: Access) -> Result<Box<dyn EngineTxn>> {
        check_bucket(bucket)?;
        let (queue, store) = (&self.queue, &self.queue.store);
        let txn = match access {
            Access::Write(origin) => {
                return Ok(Box::new(WriteTxn::begin(queue.clone(), bucket, origin).await?));
            }
            Access::Read | Access::Lookup => {
                queue.lease.confirm().await.map(|()| ReadTxn::latest(store, bucket))
            }
            Access::Snapshot => {
                let snapshot = |meta: &_| ReadTxn::at_position(store, bucket, meta);
                queue.lease.confirm().await.map(|()| store.state.with_meta(snapshot))
            }
        }?;
        // A term that has ended may be having its state replaced by a snapshot.
        queue.lease.check()?;
        Ok(Box::new(txn))
    }

    fn get_at_once(
        &self,
        bucket: BucketId,
        space: &SpaceDef,
        key: &[u8],
        read: &mut dyn FnMut(Option<&[u8]>),
    ) {
        let (lease, state) = (&self.queue.lease, &self.queue.store.state);
        let look = |data: &BucketData| {
            // A term that has ended may be having its state replaced by a snapshot.
            data.record.filter(|record| record.is_owned() && !lease.is_over())?;
            data.table(space.id)?.peek(key).map(read)
        };
        if check_bucket(bucket).is_ok() && lease.has_lease().unwrap_or(false) {
            state.peek(bucket, look);
        }
    }

    fn put_at_once(
        &self,
        bucket: BucketId,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: &[u8],
    ) -> Option<Commit> {
        check_bucket(bucket).ok()?;
        let (queue, completion) =
            (self.queue.clone(), WriteTxn::put_at_once(&self.queue, bucket, space, key, row)?);
        Some(Box::pin(async move { queue.outcome(&completion).await }))
    }

    async fn transition(&self, changes: &[RecordChange]) -> Result<Vec<bool>> {
        let encode = |change: &RecordChange| {
            check_bucket(change.bucket)?;
            let note = Note::Record(change.old.map(|old| old.state), change.new);
            note_only(change.bucket, change.new.epoch(), &note)
        };
        let txns = changes.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let place = |batch: &mut OpenBatch| Ok(self.place_changes(batch, changes, &txns));
        let (made, completion) = self.queue.enqueue(txns.iter().map(Vec::len).sum(), place)?;
        self.queue.outcome(&completion).await.map(|()| made)
    }

    async fn outgoing(&self, bucket: BucketId, sending: Record) -> Result<Box<dyn Outgoing>> {
        check_bucket(bucket)?;
        Ok(Box::new(OutgoingBucket::start(self.queue.clone(), bucket, sending)?))
    }

    async fn sizes(&self, _: bool) -> Result<BTreeMap<BucketId, BucketSize>> {
        self.queue.lease.confirm().await?;
        let setup = self.queue.store.state.setup.borrow().clone();
        let is_counted = |space| setup.space(space).is_some_and(|space| space.has_own_rows());
        let sizes = self.queue.store.state.collect(|bucket| {
            let rows =
                bucket.tables.iter().filter(|it| is_counted(it.space)).map(|it| it.rows).sum();
            let bytes = bucket.tables.iter().map(|table| table.bytes).sum();
            (bytes > 0).then_some(BucketSize { rows, bytes })
        });
        Ok(sizes.into_iter().filter(|(bucket, _)| *bucket != LOCAL_BUCKET).collect())
    }

    async fn log_end(&self) -> Result<(Position, Vec<(BucketId, Record)>)> {
        self.queue.lease.confirm().await?;
        let state = &self.queue.store.state;
        Ok(state.with_meta(|meta| (meta.position(), state.records())))
    }

    async fn read_log(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
        filter: LogFilter,
    ) -> Result<LogPage> {
        let (queue, store) = (&self.queue, &self.queue.store);
        queue.lease.confirm().await?;
        let mut applied = store.state.applied.subscribe();
        let mut from = after.unwrap_or_else(|| Position::new(store.history.oldest(), 0));
        if from > store.state.with_meta(|meta| meta.position()) {
            return Err(gap(from, "is not this replicaset's, or was lost in a restore"));
        }
        let deadline = deadline_in(wait);
        let later = async { applied.wait_for(|end| *end > from.entry()).await.map(drop) };
        drop(queue.lease.during(timeout_at(deadline, later)).await?);
        loop {
            let end = *applied.borrow();
            match self.filter_log(from, end, bytes, &filter).await {
                Err(error)
                    if error.kind() == ErrorKind::Gap
                        && after.is_none()
                        && from.entry() < store.history.oldest() =>
                {
                    from = Position::new(store.history.oldest(), 0);
                }
                scanned => return scanned,
            }
        }
    }

    fn era(&self) -> u64 {
        self.era
    }

    async fn check_era(&self, era: u64, after: Position) -> Result<()> {
        // A deposed leader would not know its successor's era.
        self.queue.lease.confirm().await?;
        let read = after.entry().saturating_add((after.transaction() > 0).into());
        match self.queue.store.state.with_meta(|meta| meta.eras.covers(era, read)) {
            true => Ok(()),
            false => Err(gap(after, "was rolled back, by a restore or a power cut")),
        }
    }

    async fn advance_hold(&self, reader: &str, to: Position) -> Result<()> {
        let state = &self.queue.store.state;
        match state.with_meta(|meta| meta.holds.get(reader).is_some_and(|at| *at < to)) {
            true => self.queue.commit_note(&Note::Hold(reader.to_owned(), to)).await,
            false => self.queue.lease.confirm().await,
        }
    }

    async fn holds(&self) -> Result<Vec<Hold>> {
        self.queue.lease.confirm().await?;
        let MemberStore { log, state, history, options, .. } = &*self.queue.store;
        let oldest = history.oldest();
        // The log is trimmed by whole files, so a hold can be lost that much sooner.
        let limit = options.log_limit_bytes.max(options.log_retention_bytes);
        let hold = |(reader, position): (String, Position)| Hold {
            reader,
            position,
            unread_bytes: log.bytes_from(position.entry()),
            limit_bytes: limit.saturating_sub(options.segment_bytes).max(limit / 4),
            lost: position.entry() < oldest,
        };
        Ok(state.with_meta(|meta| meta.holds.clone()).into_iter().map(hold).collect())
    }

    async fn handed_over(&self) -> Result<Position> {
        self.queue.lease.confirm().await?;
        Ok(self.queue.store.state.with_meta(|meta| meta.handed_over))
    }
}
