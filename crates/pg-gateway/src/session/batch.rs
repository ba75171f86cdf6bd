//! Writes steps to a connection as one pipeline, behind whatever the connection lacks: the session's
//! settings, `BEGIN`, the prelude, the guard and prepared statements.
//!
//! After an error PostgreSQL skips everything up to the `Sync` at the end. So no step runs unless
//! all that comes before it has succeeded, and nothing needs a round trip of its own.

use std::collections::VecDeque;
use std::sync::Arc;

use pgwire::messages::Message;
use pgwire::messages::extendedquery::{Bind, Close, Describe, Execute, Flush, Sync};

use super::Session;
use super::check::{Locks, TableCheck};
use super::step::{Request, Step};
use super::transaction::{Guard, GuardKind, Place, Plan};
use crate::database::backend::{Backend, OWN_PORTAL};
use crate::database::catalog::Catalog;
use crate::failure::Outcome;
use crate::sql::{Command, Lexer};
use crate::statement::{Origin, Portal, Statement, name_on_database};

/// A connection with more prepared statements than this loses them all.
const MOST_PREPARED: usize = 2048;

/// On whose behalf a message was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Settings,
    /// It is `BEGIN`, the prelude, or housekeeping.
    Setup,
    Guard,
    /// It makes sure that the database is the only one, before DDL.
    Alone,
    /// It prepares or describes the statement of the next step.
    Helper,
    /// It describes a statement that was prepared again, whose columns must not have changed.
    Columns,
    Step,
    /// It looks for sharded tables among the transaction's locks.
    Locks,
    Commit,
}

/// What is true once a message has succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    None,
    Restored,
    Guarded(bool),
    Prepared(u64),
    Checked,
}

pub struct Batch {
    /// Each of these gets exactly one final reply, in this order.
    pub awaited: VecDeque<(Owner, Event)>,
    pub is_on_cursor: bool,
    /// Its last step's rows must wait until the locks have been checked.
    pub table_check: Option<TableCheck>,
    pub commits: bool,
    /// This is a shared write's last batch, and the commit on all databases comes next.
    pub precedes_commit: bool,
    /// The end is written only after the last step, since a `COPY` takes no other message.
    pub is_open: bool,
    /// The database may commit it without another word from the gateway.
    pub may_commit: bool,
}

struct Writer<'a> {
    batch: Batch,
    backend: &'a mut Backend,
    catalog: &'a Catalog,
    guard: Option<&'a Guard>,
    is_guarded: bool,
    prints_queries: bool,
}

impl Batch {
    pub fn write(
        session: &mut Session<'_>,
        plan: &Plan,
        backend: &mut Backend,
        catalog: &Catalog,
    ) -> Outcome<Self> {
        let is_current = backend.state == session.current_state();
        let transaction = &mut session.transaction;
        let batch = Self {
            awaited: VecDeque::new(),
            is_on_cursor: matches!(plan.place, Place::Cursor(_)),
            table_check: None,
            commits: false,
            precedes_commit: false,
            is_open: false,
            may_commit: plan.is_bare,
        };
        let guard = transaction.guard.as_ref().filter(|_| !batch.is_on_cursor);
        let mut writer = Writer {
            batch,
            backend,
            catalog,
            guard,
            is_guarded: transaction.is_guarded,
            prints_queries: transaction.prints_queries,
        };
        if !is_current || writer.backend.prepared.len() > MOST_PREPARED {
            writer.close_statements()?;
        }
        if !is_current {
            writer.restore(session.settings.script(writer.backend))?;
        }
        if writer.backend.status == b'I' {
            writer.own(&format!("BEGIN{}", transaction.modes), Owner::Setup, None)?;
            for step in &transaction.prelude {
                writer.guard_if(step.needs_guard())?;
                writer.step(step, None, Owner::Setup)?;
            }
        }
        let (steps, mut written) = (&session.queue.make_contiguous()[..plan.steps], 0usize);
        while let Some(step) = steps.get(written) {
            // The guard goes ahead of a `Parse` too, whose unnamed statement it would replace.
            let next = steps[written..].iter().find(|step| step.portal().is_some());
            writer.guard_if(next.is_some_and(Step::needs_guard))?;
            if !writer.step(step, written.checked_sub(1).map(|place| &steps[place]), Owner::Step)? {
                break;
            }
            written += 1;
            if let Request::Bind(portal) = &step.request {
                transaction.effects.merge(&portal.statement.analysis.effects);
                if step.is_query() {
                    catalog.add_effects(&portal.statement.analysis.calls, &mut transaction.effects);
                }
            }
            if step.is_execute() && !plan.is_bare && writer.ends_after(step) {
                break;
            }
        }
        transaction.prints_queries = writer.prints_queries;
        let mut batch = writer.batch;
        let is_last = plan.commits && written == steps.len() && !plan.is_bare;
        batch.precedes_commit = is_last && transaction.shared.is_some();
        // The locks must last until every row has been let through.
        batch.commits = is_last && !batch.precedes_commit && batch.table_check.is_none();
        if batch.is_open {
            backend.wire.put(Flush::new())?
        } else {
            batch.close(backend)?
        }
        Ok(batch)
    }

    /// Writes what follows the last step.
    pub fn close(&mut self, backend: &mut Backend) -> Outcome {
        self.is_open = false;
        if let Some(check) = self.table_check {
            let query = check.query(backend.process);
            self.expect(
                backend.put_own(query.as_bytes(), Some(OWN_PORTAL))?,
                Owner::Locks,
                Event::Checked,
            );
        }
        if self.commits {
            self.expect(backend.put_own(b"COMMIT", None)?, Owner::Commit, Event::None);
            self.may_commit = true;
        }
        backend.wire.put(Sync::new())
    }

    fn expect(&mut self, messages: usize, owner: Owner, event: Event) {
        self.awaited.extend((1..messages).map(|_| (owner, Event::None)));
        self.awaited.push_back((owner, event));
    }

    /// Notes what the last message brings about.
    fn mark(&mut self, event: Event) {
        if let Some(last) = self.awaited.back_mut() {
            last.1 = event;
        }
    }
}

impl Writer<'_> {
    fn put(&mut self, message: impl Message, owner: Owner) -> Outcome {
        self.batch.expect(1, owner, Event::None);
        self.backend.wire.put(message)
    }

    fn own(&mut self, sql: &str, owner: Owner, portal: Option<&str>) -> Outcome {
        self.batch.expect(self.backend.put_own(sql.as_bytes(), portal)?, owner, Event::None);
        Ok(())
    }

    /// Closes the statements that no session has any longer. These messages come first, so that no
    /// error can skip them.
    fn close_statements(&mut self) -> Outcome {
        let prepared = &mut self.backend.prepared;
        let is_crowded =
            prepared.values().filter(|it| it.strong_count() > 0).count() > MOST_PREPARED / 2;
        let closed =
            Vec::from_iter(prepared.extract_if(|_, it| is_crowded || it.strong_count() == 0));
        closed.iter().try_for_each(|(id, _)| {
            self.put(Close::new(b'S', Some(name_on_database(*id))), Owner::Setup)
        })
    }

    /// Settings get a transaction of their own, so that the client's rollback does not undo them.
    fn restore(&mut self, script: Vec<String>) -> Outcome {
        if script.is_empty() {
            self.put(Close::new(b'P', None), Owner::Settings)?;
        } else {
            self.own("BEGIN ISOLATION LEVEL READ COMMITTED", Owner::Settings, None)?;
            script.iter().try_for_each(|sql| self.own(sql, Owner::Settings, None))?;
            self.own("COMMIT", Owner::Settings, None)?;
        }
        self.batch.mark(Event::Restored);
        Ok(())
    }

    fn guard_if(&mut self, is_needed: bool) -> Outcome {
        let Some(guard) = self.guard.filter(|_| is_needed && !self.is_guarded) else {
            return Ok(());
        };
        let mut lexer = Lexer::new(guard.script.as_bytes(), false);
        while let Some(span) = lexer.statement() {
            self.own(&guard.script[span], Owner::Guard, None)?;
        }
        self.batch.mark(Event::Guarded(true));
        self.is_guarded = true;
        Ok(())
    }

    fn guard_kind(&self) -> Option<GuardKind> {
        self.guard.map(|guard| guard.kind)
    }

    /// Returns false if the batch must end before the step itself.
    fn step(&mut self, step: &Step, previous: Option<&Step>, owner: Owner) -> Outcome<bool> {
        let helper = if owner == Owner::Step { Owner::Helper } else { owner };
        match &step.request {
            Request::Parse(statement) => self.prepare(statement, owner)?,
            Request::DescribeStatement(statement) => {
                if !self.ensure_prepared(statement, helper)? {
                    return Ok(false);
                }
                self.put(Describe::new(b'S', statement.name_on_database()), owner)?;
            }
            Request::Bind(portal) => {
                let is_checked =
                    matches!(self.guard_kind(), Some(GuardKind::Alone | GuardKind::Bare));
                if matches!(step.command(), Some(Command::Schema | Command::Maintenance))
                    && !is_checked
                {
                    self.own(
                        "SELECT bucketry._require_alone(false)",
                        Owner::Alone,
                        Some(OWN_PORTAL),
                    )?;
                }
                self.prints_queries |= portal.statement.analysis.prints_queries;
                if let Some(sql) = self.table_check(step).and_then(TableCheck::preparation) {
                    self.own(&sql, helper, Some(OWN_PORTAL))?;
                }
                if !self.ensure_prepared(&portal.statement, helper)? {
                    return Ok(false);
                }
                self.put(self.bind(portal), owner)?;
            }
            Request::DescribePortal(portal) => {
                self.put(Describe::new(b'P', portal.name()), owner)?
            }
            Request::Execute(portal, most_rows) => {
                let is_described = previous.is_some_and(|it| {
                    matches!(&it.request, Request::DescribePortal(same) if Arc::ptr_eq(same, portal))
                });
                if !is_described
                    && (portal.has_binary_results() || portal.statement.analysis.oids.gives)
                {
                    self.put(Describe::new(b'P', portal.name()), helper)?;
                }
                self.put(Execute::new(portal.name(), *most_rows), owner)?;
                if *portal.statement.command() == Command::ResetAll {
                    self.batch.mark(Event::Guarded(false));
                    self.is_guarded = false;
                }
            }
            Request::ClosePortal(name) => self.put(Close::new(b'P', name.clone()), owner)?,
        }
        Ok(true)
    }

    fn table_check(&self, step: &Step) -> Option<TableCheck> {
        let analysis = &step.statement().filter(|_| step.is_query())?.analysis;
        let locks = match self.guard_kind()? {
            GuardKind::ReadOnly => Locks::Any,
            GuardKind::Shared if analysis.modifies => Locks::SharedWrite,
            GuardKind::Shared => Locks::SharedRead,
            _ => return None,
        };
        // A shared write's foreign keys scan sharded tables.
        let only_reads = locks == Locks::Any;
        let may_catch = self.catalog.catches_errors || analysis.command == Command::Procedure;
        let excuses_locks = only_reads && self.prints_queries;
        Some(TableCheck {
            locks,
            counts_scans: excuses_locks || only_reads && may_catch,
            excuses_locks,
        })
    }

    /// Whether what follows this `Execute` must wait for its replies.
    fn ends_after(&mut self, step: &Step) -> bool {
        self.batch.table_check = self.table_check(step);
        self.batch.is_open = step.command() == Some(&Command::Copy);
        self.batch.table_check.is_some()
            || self.batch.is_open
            || step.command() == Some(&Command::Schema)
    }

    fn bind(&self, portal: &Portal) -> Bind {
        let (bind, statement) = (&portal.bind, &portal.statement);
        let formats = &bind.parameter_format_codes;
        let mut parameters = bind.parameters.clone();
        if statement.analysis.oids.takes {
            for (index, value) in parameters.iter_mut().enumerate() {
                let is_binary = formats.get(index).or(formats.first()) == Some(&1);
                *value =
                    value.as_ref().map(|it| self.catalog.types.localize_parameter(it, is_binary));
            }
        }
        let results = bind.result_column_format_codes.clone();
        Bind::new(portal.name(), statement.name_on_database(), formats.clone(), parameters, results)
    }

    fn has(&self, statement: &Statement) -> bool {
        self.backend.unnamed == statement.id
            || self.backend.prepared.get(&statement.id).is_some_and(|it| it.strong_count() > 0)
    }

    /// Returns false if the statement's columns must be compared before it runs.
    fn ensure_prepared(&mut self, statement: &Arc<Statement>, owner: Owner) -> Outcome<bool> {
        if let Some(executed) = statement.executed.as_ref().filter(|it| !self.has(it)) {
            self.prepare(executed, owner)?;
        }
        if self.has(statement) {
            return Ok(true);
        }
        self.prepare(statement, owner)?;
        let is_compared = owner == Owner::Helper
            && statement.is_named()
            && statement.columns.get().is_some()
            && self.guard_kind() != Some(GuardKind::Bare);
        if is_compared {
            self.put(Describe::new(b'S', statement.name_on_database()), Owner::Columns)?;
        }
        Ok(!is_compared)
    }

    fn prepare(&mut self, statement: &Arc<Statement>, owner: Owner) -> Outcome {
        let (types, name) = (&self.catalog.types, statement.name_on_database());
        let localized = statement.analysis.oids.takes.then(|| types.localize_text(&statement.sql));
        let sql = localized.as_deref().unwrap_or(&statement.sql);
        let helper = if owner == Owner::Step { Owner::Helper } else { owner };
        if name.is_some() {
            // It may be there still, from a try whose columns had changed.
            self.put(Close::new(b'S', name.clone()), helper)?;
            self.backend.prepared.insert(statement.id, Arc::downgrade(statement));
        }
        if statement.origin == Origin::Prepare {
            let sql =
                [format!("PREPARE {} ", name_on_database(statement.id)).as_bytes(), sql].concat();
            self.batch.expect(
                self.backend.put_own(&sql, Some(OWN_PORTAL))? - 1,
                helper,
                Event::None,
            );
        } else {
            let declared = Vec::from_iter(statement.types.iter().map(|oid| types.local(*oid)));
            self.backend.put_parse(name.as_deref(), sql, &declared);
            self.backend.unnamed = if name.is_some() { self.backend.unnamed } else { statement.id };
        }
        self.batch.expect(1, owner, Event::Prepared(statement.id));
        Ok(())
    }
}
