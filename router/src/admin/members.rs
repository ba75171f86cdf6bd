//! A replicaset's members and leader.

use std::time::Duration;

use bucketry_protocol::config::{Config, Replicaset, not_found};
use bucketry_protocol::rpc::{Edit, Promote};
use bucketry_protocol::tasks::{Backoff, deadline_in};
use bucketry_protocol::{Error, ErrorKind, Result};

use super::Admin;
use super::survey::Site;

/// How long a new member that answers may take to copy its replicaset's data.
const CATCH_UP: Duration = Duration::from_secs(3600);

fn replicaset_of<'a>(config: &'a Config, address: &str) -> Result<&'a Replicaset> {
    let found = config.replicasets.iter().find(|r| r.members.iter().any(|known| known == address));
    let known = config.replicasets.iter().flat_map(|r| &r.members).map(String::as_str);
    found.ok_or_else(|| not_found("member", address, known))
}

fn still_going(what: String) -> Error {
    let message = format!("{what}; the change goes on in the background, see `bucketry status`");
    Error::of(ErrorKind::UnknownOutcome, message)
}

impl Admin {
    /// Adds a waiting member to a replicaset, and returns once it has caught up and votes.
    pub async fn add_member(&self, replicaset: &str, address: &str) -> Result<()> {
        self.edit(Edit::AddMember { replicaset: replicaset.into(), address: address.into() })
            .await?;
        let config = self.routing().config();
        let replicaset = config.replicaset_named(replicaset)?;
        let (mut deadline, last_deadline) = (self.router.deadline(), deadline_in(CATCH_UP));
        let mut backoff = Backoff::from_millis(5, 250);
        loop {
            let site = Site::glance(self.routing(), replicaset).await;
            if site.votes(address) == Some(true) {
                return Ok(());
            }
            if site.lead().is_some() && site.report_of(address).is_some() {
                deadline = last_deadline.min(self.router.deadline());
            }
            if !backoff.pause_before(deadline).await {
                return Err(still_going(format!("{address} was added, but does not vote yet")));
            }
        }
    }

    /// Takes a member out of its replicaset, and returns once it no longer votes.
    pub async fn remove_member(&self, address: &str) -> Result<()> {
        let mut replicaset = replicaset_of(&*self.latest_config().await?, address)?.clone();
        self.edit(Edit::RemoveMember { address: address.into() }).await?;
        replicaset.members.retain(|member| member != address);
        let deadline = self.router.deadline();
        let mut backoff = Backoff::from_millis(5, 250);
        while Site::glance(self.routing(), &replicaset).await.votes(address) != Some(false) {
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
        let (request, deadline) = (Promote { address: address.into() }, self.router.deadline());
        let mut backoff = Backoff::from_millis(5, 250);
        loop {
            self.routing().to_replicaset(replicaset.id, &request, deadline).await?;
            if Site::glance(self.routing(), replicaset).await.leader() == Some(address) {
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
