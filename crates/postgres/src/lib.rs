//! The PostgreSQL engine: a replicaset is one database, and its members stand in front of it.
//!
//! Members keep nothing themselves. The one that holds an advisory lock leads, and replication,
//! backup and promotion stay PostgreSQL's. `sql/` holds what is installed in the database.

mod alterations;
mod attach;
mod chunk;
mod encoding;
mod facts;
mod guard;
mod health;
mod install;
mod keys;
mod leader;
mod locks;
mod log;
mod occupied;
mod outgoing;
mod records;
mod rows;
pub mod safeguards;
mod schema;
mod sequences;
mod session;
mod settings;
mod sizes;
mod slot;
mod standbys;
mod table;
mod txn;
mod values;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use async_trait::async_trait;
use bucketry_core::alert::Alert;
use bucketry_core::config::{PROVEN_IDENTITY, Setup};
use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, Result, space, value};
use bucketry_engine::{ClusterIdentity, Engine, Role, Txn};
use bucketry_pg_client::Database;
use bucketry_tasks::Tasks;
use bytes::Bytes;
use tokio::sync::{Notify, watch};

use self::health::Alerts;
use self::records::Records;
use self::schema::Schema;
use self::session::Session;

/// A hung member must not hold its locks for ever.
const SETTINGS: &str = "-c synchronous_commit=on -c jit=off \
    -c default_transaction_isolation=read\\ committed -c statement_timeout=0 -c lock_timeout=0 \
    -c idle_in_transaction_session_timeout=120s -c idle_session_timeout=0";

/// How long `found` waits for the lead, which the first time needs a replication slot.
const FOUNDING: Duration = Duration::from_secs(10);

/// Opens the member of `replicaset` that others know as `address`.
///
/// Fails if the database cannot be reached or lacks a setting or privilege.
pub async fn open(url: &str, replicaset: &str, address: &str) -> Result<Arc<dyn Engine>> {
    let database = Database::parse(url).await?.refusing_row_security().with_options(SETTINGS);
    let database = database.with_fixed_options(&settings::options());
    let database = database.with_application_name(format!("bucketry {address}"));
    let member = Arc::new(Member {
        replicaset: replicaset.to_owned(),
        address: address.to_owned(),
        pool_size: database.number("pool_size", 12)? as usize,
        retention: log::Retention {
            unheld: database.number("log_retention_mb", 256)? << 20,
            limit: database.number("log_limit_mb", 16 << 10)? << 20,
        },
        database,
        role: watch::Sender::new(Role::Follower(None)),
        setup: Default::default(),
        schema: Default::default(),
        records: Default::default(),
        enrolment: Default::default(),
        session: Default::default(),
        alerts: Default::default(),
        wake: Notify::new(),
        tasks: Tasks::default(),
    });
    let (role, setup) = (member.role.subscribe(), member.setup.subscribe());
    let engine = Postgres { member: member.clone(), role, setup };
    let first = match Session::connect(&member, true).await {
        // A new leader ends the last one's connections, also if that has restarted meanwhile.
        Err(error) if error.is_transient() => Session::connect(&member, true).await,
        first => first,
    }?;
    member.tasks.spawn(session::keep_connected(member.clone(), first));
    Ok(Arc::new(engine))
}

/// What outlasts a connection to the primary.
struct Member {
    replicaset: String,
    address: String,
    database: Database,
    pool_size: usize,
    retention: log::Retention,
    role: watch::Sender<Role>,
    setup: watch::Sender<Arc<Setup>>,
    schema: ArcSwap<Schema>,
    records: Records,
    enrolment: ArcSwapOption<ClusterIdentity>,
    session: ArcSwapOption<Session>,
    alerts: Alerts,
    /// Makes the session look at the database now.
    wake: Notify,
    tasks: Tasks,
}

impl Member {
    fn session(&self) -> Result<Arc<Session>> {
        let lost = || Error::unavailable(format!("{} cannot be reached; try again", self.database));
        self.session.load_full().ok_or_else(lost)
    }

    fn learn_enrolment(&self, stored: &[u8]) -> Result<Arc<ClusterIdentity>> {
        let enrolment: Arc<ClusterIdentity> = value::decode(stored)?;
        if enrolment.replicaset != self.replicaset {
            return Err(Error::invalid(format!(
                "the database belongs to replicaset {}, not {}; give each replicaset a database of its own",
                enrolment.replicaset, self.replicaset
            )));
        }
        if self.enrolment.load().as_ref().is_some_and(|own| own.cluster != enrolment.cluster) {
            return Err(Error::blocked(format!(
                "{} now belongs to another cluster; put the replicaset's own database back",
                self.database
            )));
        }
        self.enrolment.store(Some(enrolment.clone()));
        Ok(enrolment)
    }
}

struct Postgres {
    member: Arc<Member>,
    role: watch::Receiver<Role>,
    setup: watch::Receiver<Arc<Setup>>,
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.member.tasks.cancel();
    }
}

#[async_trait]
impl Engine for Postgres {
    fn kinds(&self) -> &'static [space::Engine] {
        &[space::Engine::Postgres]
    }

    fn role(&self) -> &watch::Receiver<Role> {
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
        self.member.enrolment.load_full()
    }

    async fn store_identity(&self, enrolment: ClusterIdentity) -> Result<Arc<ClusterIdentity>> {
        let sql =
            "UPDATE bucketry._member SET enrolment = coalesce(enrolment, $1) RETURNING enrolment";
        let connection = self.member.session()?.chores.lease().await?;
        let stored: Vec<u8> = connection.value(sql, &[&value::encode(&enrolment)?]).await?;
        connection.release();
        self.member.learn_enrolment(&stored)
    }

    async fn bootstrap(&self, _address: &str) -> Result<()> {
        let sql = "UPDATE bucketry._member SET founder = $1 WHERE founder IS NULL RETURNING 1";
        if !self.member.session()?.chores.query(sql, &[&self.member.address]).await?.is_empty() {
            self.member.wake.notify_one();
            let mut role = self.role.clone();
            let leading = role.wait_for(|role| matches!(role, Role::Leader(_)));
            tokio::time::timeout(FOUNDING, leading).await.ok();
        }
        Ok(())
    }

    async fn read_stale(&self, bucket: BucketId) -> Result<Box<dyn Txn>> {
        Ok(Box::new(txn::read_stale(self.member.session()?, bucket).await?))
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
