//! Passes a batch's replies to the client, and a `COPY`'s data to the database.
//!
//! Rows go on as the bytes that they came as, unless they have OIDs in them. A database is read only
//! as fast as the client reads.

use std::sync::{Arc, Weak};

use bytes::{Buf, BytesMut};
use pgwire::messages::extendedquery::{Flush, Sync};
use tokio::time::sleep;

use super::batch::{Batch, Event, Owner};
use super::check::TableCheck;
use super::step::{Request, Shown, Step};
use super::transaction::{AttemptError, GuardKind};
use super::{REQUEST_BYTES, Session};
use crate::database::backend::{MESSAGE_BYTES, State};
use crate::database::catalog::Catalog;
use crate::database::oids::{self, Column};
use crate::database::pool::Lease;
use crate::failure::{self, Failure, HAS_PEERS, Outcome, client_lost, database_lost, violation};
use crate::sql::Command;
use crate::wire::{BUFFER_BYTES, Frame, values};

/// Each of these is the last reply to one message.
const FINAL_REPLIES: &[u8] = b"123TnCIs";

struct Relay<'a, 's> {
    session: &'a mut Session<'s>,
    lease: &'a mut Lease,
    batch: Batch,
    catalog: Arc<Catalog>,
    /// This is the first error. The replies after it are dropped.
    attempt_error: Option<AttemptError>,
    /// These are the current result's columns, if its rows need translating.
    columns: Option<Vec<Column>>,
    /// These replies wait for a check of the locks, or for the commit.
    withheld: BytesMut,
    is_copying_in: bool,
    is_cancelled: bool,
}

impl Session<'_> {
    pub(super) async fn relay(
        &mut self,
        lease: &mut Lease,
        batch: Batch,
        catalog: Arc<Catalog>,
    ) -> Result<(), AttemptError> {
        let mut relay = Relay {
            session: self,
            lease,
            batch,
            catalog,
            attempt_error: None,
            columns: None,
            withheld: BytesMut::new(),
            is_copying_in: false,
            is_cancelled: false,
        };
        let outcome = relay.run().await;
        if matches!(outcome, Err(AttemptError::Final(_))) {
            // The database would not notice a closed connection before the statement's end.
            relay.lease.cancel().await;
        }
        outcome?;
        if relay.is_cancelled
            && matches!(&relay.attempt_error, Some(AttemptError::Early(it)) if it.code() != "57014")
        {
            // The request to cancel came too late for this try, so it applies to the next.
            relay.session.cancel.notify_one();
        }
        relay.attempt_error.map_or(Ok(()), Err)
    }
}

impl Relay<'_, '_> {
    /// Returns at `ReadyForQuery`, and fails only if a connection is lost.
    async fn run(&mut self) -> Result<(), AttemptError> {
        let cancel = self.session.cancel.clone();
        loop {
            self.session.make_room().await?;
            if let Some(check) =
                self.batch.table_check.filter(|_| self.withheld.len() >= BUFFER_BYTES)
            {
                self.check_locks_meanwhile(check).await;
                continue;
            }
            if self.pass_part_of_large_row() {
                continue;
            }
            if self.session.client.rest_of_row == 0
                && let Some(frame) = self.lease.wire.frame(MESSAGE_BYTES)?
            {
                self.lease.note(&frame);
                match frame.tag() {
                    b'Z' => {
                        self.session.transaction.is_over |=
                            self.is_bare() && !self.may_start_over();
                        return Ok(());
                    }
                    b'E' => self.on_error(Failure::read(frame.body()))?,
                    _ => self.on_reply(frame).await?,
                }
                continue;
            }
            if self.is_copying_in {
                self.pass_copy_data()?;
            }
            // Reading shows when the client has gone. One that has sent more is served to the end.
            let client = &mut *self.session.client;
            let awaits_data = self.is_copying_in && !self.lease.wire.is_full();
            let receives = awaits_data || !self.is_copying_in && client.input.is_empty();
            let max_wait = self.session.server.options.idle_timeout;
            tokio::select! {
                biased;
                () = cancel.notified() => {
                    self.is_cancelled = true;
                    self.lease.cancel().await;
                }
                progress = self.lease.wire.progress(true, true) => {
                    progress.map_err(|cause| self.lost(database_lost(cause), false))?;
                }
                progress = client.progress(true, receives) => progress.map_err(client_lost)?,
                () = async { sleep(max_wait).await }, if awaits_data => return Err(self.session.idle().into()),
            }
        }
    }

    fn owner(&self) -> Option<Owner> {
        self.batch.awaited.front().map(|awaited| awaited.0)
    }

    /// The step that is being answered, unless the batch has failed.
    fn step(&self) -> Option<&Step> {
        self.session
            .queue
            .front()
            .filter(|_| self.owner() == Some(Owner::Step) && self.attempt_error.is_none())
    }

    fn is_bare(&self) -> bool {
        self.session.transaction.guard_kind() == Some(GuardKind::Bare)
    }

    fn may_start_over(&self) -> bool {
        matches!(self.attempt_error, Some(AttemptError::Early(_)))
    }

    fn is_before_steps(&self) -> bool {
        matches!(self.owner(), Some(Owner::Settings | Owner::Setup | Owner::Guard))
    }

    /// A server sends replies in bulk, so only an error of its own tells how far it has got.
    fn lost(&self, failure: Failure, is_told: bool) -> AttemptError {
        let had_no_effect =
            !self.batch.may_commit || is_told && self.is_before_steps() || self.may_start_over();
        match had_no_effect && !self.session.transaction.is_tied && !self.batch.is_on_cursor {
            true => AttemptError::Early(failure),
            false => AttemptError::Final(failure),
        }
    }

    fn on_error(&mut self, failure: Failure) -> Result<(), AttemptError> {
        if failure.is_fatal() {
            return Err(self.lost(failure, true));
        }
        self.tie_if_queried();
        let transaction = &mut self.session.transaction;
        let owner = self.batch.awaited.front().map(|awaited| awaited.0);
        transaction.is_over |= owner == Some(Owner::Commit);
        let attempt_error = match owner {
            Some(Owner::Settings) => {
                self.lease.state = State::Unknown;
                match failure.code() {
                    "57014" => AttemptError::Early(failure),
                    _ => {
                        let failure =
                            failure.and("the session's settings do not apply on this database");
                        return Err(failure.fatal().into());
                    }
                }
            }
            // The client's `statement_timeout` is for its own statements, not for the wait for a move.
            Some(Owner::Guard)
                if !transaction.is_tied && failure.code() == "57014" && !self.is_cancelled =>
            {
                AttemptError::Early(failure.with(b'C', "55P03"))
            }
            Some(Owner::Setup | Owner::Guard) if !transaction.is_tied => {
                AttemptError::Early(failure)
            }
            _ => AttemptError::Final(self.explain(failure)),
        };
        self.attempt_error.get_or_insert(attempt_error);
        for (_, event) in self.batch.awaited.drain(..) {
            if let Event::Prepared(id) = event {
                self.lease.prepared.remove(&id);
            }
        }
        (self.lease.unnamed, self.is_copying_in) = (0, false);
        self.withheld.clear();
        if std::mem::take(&mut self.batch.is_open) {
            self.lease.wire.put(Sync::new())?;
        }
        Ok(())
    }

    /// Puts the database's error in the client's terms.
    fn explain(&self, failure: Failure) -> Failure {
        let statement = self.session.queue.front().and_then(Step::statement);
        let is_read_only = self.session.transaction.guard_kind() == Some(GuardKind::ReadOnly);
        match (failure.code(), statement) {
            (HAS_PEERS, Some(statement)) => failure::several_databases(statement.command()),
            ("25006", _) if is_read_only => failure::read_only(failure),
            ("BK003", _) if self.session.transaction.shared.is_none() => {
                failure.hint(failure::OPEN_SHARED)
            }
            (_, Some(statement)) => statement.locate(failure),
            _ => failure,
        }
    }

    fn tie_if_queried(&mut self) {
        if !self.session.transaction.is_tied
            && !self.batch.is_on_cursor
            && self.step().is_some_and(Step::is_query)
        {
            self.session.transaction.tie();
        }
    }

    async fn on_reply(&mut self, mut frame: Frame) -> Outcome {
        let tag = frame.tag();
        match tag {
            b'N' if !self.is_before_steps() => {
                self.session.client.output.extend_from_slice(&frame.0)
            }
            b'N' | b'S' | b'A' => {}
            _ if self.attempt_error.is_some() => {}
            b'D' if let (Some(Owner::Locks), Some(check)) =
                (self.owner(), self.batch.table_check) =>
            {
                self.refuse(
                    check.refusal(values(frame.body()).flatten().next().unwrap_or_default()),
                );
            }
            _ => {
                self.tie_if_queried();
                if b"Ttn".contains(&tag) && !self.is_before_steps() {
                    self.on_description(&mut frame).await;
                }
                self.is_copying_in |= tag == b'G';
                self.show(&frame);
            }
        }
        if FINAL_REPLIES.contains(&tag) { self.on_final_reply() } else { Ok(()) }
    }

    /// Fails a batch for a reason of the gateway's own. Such a batch never has a `COMMIT` in it.
    fn refuse(&mut self, failure: Failure) {
        self.withheld.clear();
        self.attempt_error.get_or_insert(AttemptError::Final(failure));
    }

    async fn on_description(&mut self, frame: &mut Frame) {
        let columns = oids::columns(frame);
        if !columns.iter().all(|column| self.catalog.types.knows_local(column.oid)) {
            match self.read_catalog_meanwhile().await {
                Ok(catalog) => self.catalog = catalog,
                Err(failure) => {
                    tracing::warn!(error = %failure.to_error(), "cannot look up a new type")
                }
            }
        }
        let types = &self.catalog.types;
        types.publish_description(frame, &columns);
        let Some(statement) = self.session.queue.front().and_then(Step::statement) else { return };
        if frame.tag() == b't' {
            return;
        }
        let public = || Vec::from_iter(columns.iter().map(|column| types.public(column.oid)));
        let is_told = self.owner() == Some(Owner::Step) && statement.is_named();
        if is_told && frame.tag() == b'T' && statement.command().is_query() {
            statement.columns.get_or_init(public);
        } else if self.owner() == Some(Owner::Columns) && statement.columns.get() != Some(&public())
        {
            self.lease.prepared.insert(statement.id, Weak::new());
            return self.refuse(failure::result_type_changed());
        }
        let usage = statement.analysis.oids;
        self.columns = columns.iter().any(|it| types.changes(*it, usage)).then_some(columns);
    }

    fn show(&mut self, frame: &Frame) {
        let Some(step) = self.step().filter(|step| step.shows(frame.tag())) else { return };
        let usage = step.statement().map(|it| it.analysis.oids).unwrap_or_default();
        // A simple query reports a failed commit in place of its last statement's success.
        let is_last_tag = frame.tag() == b'C'
            && step.shown == Shown::Results
            && self.session.queue.len() == 1
            && !self.session.transaction.is_explicit;
        let out = if is_last_tag && self.batch.precedes_commit {
            &mut self.session.transaction.last_tag
        } else if is_last_tag && self.batch.commits || self.awaits_locks() && frame.tag() != b'G' {
            &mut self.withheld
        } else {
            &mut self.session.client.output
        };
        match &self.columns {
            Some(columns) if frame.tag() == b'D' => {
                self.catalog.types.publish_row(frame, columns, usage, out)
            }
            _ => out.extend_from_slice(&frame.0),
        }
    }

    fn awaits_locks(&self) -> bool {
        self.batch.table_check.is_some()
            && self.step().is_some_and(|step| step.is_execute() && step.is_query())
    }

    fn on_final_reply(&mut self) -> Outcome {
        let Some((owner, event)) = self.batch.awaited.pop_front() else { return Ok(()) };
        match event {
            Event::Restored => self.lease.state = self.session.current_state(),
            Event::Guarded(is_guarded) => self.session.transaction.is_guarded = is_guarded,
            Event::Checked => self.release_withheld(),
            Event::Prepared(_) | Event::None => {}
        }
        if owner == Owner::Commit && self.batch.awaited.is_empty() {
            self.session.transaction.is_over = true;
            self.release_withheld();
        } else if owner == Owner::Step
            && self.attempt_error.is_none()
            && let Some(step) = self.session.queue.pop_front()
        {
            self.on_step_done(step);
        }
        if self.batch.is_open && self.batch.awaited.is_empty() {
            self.is_copying_in = false;
            self.batch.close(self.lease)?;
        }
        Ok(())
    }

    fn on_step_done(&mut self, step: Step) {
        let transaction = &mut self.session.transaction;
        match &step.request {
            Request::Parse(statement) => return statement.accept(),
            Request::DescribeStatement(_) | Request::DescribePortal(_) => return,
            Request::Execute(portal, _) => {
                transaction.has_changed_schema |= *portal.statement.command() == Command::Schema;
                self.columns = None;
            }
            Request::Bind(_) | Request::ClosePortal(_) => self.columns = None,
        }
        if !transaction.is_tied && !step.is_query() {
            transaction.add_to_prelude(step);
        }
    }

    fn release_withheld(&mut self) {
        self.session.client.output.extend_from_slice(&self.withheld);
        self.withheld.clear();
    }

    /// Passes on what has come of a row that is too large to gather, and returns whether any has.
    fn pass_part_of_large_row(&mut self) -> bool {
        if self.session.client.rest_of_row == 0
            && let Some((b'D' | b'd', size @ BUFFER_BYTES..)) = self.lease.wire.header()
            && self.step().is_some_and(|step| step.shows(b'D'))
            && self.columns.is_none()
            && !self.awaits_locks()
        {
            self.session.client.rest_of_row = size;
        }
        let input = &mut self.lease.wire.input;
        let count = self.session.client.rest_of_row.min(input.len());
        self.session.client.output.extend_from_slice(&input[..count]);
        input.advance(count);
        self.session.client.rest_of_row -= count;
        count > 0
    }

    fn pass_copy_data(&mut self) -> Outcome {
        while self.is_copying_in
            && !self.lease.wire.is_full()
            && let Some(frame) = self.session.client.frame(REQUEST_BYTES)?
        {
            match frame.tag() {
                b'd' => self.lease.wire.output.extend_from_slice(&frame.0),
                b'c' | b'f' => {
                    self.lease.wire.output.extend_from_slice(&frame.0);
                    self.lease.wire.put(Flush::new())?;
                    self.is_copying_in = false;
                }
                // The client sent these before it knew that its statement was a `COPY`.
                b'H' | b'S' => {}
                tag => return Err(violation(format!("a message of type {tag} came during COPY"))),
            }
        }
        Ok(())
    }

    /// Lets the rows so far through, once another connection has seen that they are from no sharded
    /// table.
    async fn check_locks_meanwhile(&mut self, check: TableCheck) {
        let (pools, query) = (self.lease.pools.clone(), check.of_locks().query(self.lease.process));
        let borrower = &self.session.borrower;
        let found = async {
            let mut spare = pools.lease_spare(borrower).await?;
            let rows = spare.query(&query).await?;
            spare.release();
            let table = rows.into_iter().flatten().flatten().next();
            table.map_or(Ok(()), |table| Err(check.refusal(&table)))
        };
        match found.await {
            Ok(()) => self.release_withheld(),
            Err(failure) => {
                self.refuse(failure);
                self.lease.cancel().await;
            }
        }
    }

    async fn read_catalog_meanwhile(&mut self) -> Outcome<Arc<Catalog>> {
        let pools = self.lease.pools.clone();
        let mut spare = pools.lease_spare(&self.session.borrower).await?;
        let catalog = pools.catalog.refresh(&mut spare).await?;
        spare.release();
        Ok(catalog)
    }
}
