//! One cluster transaction of a migration.

use std::time::Duration;

use bucketry_core::{Error, ErrorKind, Result, SHARED_BUCKET};
use bucketry_rpc::messages::{
    AppliedMigration, LockMode, MigrationScope, MigrationStep, PlanAdoption, SessionReply,
    SessionStep,
};
use futures::future::try_join_all;

use super::alike;
use crate::Admin;
use crate::cluster_txn::{ClusterTransaction, Output, Retries, Session, unexpected};

/// Writers queue behind a request for a table's lock, so the first is brief. The last outlasts
/// `deadlock_timeout`, after which autovacuum gives way.
const FIRST_LOCK_WAIT: Duration = Duration::from_millis(200);
const LONGEST_LOCK_WAIT: Duration = Duration::from_millis(1600);

pub(super) struct Run<'a> {
    pub purpose: &'a str,
    pub scope: MigrationScope,
    pub sql: &'a str,
    pub flags: &'a PlanAdoption,
    pub record: Option<AppliedMigration>,
}

/// How to run the next attempt, given how the earlier ones failed.
struct Attempt {
    lock_wait: Duration,
    /// The SQL is split only where its rows are wanted, or sequences must be divided in between.
    statements: Vec<String>,
    /// These sequences are made by the SQL, which also numbers sharded rows with them.
    sequences: Vec<String>,
}

enum Outcome {
    Committed { has_space_changes: bool },
    AppliedEarlier,
    Undivided(Vec<String>),
}

pub(super) fn listed(reply: SessionReply) -> Result<Vec<AppliedMigration>> {
    match reply {
        SessionReply::Migrations(applied) => Ok(applied),
        _ => Err(unexpected()),
    }
}

pub(super) fn changed(applied: &AppliedMigration) -> Error {
    let message = format!(
        "{} has changed since it was applied; put it back, and make the change in a new file",
        applied.name
    );
    Error::of(ErrorKind::SchemaMismatch, message)
}

impl Admin {
    /// Returns false if another caller has committed the migration first.
    pub(super) async fn run_migration(
        &self,
        run: &Run<'_>,
        mut output: Option<&mut Output<'_>>,
    ) -> Result<bool> {
        let statements = match output {
            Some(_) => self.split(run.purpose, run.sql).await?,
            None => vec![run.sql.to_owned()],
        };
        let mut attempt = Attempt { lock_wait: FIRST_LOCK_WAIT, statements, sequences: Vec::new() };
        let mut retries = Retries::until(self.deadline());
        loop {
            let txn = match ClusterTransaction::begin(
                self,
                run.purpose,
                LockMode::Migrate,
                retries.deadline,
            )
            .await
            {
                Ok(txn) => txn,
                Err(error) => {
                    retries.after(error).await?;
                    continue;
                }
            };
            let outcome = self.attempt(&txn, run, &attempt, output.as_deref_mut()).await;
            txn.release().await.ok();
            let error = match outcome {
                Ok(Outcome::AppliedEarlier) => return Ok(false),
                Ok(Outcome::Committed { has_space_changes }) => {
                    return self.follow_up(&txn, has_space_changes).await.map(|()| true);
                }
                Ok(Outcome::Undivided(sequences)) if attempt.sequences.is_empty() => {
                    attempt.statements = self.split(run.purpose, run.sql).await?;
                    (attempt.sequences, retries) = (sequences, Retries::until(self.deadline()));
                    Error::unavailable("its new sequences must be divided first")
                }
                Ok(Outcome::Undivided(sequences)) => Error::invalid(format!(
                    "every database would give out the same numbers of {}; create the sequence in an earlier statement than the one that uses it",
                    sequences.join(", ")
                )),
                Err(error) => error,
            };
            attempt.lock_wait = (attempt.lock_wait * 2).min(LONGEST_LOCK_WAIT);
            let error = match &mut output {
                Some(output) => output.discard(error)?,
                None => error,
            };
            retries.after(error).await?;
        }
    }

    async fn follow_up(&self, txn: &ClusterTransaction, has_space_changes: bool) -> Result<()> {
        let finish = async {
            if has_space_changes {
                txn.await_spaces().await?;
            }
            if txn.sessions.len() > 1 { self.divide_new_sequences().await } else { Ok(()) }
        };
        finish.await.map_err(|error| {
            Error::blocked(format!(
                "it is committed, and the members finish it once they can: {error}"
            ))
        })
    }

    async fn attempt(
        &self,
        txn: &ClusterTransaction,
        run: &Run<'_>,
        attempt: &Attempt,
        output: Option<&mut Output<'_>>,
    ) -> Result<Outcome> {
        if let Some(record) = &run.record
            && is_applied(txn, record).await?
        {
            return Ok(Outcome::AppliedEarlier);
        }
        if run.scope != MigrationScope::First && !run.sql.is_empty() {
            txn.hold_moves().await?;
        }
        let sessions = match run.scope {
            MigrationScope::All => &txn.sessions[..],
            MigrationScope::First => txn.sessions.get(..1).unwrap_or_default(),
            MigrationScope::Shared => {
                let owner = self.bucket_info(SHARED_BUCKET).await?.replicaset;
                let owner = txn.session_of(self.routing.config().replicaset_named(&owner)?.id)?;
                owner.script(format!("SELECT bucketry.guard({SHARED_BUCKET})")).await?;
                std::slice::from_ref(owner)
            }
        };
        let decider = sessions
            .first()
            .ok_or_else(|| Error::unavailable("the cluster is being initialized"))?;
        let is_compared = run.scope != MigrationScope::Shared && !run.sql.is_empty();
        let compared = if is_compared { &txn.sessions[..] } else { &[] };
        let objects = alike::objects(compared).await?;
        let begin = |session: &Session| {
            let id = (session.replicaset() == decider.replicaset()).then(|| txn.id.clone());
            SessionStep::from(MigrationStep::Begin(run.scope, id))
        };
        try_join_all(Vec::from_iter(sessions.iter().map(|it| it.step(begin(it))))).await?;
        attempt.run(sessions, output).await?;
        let finish = SessionStep::from(MigrationStep::Finish(run.flags.clone()));
        let mut migrated = Vec::new();
        for (session, reply) in sessions.iter().zip(attempt.on_each(sessions, finish).await?) {
            let SessionReply::Migrated(database) = reply else { return Err(unexpected()) };
            migrated.push((session.name(), database));
        }
        let mut undivided = Vec::from_iter(migrated.iter().flat_map(|it| it.1.undivided.clone()));
        undivided.sort();
        undivided.dedup();
        if !undivided.is_empty() {
            return Ok(Outcome::Undivided(undivided));
        }
        alike::check_objects(compared, run.scope, &objects).await?;
        let differing = alike::check_tables(&migrated)?;
        for session in sessions {
            for table in &differing {
                let (table, is_source) =
                    (escape(table), session.replicaset() == decider.replicaset());
                session
                    .script(format!("SELECT bucketry._recopy_shared(E'{table}', {is_source})"))
                    .await?;
            }
        }
        let mut script = |sql| decider.script(sql);
        if run.scope == MigrationScope::Shared || !differing.is_empty() {
            txn.copy_shared_rows(decider.replicaset(), &mut script).await?;
        }
        if let Some(record) = run.record.clone() {
            txn.on_each(SessionStep::from(MigrationStep::Record(record))).await?;
        }
        txn.commit(decider.replicaset(), true, &mut script).await?;
        Ok(Outcome::Committed {
            has_space_changes: migrated.iter().any(|it| !it.1.changes.is_empty()),
        })
    }
}

impl Attempt {
    async fn on_each(&self, sessions: &[Session], step: SessionStep) -> Result<Vec<SessionReply>> {
        try_join_all(Vec::from_iter(
            sessions.iter().map(|it| it.step_waiting(step.clone(), self.lock_wait)),
        ))
        .await
    }

    async fn run(&self, sessions: &[Session], mut output: Option<&mut Output<'_>>) -> Result<()> {
        for (number, statement) in self.statements.iter().enumerate() {
            match &mut output {
                Some(output) => {
                    output.run(sessions, number, statement, Some(self.lock_wait)).await?
                }
                None => drop(self.on_each(sessions, SessionStep::Script(statement.clone())).await?),
            }
            if !self.sequences.is_empty() {
                let divide = MigrationStep::Divide(self.sequences.clone());
                self.on_each(sessions, SessionStep::from(divide)).await?;
            }
        }
        Ok(())
    }
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('\'', "''")
}

/// Another caller may have applied it since it was found to be new.
async fn is_applied(txn: &ClusterTransaction, record: &AppliedMigration) -> Result<bool> {
    let mut found = Vec::new();
    for reply in txn.on_each(MigrationStep::List.into()).await? {
        let applied = listed(reply)?;
        found.extend(
            applied
                .into_iter()
                .find(|it| (it.version, it.statement) == (record.version, record.statement)),
        );
    }
    match found.iter().find(|it| it.checksum != record.checksum) {
        _ if found.len() < txn.sessions.len() => Ok(false),
        Some(other) => Err(changed(other)),
        None => Ok(true),
    }
}
