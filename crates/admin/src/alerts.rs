//! Turns a survey into alerts.

use std::collections::{BTreeMap, BTreeSet};

use bucketry_core::alert::Alert;
use bucketry_core::{ErrorKind, Result};
use bucketry_rpc::messages::{FailedMove, LeaderReport, RebalanceStatus};

use crate::name_of;
use crate::problems::Problem;
use crate::survey::{ClusterSurvey, ReplicasetSurvey, group};

/// A move of this age that still has to retry is not about to finish by itself.
const STUCK_MS: u64 = 10_000;

pub(crate) fn of(
    survey: &ClusterSurvey,
    problems: impl Iterator<Item = Problem>,
    rebalance: Option<&Result<RebalanceStatus>>,
) -> Vec<Alert> {
    let mut alerts: Vec<_> = survey.replicasets.iter().flat_map(of_members).collect();
    alerts.extend(problems.map(Problem::into_alert));
    for (replicaset, leader) in survey.leader_reports() {
        alerts.extend(failed_moves(&replicaset.name, leader));
        alerts.extend(stuck_moves(survey, &replicaset.name, leader));
        alerts.extend(leader.holds.iter().filter(|hold| hold.lost).map(|hold| {
            Alert::new(
                "feed_history_lost",
                format!(
                    "{} has trimmed log that feed {:?} had not read",
                    replicaset.name, hold.feed
                ),
                "drop the feed and start it again from a snapshot; a view rebuilds by itself",
            )
        }));
    }
    alerts.extend(pending_upgrade(survey));
    alerts.extend(differing_triggers(survey));
    alerts.extend(missing_functions(survey));
    match rebalance {
        Some(Ok(rebalance)) => {
            // The rebalancer passes on some of what the members have said already.
            let known: BTreeSet<_> = alerts.iter().map(|alert| alert.code.clone()).collect();
            let blockers = rebalance.blockers.iter().map(|blocker| &blocker.alert);
            alerts.extend(blockers.filter(|alert| !known.contains(&alert.code)).cloned());
        }
        failed => alerts.push(Alert::new(
            "catalog_unreachable",
            match failed {
                Some(Err(error)) => format!("the rebalancer does not answer: {error}"),
                _ => "no leader that answers holds the catalog".to_owned(),
            },
            "bring its replicaset back; calls go on meanwhile, but changes and rebalancing wait",
        )),
    }
    alerts
}

fn of_members(survey: &ReplicasetSurvey) -> Vec<Alert> {
    let name = &survey.replicaset.name;
    let mut alerts = Vec::new();
    if survey.leader_report().is_none() {
        let (up, all) = (survey.answers().count(), survey.replicaset.members.len());
        alerts.push(Alert::new(
            "no_leader",
            format!(
                "{name} has no leader, so its buckets take no writes ({up} of {all} members up)"
            ),
            format!("start a majority of its members, or on PostgreSQL one and the primary; if the majority is gone for good, run `bucketry replicaset recover {name} ADDR`"),
        ));
    }
    for (address, report) in &survey.reports {
        match report {
            Err(error) if error.kind() == ErrorKind::Blocked => alerts.push(Alert::new(
                "wrong_member",
                format!("{address} of {name} gets no calls: {error}"),
                "stop that member, and start the right one at the address",
            )),
            Err(error) => alerts.push(Alert::new(
                "member_down",
                format!("{address} of {name} does not answer: {error}"),
                "start it again at that address, or replace it with `bucketry member add` and `member remove`",
            )),
            Ok(report) => {
                alerts.extend(report.alerts.iter().map(|alert| {
                    let cause = format!("{address} of {name}: {}", alert.cause);
                    Alert::new(&alert.code, cause, &alert.remedy)
                }));
                if survey.votes(address) == Some(false) {
                    alerts.push(Alert::new(
                        "member_joining",
                        format!("{address} of {name} does not vote yet"),
                        "wait for it to catch up; if it never does, look at its log",
                    ));
                }
            }
        }
    }
    alerts
}

fn failed_moves(source: &str, leader: &LeaderReport) -> impl Iterator<Item = Alert> {
    // With its number in the cause, each bucket would have an alert of its own.
    let common = |s: &FailedMove| s.cause.replace(&format!(" of bucket {} ", s.bucket), " ");
    let by_cause = leader.failed_moves.iter().map(move |s| ((s.vetoed, common(s)), s.bucket));
    group(by_cause).map(move |((vetoed, cause), buckets)| {
        let cause = format!("{} could not leave {source}: {cause}", buckets.named());
        match vetoed {
            true => Alert::new(
                "move_vetoed",
                cause,
                "lift the trigger's reason; the rebalancer picks other buckets and tries again later",
            ),
            false => Alert::new(
                "move_failed",
                cause,
                "fix the cause; the rows are safe at the source, and the rebalancer tries again",
            ),
        }
    })
}

fn stuck_moves(
    survey: &ClusterSurvey,
    source: &str,
    leader: &LeaderReport,
) -> impl Iterator<Item = Alert> {
    let old = leader.moves.iter().filter(|report| report.age_ms >= STUCK_MS);
    let stuck = old.filter_map(|m| Some(((m.to, m.last_error.as_ref()?), m.bucket)));
    group(stuck).map(move |((to, error), buckets)| {
        let to = name_of(&survey.config, to);
        Alert::new(
            "move_stuck",
            format!(
                "the move of {} from {source} to {to} keeps retrying: {error}",
                buckets.named()
            ),
            format!("bring {to} back or fix the cause, or stop it with `bucketry bucket cancel`"),
        )
    })
}

fn pending_upgrade(survey: &ClusterSurvey) -> Option<Alert> {
    let (now, newest) = (survey.config.format, survey.answers().map(|(_, r)| r.format).max()?);
    let reports = survey.replicasets.iter().flat_map(|each| &each.reports);
    let behind = reports.filter(|(_, report)| !report.as_ref().is_ok_and(|r| r.format == newest));
    let behind: Vec<_> = behind.map(|(address, _)| address.as_str()).collect();
    (now < newest && !behind.is_empty()).then(|| {
        Alert::new(
            "upgrade_pending",
            format!("the catalog stays at format {now} until {} read {newest}", behind.join(", ")),
            "start these members with the new release, or remove them",
        )
    })
}

fn differing_triggers(survey: &ClusterSurvey) -> Option<Alert> {
    let mut members: BTreeMap<&[String], Vec<&str>> = BTreeMap::new();
    for (address, report) in survey.answers() {
        members.entry(&report.triggers).or_default().push(address);
    }
    let lists =
        members.iter().map(|(names, at)| format!("[{}] on {}", names.join(", "), at.join(", ")));
    (members.len() > 1).then(|| {
        Alert::new(
            "triggers_differ",
            format!("members run different triggers: {}", lists.collect::<Vec<_>>().join("; ")),
            "register the same triggers in the same order on every member",
        )
    })
}

fn missing_functions(survey: &ClusterSurvey) -> impl Iterator<Item = Alert> {
    let all: BTreeSet<_> = survey.answers().flat_map(|(_, report)| &report.functions).collect();
    let mut members: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
    for (address, report) in survey.answers() {
        let missing = all.iter().filter(|name| !report.functions.contains(**name));
        members.entry(missing.map(|name| name.as_str()).collect()).or_default().push(address);
    }
    members.into_iter().filter(|(missing, _)| !missing.is_empty()).map(|(missing, at)| {
        Alert::new(
            "functions_differ",
            format!("other members have what {} lacks: {}", at.join(", "), missing.join(", ")),
            "run the same program on every member; calls and views that need these fail there",
        )
    })
}
