//! What only a replicaset's leader can do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::config::Setup;
use bucketry_core::journal::{Chunk, Position};
use bucketry_core::record::Record;
use bucketry_core::replica::Comparison;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Result, SpaceId};
use bucketry_rpc::messages::{GetSequences, NumberPage, NumberRange, Risk, Sequence, StrideChange};
use tokio::time::Instant;

use crate::{Access, EngineTxn, Participant, Permit, Tables};

/// A compare-and-set on a whole record. With `old` equal to `new` it is a barrier: its success
/// proves that the record is committed and that this member still leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordChange {
    pub bucket: BucketId,
    pub old: Option<Record>,
    pub new: Record,
}

/// The rows of a bucket in all spaces but local ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BucketSize {
    /// Only [users' own rows](SpaceDef::has_own_rows) count.
    pub rows: u64,
    /// This is never 0, since an empty bucket is not listed.
    pub bytes: u64,
}

/// Keeps the log after `position` for a named reader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hold {
    pub reader: String,
    pub position: Position,
    /// This is roughly how much log lies after the position.
    pub unread_bytes: u64,
    /// The log is trimmed past the hold once about this much is unread.
    pub limit_bytes: u64,
    /// The log has been trimmed past the hold.
    pub lost: bool,
}

/// Appends to a page what a reader should get of one encoded transaction, if anything.
pub type LogFilter = Arc<dyn Fn(&mut Vec<u8>, Position, &[u8]) -> Result<()> + Send + Sync>;

/// The outcome of a transaction that has its place in the log.
pub type Commit = std::pin::Pin<Box<dyn Future<Output = Result<()>> + Send>>;

pub struct LogPage {
    pub page: Vec<u8>,
    /// Every transaction up to here has been through the filter.
    pub through: Position,
}

/// One term of leadership. Once it is over, every method fails with `NotLeader` if it had no
/// effect, and with `UnknownOutcome` if it may have had one.
///
/// "Committed" means durable on a quorum. Every future may be dropped: a change is then made
/// whole or not at all.
#[async_trait]
pub trait Leader: Send + Sync + 'static {
    /// Returns a number greater than that of every earlier leader of this replicaset.
    fn term(&self) -> u64;

    /// Commits a setup, and brings the replicaset into line with it: spaces are created and
    /// dropped, and each name in `config.feeds` has a hold. A new one is at the end of the log, or
    /// at its start if the replicaset was [unknown to feeds](Setup::is_unknown_to_feeds) until now.
    /// In the background, the members become those that the config lists for this replicaset.
    async fn configure(&self, setup: Arc<Setup>) -> Result<()>;

    /// Returns the addresses of the members that vote, or could take the lead.
    fn voters(&self) -> Vec<String>;

    /// Returns, by address, how each member's copy of these buckets compares. A member that differs
    /// from a majority stops serving. The list is empty if members keep no copies.
    async fn compare_replicas(&self, _buckets: &[BucketId]) -> Result<Vec<(String, Comparison)>> {
        Ok(Vec::new())
    }

    /// Lets the calls under way finish, then hands the lead to the member at `address`.
    async fn step_down_for(&self, address: &str) -> Result<()>;

    fn tables(&self) -> Result<&dyn Tables> {
        Err(bucketry_core::Error::invalid(
            "no table can be attached, as this cluster does not run on PostgreSQL; create a space",
        ))
    }

    fn participant(&self) -> Result<&dyn Participant> {
        Err(bucketry_core::Error::invalid(
            "this cluster does not run on PostgreSQL, so it takes no SQL; call a procedure instead",
        ))
    }

    /// Waits until another move may start. The permit is kept until that has ended.
    async fn admit_move(&self) -> Permit {
        Box::new(())
    }

    /// Succeeds once every write to these attached spaces' tables is checked, whoever makes it. A
    /// transient error means that asking again may help.
    async fn guard_tables(&self, _spaces: &[SpaceId]) -> Result<()> {
        Ok(())
    }

    /// Makes or removes what the engine needs, beside the rows' entries, for the indexes that the
    /// space has by now. Writers do not wait for it.
    async fn prepare_indexes(&self, _space: &SpaceDef) -> Result<()> {
        Ok(())
    }

    /// Returns the attached spaces whose table or key columns have been renamed here, under the new
    /// names.
    fn renamed_spaces(&self) -> Vec<SpaceDef> {
        Vec::new()
    }

    /// Returns, by space name, what two replicasets must agree on beyond the catalog to move rows.
    async fn shapes(&self) -> Result<BTreeMap<String, String>>;

    /// Returns the application's sequences, on an engine that has such things.
    async fn sequences(&self, _get: &GetSequences) -> Result<Vec<Sequence>> {
        Ok(Vec::new())
    }

    /// Returns a digest of whatever could make the sequences collide. Mere use leaves it the same.
    async fn sequence_digest(&self) -> Result<i64> {
        Ok(0)
    }

    /// Commits those of the changes that it can, and gives each one's outcome. `Busy` is for a
    /// sequence that is in use.
    async fn set_strides(&self, _changes: &[StrideChange]) -> Result<Vec<Result<()>>> {
        Ok(Vec::new())
    }

    /// Forgets these risks, which may be other databases', and returns those that it still has.
    async fn sequence_risks(&self, _cleared: &[Risk]) -> Result<Vec<Risk>> {
        Ok(Vec::new())
    }

    async fn read_numbers(&self, _range: &NumberRange) -> Result<NumberPage> {
        Ok(NumberPage::default())
    }

    /// Waits for the bucket's lock, and while the bucket is frozen; the caller bounds that wait.
    /// `LOCAL_BUCKET` gives a transaction on local spaces alone.
    async fn begin(&self, bucket: BucketId, access: Access) -> Result<Box<dyn EngineTxn>>;

    /// Shows `read` a row as a read transaction would see it. It shows nothing
    /// unless the bucket is served here and the row is at hand with no wait.
    fn get_at_once(
        &self,
        _bucket: BucketId,
        _space: &SpaceDef,
        _key: &[u8],
        _read: &mut dyn FnMut(Option<&[u8]>),
    ) {
    }

    /// Begins to commit a user's transaction that puts one row. It returns `None`, having done
    /// nothing, unless the bucket is served here and the transaction gets its turn with no wait.
    fn put_at_once(
        &self,
        _bucket: BucketId,
        _space: &Arc<SpaceDef>,
        _key: Vec<u8>,
        _row: &[u8],
    ) -> Option<Commit> {
        None
    }

    /// Commits those of the changes whose `old` matches, and says which did. Each is a
    /// transaction with only a `Note::Record`. They name each bucket once.
    ///
    /// No write commits under a record whose state or generation differs from the one it saw,
    /// except that an engine may let one span an abort, which leaves the bucket where it was. A
    /// committed change away from `Sending` ends the bucket's tracking and freeze; nothing else
    /// does.
    async fn transition(&self, changes: &[RecordChange]) -> Result<Vec<bool>>;

    /// Waits until the known standbys that commits do not wait for have the bucket's record, or
    /// without a bucket, every commit so far. After `timeout` it fails with `Timeout`, and names one.
    async fn await_standbys(&self, _bucket: Option<BucketId>, _timeout: Duration) -> Result<()> {
        Ok(())
    }

    /// Starts to copy a bucket whose committed record is `sending`.
    async fn outgoing(&self, bucket: BucketId, sending: Record) -> Result<Box<dyn Outgoing>>;

    /// Returns every bucket that has rows here, whatever its record. Sizes may be estimates, unless
    /// `exact` is set. It fails rather than leave a space out.
    async fn sizes(&self, exact: bool) -> Result<BTreeMap<BucketId, BucketSize>>;

    /// Returns a position at or after every commit acknowledged so far, and the records as of
    /// exactly it.
    async fn log_end(&self) -> Result<(Position, Vec<(BucketId, Record)>)>;

    /// Passes committed transactions after `after`, or from the oldest kept, through `filter` until
    /// about `bytes` have come out or a bounded amount has gone in. If there are none it waits up
    /// to `wait` for one. Fails with `Gap` if any of them is gone, or `after` is not of this log.
    async fn read_log(
        &self,
        after: Option<Position>,
        bytes: usize,
        wait: Duration,
        filter: LogFilter,
    ) -> Result<LogPage>;

    /// Returns this term's random id, or 0 if the engine has none. A replicaset that is restored
    /// from an old copy uses its positions again, but never its eras.
    fn era(&self) -> u64 {
        0
    }

    /// Fails with `Gap` unless this log is, up to `after`, the one that was read in `era`.
    async fn check_era(&self, _era: u64, _after: Position) -> Result<()> {
        Ok(())
    }

    /// Moves an existing hold forward. It never moves back, nor beyond the end of the log.
    async fn advance_hold(&self, reader: &str, to: Position) -> Result<()>;

    async fn holds(&self) -> Result<Vec<Hold>>;

    /// Returns a position at or after the last change of a record to `Sent`, and no later than the
    /// last change of any record. Once a replicaset owns nothing, no reader needs its log beyond
    /// this.
    async fn handed_over(&self) -> Result<Position>;
}

/// The source's side of one move. Dropping it never unfreezes the bucket.
#[async_trait]
pub trait Outgoing: Send {
    /// Returns about `bytes` of committed rows: first all that the bucket holds, then the keys
    /// changed since. `None` means that, for now, a target that stored every chunk in order equals
    /// the source. A chunk is never empty, and a row larger than `bytes` travels alone.
    async fn next(&mut self, bytes: usize) -> Result<Option<Chunk>>;

    /// Says whether [`next`](Self::next) is past the rows that were there at the start.
    fn is_copied(&self) -> bool;

    /// Returns the size of a chunk that is worth its round trips and its commit.
    fn chunk_bytes(&self) -> usize {
        256 << 10
    }

    /// Returns a backlog that takes a few milliseconds to send, and so may be sent under the
    /// freeze.
    fn small_backlog(&self) -> usize {
        256 << 10
    }

    /// Returns roughly how many bytes of changed rows wait to be sent.
    async fn backlog(&mut self) -> Result<usize>;

    /// Makes each later write to the bucket take at least `pause` longer, so a copy can catch up.
    async fn slow_writers(&mut self, pause: Duration) -> Result<()>;

    /// Stops new writes and waits until the admitted ones have committed or failed. If that takes
    /// until `by`, it fails with `Timeout`, names what held it up, and leaves the bucket writable.
    async fn freeze(&mut self, by: Instant) -> Result<()>;
}

pub fn gap(after: Position, why: &str) -> bucketry_core::Error {
    use bucketry_core::{Error, ErrorKind};
    Error::of(ErrorKind::Gap, format!("the log after position {after} {why}; take a new snapshot"))
}
