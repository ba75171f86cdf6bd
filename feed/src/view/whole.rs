//! Keeps readers from taking a version that lacks rows for a whole one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_protocol::config::ViewRecipe;
use bucketry_protocol::{ErrorKind, Result, SpaceId};
use bucketry_router::Router;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Views;
use super::progress::Progress;
use super::wait::failed;
use crate::source::Source;
use crate::stream::fetch::is_passing;
use crate::stream::keeper::Kept;

/// How long reads by key rely on one look at the catalog.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// How long such a read waits for the catalog, which it does not depend on.
const CATALOG_PATIENCE: Duration = Duration::from_secs(1);

/// By version, when a read by key last asked the catalog, and whether it was whole.
pub(super) type Checked = Arc<Mutex<BTreeMap<SpaceId, (Instant, bool)>>>;

impl Views {
    /// `Blocked` if the builder has left a base row out of this version, or has halted.
    pub(crate) async fn check_whole(&self, source: &Source) -> Result<()> {
        check(&self.router, source).await
    }

    /// A row that a function fails on could be under any key. One with a bad key is under none.
    pub(super) async fn check_function(&self, source: &Source) -> Result<()> {
        let version = source.space.id;
        if source.recipe.as_ref().is_none_or(|recipe| recipe.function.is_none()) {
            return Ok(());
        }
        let router = match self.checked.lock().get_mut(&version) {
            Some((at, true)) if at.elapsed() < TRUSTED_FOR => return Ok(()),
            Some((_, false)) => None,
            last => {
                // Other reads go on while this one asks.
                last.into_iter().for_each(|(at, _)| *at = Instant::now());
                Some(self.router.with_timeout(CATALOG_PATIENCE))
            }
        };
        let outcome = match check(router.as_ref().unwrap_or(&self.router), source).await {
            // Without the catalog no builder runs, so a version that was whole is only behind.
            Err(error) if router.is_some() && is_passing(&error) => Ok(()),
            outcome => outcome,
        };
        let (config, mut checked) = (self.router.inner().config(), self.checked.lock());
        checked.retain(|version, _| config.space(*version).is_some());
        checked.insert(version, (Instant::now(), outcome.is_ok()));
        outcome
    }
}

async fn check(router: &Router, source: &Source) -> Result<()> {
    let Some(ViewRecipe { base, .. }) = &source.recipe else { return Ok(()) };
    let kept = match Kept::load(router, &source.space.name).await {
        // It has been replaced, which the read itself finds out.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        kept => kept?,
    };
    match Progress::of(&kept)?.problem(base) {
        Some(problem) => Err(failed(source.name.as_str(), &problem)),
        None => Ok(()),
    }
}
