//! Works out where each bucket is from the records of all replicasets.
//!
//! The replicasets report at different moments, so a bucket that moves meanwhile can show two
//! owners or none. Generations never fall, which makes the newest record the one to believe.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::record::BucketState::*;
use crate::record::Record;
use crate::{BucketId, ReplicasetId};

/// One bucket's records, by replicaset.
pub type BucketRecords = BTreeMap<ReplicasetId, Record>;

/// A record, with the replicaset that reported it and the bucket that it is about.
pub type ReportedRecord = (ReplicasetId, BucketId, Record);

fn by_bucket<T: Clone + Default>(
    bucket_count: u32,
    reported: impl Iterator<Item = ReportedRecord>,
    add: impl Fn(&mut T, ReplicasetId, Record),
) -> Vec<T> {
    let mut all = vec![T::default(); bucket_count as usize + 1];
    for (replicaset, bucket, record) in reported {
        if let Some(known) = all.get_mut(bucket as usize) {
            add(known, replicaset, record);
        }
    }
    all
}

/// Every bucket's records, indexed by bucket. The catalog's come first.
pub fn all_records(
    bucket_count: u32,
    reported: impl Iterator<Item = ReportedRecord>,
) -> Vec<BucketRecords> {
    by_bucket(bucket_count, reported, |all: &mut BucketRecords, id, new| _ = all.insert(id, new))
}

/// For each bucket, the record of the latest step of its latest move, and who has that record.
pub fn latest_records(
    bucket_count: u32,
    reported: impl Iterator<Item = ReportedRecord>,
) -> Vec<Option<(ReplicasetId, Record)>> {
    let rank = |record: &Record| {
        let active = record.state == Active;
        (record.generation, active, active && record.peer != 0, record.is_unsettled())
    };
    by_bucket(bucket_count, reported, |latest: &mut Option<(_, Record)>, id, new| {
        if latest.is_none_or(|(_, latest)| rank(&latest) < rank(&new)) {
            *latest = Some((id, new));
        }
    })
}

/// The replicaset that owns a bucket, or else its [`pending_owner`].
pub fn owner(records: &BucketRecords) -> Option<ReplicasetId> {
    let owners = records.iter().filter(|(_, record)| record.is_owned());
    let newest = owners.max_by_key(|(id, r)| (r.epoch(), r.peer != 0, Reverse(**id)));
    newest.map(|(id, _)| *id).or_else(|| pending_owner(records))
}

/// The target of a hand-over that is committed and only waits to be activated.
pub fn pending_owner(records: &BucketRecords) -> Option<ReplicasetId> {
    records.iter().find_map(|(&target, received)| {
        let sent = records.get(&received.peer).filter(|_| received.state == Receiving)?;
        let same_move = (sent.generation, sent.peer) == (received.generation, target);
        let complete = sent.last_chunk == received.last_chunk;
        (matches!(sent.state, Sent | Garbage | Gone) && same_move && complete).then_some(target)
    })
}
