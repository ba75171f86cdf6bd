//! Changes a replicaset's members and its leader, and waits until the change has taken effect.

use std::time::Duration;

use bucketry_core::config::{Config, Replicaset, not_found};
use bucketry_core::space::Engine;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_rpc::messages::{Edit, Promote};
use bucketry_tasks::{Backoff, deadline_in};

use crate::Admin;
use crate::survey::{ReplicasetSurvey, has_data};

/// How long a new member that answers may take to copy its replicaset's data.
const CATCH_UP: Duration = Duration::from_secs(3600);
/// This is long enough for a leader without a majority to stand down, and another to be elected.
const ELECTION: Duration = Duration::from_secs(5);

fn replicaset_of<'a>(config: &'a Config, address: &str) -> Result<&'a Replicaset> {
    let found = config.replicasets.iter().find(|r| r.members.iter().any(|known| known == address));
    let known = config.replicasets.iter().flat_map(|r| &r.members).map(String::as_str);
    found.ok_or_else(|| not_found("member", address, known))
}

fn still_going(what: String) -> Error {
    let message = format!("{what}; the change goes on in the background, see `bucketry status`");
    Error::of(ErrorKind::UnknownOutcome, message)
}

/// Whether more than half of these members answer, and have the replicaset's data.
fn has_majority<'a>(survey: &ReplicasetSurvey, members: impl Iterator<Item = &'a String>) -> bool {
    let is_ready = |at: &String| survey.report_of(at).is_some_and(has_data);
    members.map(|at| if is_ready(at) { 1 } else { -1 }).sum::<i32>() > 0
}

/// A leader alone proves nothing, since it goes on for a moment after it has lost its majority.
fn can_commit(survey: &ReplicasetSurvey) -> bool {
    survey.leader_report().is_some_and(|leader| has_majority(survey, leader.voters.iter()))
}

impl Admin {
    /// The members' reports, once they have a leader with a majority, or have had time to.
    pub(crate) async fn await_election(&self, replicaset: &Replicaset) -> ReplicasetSurvey {
        let deadline = self.deadline().min(deadline_in(ELECTION));
        let mut backoff = Backoff::from_millis(5, 250);
        loop {
            let survey = ReplicasetSurvey::take(&self.routing, replicaset).await;
            if can_commit(&survey) || !backoff.pause_before(deadline).await {
                return survey;
            }
        }
    }

    /// A change of members needs a majority of those before it, and of those after it.
    async fn check_can_change(&self, replicaset: &Replicaset, leaving: Option<&str>) -> Result<()> {
        // Members in front of a database need no majority.
        if self.routing.config().spaces.iter().any(|space| space.engine == Engine::Postgres) {
            return Ok(());
        }
        let (survey, name) = (self.await_election(replicaset).await, &replicaset.name);
        if !can_commit(&survey) {
            return Err(Error::blocked(format!(
                "{name} has no majority, so it cannot commit a change of members; start its members, or if they are gone for good, run `bucketry replicaset recover {name} ADDR` for one that is left"
            )));
        }
        let staying = || replicaset.members.iter().filter(|at| Some(at.as_str()) != leaving);
        match leaving {
            Some(leaving) if staying().count() > 0 && !has_majority(&survey, staying()) => {
                Err(Error::blocked(format!(
                    "without {leaving}, {name} would have no majority; start or remove the members that are down first"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Adds a waiting member to a replicaset, and returns once it has caught up and votes.
    pub async fn add_member(&self, replicaset: &str, address: &str) -> Result<()> {
        self.check_can_change(self.latest_config().await?.replicaset_named(replicaset)?, None)
            .await?;
        self.edit(Edit::AddMember { replicaset: replicaset.into(), address: address.into() })
            .await?;
        let config = self.routing.config();
        let replicaset = config.replicaset_named(replicaset)?;
        let (mut deadline, last_deadline) = (self.deadline(), deadline_in(CATCH_UP));
        let mut backoff = Backoff::from_millis(5, 250);
        loop {
            let survey = ReplicasetSurvey::take(&self.routing, replicaset).await;
            if survey.votes(address) == Some(true) {
                return Ok(());
            }
            if survey.leader_report().is_some() && survey.report_of(address).is_some() {
                deadline = last_deadline.min(self.deadline());
            }
            if !backoff.pause_before(deadline).await {
                return Err(still_going(format!("{address} was added, but does not vote yet")));
            }
        }
    }

    /// Takes a member out of its replicaset, and returns once it no longer votes. It is `Blocked`
    /// unless a majority of the members is up, and of those that stay.
    pub async fn remove_member(&self, address: &str) -> Result<()> {
        let config = self.latest_config().await?;
        let mut replicaset = match replicaset_of(&config, address) {
            Ok(replicaset) => replicaset.clone(),
            Err(unlisted) => {
                // An earlier call may have left it voting.
                let surveys = config
                    .replicasets
                    .iter()
                    .map(|each| ReplicasetSurvey::take(&self.routing, each));
                for survey in futures::future::join_all(surveys).await {
                    if survey.votes(address) == Some(true) {
                        self.await_no_vote(&survey.replicaset, address).await?;
                    }
                }
                return Err(unlisted);
            }
        };
        self.check_can_change(&replicaset, Some(address)).await?;
        let remove = || self.edit(Edit::RemoveMember { address: address.into() });
        match remove().await {
            // A coordinator that removes itself may hand over its lead before it has answered.
            Err(error) if error.kind() == ErrorKind::UnknownOutcome => match remove().await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                repeated => repeated?,
            },
            removed => removed?,
        }
        replicaset.members.retain(|member| member != address);
        self.await_no_vote(&replicaset, address).await
    }

    async fn await_no_vote(&self, replicaset: &Replicaset, address: &str) -> Result<()> {
        let deadline = self.deadline();
        let mut backoff = Backoff::from_millis(5, 250);
        while ReplicasetSurvey::take(&self.routing, replicaset).await.votes(address) != Some(false)
        {
            if !backoff.pause_before(deadline).await {
                return Err(still_going(format!("{address} was removed, but may still vote")));
            }
        }
        Ok(())
    }

    /// Hands a replicaset's lead to a member, and returns once it leads. No call fails meanwhile.
    pub async fn promote_member(&self, address: &str) -> Result<()> {
        let config = self.latest_config().await?;
        let replicaset = replicaset_of(&config, address)?;
        let (request, deadline) = (Promote { address: address.into() }, self.deadline());
        let mut backoff = Backoff::from_millis(5, 250);
        loop {
            self.routing.to_replicaset(replicaset.id, &request, deadline).await?;
            if ReplicasetSurvey::take(&self.routing, replicaset).await.leader() == Some(address) {
                return Ok(());
            }
            if !backoff.pause_before(deadline).await {
                return Err(Error::blocked(format!(
                    "{address} did not take the lead; see `bucketry status` for whether it is up \
                     and has caught up"
                )));
            }
        }
    }
}
