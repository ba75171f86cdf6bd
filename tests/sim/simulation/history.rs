//! What callers did to each register, and whether one copy of it could have answered so.

use std::collections::{BTreeMap, BTreeSet};

use todc_utils::linearizability::WGLChecker;
use todc_utils::linearizability::history::{Action, History as Actions};
use todc_utils::specifications::Specification;

pub type Key = (&'static str, u64);
/// `None` is no row. No value is written twice.
pub type Content = Option<u64>;

/// A get, a put, a delete or a swap. One that failed with no effect is left out.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub began: u64,
    /// `None` if the outcome is unknown.
    pub ended: Option<u64>,
    pub saw: Option<Content>,
    pub wrote: Option<Content>,
}

struct Register;

impl Specification for Register {
    type State = Content;
    type Operation = Call;

    fn init() -> Content {
        None
    }

    fn apply(call: &Call, held: &Content) -> (bool, Content) {
        (call.saw.is_none_or(|saw| saw == *held), call.wrote.unwrap_or(*held))
    }
}

#[derive(Default)]
pub struct History(BTreeMap<Key, Vec<Call>>);

impl History {
    pub fn push(&mut self, key: Key, call: Call) {
        self.0.entry(key).or_default().push(call);
    }

    /// The values of the acknowledged writes that began after this tick.
    pub fn written_since(&self, tick: u64) -> impl Iterator<Item = u64> {
        let calls = self.0.values().flatten();
        calls.filter(move |call| call.began > tick && call.ended.is_some()).flat_map(|c| c.wrote?)
    }

    /// The values that may have been written.
    pub fn attempted(&self) -> BTreeSet<u64> {
        self.0.values().flatten().filter_map(|call| call.wrote?).collect()
    }

    pub fn check(&self) {
        for (key, calls) in &self.0 {
            assert!(is_linearizable(calls), "the history of {key:?} is not linearizable");
        }
    }
}

/// A call of unknown outcome stays open for ever. If nobody saw its value it may as well not have
/// run, and leaving it out keeps the search short.
fn is_linearizable(calls: &[Call]) -> bool {
    let seen: BTreeSet<_> = calls.iter().filter_map(|call| call.saw).collect();
    let matters =
        |call: &&Call| call.ended.is_some() || call.wrote.is_some_and(|w| seen.contains(&w));
    let mut actions = Vec::new();
    for (caller, call) in calls.iter().filter(matters).enumerate() {
        actions.push((call.began, (caller, Action::Call(*call))));
        actions.push((call.ended.unwrap_or(u64::MAX), (caller, Action::Response(*call))));
    }
    actions.sort_by_key(|(tick, _)| *tick);
    let actions: Vec<_> = actions.into_iter().map(|(_, action)| action).collect();
    actions.is_empty() || WGLChecker::<Register>::is_linearizable(Actions::from_actions(actions))
}

#[test]
fn the_checker_refuses_a_lost_write_and_a_flickering_one() {
    let put = |began, ended, value| Call { began, ended, saw: None, wrote: Some(Some(value)) };
    let get = |at, saw| Call { began: at, ended: Some(at + 1), saw: Some(saw), wrote: None };
    assert!(!is_linearizable(&[put(0, Some(1), 7), get(2, None)]));
    assert!(is_linearizable(&[put(0, None, 7), get(2, None), get(4, Some(7))]));
    assert!(!is_linearizable(&[put(0, None, 7), get(2, Some(7)), get(4, None)]));
    assert!(!is_linearizable(&[get(2, Some(7))]));
}
