//! Where each term of leadership began, by which a reader can tell that the log has been rolled back.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

const KEPT: usize = 4096;

/// The first entry of each era, and its random name. Raft's own entry that opens a term is named 0.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Eras(VecDeque<(u64, u64)>);

impl Eras {
    pub fn begin(&mut self, entry: u64, name: u64) {
        if self.0.len() >= KEPT {
            self.0.pop_front();
        }
        self.0.push_back((entry, name));
    }

    /// Whether the entries before `entry` are those that a reader saw in `era`.
    pub fn vouch_for(&self, era: u64, entry: u64) -> bool {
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
    fn an_era_vouches_for_entries_up_to_its_end() {
        let mut eras = Eras::default();
        [(3, 71), (10, 0), (11, 72)].into_iter().for_each(|(entry, name)| eras.begin(entry, name));
        let asked = [(71, 10), (71, 11), (72, 5), (72, 99), (70, 3), (73, 12)];
        let vouched = asked.map(|(era, entry)| eras.vouch_for(era, entry));
        assert_eq!(vouched, [true, false, true, true, true, false]);
    }
}
