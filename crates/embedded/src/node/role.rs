//! Starting and ending terms of leadership, as Raft elects and deposes this member.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bucketry_engine::MemberRole;
use openraft::async_runtime::WatchReceiver;
use tokio::time::sleep;

use crate::leader::RaftLeader;
use crate::log::entry::LeaderId;
use crate::raft::member::RaftMember;

/// Ends a term when the task that started it goes.
struct RunningTerm(Arc<RaftLeader>);

impl Drop for RunningTerm {
    fn drop(&mut self) {
        self.0.queue.close();
    }
}

/// Runs a leader for as long as Raft has this member lead.
pub async fn follow_role(member: Arc<RaftMember>, current: Arc<ArcSwapOption<RaftLeader>>) {
    let mut metrics = member.raft.server_metrics();
    let leading = || {
        let metrics = member.raft.server_metrics().borrow_watched().clone();
        (metrics.state.is_leader() && metrics.vote.committed).then_some(metrics.vote.leader_id)
    };
    loop {
        let leader = member.other_leader();
        member.role.send_if_modified(|role| {
            let is_news = !matches!(role, MemberRole::Follower(known) if *known == leader);
            *role = MemberRole::Follower(leader);
            is_news
        });
        let Some(id) = leading() else {
            if metrics.changed().await.is_err() {
                return;
            }
            continue;
        };
        let deposed = async { while leading() == Some(id) && metrics.changed().await.is_ok() {} };
        tokio::select! {
            biased;
            () = deposed => {}
            () = lead(&member, id, &current) => {}
        }
        if member.raft.metrics().borrow_watched().running_state.is_err() {
            return;
        }
        sleep(Duration::from_millis(10)).await;
    }
}

async fn lead(member: &Arc<RaftMember>, id: LeaderId, current: &ArcSwapOption<RaftLeader>) {
    drop(member.handover.lock().await);
    if let Some(term) = RaftLeader::start(member.clone(), id).await.map(RunningTerm) {
        current.store(Some(term.0.clone()));
        term.0.announce();
        term.0.queue.lease.expired().await;
    }
}
