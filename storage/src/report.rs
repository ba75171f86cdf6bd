//! What a member tells routers and operators about itself.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Role, User};
use bucketry_core::alert::{Alert, ROWS_UNCOUNTED};
use bucketry_core::config::{CATALOG_FORMAT, Config, PROVEN_IDENTITY, Setup};
use bucketry_core::replica::Comparison;
use bucketry_core::{BucketId, CATALOG_BUCKET, Result};
use bucketry_engine::Hold;
use bucketry_rpc::messages::{GetSetup, HoldReport, LeaderReport, MemberId, Report, Sizes};

use crate::logs::LONGEST_WAIT;
use crate::member::Member;
use crate::term::Term;

impl Member {
    pub(crate) async fn await_setup(
        &self,
        get: GetSetup,
        role: Role,
    ) -> Result<Option<Arc<Setup>>> {
        self.ready_setup()?;
        let mut setups = self.engine.setup().clone();
        let newer = setups.wait_for(|setup| setup.config.version > get.known);
        let wait = Duration::from_millis(get.wait_ms).min(LONGEST_WAIT);
        let setup = tokio::time::timeout(wait, newer).await.ok().and_then(Result::ok);
        Ok(setup.map(|setup| {
            Arc::new(Setup { config: redacted(&setup.config, role), ..Setup::clone(&setup) })
        }))
    }

    pub(crate) async fn report(&self, sizes: Sizes) -> Result<Report> {
        let mut alerts = self.engine.alerts();
        alerts.extend(self.state.alerts.lock().values().flatten().cloned());
        alerts.extend(self.triggers.alert());
        let mut lead = None;
        if let Ok(term) = self.serving_term() {
            alerts.extend(term.moves.janitor.alerts(&self.name));
            lead = term.report(sizes, &mut alerts).await.ok();
        }
        let MemberId { cluster, replicaset, version, format } = self.identify();
        Ok(Report {
            replicaset,
            cluster,
            version,
            format,
            engine: self.default_kind().to_string(),
            triggers: self.triggers.names(),
            functions: self.functions.clone(),
            alerts,
            counters: self.counters.by_name(),
            leader: lead,
            follows: self.term().err().and_then(|refusal| refusal.redirect().map(str::to_owned)),
            replica: self.engine.replica(),
        })
    }

    pub(crate) fn identify(&self) -> MemberId {
        MemberId {
            cluster: self.engine.identity().map(|enrolment| enrolment.cluster.clone()),
            replicaset: self.name.clone(),
            version: self.setup().config.version,
            format: CATALOG_FORMAT,
        }
    }
}

/// Password hashes are for admins only.
pub(crate) fn redacted(config: &Arc<Config>, role: Role) -> Arc<Config> {
    if role >= Role::Admin {
        return config.clone();
    }
    let users = config.users.iter().map(|user| User { hash: Default::default(), ..user.clone() });
    Arc::new(Config { users: users.collect(), ..Config::clone(config) })
}

/// Warns once a feed or a view has used up half of the log that can be kept for it.
fn history_at_risk(hold: &Hold) -> Option<Alert> {
    if hold.lost || hold.unread_bytes <= hold.limit_bytes / 2 {
        return None;
    }
    let view = hold.reader.strip_prefix("_view.").and_then(|rest| rest.rsplit_once('.'));
    let (reader, remedy) = match view {
        Some((view, _)) => (format!("view {view:?}"), "see `bucketry view status`"),
        None => (format!("feed {:?}", hold.reader), "run its reader, drop it"),
    };
    let percent = hold.unread_bytes.saturating_mul(100) / hold.limit_bytes.max(1);
    Some(Alert::new(
        "feed_history_at_risk",
        format!(
            "{reader} is behind by {percent}% of the log's limit, past which its history is lost"
        ),
        format!("{remedy}, or raise the limit"),
    ))
}

impl Term {
    pub(crate) async fn compare_replicas(
        &self,
        buckets: &[BucketId],
    ) -> Result<Vec<(String, Comparison)>> {
        self.member.setup().config.require_format(PROVEN_IDENTITY, "comparing replicas")?;
        self.leader.compare_replicas(buckets).await
    }

    async fn report(&self, sizes: Sizes, alerts: &mut Vec<Alert>) -> Result<LeaderReport> {
        let sizes = match sizes {
            Sizes::Omit => Ok(Default::default()),
            _ => self.leader.sizes(sizes == Sizes::Exact).await,
        };
        let sizes = match sizes {
            Err(error) if !error.is_transient() => {
                let cause = format!("its rows cannot be counted: {error}");
                alerts.push(Alert::new(ROWS_UNCOUNTED, cause, "mend the cause that it names"));
                Default::default()
            }
            sizes => sizes?,
        };
        let count = self.member.setup().config.bucket_count;
        let sizes = sizes.into_iter().filter(|(id, _)| *id != CATALOG_BUCKET && *id <= count);
        let holds = self.leader.holds().await?;
        alerts.extend(holds.iter().filter_map(history_at_risk));
        let holds = holds.into_iter().map(|hold| HoldReport {
            feed: hold.reader,
            position: hold.position,
            unread_bytes: hold.unread_bytes,
            lost: hold.lost,
        });
        Ok(LeaderReport {
            term: self.leader.term(),
            voters: self.leader.voters(),
            moves: self.moves.board.moves(),
            failed_moves: self.moves.board.failed_moves(),
            records: self.member.engine.records(),
            sizes: sizes.map(|(bucket, size)| (bucket, size.rows, size.bytes)).collect(),
            holds: holds.collect(),
            renamed: self.leader.renamed_spaces(),
        })
    }
}
