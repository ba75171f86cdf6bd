//! One story or more for each numbered rule in `docs/guarantees.md`.

mod feed;
mod holds;
mod moves;

use crate::scene::Scene;
use crate::stage::play;

/// Plays a story on replicasets of so many members, and then makes every check.
fn scene(members: usize, story: impl AsyncFnOnce(&mut Scene) + Send) {
    play("a rule's story", || async move {
        let mut scene = Scene::start(members).await;
        story(&mut scene).await;
        scene.finish().await;
    });
}
