//! Keeping the numbers of the databases' sequences apart.
//!
//! The coordinator lists every database's sequences, plans, and has the leaders make the changes,
//! until none is left. All state is in the databases, so any coordinator goes on after a crash.

mod plan;
mod repeats;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::config::{Config, Replicaset};
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result, SpaceId};
use bucketry_engine::Leader;
use bucketry_rpc::messages::{DivideSequences, GetSequences, Sequence, SequenceList, StrideChange};
use bucketry_rpc::rpc;
use bucketry_tasks::{Backoff, Tasks, deadline_in};
use futures::future::join_all;
use plan::Stage;
pub(crate) use repeats::GetRisks;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::catalog::Catalog;
use crate::member::{LocalMember, MemberAlerts, PeerClients, is_joining};
use crate::term::detach;

/// How often the coordinator looks for sequences that were made or altered.
const INTERVAL: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// For a request that reads whole tables.
const SCAN_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long a command waits for sequences that are in use, before its caller has to try again.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(3);
/// Four stages are enough, unless the application keeps setting a sequence.
const MOST_STAGES: usize = 16;

/// To a leader.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetSequenceDigest {}
rpc!(GetSequenceDigest => i64, "sequence_digest", Cluster, true);

/// To a leader. The reply has each change's outcome.
#[derive(Serialize, Deserialize)]
pub(crate) struct SetStrides {
    #[serde(rename = "ticket")]
    token: (u64, u64),
    changes: Vec<StrideChange>,
}
rpc!(SetStrides => Vec<Result<()>>, "set_strides", Cluster, true);

/// Each replicaset's digest, if it answers.
type Digests = Vec<Option<i64>>;

/// Keeps other divisions out until the change that this one prepared is in the catalog.
pub(crate) type DivisionGuard<'a> = MutexGuard<'a, Digests>;

#[derive(Clone, Copy)]
pub(crate) enum Division<'a> {
    Routine,
    /// This table is about to be attached.
    Attach(&'a str),
    /// These replicasets are about to take buckets.
    Join(&'a [ReplicasetId]),
    /// This one is about to be removed, and the others must go past its numbers.
    Leave(ReplicasetId),
    /// A backup is being restored, and the sequences must go past these, which it recorded.
    Restore(&'a [Sequence]),
}

type SequenceLists<'a> = Vec<(&'a Replicaset, SequenceList)>;

/// Adds the sequences that only some of the lists have, since a plan must know every database's.
fn name_uneven(lists: &SequenceLists<'_>, names: &mut Vec<String>) -> bool {
    let mut counts = BTreeMap::<_, usize>::new();
    for sequence in lists.iter().flat_map(|(_, list)| &list.sequences) {
        *counts.entry(&sequence.name).or_default() += 1;
    }
    counts.retain(|name, count| *count < lists.len() && !names.contains(name));
    names.extend(counts.keys().copied().cloned());
    !counts.is_empty()
}

/// Has the coordinator take up the latest DDL. A move goes on even if that fails.
pub(crate) async fn prompt_division(peers: &PeerClients, config: &Config) {
    let request = DivideSequences { restored: None };
    if config.attached_tables().next().is_some() {
        let prompt = |each| peers.try_ask(each, &request, PROBE_TIMEOUT);
        let prompts = Vec::from_iter(config.replicasets.iter().map(prompt).map(Box::pin));
        futures::future::select_ok(prompts).await.ok();
    }
}

pub(crate) struct Sequences {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub leader: Arc<dyn Leader>,
    pub tasks: Tasks,
    pub catalog: Arc<Catalog>,
    pub alerts: Arc<MemberAlerts>,
    /// Counts the lists given out. It is held while a list is read or changes are made.
    pub listed: Mutex<u64>,
    /// What the coordinator's routine check last found in order.
    pub checked: Mutex<Digests>,
    /// The columns in which numbers repeat. It is held during a comparison.
    pub repeats: Mutex<BTreeMap<(SpaceId, String), Alert>>,
}

impl Sequences {
    pub(crate) async fn list_sequences(&self, get: GetSequences) -> Result<SequenceList> {
        let mut listed = self.listed.lock().await;
        *listed += 1;
        let sequences = self.leader.sequences(&get).await?;
        Ok(SequenceList { token: (self.leader.term(), *listed), sequences })
    }

    /// The token keeps a late request from undoing what a later plan relies on.
    pub(crate) async fn set_strides(self: &Arc<Self>, set: SetStrides) -> Result<Vec<Result<()>>> {
        let this = self.clone();
        detach(&self.tasks, async move {
            let listed = this.listed.lock().await;
            if set.token != (this.leader.term(), *listed) {
                return Err(Error::of(ErrorKind::Busy, "the sequences have been listed since"));
            }
            this.leader.set_strides(&set.changes).await
        })
        .await
    }

    pub(crate) async fn divide_on_request(&self, request: DivideSequences) -> Result<()> {
        match &request.restored {
            Some(old) => self.divide_sequences(Division::Restore(old)).await.map(drop),
            None => {
                self.catalog.read().await?;
                self.check_sequences().await
            }
        }
    }

    pub(crate) async fn watch_sequences(&self) -> Infallible {
        tokio::join!(self.keep_divided(), self.watch_risks()).0
    }

    pub(crate) fn clear_alerts(&self) {
        self.alerts.set("sequences", Vec::new());
        self.alerts.set("repeats", Vec::new());
    }

    async fn keep_divided(&self) -> Infallible {
        let mut backoff = Backoff::from_millis(500, 5000);
        loop {
            let fault = self.check_sequences().await.err();
            if fault.is_none() {
                backoff = Backoff::from_millis(500, 5000);
            }
            let pause = if fault.is_some() { backoff.step() } else { INTERVAL };
            // A replicaset that is down, or of an older release, has an alert of its own.
            let needs_alert = |fault: &Error| {
                matches!(
                    fault.kind(),
                    ErrorKind::SchemaMismatch | ErrorKind::Blocked | ErrorKind::Busy
                )
            };
            let remedy = "mend it; until then two databases may give out the same number";
            let alert = |fault: Error| Alert::new("sequence_undivided", fault.to_string(), remedy);
            self.alerts.set("sequences", Vec::from_iter(fault.filter(needs_alert).map(alert)));
            tokio::time::sleep(pause).await;
        }
    }

    /// Divides the sequences if anything has changed since they were last in order.
    pub(crate) async fn check_sequences(&self) -> Result<()> {
        let config = self.member.setup().config.clone();
        if config.attached_tables().next().is_none() {
            return Ok(());
        }
        let digest = |each| self.peers.try_ask(each, &GetSequenceDigest {}, PROBE_TIMEOUT);
        let digests = join_all(config.replicasets.iter().map(digest)).await;
        let found = Vec::from_iter(digests.into_iter().map(Result::ok));
        let mut checked = self.checked.lock().await;
        if *checked != found {
            self.divide(Division::Routine, &mut None).await?;
            *checked = found;
        }
        Ok(())
    }

    /// Returns once no two databases can give out the same number.
    pub(crate) async fn divide_sequences(
        &self,
        division: Division<'_>,
    ) -> Result<DivisionGuard<'_>> {
        let (divided, mut earlier) = (self.checked.lock().await, None);
        let (mut backoff, mut deadline) = (Backoff::from_millis(10, 500), None::<Instant>);
        while let Err(error) = self.divide(division, &mut earlier).await {
            let error = error.repeatable();
            if error.kind() == ErrorKind::NoSuchProcedure {
                let message = "a member of an older release cannot keep sequences apart; upgrade every member first";
                return Err(Error::blocked(message));
            }
            if !error.is_transient() || error.kind() == ErrorKind::WrongBucket {
                return Err(error);
            }
            if !backoff
                .pause_before(*deadline.get_or_insert_with(|| deadline_in(IN_USE_TIMEOUT)))
                .await
            {
                return Err(Error::unavailable(error.to_string()));
            }
        }
        // A database that leaves would take its record of a risk along.
        if let Division::Leave(_) = division
            && let Some(repeat) = self.compare_risks().await?.first()
        {
            return Err(Error::blocked(format!("{}; first {}", repeat.cause, repeat.remedy)));
        }
        Ok(divided)
    }

    /// `earlier` keeps what the sequences must go past, from one attempt to the next.
    async fn divide(
        &self,
        division: Division<'_>,
        earlier: &mut Option<Vec<Sequence>>,
    ) -> Result<()> {
        let config = self.catalog.read().await?;
        let mut get = GetSequences::default();
        match division {
            // The other tables may be many, and the routine check sees to them.
            Division::Attach(table) => {
                (get.table, get.only) = (Some(table.into()), Some(Vec::new()))
            }
            _ if config.attached_tables().next().is_none() => return Ok(()),
            _ => get.tables.extend(config.attached_tables().map(str::to_owned)),
        }
        if earlier.is_none() {
            *earlier = Some(self.earlier_numbers(&config, &get, division).await?);
        }
        let (earlier, mut failure) = (earlier.as_deref().unwrap_or_default(), Ok(()));
        let mut failed = BTreeSet::new();
        for _ in 0..MOST_STAGES {
            let lists = self.list_everywhere(&config, &get, division).await?;
            if let Some(only) = &mut get.only
                && name_uneven(&lists, only)
            {
                continue;
            }
            let databases = lists.iter().map(|(each, list)| (&*each.name, &*list.sequences));
            let databases = Vec::from_iter(databases);
            // A lone database needs no change, but a sequence that cannot be altered is reported
            // now, and not only when a second database joins.
            if let [(replicaset, sequences)] = databases[..] {
                let mut own = sequences.iter().filter(|sequence| sequence.is_of_table);
                own.try_for_each(|sequence| plan::check_alterable(replicaset, sequence))?;
            }
            let mut stages = Vec::new();
            for stage in plan::plan(&databases, earlier) {
                match stage {
                    Ok(stage) => stages.push(stage),
                    Err(fault) => failure = Err(fault),
                }
            }
            let has_failed = |stage: &Stage, failed: &BTreeSet<String>| {
                stage.changes.iter().any(|(_, change)| failed.contains(&change.name))
            };
            stages.retain(|stage| !has_failed(stage, &failed));
            if stages.is_empty() {
                return failure;
            }
            for is_settled in [false, true] {
                for (name, error) in self.carry_out_stages(&lists, &stages, is_settled).await? {
                    failed.insert(name);
                    failure = failure.and(Err(error));
                }
                stages.retain(|stage| stage.settles && !has_failed(stage, &failed));
            }
        }
        Err(Error::of(ErrorKind::Busy, "the application keeps setting a sequence; stop that"))
    }

    async fn earlier_numbers(
        &self,
        config: &Config,
        get: &GetSequences,
        division: Division<'_>,
    ) -> Result<Vec<Sequence>> {
        let all = |lists: SequenceLists<'_>| {
            Vec::from_iter(lists.into_iter().flat_map(|(_, list)| list.sequences))
        };
        match division {
            Division::Leave(id) => {
                let mut lists = self.list_everywhere(config, get, division).await?;
                lists.retain(|(each, _)| each.id == id);
                Ok(all(lists))
            }
            Division::Restore(old) => {
                let now = all(self.list_everywhere(config, get, division).await?);
                let numbering = now.iter().filter(|it| !it.columns.is_empty());
                let ranges = BTreeSet::from_iter(numbering.map(|it| (it.min, it.max)));
                let get = GetSequences { ranges: Vec::from_iter(ranges), ..get.clone() };
                let now = all(self.list_everywhere(config, &get, division).await?);
                let held = now.into_iter().filter(|it| !it.in_rows.is_empty());
                let held = held.map(|it| Sequence { stride: None, ..it });
                Ok(old.iter().cloned().chain(held).collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Goes on without a replicaset only if that has no buckets yet, or there is nothing to divide.
    async fn list_everywhere<'a>(
        &self,
        config: &'a Config,
        get: &GetSequences,
        division: Division<'_>,
    ) -> Result<SequenceLists<'a>> {
        let is_needed = |each: &Replicaset| {
            !is_joining(each)
                || matches!(division, Division::Join(joining) if joining.contains(&each.id))
        };
        let limit = if get.ranges.is_empty() { REQUEST_TIMEOUT } else { SCAN_TIMEOUT };
        let limit = |each| if is_needed(each) { limit } else { PROBE_TIMEOUT };
        let list = |each| self.peers.try_ask(each, get, limit(each));
        let answers = join_all(config.replicasets.iter().map(list)).await;
        let (mut lists, mut failure) = (Vec::new(), None);
        for (each, answer) in config.replicasets.iter().zip(answers) {
            match answer {
                Ok(list) => lists.push((each, list)),
                Err(error) if is_needed(each) => {
                    failure = Some(error.within(format!("the sequences of {}", each.name)));
                }
                Err(_) => {}
            }
        }
        let mut sequences = lists.iter().flat_map(|(_, list)| &list.sequences);
        let matters = lists.is_empty() || sequences.any(|sequence| sequence.is_relevant);
        failure.filter(|_| matters).map_or(Ok(lists), Err)
    }

    /// Returns the changes that failed, by their sequence's name.
    async fn carry_out_stages(
        &self,
        lists: &SequenceLists<'_>,
        stages: &[Stage],
        is_settled: bool,
    ) -> Result<Vec<(String, Error)>> {
        let mut by_database = BTreeMap::<usize, Vec<StrideChange>>::new();
        for (index, mut change) in stages.iter().flat_map(|stage| stage.changes.clone()) {
            change.stride.is_settled = is_settled;
            by_database.entry(index).or_default().push(change);
        }
        let requests = Vec::from_iter(by_database.into_iter().map(|(index, changes)| {
            let (replicaset, list) = &lists[index];
            (*replicaset, SetStrides { token: list.token, changes })
        }));
        let sent = Vec::from_iter(
            requests.iter().map(|(to, set)| self.peers.try_ask(to, set, REQUEST_TIMEOUT)),
        );
        let mut failures = Vec::new();
        for ((to, set), outcomes) in requests.iter().zip(join_all(sent).await) {
            let outcomes = outcomes.map_err(|error| error.within(&to.name))?;
            for (StrideChange { name, .. }, outcome) in set.changes.iter().zip(outcomes) {
                let explain =
                    |error: Error| error.within(format!("sequence {name} on {}", to.name));
                failures.extend(outcome.err().map(|error| (name.clone(), explain(error))));
            }
        }
        Ok(failures)
    }
}
