//! Installs a newer config in this replicaset, whichever message has brought it.

use std::sync::Arc;

use bucketry_core::config::{CATALOG_FORMAT, Config, Phase, Setup};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Result, limits};
use bucketry_engine::{Leader, RecordChange};
use bucketry_tasks::Tasks;

use super::declared::add_local_spaces;
use crate::member::{LocalMember, Push};
use crate::records::BucketRecords;
use crate::term::detach;

const CREATED_AT_ONCE: usize = 16_384;

pub(crate) struct ConfigInstaller {
    pub member: LocalMember,
    pub leader: Arc<dyn Leader>,
    pub tasks: Tasks,
    pub records: Arc<BucketRecords>,
    pub declared: Arc<[SpaceDef]>,
    /// Held from reading the setup until a new one is committed.
    pub configuring: tokio::sync::Mutex<()>,
}

impl ConfigInstaller {
    pub(crate) async fn pushed(self: &Arc<Self>, push: Push) -> Result<()> {
        self.member.check_name(&push.replicaset)?;
        self.install(Some(push.config)).await?;
        if push.guarded.is_empty() {
            return Ok(());
        }
        // The work goes on if the coordinator stops waiting, so a repeat gets further.
        let leader = self.leader.clone();
        detach(&self.tasks, async move { leader.guard_tables(&push.guarded).await }).await
    }

    /// Commits the setup that follows from a config, if it is newer, and the declared local spaces.
    pub(crate) async fn install(self: &Arc<Self>, config: Option<Arc<Config>>) -> Result<()> {
        if let Some(config) = &config {
            self.member.check_cluster(&config.cluster)?;
            limits::check_format("the catalog", config.format, CATALOG_FORMAT)?;
        }
        let this = self.clone();
        detach(&self.tasks, async move {
            let _configuring = this.configuring.lock().await;
            let old = this.member.setup();
            let mut new = Setup::clone(&old);
            if let Some(config) = config.filter(|config| config.version > old.config.version) {
                if !old.is_initialized() {
                    new.replicaset = config.replicaset_named(&this.member.replicaset)?.id;
                }
                new.config = config;
            }
            if new.is_initialized() {
                add_local_spaces(&mut new, &this.declared);
            }
            if new.config.version > old.config.version || new.local_spaces != old.local_spaces {
                this.leader.configure(Arc::new(new)).await?;
            }
            this.create_initial_buckets().await
        })
        .await
    }

    /// Records are never deleted, so a late repeat finds one and creates no bucket twice.
    async fn create_initial_buckets(&self) -> Result<()> {
        let setup = self.member.setup();
        let Some(Phase::Joining(ranges)) =
            setup.config.replicaset(setup.replicaset).map(|own| &own.phase)
        else {
            return Ok(());
        };
        let assigned =
            ranges.iter().flat_map(|(first, last)| *first..=setup.config.bucket_count.min(*last));
        let absent: Vec<BucketId> =
            assigned.filter(|id| self.member.engine.record(*id).is_none()).collect();
        let new = Record::new(BucketState::Active, 0, 0);
        for batch in absent.chunks(CREATED_AT_ONCE) {
            let changes = batch.iter().map(|&bucket| RecordChange { bucket, old: None, new });
            self.records.transition_all(changes.collect()).await?;
        }
        Ok(())
    }
}
