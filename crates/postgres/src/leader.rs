//! One term of leadership.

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
    Access, BucketSize, Change, Hold, Leader, LogFilter, LogPage, Outgoing, Txn,
};
use bucketry_rpc::messages::{GetSequences, Sequence, StrideChange};
use bucketry_tasks::{Backoff, deadline_in};
use futures::future::try_join_all;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::locks::Patience;
use super::log::{self, Log};
use super::outgoing::Copy;
use super::records::{Stored, literal};
use super::session::{PRESENT, Session};
use super::txn::{self, Turns};
use super::{attach, schema, sequences, sizes, slot, standbys};

/// Each change takes a slot in PostgreSQL's lock table.
const CHANGES_AT_ONCE: usize = 256;
/// How long a change of schema tries for the locks of tables that are in use.
const SCHEMA_PATIENCE: Duration = Duration::from_secs(10);
/// With more, a frozen bucket would queue for connections behind the other moves.
const COPIES_AT_ONCE: usize = 4;
const DRAIN: Duration = Duration::from_secs(5);

pub struct Term {
    pub session: Arc<Session>,
    pub number: i64,
    pub turns: Turns,
    pub log: Log,
    copies: Arc<Semaphore>,
}

impl Term {
    pub fn new(session: Arc<Session>, number: i64) -> Self {
        let copies = Arc::new(Semaphore::new(COPIES_AT_ONCE));
        Self { session, number, turns: Turns::default(), log: Log::default(), copies }
    }

    /// Runs work that has no effect, while the term lasts.
    async fn read<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.session.tasks.cancelled() => Err(Error::not_leader(None)),
            outcome = work => outcome.map_err(|error| self.session.explain(error)),
        }
    }

    /// Runs work that commits. Whatever is left in doubt, the next term's first commit settles.
    async fn write<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.read(async { Ok(()) }).await?;
        self.read(work).await.map_err(|error| match error.kind() {
            ErrorKind::NotLeader | ErrorKind::Unavailable | ErrorKind::UnknownOutcome => {
                self.session.tasks.cancel();
                error.within("it may or may not be committed").as_kind(ErrorKind::UnknownOutcome)
            }
            _ => error,
        })
    }

    /// `None` is for a change that writers held up for `wait_ms`.
    async fn attempt(&self, changes: &[Change], wait_ms: i32) -> Result<Vec<Option<bool>>> {
        let olds = Vec::from_iter(changes.iter().map(|c| c.old.map(|old| literal(c.bucket, old))));
        let news = Vec::from_iter(changes.iter().map(|c| literal(c.bucket, c.new)));
        let sql = "SELECT made, stored FROM bucketry._transition($1, $2, $3, $4)";
        let rows =
            match self.session.chores.query(sql, &[&self.number, &olds, &news, &wait_ms]).await {
                Err(error) if error.kind() == ErrorKind::Busy => {
                    return Ok(vec![None; changes.len()]);
                }
                rows => rows?,
            };
        let stored = rows.iter().filter_map(|row| row.get::<_, Option<_>>(1)).map(Stored::parse);
        self.session.member.records.learn(stored.collect::<Result<Vec<_>>>()?);
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    async fn persist(&self, change: Change) -> Result<bool> {
        let mut patience = Patience::new(&self.session, change.bucket);
        loop {
            if let [Some(made)] = self.attempt(&[change], patience.wait_ms).await?[..] {
                return Ok(made);
            }
            patience.outlast_writers(None).await?;
        }
    }

    async fn commit_setup(&self, setup: &Setup) -> Result<()> {
        let (deadline, mut backoff) = (deadline_in(SCHEMA_PATIENCE), Backoff::from_millis(20, 500));
        loop {
            let connection = self.session.chores.lease().await?;
            match schema::commit(&connection, self.number, setup).await {
                Ok(()) => break connection.release(),
                Err(error) if error.kind() != ErrorKind::Busy => return Err(error),
                Err(error) => {
                    drop(connection);
                    if !backoff.pause_before(deadline).await {
                        return Err(error.within("a table to be dropped or released is in use"));
                    }
                }
            }
        }
        self.session.reload(Some(self.number)).await.map(drop)
    }
}

#[async_trait]
impl Leader for Term {
    fn term(&self) -> u64 {
        self.number.cast_unsigned()
    }

    async fn configure(&self, setup: Arc<Setup>) -> Result<()> {
        self.write(self.commit_setup(&setup)).await?;
        self.read(slot::await_release(&self.session)).await
    }

    fn voters(&self) -> Vec<String> {
        self.session.listed().unwrap_or_else(|| vec![self.session.member.address.clone()])
    }

    async fn step_down_for(&self, address: &str) -> Result<()> {
        let sql = format!("SELECT FROM (SELECT $1::text) a (address) WHERE {PRESENT}");
        if self.read(self.session.chores.query(&sql, &[&address])).await?.is_empty() {
            let remedy = "start it with the same database";
            return Err(Error::unavailable(format!(
                "{address} is not connected to PostgreSQL; {remedy}"
            )));
        }
        let _drained = timeout(DRAIN, self.turns.close()).await;
        let sql = "UPDATE bucketry._member SET heir = $1, heir_until = now() + interval '5 s' WHERE term = $2";
        let named = self.session.chores.query(sql, &[&address, &self.number]).await;
        self.session.tasks.cancel();
        // The beat may see the heir, and end the session, before the reply is here.
        named
            .map(drop)
            .or_else(|e| if e.kind() == ErrorKind::Unavailable { Ok(()) } else { Err(e) })
    }

    async fn describe_table(&self, table: &str, shard_key: &[String]) -> Result<SpaceDef> {
        let count = self.session.member.setup.borrow().config.bucket_count;
        self.read(async {
            attach::describe(&*self.session.calls.lease().await?, table, shard_key, count).await
        })
        .await
    }

    async fn guard_tables(&self, spaces: &[SpaceId]) -> Result<()> {
        let schema = self.read(self.session.reload(Some(self.number))).await?;
        let faults = spaces.iter().filter_map(|space| schema.unguarded(*space));
        faults.max_by_key(Error::is_transient).map_or(Ok(()), Err)
    }

    fn renamed_spaces(&self) -> Vec<SpaceDef> {
        let schema = self.session.member.schema.load();
        schema.sharded().filter_map(|table| table.attached.as_ref()?.renamed.clone()).collect()
    }

    async fn shapes(&self) -> Result<BTreeMap<String, String>> {
        let schema = self.read(self.session.reload(Some(self.number))).await?;
        schema.check_movable().map_err(|fault| fault.within(&self.session.member.replicaset))?;
        let attached = schema.sharded().filter_map(|table| Some((table, table.attached.as_ref()?)));
        Ok(attached.map(|(table, it)| (table.space.name.clone(), it.shape.clone())).collect())
    }

    async fn sequences(&self, get: &GetSequences) -> Result<Vec<Sequence>> {
        self.read(sequences::list(self, get)).await
    }

    async fn sequence_digest(&self) -> Result<i64> {
        self.read(sequences::digest(self)).await
    }

    async fn set_strides(&self, changes: &[StrideChange]) -> Result<Vec<Result<()>>> {
        self.write(sequences::set(self, changes)).await
    }

    async fn begin(&self, bucket: BucketId, access: Access) -> Result<Box<dyn Txn>> {
        Ok(Box::new(self.read(txn::begin(self, bucket, access)).await?))
    }

    async fn transition(&self, changes: &[Change]) -> Result<Vec<bool>> {
        self.write(async {
            let mut made = Vec::with_capacity(changes.len());
            for batch in changes.chunks(CHANGES_AT_ONCE) {
                made.extend(self.attempt(batch, 0).await?);
            }
            let settle = async |(made, change): (Option<bool>, Change)| match made {
                Some(made) => Ok(made),
                None => self.persist(change).await,
            };
            try_join_all(Vec::from_iter(made.into_iter().zip(changes.to_vec()).map(settle))).await
        })
        .await
    }

    async fn await_standbys(&self, bucket: Option<BucketId>, patience: Duration) -> Result<()> {
        self.read(standbys::wait(&self.session, bucket, patience)).await
    }

    async fn outgoing(&self, bucket: BucketId, sending: Record) -> Result<Box<dyn Outgoing>> {
        self.read(async { self.session.member.schema.load().check_movable() }).await?;
        let place = self.read(async { Ok(self.copies.clone().acquire_owned().await.ok()) }).await?;
        Ok(Box::new(Copy::new(self, bucket, sending, place)))
    }

    async fn sizes(&self, exact: bool) -> Result<BTreeMap<BucketId, BucketSize>> {
        self.read(sizes::measure(&self.session, exact)).await
    }

    async fn log_end(&self) -> Result<(Position, Vec<(BucketId, Record)>)> {
        self.read(log::end(self)).await.map_err(Error::repeatable)
    }

    async fn read_log(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
        filter: LogFilter,
    ) -> Result<LogPage> {
        self.read(log::read(self, after, bytes, wait, filter)).await
    }

    async fn advance_hold(&self, reader: &str, to: Position) -> Result<()> {
        self.write(log::advance_hold(self, reader, to)).await
    }

    async fn holds(&self) -> Result<Vec<Hold>> {
        self.read(log::holds(self)).await
    }

    async fn handed_over(&self) -> Result<Position> {
        self.read(log::handed_over(self)).await.map_err(Error::repeatable)
    }
}
