//! Transactions on bucket 0, which has the config as one row, and the feeds' [`cursors`].

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::{Role, require};
use bucketry_core::config::{CATALOG_FORMAT, CLUSTER_SPACE, CURSORS_SPACE, Config};
use bucketry_core::journal::Origin;
use bucketry_core::msgpack::{self, Reader, Token};
use bucketry_core::space::{Engine, Field, FieldType, Purpose, SpaceDef};
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result, key, limits, value};
use bucketry_engine::{Access, EngineTxn};
use bucketry_rpc::messages::{CursorRow, SaveCursor};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::cursors;
use crate::calls::rerun;
use crate::member::LocalMember;
use crate::records::BucketRecords;

const CONFIG_ID: u8 = 1;
const TIME_LIMIT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct ConfigRow {
    id: u8,
    format: u32,
    config: Arc<Config>,
}

/// The catalog's own spaces, yet to be numbered.
pub(crate) fn system_spaces(engine: Engine) -> [SpaceDef; 2] {
    use FieldType::{Int, String};
    let space = |name, key: &[(&str, FieldType)]| SpaceDef {
        key: key.iter().map(|(name, kind)| Field::new(*name, *kind)).collect(),
        ..SpaceDef::new(name, engine, Purpose::Catalog)
    };
    [
        space(CLUSTER_SPACE, &[("id", Int)]),
        space(CURSORS_SPACE, &[("feed", String), ("replicaset", Int), ("part", Int)]),
    ]
}

fn config_key() -> Vec<u8> {
    key::of(&[Token::Int(CONFIG_ID.into())])
}

/// Bounds a transaction on the catalog, and runs it again while it loses conflicts.
async fn with_time_limit<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    tokio::time::timeout(TIME_LIMIT, rerun(attempt)).await.unwrap_or_else(|_| {
        let message = "the catalog did not confirm in time; check the status of its replicaset";
        Err(Error::of(ErrorKind::UnknownOutcome, message))
    })
}

pub(crate) struct Catalog {
    pub member: LocalMember,
    pub records: Arc<BucketRecords>,
    /// Wakes the coordinator after a change.
    pub wakeup: Arc<Notify>,
}

impl Catalog {
    /// Opens bucket 0 and reads the config in it.
    async fn open(&self, write: bool) -> Result<(Box<dyn EngineTxn>, Arc<Config>)> {
        let access = if write { Access::Write(Origin::System) } else { Access::Read };
        let mut txn = self.records.admit(CATALOG_BUCKET, access).await?;
        let own = self.member.setup().config.clone();
        let Some(row) = txn.get(own.space_named(CLUSTER_SPACE)?, &config_key()).await? else {
            return Ok((txn, own));
        };
        let format = Reader::new(msgpack::field(&row, "format")?.unwrap_or_default()).uint()?;
        limits::check_format("the catalog", format, CATALOG_FORMAT)?;
        let stored = msgpack::field(&row, "config")?.unwrap_or_default();
        let version: u64 =
            Reader::new(msgpack::field(stored, "version")?.unwrap_or_default()).uint()?;
        // Members get only committed configs. Theirs is newer than the row only if that was lost
        // or restored from an old copy, or in a new cluster, where the setup is committed first.
        let newest =
            if own.version >= version { own } else { value::decode::<ConfigRow>(&row)?.config };
        Ok((txn, newest))
    }

    pub(crate) async fn read(&self) -> Result<Arc<Config>> {
        let read = || async {
            let (txn, config) = self.open(false).await?;
            txn.commit().await.map(|()| config)
        };
        with_time_limit(read).await.map_err(Error::repeatable)
    }

    /// Commits the next version, unless `change` changes nothing. The cursor rows of feeds and
    /// replicasets that it removes go in the same transaction.
    pub(crate) async fn change(
        &self,
        change: impl Fn(&mut Config) -> Result<()>,
    ) -> Result<Arc<Config>> {
        let config = with_time_limit(|| async {
            let (mut txn, old) = self.open(true).await?;
            let mut new = Config { version: old.version + 1, ..Config::clone(&old) };
            let changed = change(&mut new);
            if changed.is_err() || (Config { version: old.version, ..new.clone() }) == *old {
                return txn.rollback().await.and(changed).map(|()| old);
            }
            let new = Arc::new(new);
            let row = ConfigRow { id: CONFIG_ID, format: new.format, config: new.clone() };
            let row = value::encode(&row)?;
            limits::check_size("catalog", row.len(), limits::ROW_BYTES)?;
            txn.write(old.space_named(CLUSTER_SPACE)?, config_key(), Some(row.into())).await?;
            cursors::remove_orphans(&mut *txn, &old, &new).await?;
            txn.commit().await.map(|()| new)
        })
        .await?;
        self.wakeup.notify_one();
        Ok(config)
    }

    pub(crate) async fn save_log_summary(&self, of: ReplicasetId, data: Bytes) -> Result<()> {
        let save = || async {
            let (mut txn, config) = self.open(true).await?;
            cursors::save_summary(&mut *txn, &config, of, data.clone()).await?;
            txn.commit().await
        };
        with_time_limit(save).await
    }

    pub(crate) async fn save_cursor(&self, request: SaveCursor, role: Role) -> Result<()> {
        if request.feed.starts_with('_') {
            require(Some(role), Role::Admin, "a view's feed")?;
        }
        let save = || async {
            let (mut txn, config) = self.open(true).await?;
            cursors::save(&mut *txn, &config, &request).await?;
            txn.commit().await
        };
        with_time_limit(save).await
    }

    pub(crate) async fn load_cursor(&self, feed: &str) -> Result<Vec<CursorRow>> {
        let load = || async {
            let (mut txn, config) = self.open(false).await?;
            let rows = cursors::load(&mut *txn, &config, feed).await?;
            txn.commit().await.map(|()| rows)
        };
        with_time_limit(load).await
    }
}
