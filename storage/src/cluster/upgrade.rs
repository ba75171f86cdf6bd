//! Raising the catalog's format, once every member reads the new one.
//!
//! Members upgrade one at a time, and until the last has, any of them may go back. So whatever an
//! older release could not read waits for the format: see `Config::require_format`.

use std::collections::BTreeSet;
use std::time::Duration;

use bucketry_core::Result;
use bucketry_core::config::{CATALOG_FORMAT, Config};
use bucketry_rpc::messages::LeaderReport;
use bucketry_tasks::deadline_in;
use futures::future::join_all;

use super::ClusterEditor;

const IDENTIFY_TIMEOUT: Duration = Duration::from_secs(2);

impl ClusterEditor {
    /// `leads` are the reports of the replicasets in `config` that have a leader.
    pub(crate) async fn raise_format(
        &self,
        config: &Config,
        leads: &[&LeaderReport],
    ) -> Result<()> {
        if config.format >= CATALOG_FORMAT || leads.len() < config.replicasets.len() {
            return Ok(());
        }
        // A member that is no longer listed may still vote.
        let listed = config.replicasets.iter().flat_map(|replicaset| &replicaset.members);
        let members: BTreeSet<_> =
            listed.chain(leads.iter().flat_map(|lead| &lead.voters)).collect();
        let (dialer, deadline) = (self.peers.dialer(), deadline_in(IDENTIFY_TIMEOUT));
        let read_by = |address: String| async move {
            let member = dialer.peer(&address).identify(deadline).await.ok();
            let member = member.filter(|member| member.cluster.as_ref() == Some(&config.cluster));
            member.map_or(config.format, |member| member.format)
        };
        let formats = join_all(members.into_iter().cloned().map(read_by)).await;
        let format = formats.into_iter().fold(CATALOG_FORMAT, u32::min);
        if format <= config.format {
            return Ok(());
        }
        let raise = |latest: &mut Config| {
            // A member that was added meanwhile has not been asked.
            if latest.replicasets == config.replicasets {
                latest.format = latest.format.max(format);
            }
            Ok(())
        };
        let raised = self.catalog.change(raise).await?;
        tracing::info!(format = raised.format, "every member reads the catalog's new format");
        self.peers.publish_config(&raised).await
    }
}
