//! The PostgreSQL engine: a replicaset is one database, and its members stand in front of it.
//!
//! Members store nothing themselves, and replication, backup and promotion stay PostgreSQL's. The
//! application may write its tables directly, so the rules are enforced inside the database: a
//! trigger admits only buckets that are owned here, and every change of a record checks the term.
//!
//! Each folder imports only from those listed after it.
//!
//! - `leadership` elects a leader, which hands each call to one of the parts below.
//! - `cluster_txn` is this database's part in shared writes, migrations and reports.
//! - `adoption` takes in the application's tables, and copies them to a new database.
//! - `txn` runs a transaction on one bucket.
//! - `moves` changes bucket records, and reads and stores chunks.
//! - `log` turns logical replication into the change log.
//! - `schema` tracks the setup and its tables, and puts those under guard.
//! - `rows` maps rows and keys to SQL.
//! - `database` connects to the primary, and installs the functions in `sql`.

mod adoption;
mod cluster_txn;
mod database;
#[cfg(feature = "testing")]
pub mod fuzz;
mod leadership;
mod log;
mod moves;
mod rows;
mod schema;
mod txn;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::alert::Alert;
use bucketry_core::config::{PROVEN_IDENTITY, Setup};
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, Result, space, value};
use bucketry_engine::{ClusterIdentity, Engine, EngineTxn, MemberRole};
use bucketry_pg_client::{Connection, Database};
use bucketry_rpc::messages::FillDatabase;
use bucketry_tasks::Tasks;
use bytes::Bytes;
use tokio::sync::{Notify, watch};

pub use self::database::safeguards;
use self::database::settings;
pub use self::database::settings::apply as with_fixed_settings;
use self::leadership::election;
use self::leadership::member::PgMember;
pub use self::rows::{Kind, quote};

/// `bootstrap` waits this long for the lead, since the first leader must create a replication slot.
const BOOTSTRAP_TIMEOUT: Duration = Duration::from_secs(10);

/// Opens the member of `replicaset` that others know as `address`.
///
/// Fails if the database cannot be reached or lacks a setting or privilege.
pub async fn open(url: &str, replicaset: &str, address: &str) -> Result<Arc<dyn Engine>> {
    let plain = Database::parse(url).await?.with_application_name(format!("bucketry {address}"));
    let database = settings::apply(plain.clone());
    let member = Arc::new(PgMember {
        replicaset: replicaset.to_owned(),
        address: address.to_owned(),
        pool_size: database.number("pool_size", 12)? as usize,
        retention: log::Retention {
            unheld: database.number("log_retention_mb", 256)? << 20,
            limit: database.number("log_limit_mb", 16 << 10)? << 20,
        },
        database,
        plain,
        role: watch::Sender::new(MemberRole::Follower(None)),
        setup: Default::default(),
        records: Default::default(),
        identity: Default::default(),
        transactions: Default::default(),
        alerts: Default::default(),
        wake: Notify::new(),
        tasks: Tasks::default(),
    });
    let (role, setup) = (member.role.subscribe(), member.setup.subscribe());
    let engine = PgEngine { member: member.clone(), role, setup };
    election::start(member).await?;
    Ok(Arc::new(engine))
}

struct PgEngine {
    member: Arc<PgMember>,
    role: watch::Receiver<MemberRole>,
    setup: watch::Receiver<Arc<Setup>>,
}

impl Drop for PgEngine {
    fn drop(&mut self) {
        self.member.tasks.cancel();
    }
}

#[async_trait]
impl Engine for PgEngine {
    fn kinds(&self) -> &'static [space::Engine] {
        &[space::Engine::Postgres]
    }

    fn role(&self) -> &watch::Receiver<MemberRole> {
        &self.role
    }

    fn setup(&self) -> &watch::Receiver<Arc<Setup>> {
        &self.setup
    }

    fn records(&self) -> Vec<(BucketId, Record)> {
        self.member.records.all()
    }

    fn record(&self, bucket: BucketId) -> Option<Record> {
        self.member.records.get(bucket)
    }

    fn identity(&self) -> Option<Arc<ClusterIdentity>> {
        self.member.identity.load_full()
    }

    async fn store_identity(&self, identity: ClusterIdentity) -> Result<Arc<ClusterIdentity>> {
        let sql =
            "UPDATE bucketry._member SET enrolment = coalesce(enrolment, $1) RETURNING enrolment";
        let connection = self.member.connected()?.primary.internal.lease().await?;
        let stored: Vec<u8> = connection.value(sql, &[&value::encode(&identity)?]).await?;
        connection.release();
        self.member.accept_identity(&stored)
    }

    async fn bootstrap(&self, _address: &str) -> Result<()> {
        let sql = "UPDATE bucketry._member SET founder = $1 WHERE founder IS NULL RETURNING 1";
        if !self
            .member
            .connected()?
            .primary
            .internal
            .query(sql, &[&self.member.address])
            .await?
            .is_empty()
        {
            self.member.wake.notify_one();
            let mut role = self.role.clone();
            let leading = role.wait_for(|role| matches!(role, MemberRole::Leader(_)));
            tokio::time::timeout(BOOTSTRAP_TIMEOUT, leading).await.ok();
        }
        Ok(())
    }

    async fn read_stale(&self, bucket: BucketId) -> Result<Box<dyn EngineTxn>> {
        Ok(Box::new(self.member.connected()?.read_stale(bucket).await?))
    }

    async fn fill_database(&self, step: FillDatabase) -> Result<bool> {
        let (primary, setup) =
            (self.member.connected()?.primary.clone(), self.setup.borrow().clone());
        adoption::fill::run(&Connection::open(&primary.server, &primary.tasks).await?, &setup, step)
            .await
    }

    async fn peer_message(&self, _message: Bytes) -> Result<Bytes> {
        Err(Error::invalid("this member keeps its data in PostgreSQL; a cluster uses one engine"))
    }

    fn location(&self) -> Option<String> {
        Some(self.member.database.location(self.setup.borrow().config.format >= PROVEN_IDENTITY))
    }

    fn alerts(&self) -> Vec<Alert> {
        self.member.alerts.current()
    }

    async fn shutdown(&self) -> Result<()> {
        self.member.tasks.stop().await;
        Ok(())
    }
}
