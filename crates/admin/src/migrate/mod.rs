//! Applies migrations: each in one cluster transaction, or else statement by statement.

mod alike;
mod files;
mod run;

use bucketry_core::{CATALOG_BUCKET, Error, Result};
use bucketry_rpc::messages::{
    AppliedMigration, DivideSequences, MigrationScope, MigrationStep, PlanAdoption, SessionReply,
    SessionStep,
};

pub use self::files::Migrations;
use self::files::{MigrationFile, checksum, is_setting, join_blocks};
use self::run::{Run, changed, listed};
use crate::Admin;
use crate::cluster_txn::{Output, Retries, Session, unexpected};

/// PostgreSQL refuses such a statement in a transaction.
const MUST_RUN_ALONE: &str = "25001";
const EXISTS_ALREADY: &str = "42P07";

impl Admin {
    /// Applies the migrations that are new, in order, and returns their names.
    ///
    /// Each commits on every database or on none. It runs as the members' database role, and for as
    /// long as it takes; the timeout bounds its waits for locks and moves. A file that has changed
    /// since it was applied is an error, before anything runs. It is safe to interrupt and repeat.
    pub async fn migrate(&self, migrations: &Migrations) -> Result<Vec<String>> {
        self.latest_config().await?;
        let known = listed(self.on_first("listing migrations", MigrationStep::List.into()).await?)?;
        let mut new = Vec::new();
        for file in &migrations.files {
            match known.iter().find(|it| (it.version, it.statement) == (file.version, 0)) {
                Some(applied) if applied.checksum != file.checksum => return Err(changed(applied)),
                Some(_) => {}
                None => new.push(file),
            }
        }
        let mut applied = Vec::new();
        for file in new {
            let has_run = Some(file.version) <= migrations.baseline;
            let is_new = self.apply_file(file, has_run).await.map_err(|error| {
                let is_first = known.is_empty() && applied.is_empty();
                match is_first && error.sql_state() == Some(EXISTS_ALREADY) {
                    true => error.within(format!(
                        "{} (if another tool has applied it, give --baseline)",
                        file.name
                    )),
                    false => error.within(&file.name),
                }
            })?;
            if is_new && !has_run {
                (migrations.on_applied)(&file.name);
                applied.push(file.name.clone());
            }
        }
        Ok(applied)
    }

    /// Runs statements that write on every database, as a migration that is not recorded.
    #[doc(hidden)]
    pub async fn write_everywhere(&self, sql: &str, output: &mut Output<'_>) -> Result<()> {
        let flags = &PlanAdoption::default();
        let run =
            Run { purpose: "`sql --all`", scope: MigrationScope::All, sql, flags, record: None };
        self.run_migration(&run, Some(output)).await.map(drop)
    }

    /// Returns false if another caller has applied the file first.
    async fn apply_file(&self, file: &MigrationFile, has_run: bool) -> Result<bool> {
        let purpose = &format!("the migration {}", file.name);
        let (scope, flags, record) =
            (file.scope, &file.flags, Some(file.record(0, file.checksum.clone())));
        let whole = Run { purpose, scope, sql: &file.sql, flags, record };
        if has_run {
            let flags = &PlanAdoption::default();
            return self.run_migration(&Run { sql: "", flags, ..whole }, None).await;
        }
        if !file.is_stepwise {
            match self.run_migration(&whole, None).await {
                Err(error) if error.sql_state() == Some(MUST_RUN_ALONE) => {}
                outcome => return outcome,
            }
        }
        self.apply_statements(file, &whole).await?;
        self.run_migration(&Run { sql: "", ..whole }, None).await
    }

    /// Gives each statement a cluster transaction if PostgreSQL allows it. That holds moves, so the
    /// statement sees each row once.
    async fn apply_statements(&self, file: &MigrationFile, whole: &Run<'_>) -> Result<()> {
        let mut settings = String::new();
        for (number, statement) in
            (1..).zip(join_blocks(self.split(whole.purpose, &file.sql).await?))
        {
            if is_setting(&statement) {
                settings += &format!("{statement}\n");
                continue;
            }
            let record = file.record(number, checksum(&statement));
            let sql = &format!("{settings}{statement}");
            let run = Run { sql, record: Some(record.clone()), ..*whole };
            let outcome = match self.run_migration(&run, None).await {
                Err(error)
                    if error.sql_state() == Some(MUST_RUN_ALONE)
                        && file.scope != MigrationScope::Shared =>
                {
                    self.run_alone(whole, &settings, &statement, &record).await
                }
                outcome => outcome.map(drop),
            };
            outcome.map_err(|error| {
                error.within(format!("statement {number}, from which it will resume"))
            })?;
        }
        Ok(())
    }

    async fn run_alone(
        &self,
        run: &Run<'_>,
        settings: &str,
        statement: &str,
        record: &AppliedMigration,
    ) -> Result<()> {
        let step =
            MigrationStep::RunAlone(statement.into(), record.clone(), run.scope, run.flags.clone());
        let most = if run.scope == MigrationScope::First { 1 } else { usize::MAX };
        let (mut done, mut retries) = (Vec::new(), Retries::until(self.deadline()));
        // A database may join meanwhile.
        loop {
            let config = self.latest_config().await?;
            let Some(next) =
                config.serving().take(most).map(|it| it.id).find(|id| !done.contains(id))
            else {
                return Ok(());
            };
            let attempt = async {
                let session = Session::open(self, next, run.purpose, self.deadline()).await?;
                session.script(settings.into()).await?;
                let outcome = session.step(SessionStep::from(step.clone())).await;
                session.close().await.ok();
                outcome
            };
            match attempt.await {
                Ok(_) => {
                    done.push(next);
                    retries = Retries::until(self.deadline());
                }
                Err(error) => retries.after(error).await?,
            }
        }
    }

    /// Has the first database split SQL into its statements.
    #[doc(hidden)]
    pub async fn split(&self, purpose: &str, sql: &str) -> Result<Vec<String>> {
        if !sql.contains(';') {
            return Ok(vec![sql.to_owned()]);
        }
        match self.on_first(purpose, SessionStep::Split(sql.into())).await? {
            SessionReply::Statements(statements) => Ok(statements),
            _ => Err(unexpected()),
        }
    }

    async fn on_first(&self, purpose: &str, step: SessionStep) -> Result<SessionReply> {
        let mut retries = Retries::until(self.deadline());
        loop {
            let attempt = async {
                let first = self.routing.config().serving().next().map(|it| it.id);
                let first =
                    first.ok_or_else(|| Error::unavailable("the cluster is being initialized"))?;
                let session = Session::open(self, first, purpose, retries.deadline).await?;
                let outcome = session.step(step.clone()).await;
                session.close().await.ok();
                outcome
            };
            match attempt.await {
                Ok(value) => return Ok(value),
                Err(error) => retries.after(error).await?,
            }
            self.latest_config().await?;
        }
    }

    /// Without an event trigger, a new sequence would repeat numbers until the coordinator's next look.
    async fn divide_new_sequences(&self) -> Result<()> {
        let divide = DivideSequences { restored: None };
        self.routing.to_owner(CATALOG_BUCKET, &divide, self.deadline()).await
    }
}
