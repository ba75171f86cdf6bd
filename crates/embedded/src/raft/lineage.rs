//! Keeps members whose histories differ from acting as one replicaset.
//!
//! Raft assumes that no member forgets what it has acknowledged. One that is put back from an old
//! copy has forgotten, and with another member it can commit new entries where a third has
//! different ones. Raft would then go on with replicas that differ.
//!
//! So a member follows or votes for another process only once it has seen that one's *lineage*: the
//! eras of its log, and where the log ends. If the lineage lacks an entry that this member has
//! applied, the member keeps what it has, and is *excluded*: it takes no part and serves no read.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::config::PROVEN_IDENTITY;
use bucketry_core::{Error, Result, Value, value};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::recovery::recoveries;
use crate::log::entry::LeaderId;
use crate::state::eras::Eras;
use crate::store::MemberStore;

/// The code of a refusal that asks for the message again, with the sender's lineage.
pub const SHOW_LINEAGE: u32 = 2;
/// The code of a refusal by a member that is excluded for its data.
pub const DIFFERS: u32 = 3;
/// The code of a refusal by a member that has been recovered without the sender.
pub const REPLACED: u32 = 4;
/// A member that was in a majority this recently refuses a leader whose history differs, instead of
/// excluding itself. The time is longer than an election takes.
const MAJORITY_TIME: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub struct Lineage {
    eras: Eras,
    /// The number of entries.
    end: u64,
    /// How many entries the peer had applied when it asked. It may since have got later ones.
    asked: u64,
}

impl Lineage {
    /// The lineage covers the entries that are yet to be applied, since a peer may have applied them.
    pub async fn of(store: &MemberStore, request: &Error) -> Result<Self> {
        let asked = request.payload().map_or(Ok(0), Value::decode)?;
        let (mut eras, mut end) = store.state.with_meta(|meta| (meta.eras.clone(), meta.entries()));
        let last = store.log.last().map_or(0, |last| last.index + 1);
        while end < last {
            let entries = store.log.read(end..last).await?;
            if entries.first().is_none_or(|entry| entry.log_id.index != end) {
                return Err(Error::unavailable("the log changed while it was read; try again"));
            }
            entries.iter().for_each(|entry| eras.note(entry));
            end += entries.len() as u64;
        }
        Ok(Self { eras, end, asked })
    }
}

/// What a message says about the member that sends it.
#[derive(Serialize, Deserialize)]
pub struct SenderInfo {
    /// This id is new at each start, since the directory may have been replaced meanwhile.
    pub process: u64,
    /// See [`LineageGuard::is_current`].
    pub is_current: bool,
    pub lineage: Option<Lineage>,
}

/// What a sender claims to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Leader,
    Candidate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exclusion {
    HistoryDiffers,
    RowsDiffer,
    /// The replicaset was recovered without this member. The number counts the earlier recoveries.
    Replaced(u64),
}

impl Exclusion {
    pub fn alert(self) -> Alert {
        let copy_again =
            "stop it, empty its directory and start it again, so that it copies the others' data";
        match self {
            Self::HistoryDiffers => Alert::new(
                "replica_differs",
                "it has committed writes that its leader lacks, so it serves nothing; some members were put back from an old copy, or lost writes in a power cut",
                format!(
                    "to keep this member's data, stop the others and run `bucketry replicaset recover`; to keep theirs, {copy_again}"
                ),
            ),
            Self::RowsDiffer => Alert::new(
                "replica_differs",
                "its rows differ from those of the other members, so it serves nothing",
                copy_again,
            ),
            Self::Replaced(_) => Alert::new(
                "member_replaced",
                "its replicaset was recovered without it, so it serves nothing",
                "stop it; to use it again, empty its directory and run `bucketry member add`",
            ),
        }
    }

    fn refusal(self) -> Error {
        let Alert { cause, remedy, .. } = self.alert();
        let code = (!matches!(self, Self::Replaced(_))).then_some(DIFFERS);
        Error::unavailable(format!("this member is excluded: {cause}; {remedy}")).coded(code)
    }
}

/// Decides which senders this member listens to, and whether it is excluded itself.
#[derive(Default)]
pub struct LineageGuard {
    pub process: u64,
    /// The last process whose lineage matched, and the term that it asked for.
    proven: Mutex<Option<(u64, LeaderId)>>,
    exclusion: Mutex<Option<Exclusion>>,
    /// Since its start, this member has led, or followed a leader whose lineage matched.
    has_matched: AtomicBool,
    is_current: AtomicBool,
    /// When this member last led others, or followed a leader whose lineage matched.
    in_majority: Mutex<Option<Instant>>,
}

impl LineageGuard {
    pub fn new(store: &MemberStore) -> Self {
        let exclusion = Mutex::new(store.log.rows_differ().then_some(Exclusion::RowsDiffer));
        Self { process: fastrand::u64(..), exclusion, ..Self::default() }
    }

    pub fn exclusion(&self) -> Option<Exclusion> {
        *self.exclusion.lock()
    }

    pub fn set_exclusion(&self, exclusion: Option<Exclusion>) {
        let before = std::mem::replace(&mut *self.exclusion.lock(), exclusion);
        if let Some(exclusion) = exclusion.filter(|_| before != exclusion) {
            *self.proven.lock() = None;
            tracing::error!(alert = %exclusion.alert(), "this member is excluded");
        }
    }

    pub fn check_not_excluded(&self) -> Result<()> {
        self.exclusion().map_or(Ok(()), |exclusion| Err(exclusion.refusal()))
    }

    pub fn note_leading(&self) {
        self.has_matched.store(true, Ordering::Relaxed);
    }

    pub fn note_majority(&self) {
        *self.in_majority.lock() = Some(Instant::now());
    }

    /// Fails unless a replica's rows are known to be a past state of its replicaset.
    pub fn check_may_serve(&self, store: &MemberStore, is_alone: bool) -> Result<()> {
        self.check_not_excluded()?;
        match is_alone || self.has_matched.load(Ordering::Relaxed) || !is_enforced(store) {
            true => Ok(()),
            false => {
                Err(Error::unavailable("this member has yet to hear from a leader; try again"))
            }
        }
    }

    /// Whether the replicaset is known not to have come back from an old copy.
    pub fn is_current(&self) -> bool {
        self.is_current.load(Ordering::Relaxed)
    }

    pub fn set_current(&self, store: &MemberStore, is_current: bool) {
        self.is_current.store(is_current, Ordering::Relaxed);
        store.log.accept_copy();
    }

    /// Decides whether Raft may see a message from the leader or candidate `from`.
    pub fn admit(
        &self,
        store: &MemberStore,
        (claim, from): (Claim, LeaderId),
        sender: Option<&SenderInfo>,
    ) -> Result<()> {
        let own = store.log.vote().map(|vote| vote.leader_id);
        if own.is_some_and(|own| recoveries(own) > recoveries(from)) {
            let message = "the replicaset was recovered without the sender";
            return Err(Error::unavailable(message).coded(Some(REPLACED)));
        }
        let may_return = |exclusion: &Exclusion| match exclusion {
            Exclusion::HistoryDiffers => claim == Claim::Leader,
            Exclusion::Replaced(seen) => claim == Claim::Leader && recoveries(from) > *seen,
            Exclusion::RowsDiffer => false,
        };
        if let Some(exclusion) = self.exclusion().filter(|exclusion| !may_return(exclusion)) {
            return Err(exclusion.refusal());
        }
        let sender = match sender {
            None if !is_enforced(store) && self.exclusion().is_none() => return Ok(()),
            None => return Err(show_lineage(store)),
            Some(sender) => sender,
        };
        if *self.proven.lock() != Some((sender.process, from)) {
            let lineage = sender.lineage.as_ref().ok_or_else(|| show_lineage(store))?;
            let has_all = store.state.with_meta(|meta| {
                let applied = meta.entries().min(lineage.asked);
                applied <= lineage.end && meta.eras.agree_before(&lineage.eras, applied)
            });
            // Raft turns down an earlier term itself, and such a sender may rightly lack entries.
            if store.log.vote().is_some_and(|own| from < own.leader_id) {
                return self.check_not_excluded();
            }
            let is_backed = self.in_majority.lock().is_some_and(|at| at.elapsed() < MAJORITY_TIME);
            if !has_all && claim == Claim::Leader && !is_backed {
                self.set_exclusion(Some(Exclusion::HistoryDiffers));
                return self.check_not_excluded();
            } else if !has_all {
                return Err(Error::unavailable("the sender lacks committed entries"));
            }
            self.exclusion.lock().take_if(|exclusion| may_return(exclusion));
            *self.proven.lock() = Some((sender.process, from));
        }
        if claim == Claim::Leader {
            self.has_matched.store(true, Ordering::Relaxed);
            self.note_majority();
            if sender.is_current {
                self.set_current(store, true);
            }
        }
        Ok(())
    }
}

/// Members of release 0.1 show no lineage, and there may be some until the format is raised.
pub fn is_enforced(store: &MemberStore) -> bool {
    store.state.setup.borrow().config.format >= PROVEN_IDENTITY
}

fn show_lineage(store: &MemberStore) -> Error {
    let applied = value::encode(&store.state.with_meta(|meta| meta.entries())).ok();
    let refusal = Error::unavailable("the sender has not shown its history; upgrade it");
    refusal.coded(Some(SHOW_LINEAGE)).carrying(applied.map(Value::trusted))
}
