//! Lets a replicaset go on with one member, after it has lost its majority for good.

use std::fmt;

use bucketry_core::config::Replicaset;
use bucketry_core::{CATALOG_BUCKET, Error, Result};
use bucketry_routing::retry_transient;
use bucketry_rpc::messages::{ListSoleMember, Recover, Report};
use serde::Serialize;

use crate::Admin;
use crate::survey::{ReplicasetSurvey, has_data};

/// What [`Admin::recover_replicaset`] did. It displays as that, and what may be lost.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Recovery {
    /// The replicaset's name.
    pub replicaset: String,
    /// The address of its only member.
    pub member: String,
    /// The members that it no longer has.
    pub removed: Vec<String>,
    /// What may be lost, for people.
    pub loss: String,
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is the only member of {}; {}", self.member, self.replicaset, self.loss)
    }
}

/// Refuses a recovery that is not needed, or that another member would lose less by.
fn check_needed(survey: &ReplicasetSurvey, address: &str, own: &Report) -> Result<()> {
    let name = &survey.replicaset.name;
    let others = || survey.answers().filter(|(at, report)| *at != address && has_data(report));
    let last_entry = |report: &Report| report.replica.as_ref()?.last_entry;
    let is_alone = own.replica.as_ref().is_some_and(|own| own.is_sole_voter);
    let is_rival =
        |(at, report): &(&str, &Report)| report.leader.is_some() && (*at != address || !is_alone);
    if let Some((leader, _)) = survey.answers().find(is_rival) {
        return Err(Error::blocked(format!(
            "{name} has a leader, {leader}, and needs no recovery; use `bucketry member remove`, or to keep only the data of {address}, stop the other members first"
        )));
    }
    // A member of release 0.1 does not say how far its log goes.
    let may_be_ahead =
        |other: &Report| other.replica.is_none() || last_entry(other) > last_entry(own);
    match others().find(|(_, other)| !has_data(own) || !is_alone && may_be_ahead(other)) {
        Some((better, _)) => Err(Error::blocked(format!(
            "{better} may have later writes than {address}; recover {name} from that one, or stop it first"
        ))),
        None => Ok(()),
    }
}

impl Admin {
    /// Makes the member at `address` the only one of a replicaset whose majority is gone for good.
    /// Writes that had not reached this member are lost. It is safe to repeat.
    ///
    /// It is refused while the replicaset has a leader, or a member with later writes answers.
    /// Given an empty member at a new address, it starts the replicaset anew without buckets.
    pub async fn recover_replicaset(&self, name: &str, address: &str) -> Result<Recovery> {
        let replicaset = self.latest_config().await?.replicaset_named(name)?.clone();
        let removed =
            Vec::from_iter(replicaset.members.iter().filter(|at| *at != address).cloned());
        let members = removed.iter().cloned().chain([address.to_owned()]).collect();
        let survey = self.await_election(&Replicaset { members, ..replicaset.clone() }).await;
        let own = survey.reports.iter().find(|(at, _)| at == address).map(|(_, own)| own.clone());
        let own = own.unwrap_or_else(|| Err(Error::unavailable("it does not answer")));
        let own = own.map_err(|error| error.within(format!("cannot recover from {address}")))?;
        check_needed(&survey, address, &own)?;

        let (deadline, peer) = (self.deadline(), self.routing.dialer().peer(address));
        let loss = if has_data(&own) {
            let recover = Recover { replicaset: name.into(), address: address.into() };
            retry_transient(deadline, || peer.rpc(&recover, deadline)).await?;
            self.list_alone(name, address).await?;
            "writes that had not reached it are lost; run `bucketry check`, then add new members"
        } else if removed.len() == replicaset.members.len() {
            self.list_alone(name, address).await?;
            self.add_replicaset(name, [address]).await?;
            "it is empty, so all rows of the replicaset are lost; run `bucketry check`"
        } else {
            return Err(Error::blocked(format!(
                "{address} has none of the data of {name}; recover from a member that has, or if none is left, repeat `bucketry replicaset add`"
            )));
        };
        Ok(Recovery { replicaset: name.into(), member: address.into(), removed, loss: loss.into() })
    }

    /// The member itself is asked first, since it may hold the catalog and not be listed.
    async fn list_alone(&self, name: &str, address: &str) -> Result<()> {
        let (routing, deadline) = (&self.routing, self.deadline());
        let request = ListSoleMember { replicaset: name.into(), address: address.into() };
        let config = match routing.dialer().peer(address).rpc(&request, deadline).await {
            Err(_) => routing.to_owner(CATALOG_BUCKET, &request, deadline).await,
            listed => listed,
        };
        let unlisted = "the catalog still lists the other members; repeat this once it is back, or if none of its members is left, back up the other replicasets and restore that";
        routing.adopt(config.map_err(|error| error.within(unlisted))?);
        Ok(())
    }
}
