//! Whether this member serves as leader, and work that is bound to one term.
//!
//! The engine may lead before the member serves, since a new leader first recovers its records.

use std::sync::Arc;

use bucketry_core::replica::Provenance;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_engine::MemberRole;
use bucketry_tasks::Tasks;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::member::LocalMember;
use crate::records::BucketRecords;

#[derive(Clone)]
pub(crate) struct ServingTerm {
    pub member: LocalMember,
    /// Set once a term has recovered, so nothing is admitted before that.
    pub current: watch::Sender<Option<Arc<BucketRecords>>>,
}

impl ServingTerm {
    /// Returns the records of the term that serves, or says who leads instead.
    pub(crate) fn records(&self) -> Result<Arc<BucketRecords>> {
        let records = self.current.borrow().clone();
        records.ok_or_else(|| self.member.not_leader())
    }

    /// Waits until this member begins a term, or another is known to lead.
    pub(crate) async fn next_leader(&self, until: Instant) {
        let (mut terms, mut roles) = (self.current.subscribe(), self.member.engine.role().clone());
        let number =
            |term: &Option<Arc<BucketRecords>>| term.as_ref().map(|term| term.leader.term());
        let ending = number(&terms.borrow());
        tokio::select! {
            biased;
            _ = terms.wait_for(|term| number(term) > ending) => {}
            _ = roles.wait_for(|role| matches!(role, MemberRole::Follower(Some(_)))) => {}
            () = tokio::time::sleep_until(until) => {}
        }
    }

    /// Fails while this member's records may be those of an old copy.
    pub(crate) fn check_not_rolled_back(&self) -> Result<()> {
        let leads = self.member.leads();
        match self.member.provenance() {
            Provenance::Current => Ok(()),
            Provenance::Restarted if !leads || self.records().is_ok() => Ok(()),
            _ => Err(Error::unavailable(format!(
                "{} is checking that its data is the latest; try again",
                self.member.address
            ))),
        }
    }
}

/// Runs `work` to its end even if the caller leaves, unless the term of `tasks` ends first.
pub(crate) async fn detach<T: Send + 'static>(
    tasks: &Tasks,
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tasks.spawn(work).await.ok().flatten().unwrap_or_else(|| {
        let message = "the leader changed before this was confirmed; see whether it was done";
        Err(Error::of(ErrorKind::UnknownOutcome, message))
    })
}
