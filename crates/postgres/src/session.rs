//! A member's link to the primary, over which it follows the leader or takes the lead.
//!
//! The lead is a session lock on one control connection. When that connection ends, so do the term
//! and every other connection of the session.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_engine::Role;
use bucketry_pg_client::{Connection, Database, Pool};
use bucketry_tasks::{Backoff, Tasks};
use tokio::time::timeout;

use super::leader::Term;
use super::records::Stored;
use super::schema::Schema;
use super::{Member, guard, health, install, slot};

const BEAT: Duration = Duration::from_millis(200);
/// Either side gives the other up after this long a silence.
const SILENCE: Duration = Duration::from_secs(10);

/// Each member holds a shared lock named by its address, which shows others that it runs.
pub const PRESENT: &str = "EXISTS (
    SELECT FROM pg_locks WHERE locktype = 'advisory' AND classid = 1651862389
        AND objid = hashtext(address)::oid
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))";

/// A leader that hangs loses the lead, but its transactions would keep their locks.
const EVICT: &str = "
    SELECT pg_terminate_backend(a.pid) FROM pg_stat_activity a, bucketry._member
    WHERE leader <> $1 AND application_name = left('bucketry ' || leader, 63)
        AND datname = current_database() AND usename = session_user
        AND a.pid IN (SELECT pid FROM pg_locks WHERE classid = 1651862388
            UNION SELECT pid FROM pg_stat_activity WHERE state LIKE 'idle in%' OR backend_xid IS NOT NULL)";

pub struct Session {
    pub member: Arc<Member>,
    /// The one host that was found to be the primary.
    pub server: Database,
    pub calls: Arc<Pool>,
    /// Apart, so that writers who wait for a move cannot starve it.
    pub moves: Arc<Pool>,
    pub clean_ups: Arc<Pool>,
    pub chores: Arc<Pool>,
    pub tasks: Tasks,
    pub standbys: super::standbys::Standbys,
    /// As this server last showed it. The lock puts refreshes in one order.
    schema: tokio::sync::Mutex<Arc<Schema>>,
    guarding: tokio::sync::Mutex<()>,
}

/// The control connection. Dropping it ends the session.
pub struct Control {
    session: Arc<Session>,
    connection: Connection,
}

impl Drop for Control {
    fn drop(&mut self) {
        self.session.tasks.cancel();
        self.session.member.session.store(None);
        self.session.member.alerts.clear();
        self.session.member.role.send_replace(Role::Follower(None));
    }
}

impl Session {
    pub async fn connect(member: &Arc<Member>, starting: bool) -> Result<Control> {
        let tasks = member.tasks.child();
        let (server, connection) = find_primary(&member.database, &tasks).await?;
        let server = super::settings::override_defaults(server, &connection).await?;
        let pool = |size| Pool::new(server.clone(), size, tasks.clone());
        let [calls, moves, clean_ups, chores] = [member.pool_size, 4, 2, 4].map(pool);
        let (member, (schema, guarding)) = (member.clone(), Default::default());
        let session = Arc::new(Self {
            member,
            server,
            calls,
            moves,
            clean_ups,
            chores,
            tasks,
            schema,
            guarding,
            standbys: Default::default(),
        });
        let control = Control { session: session.clone(), connection };
        let (member, connection) = (&session.member, &control.connection);
        if starting {
            install::install(connection).await?;
        }
        let sql = "SELECT pg_advisory_lock_shared(1651862389, hashtext($1)), enrolment FROM bucketry._member";
        let enrolment = connection.row(sql, &[&member.address]).await?;
        enrolment
            .get::<_, Option<_>>(1)
            .map(|stored| member.learn_enrolment(stored))
            .transpose()?;
        member.records.reset(Stored::load_all(connection).await?);
        session.reload(None).await?;
        connection.script(&format!("SET idle_session_timeout = {}", SILENCE.as_millis())).await?;
        member.session.store(Some(session.clone()));
        Ok(control)
    }

    /// Reads the setup and the tables afresh. A leader gives its `term`, and guards them too.
    pub async fn reload(&self, term: Option<i64>) -> Result<Arc<Schema>> {
        let schema = self.refresh().await?;
        let Some(term) = term.filter(|_| !schema.pending.is_empty()) else { return Ok(schema) };
        let _alone = self.guarding.lock().await;
        let mut failures = Vec::new();
        for (space, guard) in &self.refresh().await?.pending {
            let connection = self.chores.lease().await?;
            match guard.install(&connection, term).await {
                Ok(()) => connection.release(),
                Err(error) => failures.push((*space, error)),
            }
        }
        let schema = self.refresh().await?;
        for (space, error) in failures {
            schema.pending.get(&space).into_iter().for_each(|it| it.set_fault(error.clone()));
        }
        Ok(schema)
    }

    /// A refresh under way may have read an older setup, and the next beat then comes here again.
    async fn catch_up(self: Arc<Self>) {
        if self.schema.try_lock().is_ok() {
            self.refresh().await.ok();
        }
    }

    async fn refresh(&self) -> Result<Arc<Schema>> {
        let mut schema = self.schema.lock().await;
        let connection = self.chores.lease().await?;
        *schema = schema.refresh(&connection).await?;
        connection.release();
        self.member.schema.store(schema.clone());
        self.member.setup.send_if_modified(|setup| {
            let changed = *setup != schema.setup;
            *setup = schema.setup.clone();
            changed
        });
        Ok(schema.clone())
    }

    /// What an error means once the session is over.
    pub fn explain(&self, error: Error) -> Error {
        match error.kind() {
            ErrorKind::Unavailable if self.tasks.is_cancelled() => Error::not_leader(None),
            _ => error,
        }
    }

    /// The members that the catalog lists for this replicaset.
    pub fn listed(&self) -> Option<Vec<String>> {
        let setup = &self.member.schema.load().setup;
        setup.config.replicaset(setup.replicaset).map(|own| own.members.clone())
    }
}

async fn find_primary(database: &Database, tasks: &Tasks) -> Result<(Database, Connection)> {
    let attempts = database.servers().map(|server| {
        Box::pin(async move { Connection::open(&server, tasks).await.map(|open| (server, open)) })
    });
    futures::future::select_ok(attempts).await.map(|(found, _)| found)
}

pub async fn keep_connected(member: Arc<Member>, first: Control) {
    let mut control: Result<_> = Ok(first);
    let mut backoff = Backoff::from_millis(50, 1000);
    loop {
        match control {
            Ok(control) => {
                member.alerts.clear();
                backoff = Backoff::from_millis(50, 1000);
                tokio::select! {
                    biased;
                    () = control.session.tasks.cancelled() => {}
                    ended = control.run() => if let Err(error) = ended {
                        tracing::warn!(%error, "reconnecting to PostgreSQL");
                    }
                }
            }
            Err(error) => {
                let remedy = "start the primary, or promote a standby that the URL names";
                member
                    .alerts
                    .set("link", [Alert::new("postgres_unreachable", error.to_string(), remedy)]);
            }
        }
        backoff.pause().await;
        control = Session::connect(&member, false).await;
    }
}

/// What `bucketry._member` says.
struct Office {
    term: i64,
    leader: Option<String>,
    /// This member has the best claim to the lead, should it be free.
    eligible: bool,
}

impl Control {
    async fn run(&self) -> Result<()> {
        let (session, member) = (&self.session, &self.session.member);
        for beat in 0.. {
            let office = self.look(beat).await?;
            let lock = "SELECT pg_try_advisory_lock(1651862388, -1)";
            if office.eligible && self.connection.value(lock, &[]).await? {
                break;
            }
            let leader = office.leader.filter(|leader| *leader != member.address);
            member.role.send_if_modified(|role| {
                let same = matches!(role, Role::Follower(known) if *known == leader);
                *role = Role::Follower(leader);
                !same
            });
            timeout(BEAT, member.wake.notified()).await.ok();
        }
        tokio::select! {
            biased;
            ended = self.hold_office() => ended,
            failed = lead(session) => failed.map(drop),
            never = health::watch(session) => match never {},
        }
    }

    /// Returns when a member with a better claim runs.
    async fn hold_office(&self) -> Result<()> {
        for beat in 0.. {
            let office = self.look(beat).await?;
            let role = self.session.member.role.borrow().clone();
            let deposed =
                matches!(role, Role::Leader(own) if own.term() < office.term.cast_unsigned());
            if deposed || !office.eligible {
                break;
            }
            tokio::time::sleep(BEAT).await;
        }
        Ok(())
    }

    /// A member that is not listed leads only while no listed one runs: its address may have changed.
    async fn look(&self, beat: u64) -> Result<Office> {
        let (session, member) = (&self.session, &self.session.member);
        let sql = format!(
            "SELECT term, (SELECT address FROM (SELECT leader) l (address) WHERE {PRESENT}),
                founder IS NOT NULL AND CASE
                    WHEN heir_until > now() THEN heir = $1
                    WHEN $1 = ANY (coalesce($2, ARRAY[founder])) THEN true
                    ELSE NOT EXISTS (SELECT FROM unnest(coalesce($2, ARRAY[founder])) address WHERE {PRESENT})
                END,
                enrolment, revision
            FROM bucketry._member, bucketry._setup"
        );
        let look = async {
            if beat.is_multiple_of(5) {
                member.records.refresh(&self.connection).await?;
            }
            self.connection.row(&sql, &[&member.address, &session.listed()]).await
        };
        let silent = |_| Error::unavailable(format!("{} does not answer", session.server));
        let row = timeout(SILENCE, look).await.map_err(silent)??;
        if let Some(stored) = row.get(3) {
            member.learn_enrolment(stored)?;
        }
        if row.get::<_, i64>(4) > member.schema.load().revision {
            // It may have to wait for a connection or inspect many tables, and the beat must go on.
            timeout(BEAT * 10, session.tasks.spawn(session.clone().catch_up())).await.ok();
        }
        Ok(Office { term: row.get(0), leader: row.get(1), eligible: row.get(2) })
    }
}

/// The new term's commit waits for the standbys, and so confirms all that came before it.
async fn lead(session: &Arc<Session>) -> Result<Infallible> {
    let (member, connection) = (&session.member, session.chores.lease().await?);
    connection.query(EVICT, &[&member.address]).await?;
    let sql = "UPDATE bucketry._member SET term = term + 1, leader = $1, heir_until = NULL RETURNING term";
    let number: i64 = connection.value(sql, &[&member.address]).await?;
    member.records.learn(Stored::load_all(&connection).await?);
    let schema = session.reload(None).await?;
    let created = Vec::from_iter(schema.sharded().filter(|table| table.attached.is_none()));
    guard::update_created(&connection, &created).await?;
    connection.release();
    let term = Arc::new(Term::new(session.clone(), number));
    let announce = async {
        // The log of a new replicaset must hold everything.
        if !schema.setup.is_initialized() {
            term.log.ready().await;
        }
        member.role.send_replace(Role::Leader(term.clone()));
    };
    Ok(tokio::join!(announce, slot::tend(&term)).1)
}
