//! Builds one version of a view and keeps it up.
//!
//! The builder scans the base, and then replays every change since before the scan. Each change
//! deletes what its before image made and puts what its after image makes. So it can start again
//! from any saved cursor, however much was written beyond that: each row that the base ever had is
//! either still there, or comes again as a before image. Every start takes a higher fence, which
//! shuts out the writes that an earlier one left in flight.

use std::sync::Arc;

use bucketry_core::alert::Alert;
use bucketry_core::config::{ViewDef, ViewVersion};
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_router::Router;
use bucketry_rpc::messages::Fence;
use bucketry_tasks::Backoff;
use tokio::time::{Duration, Instant};

use super::mapper::Mapper;
use super::pipeline::Pipeline;
use super::progress::{Progress, encode_note};
use super::supervisor::Alerts;
use crate::stream::fetch::{is_passing, latest_config};
use crate::stream::keeper::{Keeper, Kept};
use crate::{Feed, ViewFunction};

const RETRY: Backoff = Backoff::from_millis(20, 2000);
/// A builder that ran for this long did not fail for the same reason as the one before.
const STEADY: Duration = Duration::from_secs(60);
/// One failure can be an election or the view's own end; this many in a row raise an alert.
const QUIET_FAILURES: u32 = 4;

const KEEPS_TRYING: &str = "the builder keeps trying; mend the cause, and it goes on by itself";

pub(super) struct Job {
    pub router: Router,
    pub fence: Fence,
    pub functions: Arc<[ViewFunction]>,
    pub alerts: Alerts,
    pub view: String,
    pub version: ViewVersion,
}

impl Job {
    pub async fn run(self) {
        let (mut backoff, mut failures) = (RETRY, 0);
        loop {
            let began = Instant::now();
            let Err(error) = self.attempt(failures == QUIET_FAILURES).await else { return };
            tracing::debug!(view = self.view, %error, "the view's builder starts again");
            if began.elapsed() >= STEADY {
                (backoff, failures) = (RETRY, 0);
            }
            failures = QUIET_FAILURES.min(failures + 1);
            if failures == QUIET_FAILURES {
                self.alert("view_stalled", Some(&error.to_string()), KEEPS_TRYING);
            }
            backoff.pause().await;
        }
    }

    /// Returns `Ok` when this version needs no more work.
    async fn attempt(&self, keeps_failing: bool) -> Result<()> {
        let config = latest_config(&self.router).await?;
        let Some(space) = config.space(self.version.space) else { return Ok(()) };
        let last = Kept::load(&self.router, &space.name).await?.fence();
        let is_own = (last.0, last.1) == (self.fence.0, self.fence.1);
        let fence = Fence(self.fence.0, self.fence.1, if is_own { last.2 + 1 } else { 0 });
        let (keeper, kept) = Keeper::claim(&self.router, &space.name, fence).await?;
        let mut progress = Progress::of(&kept)?;
        let halt = async |code, error: Error, remedy| {
            let cause = error.to_string();
            self.alert(code, Some(&cause), remedy);
            let mut progress = Progress::of(&Kept::load(&self.router, &space.name).await?)?;
            progress.halt = Some(format!("{cause}; {remedy}"));
            keeper.send(&keeper.prepare(None, [(0, encode_note(&progress)?)])).await
        };
        let mapper = match Mapper::new(&config, &self.version, &self.functions) {
            Ok(mapper) => mapper,
            Err(error) => {
                let remedy = "give it to every member's `Storage::builder`, or drop the view";
                return halt("view_function_missing", error, remedy).await;
            }
        };
        progress.halt = None;
        let feed = Feed::builder(&self.router).spaces([&self.version.recipe.base]);
        let feed = feed.overlapping_snapshot().resume(kept.cursor()?).start().await?;
        let pipeline = Pipeline { job: self, keeper: &keeper, fence, mapper };
        let Err(error) = pipeline.run(feed, progress).await;
        if error.kind() != ErrorKind::Gap {
            // So that nobody waits for ever; the next start takes it back.
            if keeps_failing && !is_passing(&error) {
                halt("view_stalled", error.clone(), KEEPS_TRYING).await?;
            }
            return Err(error);
        }
        tracing::warn!(view = self.view, %error, "the view has to be built again");
        self.rebuild().await?;
        let cause =
            Error::blocked("its base was altered, or history that this version needs is gone");
        halt("view_stalled", cause, "wait for the new version, which is being built").await
    }

    /// Starts a version with the same recipe, unless there is a later one already.
    async fn rebuild(&self) -> Result<()> {
        let config = latest_config(&self.router).await?;
        let newest =
            config.view_named(&self.view).ok().and_then(|view| view.versions().next_back());
        match newest == Some(&self.version) {
            true => super::create(&self.router, &self.view, &self.version.recipe, true).await,
            false => Ok(()),
        }
    }

    pub fn is_building(&self) -> bool {
        let is_this = |view: &ViewDef| view.building.as_ref() == Some(&self.version);
        self.router.inner().config().views.iter().any(is_this)
    }

    /// Raises this version's one alert, or without a cause clears it.
    pub fn alert(&self, code: &str, cause: Option<&str>, remedy: &str) {
        let alert =
            cause.map(|cause| Alert::new(code, format!("view {:?}: {cause}", self.view), remedy));
        self.alerts.send_if_modified(|alerts| {
            let earlier = alerts.remove(&self.version.space);
            alerts.extend(alert.clone().map(|alert| (self.version.space, alert)));
            earlier != alert
        });
    }
}
