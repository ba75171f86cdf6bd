//! Waiting until a view reflects every earlier write.
//!
//! A builder saves its cursor soon after each change to its base, but seldom while the logs hold
//! only other transactions. So a waiter reads on from the saved cursor itself: if it gets to the
//! logs' ends without meeting a change, the view has them all.

use std::time::Duration;

use bucketry_core::config::{ViewDef, ViewVersion};
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_feed::log_ends::{end_positions, latest_config};
use bucketry_feed::saved::SavedFeed;
use bucketry_feed::{Cursor, Feed, Positions};
use bucketry_router::Router;
use bucketry_tasks::{Backoff, deadline_in};
use futures::StreamExt;
use tokio::time::Instant;

use crate::progress::BuildProgress;

/// While a version is built, a waiter checks this often that the logs go on.
const LOG_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Waits until the version that readers get, or else the first build, reflects every earlier write.
pub async fn wait_for_serving(router: &Router, name: &str) -> Result<()> {
    wait(router, name, |view| view.versions().next()).await
}

/// Waits for the version that `pick` names, which must also come to serve, or for its rebuild.
pub(crate) async fn wait(
    router: &Router,
    name: &str,
    mut pick: fn(&ViewDef) -> Option<&ViewVersion>,
) -> Result<()> {
    latest_config(router).await?.view_named(name)?;
    let ends = end_positions(router).await?;
    let mut backoff = Backoff::from_millis(2, 50);
    let (mut probed, mut reflects) = (None, false);
    let mut log_check = deadline_in(LOG_CHECK_INTERVAL);
    loop {
        let config = latest_config(router).await?;
        let view = config.view_named(name)?;
        let found = pick(view).and_then(|it| Some((it, config.space(it.space)?)));
        let (version, space) = found.ok_or_else(|| failed(name, "it has no version to read"))?;
        let saved = SavedFeed::find(router, &space.name).await?;
        let progress = saved.as_ref().map(BuildProgress::of).transpose()?.unwrap_or_default();
        let is_rebuild =
            |it: &ViewVersion| it.space != version.space && it.recipe == version.recipe;
        if progress.halt.is_some() && view.building.as_ref().is_some_and(is_rebuild) {
            pick = |view| view.versions().next_back();
            continue;
        }
        let cursor = saved.as_ref().map(SavedFeed::cursor).transpose()?.flatten();
        if cursor != probed {
            reflects = match &cursor {
                Some(cursor) => has_no_change_before(router, cursor, &ends).await?,
                None => false,
            };
            probed = cursor;
        }
        let problem = match &progress.halt {
            Some(halt) => Some(halt.clone()),
            // A rescan is no failure: the builder starts a new version for it.
            None if !reflects || progress.needs_rescan() => None,
            None if progress.is_complete() && view.serving.as_ref() == Some(version) => {
                return Ok(());
            }
            None => progress.problem(&version.recipe.base),
        };
        // If the config has changed, the version may have been replaced, and its problem with it.
        if let Some(problem) = problem
            && latest_config(router).await?.version == config.version
        {
            return Err(failed(name, &problem));
        }
        if view.serving.as_ref() != Some(version) && Instant::now() >= log_check {
            check_logs_advance(router, &version.recipe.base).await?;
            log_check = deadline_in(LOG_CHECK_INTERVAL);
        }
        backoff.pause().await;
    }
}

pub(crate) fn failed(name: &str, problem: &str) -> Error {
    Error::blocked(format!("view {name:?} is not up to date: {problem}"))
}

/// Fails after the router's timeout if a log stands still, which a builder would wait out for ever.
async fn check_logs_advance(router: &Router, base: &str) -> Result<()> {
    let now = Feed::builder(router).spaces([base]).start().await?.cursor();
    let ends = end_positions(router).await?;
    let mut feed = Feed::builder(router).resume(now).until(ends).start().await?;
    while let Some(event) = feed.next().await {
        if let Err(error) = event {
            return if error.kind() == ErrorKind::Gap { Ok(()) } else { Err(error) };
        }
    }
    Ok(())
}

async fn has_no_change_before(router: &Router, cursor: &Cursor, ends: &Positions) -> Result<bool> {
    if cursor.is_scanning() {
        return Ok(false);
    }
    let feed = Feed::builder(router).resume(cursor.clone()).until(ends.clone());
    match feed.start().await?.next().await {
        Some(Err(error)) if error.kind() != ErrorKind::Gap => Err(error),
        event => Ok(event.is_none()),
    }
}
