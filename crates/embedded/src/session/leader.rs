//! A session as the [`Leader`] that the layers above see.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::config::Setup;
use bucketry_core::journal::{Note, Position};
use bucketry_core::record::Record;
use bucketry_core::replica::Comparison;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, ErrorKind, LOCAL_BUCKET, Result};
use bucketry_engine::{
    Access, BucketSize, Change, Hold, Leader, LogFilter, LogPage, Outgoing, Txn, gap,
};
use bucketry_tasks::deadline_in;
use openraft::async_runtime::WatchReceiver;
use tokio::time::timeout_at;

use super::Session;
use super::gate::Effect;
use super::outgoing::Sender;
use super::queue::{Open, note_only};
use super::write::WriteTxn;
use crate::per_bucket::check_bucket;
use crate::read::ReadTxn;
use crate::state::transactions;

/// How much of the log one call passes through a filter that lets little out.
const SIFTED_BYTES: usize = 8 << 20;
/// How long the member that is to take the lead may take to catch up.
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);

pub struct Lead(pub(super) Arc<Session>);

impl Session {
    /// Queues the changes whose `old` is the latest record.
    fn place_changes(&self, open: &mut Open, changes: &[Change], txns: &[Vec<u8>]) -> Vec<bool> {
        let place = |(change, txn): (&Change, &Vec<u8>)| {
            let mut flight = self.gates.get(change.bucket).flight.lock();
            let matches = self.latest_record(change.bucket, &flight) == change.old;
            if matches && change.old != Some(change.new) {
                open.push(&[txn]);
                flight.record = Some(change.new);
                flight.push(change.bucket, open, Effect::None);
            }
            matches
        };
        changes.iter().zip(txns).map(place).collect()
    }

    /// Sifts the transactions after `after` in the first `end` entries.
    async fn sift(
        &self,
        after: Position,
        end: u64,
        bytes: usize,
        filter: &LogFilter,
    ) -> Result<LogPage> {
        let (mut page, mut through, mut sifted) = (Vec::new(), after, 0);
        while through.entry() < end && sifted < SIFTED_BYTES {
            let entries = self.store.read_entries(through.entry()..end).await?;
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
                    (through, sifted) = (position, sifted + txn.len());
                }
                (through, sifted) = (Position::new(entry.log_id.index + 1, 0), sifted + 64);
            }
        }
        Ok(LogPage { page, through })
    }
}

#[async_trait]
impl Leader for Lead {
    fn term(&self) -> u64 {
        self.0.term
    }

    async fn configure(&self, setup: Arc<Setup>) -> Result<()> {
        self.0.commit_note(&Note::Setup(setup)).await
    }

    fn voters(&self) -> Vec<String> {
        let metrics = self.0.member.raft.server_metrics();
        let members = metrics.borrow_watched().committed_membership_config.clone();
        // In the middle of a change, neither who joins nor who leaves is certain yet.
        let settled = members.get_joint_config().first().into_iter().flatten();
        let located = settled.filter_map(|node| Some((*node, &members.get_node(node)?.addr)));
        let present = located.filter(|(node, address)| !self.0.is_replaced(*node, address));
        let mut addresses: Vec<_> = present.map(|(_, address)| address.clone()).collect();
        addresses.sort_unstable();
        addresses
    }

    async fn compare_replicas(&self, buckets: &[BucketId]) -> Result<Vec<(String, Comparison)>> {
        self.0.compare(buckets).await
    }

    async fn step_down_for(&self, address: &str) -> Result<()> {
        let deadline = deadline_in(CATCH_UP_WAIT);
        loop {
            self.0.check()?;
            let roster = self.0.roster();
            let is_there = |node: &u64| roster.addresses.get(node).is_some_and(|at| at == address);
            if is_there(&roster.leader) {
                return Ok(());
            }
            let successor = roster.successors().find(is_there);
            if let Some(node) = successor {
                return self.0.hand_over(node).await;
            }
            if tokio::time::Instant::now() >= deadline {
                return Err(Error::blocked(format!(
                    "{address} cannot take the lead: it is down, catching up or no member; choose another"
                )));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    async fn describe_table(&self, table: &str, _: &[String]) -> Result<SpaceDef> {
        Err(Error::invalid(format!(
            "table {table:?} cannot be attached, as this cluster does not run on PostgreSQL; create a space"
        )))
    }

    async fn shapes(&self) -> Result<BTreeMap<String, String>> {
        self.0.check().map(|()| BTreeMap::new())
    }

    async fn begin(&self, bucket: BucketId, access: Access) -> Result<Box<dyn Txn>> {
        check_bucket(bucket)?;
        let (session, store) = (&self.0, &self.0.store);
        let txn = match access {
            Access::Write(origin) => {
                return Ok(Box::new(WriteTxn::begin(session.clone(), bucket, origin).await?));
            }
            Access::Read => session.confirm().await.map(|()| ReadTxn::latest(store, bucket)),
            Access::Snapshot => {
                let snapshot = |meta: &_| ReadTxn::at_rest(store, bucket, meta);
                session.confirm().await.map(|()| store.state.at_rest(snapshot))
            }
        }?;
        // A term that has ended may be having its state replaced by a snapshot.
        session.check()?;
        Ok(Box::new(txn))
    }

    async fn transition(&self, changes: &[Change]) -> Result<Vec<bool>> {
        let encode = |change: &Change| {
            check_bucket(change.bucket)?;
            let note = Note::Record(change.old.map(|old| old.state), change.new);
            note_only(change.bucket, change.new.epoch(), &note)
        };
        let txns = changes.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let place = |open: &mut Open| Ok(self.0.place_changes(open, changes, &txns));
        let (made, ticket) = self.0.enqueue(txns.iter().map(Vec::len).sum(), place)?;
        self.0.outcome(&ticket).await.map(|()| made)
    }

    async fn outgoing(&self, bucket: BucketId, sending: Record) -> Result<Box<dyn Outgoing>> {
        check_bucket(bucket)?;
        Ok(Box::new(Sender::start(self.0.clone(), bucket, sending)?))
    }

    async fn sizes(&self, _: bool) -> Result<BTreeMap<BucketId, BucketSize>> {
        self.0.confirm().await?;
        let sizes = self.0.store.state.collect(|bucket| {
            let rows = bucket.tables.iter().map(|table| table.rows).sum();
            let bytes = bucket.tables.iter().map(|table| table.bytes).sum();
            (rows > 0).then_some(BucketSize { rows, bytes })
        });
        Ok(sizes.into_iter().filter(|(bucket, _)| *bucket != LOCAL_BUCKET).collect())
    }

    async fn log_end(&self) -> Result<(Position, Vec<(BucketId, Record)>)> {
        self.0.confirm().await?;
        let state = &self.0.store.state;
        Ok(state.at_rest(|meta| (meta.position(), state.records())))
    }

    async fn read_log(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
        filter: LogFilter,
    ) -> Result<LogPage> {
        let (session, store) = (&self.0, &self.0.store);
        session.confirm().await?;
        let mut applied = store.state.applied.subscribe();
        let mut from = after.unwrap_or_else(|| Position::new(store.oldest(), 0));
        if from > store.state.at_rest(|meta| meta.position()) {
            return Err(gap(from, "is not this replicaset's, or was lost in a restore"));
        }
        let deadline = deadline_in(wait);
        let later = async { applied.wait_for(|end| *end > from.entry()).await.map(drop) };
        drop(session.during(timeout_at(deadline, later)).await?);
        loop {
            let end = *applied.borrow();
            match session.sift(from, end, bytes, &filter).await {
                Err(error)
                    if error.kind() == ErrorKind::Gap
                        && after.is_none()
                        && from.entry() < store.oldest() =>
                {
                    from = Position::new(store.oldest(), 0);
                }
                sifted => return sifted,
            }
        }
    }

    fn era(&self) -> u64 {
        self.0.era
    }

    async fn check_era(&self, era: u64, after: Position) -> Result<()> {
        // A deposed leader would not know its successor's era.
        self.0.confirm().await?;
        let read = after.entry().saturating_add((after.transaction() > 0).into());
        match self.0.store.state.at_rest(|meta| meta.eras.vouch_for(era, read)) {
            true => Ok(()),
            false => Err(gap(after, "was rolled back, by a restore or a power cut")),
        }
    }

    async fn advance_hold(&self, reader: &str, to: Position) -> Result<()> {
        match self.0.store.state.at_rest(|meta| meta.holds.get(reader).is_some_and(|at| *at < to)) {
            true => self.0.commit_note(&Note::Hold(reader.to_owned(), to)).await,
            false => self.0.confirm().await,
        }
    }

    async fn holds(&self) -> Result<Vec<Hold>> {
        self.0.confirm().await?;
        let (log, state, oldest) = (&self.0.store.log, &self.0.store.state, self.0.store.oldest());
        // The log is trimmed by whole files, so a hold can be lost that much sooner.
        let options = &self.0.store.options;
        let limit = options.log_limit_bytes.max(options.log_retention_bytes);
        let hold = |(reader, position): (String, Position)| Hold {
            reader,
            position,
            unread_bytes: log.bytes_from(position.entry()),
            limit_bytes: limit.saturating_sub(options.segment_bytes).max(limit / 4),
            lost: position.entry() < oldest,
        };
        Ok(state.at_rest(|meta| meta.holds.clone()).into_iter().map(hold).collect())
    }

    async fn handed_over(&self) -> Result<Position> {
        self.0.confirm().await?;
        Ok(self.0.store.state.at_rest(|meta| meta.handed_over))
    }
}
