//! The embedded engine: the common suite, and the promises that are its own.

mod damage;
mod disk_space;
mod divergence;
mod engines;
mod full_disk;
mod recovery;
mod replicas;
mod retention;

use bucketry_conformance::fixture::{Fixture, padded_row};
use engines::EmbeddedEngines;

bucketry_conformance::run_on!(EmbeddedEngines::new());

/// The same again, with every change to a disk space flushed at once and tiny segments.
mod flushing {
    bucketry_conformance::run_on!(
        super::EmbeddedEngines::new()
            .with(|options| (options.checkpoint_bytes, options.segment_bytes) = (64, 4096))
    );
}

#[tokio::test]
async fn a_chunk_of_deletes_is_bounded_by_the_rows_that_it_removes() {
    let hosts = EmbeddedEngines::new();
    let (source, target) = (Fixture::source(&hosts).await, Fixture::start(&hosts, 2).await);
    target.start_receiving(1).await;
    let rows = [1, 2, 3].map(|id| (id, Some(padded_row(id, 0, 200_000))));
    source.write(1, "first", &rows).await;
    let mut outgoing = source.start_sending(1).await;
    target.receive(1, outgoing.as_mut(), 1 << 20).await;
    source.write(1, "first", &[(1, None), (2, None), (3, None)]).await;
    assert_eq!(target.receive(1, outgoing.as_mut(), 300_000).await, 3);
    assert!(target.rows(1, "first").await.is_empty());
}
