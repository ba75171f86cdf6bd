//! The move protocol's decisions, as plain functions: which record may follow which, and what one
//! side of a move concludes from the other's.
//!
//! Records are never deleted and generations never fall, so a late or repeated message can only
//! describe an attempt that is over.

use bucketry_core::ReplicasetId;
use bucketry_core::record::BucketState::*;
use bucketry_core::record::Record;

/// Rises with every change of state in a bucket's life on one replicaset.
pub(crate) fn progress(record: Record) -> (u64, u8) {
    let step = match record.state {
        Sending | Receiving => 0,
        Active | Sent => 1,
        Stale => 2,
        Garbage => 3,
        _ => 4,
    };
    (record.generation, step)
}

/// Every change of a record passes this first.
pub(crate) fn is_legal(old: Option<Record>, new: Record) -> bool {
    let Some(old) = old else { return matches!(new.state, Active | Receiving) };
    match (old.state, new.state) {
        // An unchanged record is a barrier, and a change within `Active` is a pin.
        _ if old == new => true,
        (Active, Active) => old.generation == new.generation,
        (Active, Sending) => old.generation + 1 == new.generation && !old.pinned,
        (Gone, Receiving) => old.generation < new.generation,
        (Sending, Sent | Active)
        | (Receiving, Active | Garbage)
        | (Sent, Garbage)
        | (Garbage, Gone) => old.generation == new.generation,
        // These follow after a replicaset came back from an old copy.
        (Active, Stale) | (Stale, Garbage) => old.generation == new.generation,
        (Stale | Sent | Gone, Active) => old.generation < new.generation,
        _ => false,
    }
}

pub(crate) fn sending(active: Record, to: ReplicasetId) -> Record {
    Record { placed: active.placed, ..Record::new(Sending, active.generation + 1, to) }
}

/// The generation stays, so that the target can tell that this attempt is over.
pub(crate) fn aborted(sending: Record) -> Record {
    Record { peer: 0, ..sending.becoming(Active) }
}

/// What becomes of a record that `theirs`, committed elsewhere, shows to be from an old copy.
pub(crate) fn superseded(own: Record, theirs: &Record) -> Option<Record> {
    match own.state {
        // Its source would still confirm the hand-over, though the bucket has moved on since.
        Receiving if theirs.generation > own.generation => Some(own.becoming(Garbage)),
        _ => own.is_superseded_by(theirs).then(|| own.becoming(Stale)),
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reception {
    /// Commit `receiving`.
    Start,
    /// The message is a repeat.
    Started,
    /// The rows of an earlier move must go first; commit this.
    Discard(Record),
    /// Those rows are being removed.
    Wait,
    Refuse,
}

/// What a target does when asked to receive `generation` from `source`.
pub(crate) fn reception(own: Option<Record>, generation: u64, source: ReplicasetId) -> Reception {
    let Some(own) = own else { return Reception::Start };
    match own.state {
        Receiving if (own.generation, own.peer) == (generation, source) => Reception::Started,
        _ if own.generation >= generation => Reception::Refuse,
        Gone => Reception::Start,
        Sent | Receiving => Reception::Discard(own.becoming(Garbage)),
        Garbage => Reception::Wait,
        _ => Reception::Refuse,
    }
}

/// What replicaset `me` makes of its record, given the committed record of `them`. `None` is wait.
pub(crate) fn conclusion(
    (me, own): (ReplicasetId, Record),
    (them, theirs): (ReplicasetId, Record),
) -> Option<Record> {
    if own.peer != them || theirs.generation < own.generation {
        return None;
    }
    let over = theirs.generation > own.generation || theirs.state == Active;
    let handed_over = matches!(theirs.state, Sent | Garbage | Gone) && theirs.peer == me;
    match own.state {
        Sent | Receiving if over => Some(own.becoming(Garbage)),
        Receiving if handed_over && own.last_chunk == theirs.last_chunk => {
            Some(Record { last_chunk: 0, ..own.becoming(Active) })
        }
        // The target was restored from a copy taken during the move, so rows are missing.
        Receiving if handed_over => Some(own.becoming(Garbage)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use bucketry_core::record::BucketState;

    use super::*;

    const STATES: [BucketState; 7] = [Active, Sending, Receiving, Sent, Garbage, Gone, Stale];
    const SOURCE: ReplicasetId = 1;
    const TARGET: ReplicasetId = 2;

    fn at(state: BucketState, generation: u64, peer: ReplicasetId) -> Record {
        Record::new(state, generation, peer)
    }

    fn pairs() -> impl Iterator<Item = (Record, Record)> {
        let records = || STATES.into_iter().flat_map(|state| (4..=6).map(move |g| at(state, g, 1)));
        records().flat_map(move |old| records().map(move |new| (old, new)))
    }

    #[test]
    fn only_the_listed_changes_of_state_are_legal() {
        let legal = pairs()
            .filter(|(old, new)| old.generation == 5 && old != new && is_legal(Some(*old), *new));
        let legal: Vec<_> = legal
            .map(|(old, new)| format!("{} {}({})", old.state, new.state, new.generation))
            .collect();
        let expected = "active sending(6), active stale(5), sending active(5), sending sent(5), \
            receiving active(5), receiving garbage(5), sent active(6), sent garbage(5), garbage gone(5), \
            gone active(6), gone receiving(6), stale active(6), stale garbage(5)";
        assert_eq!(legal.join(", "), expected);
    }

    #[test]
    fn a_record_never_goes_back() {
        for (old, new) in pairs().filter(|(old, new)| old != new && is_legal(Some(*old), *new)) {
            assert!(progress(old) < progress(new), "{old:?} to {new:?}");
        }
    }

    #[test]
    fn a_pinned_bucket_cannot_start_to_move() {
        let pinned = Record { pinned: true, ..at(Active, 5, 0) };
        assert!(!is_legal(Some(pinned), sending(pinned, TARGET)));
    }

    #[test]
    fn receiving_starts_only_from_nothing_or_an_older_gone() {
        assert_eq!(reception(None, 5, SOURCE), Reception::Start);
        for (own, _) in pairs() {
            let starts = reception(Some(own), 5, SOURCE) == Reception::Start;
            assert_eq!(starts, own.state == Gone && own.generation < 5, "{own:?}");
        }
    }

    #[test]
    fn an_older_copy_is_discarded_under_its_own_generation_and_peer() {
        for state in [Sent, Receiving] {
            let verdict = reception(Some(at(state, 3, 9)), 5, SOURCE);
            assert_eq!(verdict, Reception::Discard(at(Garbage, 3, 9)));
        }
    }

    #[test]
    fn a_target_activates_only_on_a_hand_over_to_it_and_discards_only_when_the_move_is_over() {
        for peer in [TARGET, 3] {
            for (theirs, _) in pairs() {
                let expected = match (theirs.state, theirs.generation) {
                    (_, 6) | (Active, 5) => Some(Garbage),
                    (Sent | Garbage | Gone, 5) if peer == TARGET => Some(Active),
                    _ => None,
                };
                let theirs = Record { peer, ..theirs };
                let verdict = conclusion((TARGET, at(Receiving, 5, SOURCE)), (SOURCE, theirs));
                assert_eq!(verdict.map(|record| record.state), expected, "{theirs:?}");
            }
        }
    }

    #[test]
    fn a_target_that_lacks_a_chunk_never_activates() {
        let sent = Record { last_chunk: 7, ..at(Sent, 5, TARGET) };
        let own = Record { last_chunk: 6, ..at(Receiving, 5, SOURCE) };
        assert_eq!(conclusion((TARGET, own), (SOURCE, sent)), Some(own.becoming(Garbage)));
    }

    #[test]
    fn a_source_keeps_its_rows_until_the_target_has_been_active() {
        for (theirs, _) in pairs() {
            let confirmed =
                theirs.generation == 6 || (theirs.state, theirs.generation) == (Active, 5);
            let verdict = conclusion((SOURCE, at(Sent, 5, TARGET)), (TARGET, theirs));
            assert_eq!(verdict, confirmed.then_some(at(Garbage, 5, TARGET)), "{theirs:?}");
        }
    }

    #[test]
    fn an_old_copy_neither_serves_nor_activates_a_bucket_that_has_moved_on() {
        let verdict = |own, theirs| superseded(own, &theirs).map(|record| record.state);
        assert_eq!(verdict(at(Active, 5, SOURCE), at(Active, 6, TARGET)), Some(Stale));
        assert_eq!(verdict(at(Receiving, 5, SOURCE), at(Active, 6, TARGET)), Some(Garbage));
        assert_eq!(verdict(at(Active, 5, SOURCE), at(Gone, 5, TARGET)), None);
        assert_eq!(verdict(at(Receiving, 5, SOURCE), at(Sent, 5, TARGET)), None);
    }

    #[test]
    fn a_third_replicaset_settles_nothing() {
        assert_eq!(conclusion((SOURCE, at(Sent, 5, TARGET)), (3, at(Active, 5, 0))), None);
    }
}
