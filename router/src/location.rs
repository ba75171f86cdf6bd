//! Where each replicaset's database is, and pools that last as long as that is true.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use bucketry_core::{Error, ReplicasetId, Result};
use bucketry_pg_client::{Address, Database, DatabaseServer};
use bucketry_routing::ReplicasetHandle;
use bucketry_rpc::messages::GetDatabase;
use bucketry_tasks::{OwnedTasks, Tasks};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A replicaset's database, as its members reach it. It holds no credentials.
///
/// It displays as a libpq `keyword=value` string, to which you add `user` and `password`. A router
/// gives out equal locations until one is [retired](Self::retired), so they can be a map's keys.
#[derive(Clone)]
pub struct Location(Arc<Details>);

struct Details {
    id: ReplicasetId,
    replicaset: String,
    /// This is the location as the member sent it. A login takes its TLS settings from it.
    text: String,
    address: Address,
    /// This is cancelled when the location is retired.
    lifetime: Tasks,
}

impl Location {
    /// The replicaset's name.
    pub fn replicaset(&self) -> &str {
        &self.0.replicaset
    }

    /// The primary and its standbys, in no known order. The guard fails on a standby.
    pub fn servers(&self) -> Vec<DatabaseServer> {
        self.0.address.servers()
    }

    /// The database's name.
    pub fn database(&self) -> &str {
        self.0.address.database()
    }

    /// The members' `sslmode`, in libpq's words. Use none that is weaker.
    pub fn ssl_mode(&self) -> &str {
        self.0.address.ssl_mode()
    }

    /// The members' `sslrootcert`, which is a path on their machines.
    pub fn root_certificate(&self) -> Option<&Path> {
        self.0.address.root_certificate()
    }

    /// Whether the members have `channel_binding=require`.
    pub fn requires_channel_binding(&self) -> bool {
        self.0.address.requires_channel_binding()
    }

    /// Returns when the replicaset has been removed, its members name other servers, or the router
    /// is gone.
    pub async fn retired(&self) {
        self.0.lifetime.cancelled().await;
    }

    fn is_retired(&self) -> bool {
        self.0.lifetime.is_cancelled()
    }

    #[doc(hidden)]
    pub fn replicaset_id(&self) -> ReplicasetId {
        self.0.id
    }

    /// Returns the same login at this location.
    #[doc(hidden)]
    pub fn with_login(&self, login: &Database) -> Result<Database> {
        login.at(&self.0.text)
    }
}

impl PartialEq for Location {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Location {}

impl Hash for Location {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.address.fmt(f)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {self}", self.0.replicaset)
    }
}

/// The locations that a router and its clones have been told.
#[derive(Default)]
pub(crate) struct Locations(Mutex<BTreeMap<ReplicasetId, Location>>);

impl Locations {
    pub(crate) async fn of(&self, owner: &ReplicasetHandle, deadline: Instant) -> Result<Location> {
        let known = self.0.lock().get(&owner.id).cloned();
        match known {
            Some(location) => Ok(location),
            None => self.refresh(owner, deadline).await,
        }
    }

    /// Asks a member, and retires the known location if the answer differs.
    pub(crate) async fn refresh(&self, owner: &ReplicasetHandle, by: Instant) -> Result<Location> {
        let text = owner.client.rpc(&GetDatabase {}, by).await.map_err(Error::repeatable)?;
        let text = text.ok_or_else(|| {
            Error::invalid("this cluster does not run on PostgreSQL; call a procedure instead")
        })?;
        let mut known = self.0.lock();
        if let Some(same) = known.get(&owner.id).filter(|known| known.0.text == text) {
            return Ok(same.clone());
        }
        let (address, lifetime) = (Address::parse(&text)?, owner.tasks.child());
        let details =
            Details { id: owner.id, replicaset: owner.name.clone(), text, address, lifetime };
        let location = Location(Arc::new(details));
        known.retain(|_, known| !known.is_retired());
        if let Some(old) = known.insert(owner.id, location.clone()) {
            old.0.lifetime.cancel();
        }
        Ok(location)
    }
}

/// A driver's pool for each [`Location`], which is dropped when that is retired.
pub struct PoolMap<P> {
    pools: Arc<Mutex<HashMap<Location, P>>>,
    tasks: OwnedTasks,
}

impl<P: Clone + Send + 'static> PoolMap<P> {
    /// The location's pool. If it has none, `open` makes one, which should connect on demand.
    pub fn get_or_open<E>(
        &self,
        location: &Location,
        open: impl FnOnce() -> Result<P, E>,
    ) -> Result<P, E> {
        let mut pools = self.pools.lock();
        if let Some(pool) = pools.get(location) {
            return Ok(pool.clone());
        }
        let pool = open()?;
        pools.insert(location.clone(), pool.clone());
        let (pools, location) = (Arc::downgrade(&self.pools), location.clone());
        self.tasks.spawn(async move {
            location.retired().await;
            pools.upgrade().and_then(|pools| pools.lock().remove(&location));
        });
        Ok(pool)
    }

    /// The pools that are open.
    pub fn pools(&self) -> Vec<P> {
        self.pools.lock().values().cloned().collect()
    }
}

impl<P> Default for PoolMap<P> {
    fn default() -> Self {
        Self { pools: Arc::default(), tasks: OwnedTasks::default() }
    }
}

impl<P> fmt::Debug for PoolMap<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.pools.lock().keys()).finish()
    }
}
