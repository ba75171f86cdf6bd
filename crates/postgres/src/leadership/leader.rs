//! One term of leadership. It hands each call to the part that serves it, and ends the call with
//! the term.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::config::Setup;
use bucketry_core::journal::Position;
use bucketry_core::record::Record;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, ErrorKind, Result, SpaceId};
use bucketry_engine::{
    Access, BucketSize, EngineTxn, Hold, Leader, LogFilter, LogPage, Outgoing, Participant, Permit,
    RecordChange, Tables,
};
use bucketry_rpc::messages::{GetSequences, NumberPage, NumberRange, Risk, Sequence, StrideChange};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::member::{PRESENT, PgMember};
use crate::adoption::PgTables;
use crate::cluster_txn::PgParticipant;
use crate::database::{Primary, RecordCache};
use crate::log::{ChangeLog, slot};
use crate::moves::{PgOutgoing, Standbys, Transitions, sizes};
use crate::schema::{SchemaCache, commit_setup, risks, sequences};
use crate::txn::{Transactions, WriteLocks};

/// With more copies, a frozen bucket would queue for connections behind the other moves.
const COPIES_AT_ONCE: usize = 4;
/// A cluster transaction waits for the moves that have started, so few start ahead of their copy.
const MOVES_AT_ONCE: usize = 2 * COPIES_AT_ONCE;
const LEFTOVERS_TIMEOUT: Duration = Duration::from_secs(10);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct PgLeader {
    term: i64,
    replicaset: String,
    address: String,
    primary: Arc<Primary>,
    schema: Arc<SchemaCache>,
    records: RecordCache,
    transactions: Arc<Transactions>,
    transitions: Arc<Transitions>,
    write_locks: WriteLocks,
    standbys: Arc<Standbys>,
    copies: Arc<Semaphore>,
    moves: Arc<Semaphore>,
    pub participant: PgParticipant,
    pub log: ChangeLog,
    pub tables: PgTables,
}

impl PgLeader {
    pub fn new(
        member: &PgMember,
        primary: &Arc<Primary>,
        schema: &Arc<SchemaCache>,
        standbys: &Arc<Standbys>,
        term: i64,
    ) -> Self {
        let (primary, schema, records) = (primary.clone(), schema.clone(), member.records.clone());
        Self {
            term,
            replicaset: member.replicaset.clone(),
            address: member.address.clone(),
            primary: primary.clone(),
            schema: schema.clone(),
            records: records.clone(),
            log: ChangeLog::new(primary.clone(), schema.clone(), term, member.retention),
            tables: PgTables::new(primary.clone(), schema.clone()),
            participant: PgParticipant::new(primary.clone(), member.plain.clone(), schema.clone()),
            moves: Arc::new(Semaphore::new(MOVES_AT_ONCE)),
            transitions: Transitions::new(primary.clone(), records.clone(), term),
            transactions: Arc::new(Transactions { primary, schema, records }),
            write_locks: WriteLocks::default(),
            standbys: standbys.clone(),
            copies: Arc::new(Semaphore::new(COPIES_AT_ONCE)),
        }
    }

    /// Runs work that has no effect, while the term lasts.
    async fn read<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.primary.tasks.cancelled() => Err(Error::not_leader(None)),
            outcome = work => outcome.map_err(|error| self.primary.explain(error)),
        }
    }

    /// Runs work that commits. An unknown outcome ends the term, and the next term's first commit
    /// decides it.
    async fn write<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.read(async { Ok(()) }).await?;
        self.read(work).await.map_err(|error| match error.kind() {
            ErrorKind::NotLeader | ErrorKind::Unavailable | ErrorKind::UnknownOutcome => {
                self.primary.tasks.cancel();
                error.within("it may or may not be committed").as_kind(ErrorKind::UnknownOutcome)
            }
            _ => error,
        })
    }
}

#[async_trait]
impl Leader for PgLeader {
    fn term(&self) -> u64 {
        self.term.cast_unsigned()
    }

    async fn configure(&self, setup: Arc<Setup>) -> Result<()> {
        let attached = self.schema.latest.load().oids.len();
        let commit = async {
            commit_setup(&self.primary.internal, self.term, &setup).await?;
            self.schema.reload(Some(self.term)).await
        };
        if self.write(commit).await?.oids.len() < attached {
            // What takes longer is finished in the background.
            timeout(LEFTOVERS_TIMEOUT, self.tables.remove_leftovers()).await.ok();
        }
        self.read(slot::await_release(&self.primary.internal, &self.schema.setup)).await
    }

    fn voters(&self) -> Vec<String> {
        self.schema.latest.load().listed_members().unwrap_or_else(|| vec![self.address.clone()])
    }

    async fn step_down_for(&self, address: &str) -> Result<()> {
        let sql = format!("SELECT FROM (SELECT $1::text) a (address) WHERE {PRESENT}");
        if self.read(self.primary.internal.query(&sql, &[&address])).await?.is_empty() {
            let remedy = "start it with the same database";
            return Err(Error::unavailable(format!(
                "{address} is not connected to PostgreSQL; {remedy}"
            )));
        }
        let _drained = timeout(DRAIN_TIMEOUT, self.write_locks.close()).await;
        let sql = "UPDATE bucketry._member SET heir = $1, heir_until = now() + interval '5 s' WHERE term = $2";
        let named = self.primary.internal.query(sql, &[&address, &self.term]).await;
        self.primary.tasks.cancel();
        // The election may see the successor, and close the connections, before the reply is here.
        named
            .map(drop)
            .or_else(|e| if e.kind() == ErrorKind::Unavailable { Ok(()) } else { Err(e) })
    }

    fn tables(&self) -> Result<&dyn Tables> {
        Ok(&self.tables)
    }

    fn participant(&self) -> Result<&dyn Participant> {
        Ok(&self.participant)
    }

    async fn admit_move(&self) -> Permit {
        Box::new(self.moves.clone().acquire_owned().await)
    }

    async fn guard_tables(&self, spaces: &[SpaceId]) -> Result<()> {
        let schema = self.read(self.schema.reload(Some(self.term))).await?;
        self.read(self.tables.build_missing_indexes()).await?;
        let faults = spaces.iter().filter_map(|space| schema.unguarded(*space));
        faults.max_by_key(Error::is_transient).map_or(Ok(()), Err)
    }

    async fn prepare_indexes(&self, space: &SpaceDef) -> Result<()> {
        self.read(self.tables.match_indexes(space)).await
    }

    fn renamed_spaces(&self) -> Vec<SpaceDef> {
        let schema = self.schema.latest.load();
        let tables = schema.tables.values().flatten();
        tables.filter_map(|table| table.attached.as_ref()?.renamed.clone()).collect()
    }

    async fn shapes(&self) -> Result<BTreeMap<String, String>> {
        let between_migrations = async {
            let connection = self.primary.calls.lease().await?;
            let begin = "BEGIN; SET LOCAL lock_timeout = '1s'; SELECT pg_advisory_xact_lock_shared(1651862388, -8);
                SELECT 'pending' FROM bucketry._space_changes";
            if connection.script(begin).await?.pop().flatten().is_some_and(|it| it == "pending") {
                return Err(Error::of(
                    ErrorKind::Busy,
                    "a migration's tables are not yet under guard; try again",
                ));
            }
            self.schema.reload(Some(self.term)).await
        };
        let schema = self.read(between_migrations).await?;
        schema.check_movable().map_err(|fault| fault.within(&self.replicaset))?;
        let attached = schema.sharded().filter_map(|table| Some((table, table.attached.as_ref()?)));
        Ok(attached.map(|(table, it)| (table.space.name.clone(), it.shape.clone())).collect())
    }

    async fn sequences(&self, get: &GetSequences) -> Result<Vec<Sequence>> {
        self.read(sequences::list(&self.primary.calls, get)).await
    }

    async fn sequence_digest(&self) -> Result<i64> {
        self.read(sequences::digest(&self.primary.internal)).await
    }

    async fn set_strides(&self, changes: &[StrideChange]) -> Result<Vec<Result<()>>> {
        self.write(sequences::set(&self.primary.internal, self.term, changes)).await
    }

    async fn sequence_risks(&self, cleared: &[Risk]) -> Result<Vec<Risk>> {
        self.read(risks::list(&self.primary.calls, &self.schema, cleared)).await
    }

    async fn read_numbers(&self, range: &NumberRange) -> Result<NumberPage> {
        self.read(risks::read_numbers(&self.primary.calls, &self.schema, range)).await
    }

    async fn begin(&self, bucket: BucketId, access: Access) -> Result<Box<dyn EngineTxn>> {
        let begin = self.transactions.begin(self.term, &self.write_locks, bucket, access);
        Ok(Box::new(self.read(begin).await?))
    }

    async fn transition(&self, changes: &[RecordChange]) -> Result<Vec<bool>> {
        self.write(self.transitions.commit(changes)).await
    }

    async fn await_standbys(&self, bucket: Option<BucketId>, timeout: Duration) -> Result<()> {
        let subject = bucket.and_then(|id| Some((id, self.records.get(id)?)));
        self.read(self.standbys.wait(subject, timeout)).await
    }

    async fn outgoing(&self, bucket: BucketId, sending: Record) -> Result<Box<dyn Outgoing>> {
        self.read(async { self.schema.latest.load().check_movable() }).await?;
        let permit =
            self.read(async { Ok(self.copies.clone().acquire_owned().await.ok()) }).await?;
        let (primary, schema, records) =
            (self.primary.clone(), self.schema.clone(), self.records.clone());
        Ok(Box::new(PgOutgoing::new(primary, schema, records, self.term, bucket, sending, permit)))
    }

    async fn sizes(&self, exact: bool) -> Result<BTreeMap<BucketId, BucketSize>> {
        loop {
            let schema = self.schema.latest.load_full();
            match self.read(sizes::measure(&self.primary.calls, &schema, exact)).await {
                Err(error) if self.schema.lost_a_space(&schema, &error).await => {}
                sizes => return sizes,
            }
        }
    }

    async fn log_end(&self) -> Result<(Position, Vec<(BucketId, Record)>)> {
        self.read(self.log.end()).await.map_err(Error::repeatable)
    }

    async fn read_log(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
        filter: LogFilter,
    ) -> Result<LogPage> {
        self.read(self.log.read(after, bytes, wait, filter)).await
    }

    async fn advance_hold(&self, reader: &str, to: Position) -> Result<()> {
        self.write(self.log.advance_hold(reader, to)).await
    }

    async fn holds(&self) -> Result<Vec<Hold>> {
        self.read(self.log.holds()).await
    }

    async fn handed_over(&self) -> Result<Position> {
        self.read(self.log.handed_over()).await.map_err(Error::repeatable)
    }
}
