//! The embedded engine: the common suite, and the promises that are its own.

mod damage;
mod full_disk;
mod recovery;
mod replicas;
mod retention;
mod site;

use site::Site;

async fn lab() -> Option<Site> {
    Some(Site::new())
}

crate::run_on!(lab);

/// The same again, with every change to a disk space flushed at once and tiny segments.
mod flushing {
    use super::Site;

    async fn lab() -> Option<Site> {
        Some(
            Site::new()
                .with(|options| (options.checkpoint_bytes, options.segment_bytes) = (64, 4096)),
        )
    }

    crate::run_on!(lab);
}
