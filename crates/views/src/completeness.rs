//! Keeps readers from taking a version that lacks rows for a whole one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::ViewRecipe;
use bucketry_core::{Result, SpaceId};
use bucketry_feed::log_ends::{is_retryable, latest_config};
use bucketry_feed::saved::SavedFeed;
use bucketry_router::Router;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::mapper::is_on_table;
use crate::progress::Progress;
use crate::source::RowSource;
use crate::wait::failed;

/// How long reads by key rely on one look at the catalog.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// How long such a read waits for the catalog, which it does not depend on.
const CATALOG_PATIENCE: Duration = Duration::from_secs(1);

/// By version, when a read by key last asked the catalog, and whether it was whole.
#[derive(Clone, Debug, Default)]
pub(crate) struct CompletenessCache(Arc<Mutex<BTreeMap<SpaceId, (Instant, bool)>>>);

impl CompletenessCache {
    /// A row that a function fails on could be under any key. One with a bad key is under none.
    /// A version whose table was altered is read only while its rebuild is getting on.
    pub async fn check_for_get(&self, router: &Router, source: &RowSource) -> Result<()> {
        let (version, Some(recipe)) = (source.space.id, &source.recipe) else { return Ok(()) };
        if recipe.function.is_none() && !is_on_table(&router.inner().config(), recipe) {
            return Ok(());
        }
        let with_timeout = match self.0.lock().get_mut(&version) {
            Some((at, true)) if at.elapsed() < TRUSTED_FOR => return Ok(()),
            Some((_, false)) => None,
            last => {
                // Other reads go on while this one asks.
                last.into_iter().for_each(|(at, _)| *at = Instant::now());
                Some(router.with_timeout(CATALOG_PATIENCE))
            }
        };
        let outcome = match recipe.function {
            Some(_) => check_complete(with_timeout.as_ref().unwrap_or(router), source).await,
            None => check_rebuild(with_timeout.as_ref().unwrap_or(router), source).await,
        };
        let outcome = match outcome {
            // Without the catalog no builder runs, so a version that was whole is only behind.
            Err(error) if with_timeout.is_some() && is_retryable(&error) => Ok(()),
            outcome => outcome,
        };
        let (config, mut checked) = (router.inner().config(), self.0.lock());
        checked.retain(|version, _| config.space(*version).is_some());
        checked.insert(version, (Instant::now(), outcome.is_ok()));
        outcome
    }
}

/// Fails with `Blocked` if the builder has left a base row out of this version, or has halted.
pub async fn check_complete(router: &Router, source: &RowSource) -> Result<()> {
    let Some(ViewRecipe { base, .. }) = &source.recipe else { return Ok(()) };
    let problem = progress(router, &source.space.name).await?.problem(base);
    problem.map_or(Ok(()), |problem| Err(failed(source.name.as_str(), &problem)))
}

async fn check_rebuild(router: &Router, source: &RowSource) -> Result<()> {
    if progress(router, &source.space.name).await?.halt.is_none() {
        return Ok(());
    }
    let (config, name) = (latest_config(router).await?, source.name.as_str());
    let next = config.view_named(name)?.building.as_ref();
    let Some((next, space)) = next.and_then(|it| Some((it, config.space(it.space)?))) else {
        return Ok(());
    };
    let problem = progress(router, &space.name).await?.problem(&next.recipe.base);
    problem.map_or(Ok(()), |problem| Err(failed(name, &problem)))
}

async fn progress(router: &Router, version: &str) -> Result<Progress> {
    // A version that is not found has been replaced, which the read itself finds out.
    SavedFeed::find(router, version).await?.as_ref().map_or(Ok(Progress::default()), Progress::of)
}
