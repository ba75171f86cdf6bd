//! What a member tells routers and operators about itself.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::alert::{Alert, ROWS_UNCOUNTED};
use bucketry_core::config::{Config, PROVEN_IDENTITY, Setup};
use bucketry_core::replica::Comparison;
use bucketry_core::{BucketId, CATALOG_BUCKET, Result};
use bucketry_engine::{Hold, Leader};
use bucketry_rpc::messages::{GetSetup, HoldReport, LeaderReport, MemberId, Report, Sizes};

use crate::cluster::redacted;
use crate::logs::LONGEST_WAIT;
use crate::member::LocalMember;
use crate::parts::{MemberParts, TermParts};

pub(crate) async fn await_setup(
    member: &LocalMember,
    get: GetSetup,
    role: Role,
) -> Result<Option<Arc<Setup>>> {
    member.ready_setup()?;
    let mut setups = member.engine.setup().clone();
    let newer = setups.wait_for(|setup| setup.config.version > get.known);
    let wait = Duration::from_millis(get.wait_ms).min(LONGEST_WAIT);
    let setup = tokio::time::timeout(wait, newer).await.ok().and_then(Result::ok);
    Ok(setup.map(|setup| {
        Arc::new(Setup { config: redacted(&setup.config, role), ..Setup::clone(&setup) })
    }))
}

pub(crate) async fn compare_replicas(
    member: &LocalMember,
    leader: &dyn Leader,
    buckets: &[BucketId],
) -> Result<Vec<(String, Comparison)>> {
    member.setup().config.require_format(PROVEN_IDENTITY, "comparing replicas")?;
    leader.compare_replicas(buckets).await
}

pub(crate) async fn report(
    parts: &MemberParts,
    term: Result<Arc<TermParts>>,
    sizes: Sizes,
    failing_message: Option<Alert>,
) -> Result<Report> {
    let member = &parts.member;
    let mut alerts = member.engine.alerts();
    alerts.extend(parts.alerts.all());
    alerts.extend(parts.triggers.alert().into_iter().chain(failing_message));
    if parts.ownership.catalog.borrow().is_some() {
        alerts.extend(failed_indexes(&member.setup().config));
    }
    let mut lead = None;
    if let Ok(term) = member.ready_setup().and(term) {
        alerts.extend(term.recovery.alerts());
        lead = lead_report(member, &term, sizes, &mut alerts).await.ok();
    }
    let MemberId { cluster, replicaset, version, format } = member.identify();
    let refusal = parts.serving.records().err();
    let setup = member.setup();
    if setup.is_initialized() {
        parts.counters.load.begin(setup.config.bucket_count);
    }
    // Reading the rates also updates their averages, so it is done even if the report omits them.
    let (load, is_full) = (parts.counters.load.rates(), sizes != Sizes::Omit);
    Ok(Report {
        replicaset,
        cluster,
        version,
        format,
        engine: member.default_kind().to_string(),
        triggers: parts.triggers.names(),
        functions: parts.functions.clone(),
        alerts,
        counters: parts.counters.by_name(),
        leader: lead,
        follows: refusal.and_then(|refusal| refusal.redirect().map(str::to_owned)),
        replica: member.engine.replica(),
        latency: if is_full { parts.counters.latency() } else { Default::default() },
        load: if is_full { load } else { Vec::new() },
        disk: if is_full { member.engine.disk().await } else { None },
    })
}

async fn lead_report(
    member: &LocalMember,
    term: &TermParts,
    sizes: Sizes,
    alerts: &mut Vec<Alert>,
) -> Result<LeaderReport> {
    let sizes = match sizes {
        Sizes::Omit => Ok(Default::default()),
        _ => term.leader.sizes(sizes == Sizes::Exact).await,
    };
    let sizes = match sizes {
        Err(error) if !error.is_transient() => {
            let cause = format!("its rows cannot be counted: {error}");
            alerts.push(Alert::new(ROWS_UNCOUNTED, cause, "mend the cause that it names"));
            Default::default()
        }
        sizes => sizes?,
    };
    let count = member.setup().config.bucket_count;
    let sizes = sizes.into_iter().filter(|(id, _)| *id != CATALOG_BUCKET && *id <= count);
    let holds = term.leader.holds().await?;
    alerts.extend(holds.iter().filter_map(history_at_risk));
    let holds = holds.into_iter().map(|hold| HoldReport {
        feed: hold.reader,
        position: hold.position,
        unread_bytes: hold.unread_bytes,
        lost: hold.lost,
    });
    Ok(LeaderReport {
        term: term.leader.term(),
        voters: term.leader.voters(),
        moves: term.active.moves(),
        failed_moves: term.active.failed_moves(),
        records: member.engine.records(),
        sizes: sizes.map(|(bucket, size)| (bucket, size.rows, size.bytes)).collect(),
        holds: holds.collect(),
        renamed: term.leader.renamed_spaces(),
        age_ms: term.began.elapsed().as_millis() as u64,
    })
}

fn failed_indexes(config: &Config) -> impl Iterator<Item = Alert> {
    config.user_spaces().flat_map(|space| {
        space.indexes.iter().filter_map(|index| {
            let (space, name, failure) = (&space.name, &index.name, index.failure.as_ref()?);
            let cause = format!("index {name:?} of space {space:?} cannot be built: {failure}");
            let remedy = format!(
                "mend that and add it again, or run `bucketry space index drop {space} {name}`"
            );
            Some(Alert::new("index_failed", cause, remedy))
        })
    })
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
