//! Where each term of leadership began, by which readers and peers tell that a log was rolled back.

use std::collections::VecDeque;

use openraft::EntryPayload;
use serde::{Deserialize, Serialize};

use crate::log::entry::LogEntry;

const KEPT: usize = 4096;

/// The first entry of each era, and its random name. Raft's own entry that opens a term is named 0.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Eras(VecDeque<(u64, u64)>);

impl Eras {
    fn begin(&mut self, entry: u64, name: u64) {
        if self.0.len() >= KEPT {
            self.0.pop_front();
        }
        self.0.push_back((entry, name));
    }

    /// Notes the entry if it begins an era.
    pub fn note(&mut self, entry: &LogEntry) {
        let name = match &entry.payload {
            EntryPayload::Blank => Some(0),
            EntryPayload::Normal(batch) => batch.era(),
            EntryPayload::Membership(_) => None,
        };
        name.into_iter().for_each(|name| self.begin(entry.log_id.index, name));
    }

    /// Whether two logs have the same eras before `end`, as far back as both remember.
    pub fn agree_before(&self, other: &Self, end: u64) -> bool {
        let remembered = |eras: &Self| if eras.0.len() < KEPT { 0 } else { eras.0[0].0 };
        let span = remembered(self).max(remembered(other))..end;
        let is_within = |(entry, _): &&(u64, u64)| span.contains(entry);
        self.0.iter().filter(is_within).eq(other.0.iter().filter(is_within))
    }

    /// Whether the entries before `entry` are those that a reader saw in `era`.
    pub fn covers(&self, era: u64, entry: u64) -> bool {
        match self.0.iter().rposition(|(_, name)| *name == era) {
            Some(at) => self.0.get(at + 1).is_none_or(|(next, _)| entry <= *next),
            // It may be too old to be remembered.
            None => self.0.front().is_none_or(|(first, _)| entry <= *first),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_era_covers_entries_up_to_its_end() {
        let mut eras = Eras::default();
        [(3, 71), (10, 0), (11, 72)].into_iter().for_each(|(entry, name)| eras.begin(entry, name));
        let asked = [(71, 10), (71, 11), (72, 5), (72, 99), (70, 3), (73, 12)];
        let covered = asked.map(|(era, entry)| eras.covers(era, entry));
        assert_eq!(covered, [true, false, true, true, true, false]);
    }

    #[test]
    fn two_logs_agree_until_an_era_that_only_one_of_them_has() {
        let eras = |list: &[(u64, u64)]| Eras(list.iter().copied().collect());
        let kept = eras(&[(1, 0), (2, 71), (50, 0), (51, 72)]);
        let rolled_back = eras(&[(1, 0), (2, 71), (10, 0), (11, 73)]);
        let same_term_again = eras(&[(1, 0), (2, 71), (50, 0), (51, 74)]);
        assert!(kept.agree_before(&rolled_back, 10) && !kept.agree_before(&rolled_back, 11));
        assert!(
            kept.agree_before(&same_term_again, 51) && !kept.agree_before(&same_term_again, 52)
        );

        let long = |from: u64| Eras((from..from + KEPT as u64).map(|at| (at, at)).collect());
        assert!(long(5).agree_before(&long(100), KEPT as u64 + 5));
    }
}
