use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Databases with one sequence each, and every number that any of them has given out.
struct Model {
    step: i64,
    databases: Vec<Sequence>,
    /// These first ones serve; another is on its way in.
    serving: usize,
    given: BTreeSet<i64>,
}

impl Model {
    /// As from a dump of the first database's schema, if there is one.
    fn add(&mut self) {
        self.databases.push(Sequence {
            name: "ids".into(),
            is_relevant: true,
            increment: self.databases.first().map_or(self.step, |first| first.increment),
            min: i64::MIN,
            max: i64::MAX,
            last: self.step.signum(),
            ..Sequence::default()
        });
    }

    fn draw(&mut self, at: usize) {
        let sequence = &mut self.databases[at];
        sequence.last += if sequence.is_called { sequence.increment } else { 0 };
        sequence.is_called = true;
        assert!(self.given.insert(sequence.last), "{} repeats", sequence.last);
    }

    fn apply(&mut self, at: usize, StrideChange { stride, past, .. }: &StrideChange) {
        let (sequence, way) = (&mut self.databases[at], self.step.signum());
        let own = sequence.last - if sequence.is_called { 0 } else { way };
        let mut beyond = ((own * way).max(past * way) + 1..).map(|number| number * way);
        let next = beyond.find(|number| (number - stride.residue) % stride.increment == 0).unwrap();
        (sequence.last, sequence.is_called, sequence.increment) = (next, false, stride.increment);
        let is_whole = stride.is_settled && stride.increment == stride.step;
        sequence.stride = (!is_whole).then_some(*stride);
    }

    /// Makes the changes that `outcome` spares, with numbers drawn between them. True if none is due.
    fn stage(&mut self, earlier: &[Sequence], mut outcome: u64) -> bool {
        let databases = self.databases.iter().map(|it| ("rs", std::slice::from_ref(it)));
        let Some(stage) = plan(&Vec::from_iter(databases), earlier).pop() else { return true };
        let Stage { mut changes, settles } = stage.unwrap();
        for _ in 0..=u8::from(settles) {
            let mut is_whole = true;
            for (at, change) in &mut changes {
                (0..outcome % 7).for_each(|_| self.draw(outcome as usize / 7 % self.serving));
                outcome = outcome.rotate_right(5);
                let is_lost = outcome.is_multiple_of(4);
                is_whole &= !is_lost;
                if !is_lost {
                    self.apply(*at, change);
                }
                change.stride.is_settled = true;
            }
            if !is_whole {
                break;
            }
        }
        false
    }

    fn finish(&mut self, earlier: &[Sequence]) {
        assert!((0..6).any(|_| self.stage(earlier, u64::MAX)), "it does not settle");
        self.serving = self.databases.len();
        let increment = self.step * self.serving as i64;
        assert!(self.databases.iter().all(|it| it.increment == increment), "numbers are wasted");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_number_repeats_whichever_changes_are_lost_as_databases_come_and_go(
        step in prop::sample::select(vec![1, -1, 2, 50, -7]),
        events in prop::collection::vec((0..10, any::<u64>()), 0..120),
    ) {
        let mut model = Model { step, databases: Vec::new(), serving: 1, given: BTreeSet::new() };
        model.add();
        for (event, outcome) in events {
            let chosen = outcome as usize % model.serving;
            match event {
                0 | 1 if model.databases.len() < 7 => model.add(),
                2 if model.serving > 1 => {
                    model.finish(&[model.databases[chosen].clone()]);
                    let last = [model.databases[chosen].clone()];
                    // It has no buckets left, so it draws no more.
                    model.databases.swap(chosen, model.serving - 1);
                    model.serving -= 1;
                    assert!((0..6).any(|_| model.stage(&last, u64::MAX)));
                    model.databases.pop();
                }
                3 => model.finish(&[]),
                4..7 => drop(model.stage(&[], outcome)),
                _ => (0..outcome % 40).for_each(|_| model.draw(chosen)),
            }
        }
        model.finish(&[]);
        (0..model.serving * 50).for_each(|turn| model.draw(turn % model.serving));
    }
}
