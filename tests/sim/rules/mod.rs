//! One case or more for each numbered rule in `docs/moves.md` and `docs/feed-internals.md`.

mod feed;
mod moves;
mod refs;

use crate::runtime::run_case;
use crate::scenario::Scenario;

/// Plays a case on replicasets of so many members, and then makes every check.
fn scenario(members: usize, case: impl AsyncFnOnce(&mut Scenario) + Send) {
    run_case("a rule's case", || async move {
        let mut scenario = Scenario::start(members).await;
        case(&mut scenario).await;
        scenario.finish().await;
    });
}
