//! Turns a client's messages into steps. A simple query becomes the steps of its statements.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, ParseComplete,
};
use pgwire::messages::response::EmptyQueryResponse;

use super::Session;
use super::step::{Request, Shown, Step};
use crate::failure::{self, Failure, Outcome, violation};
use crate::sql::{Analysis, Command, Lexer, Local, is_reserved, is_true};
use crate::statement::{Origin, Portal, Statement, read_sql};
use crate::wire::{BUFFER_BYTES, Frame, take_string};

impl Session<'_> {
    pub(super) async fn handle(&mut self, frame: Frame) -> Outcome {
        match frame.tag() {
            b'Q' => self.simple_query(frame).await,
            b'P' => self.parse(frame).await,
            b'B' => {
                let bind: Bind = frame.decode()?;
                let statement =
                    self.statement(bind.statement_name.as_deref().unwrap_or_default())?;
                let portal = Arc::new(Portal { statement: self.resolve(statement)?, bind });
                self.bind(&portal, Shown::All).await?;
                let size = portal.size();
                self.portals.insert(portal.name().unwrap_or_default(), portal, size)
            }
            b'D' => self.describe(frame.decode()?).await,
            b'E' => {
                let execute: Execute = frame.decode()?;
                self.execute(&self.portal(execute.name), execute.max_rows, Shown::All).await
            }
            b'C' => self.close(frame.decode()?).await,
            b'H' => self.flush().await,
            b'S' => self.end_request().await,
            // These are the rest of a `COPY` that has failed.
            b'd' | b'c' | b'f' => Ok(()),
            b'F' => {
                Err(Failure::new("0A000", "the gateway does not take fast-path function calls")
                    .hint("Call the function with SELECT."))
            }
            tag => Err(violation(format!("a message has the unknown type {tag}"))),
        }
    }

    async fn end_request(&mut self) -> Outcome {
        self.transaction.is_script = false;
        if self.transaction.is_explicit { self.flush().await } else { self.finish(true).await }
    }

    pub(super) fn has_escapes(&self) -> bool {
        self.settings.told("standard_conforming_strings") == b"off"
    }

    async fn simple_query(&mut self, frame: Frame) -> Outcome {
        let length =
            take_string(&mut frame.body()).ok_or_else(|| violation("a query has no end"))?.len();
        let (mut rest, has_escapes) = (frame.0.freeze().slice(5..5 + length), self.has_escapes());
        let is_utf8 = self.settings.told("client_encoding") == b"UTF8";
        let characters =
            move |text: &[u8]| text.iter().filter(|it| !is_utf8 || **it & 0xc0 != 0x80).count();
        let (mut before, mut is_first) = (0, true);
        loop {
            let next = read_sql(&rest, move |sql| {
                let mut lexer = Lexer::new(sql, has_escapes);
                let Some(span) = lexer.statement() else { return Ok(None) };
                // Comments stay, since they may tell a reader of the server's log where it is from.
                let is_last = lexer.is_done();
                let own = if is_last { sql } else { &sql[..span.end] };
                Ok(Some((Analysis::of(own, has_escapes)?, own.len(), characters(own), is_last)))
            });
            let Some((analysis, end, own, is_last)) = next.await? else {
                self.flush().await?;
                self.client.put(EmptyQueryResponse::new())?;
                break;
            };
            let statement =
                Statement::new(rest.split_to(end), vec![], Origin::Simple(before), analysis);
            self.transaction.is_script = !(is_first && is_last);
            (before, is_first) = (before + own, false);
            self.run_statement(Arc::new(statement)).await?;
            if is_last {
                break;
            }
            self.make_room().await?;
            tokio::task::coop::consume_budget().await;
        }
        if self.transaction.is_explicit && self.queue.back().is_some_and(Step::is_query) {
            // An open portal would keep its snapshot, and so hold up vacuums and a database that joins.
            self.enqueue(Request::ClosePortal(None), Shown::Nothing).await?;
        }
        self.end_request().await
    }

    async fn run_statement(&mut self, statement: Arc<Statement>) -> Outcome {
        let portal = Portal::plain(None, self.resolve(statement)?);
        self.bind(&portal, Shown::Results).await?;
        self.describe_portal(&portal, Shown::Results).await?;
        self.execute(&portal, 0, Shown::Results).await
    }

    async fn parse(&mut self, frame: Frame) -> Outcome {
        let read = |mut body: &[u8]| {
            let name = String::from_utf8_lossy(take_string(&mut body)?).into_owned();
            let sql = Bytes::copy_from_slice(take_string(&mut body)?);
            let types = (0..body.try_get_u16().ok()?).map(|_| body.try_get_u32().ok());
            Some((name, sql, types.collect::<Option<Vec<_>>>()?))
        };
        let (name, sql, types) =
            read(frame.body()).ok_or_else(|| violation("a Parse is cut short"))?;
        let has_escapes = self.has_escapes();
        let analysis = read_sql(&sql, move |sql| Analysis::of(sql, has_escapes)).await?;
        let origin = if name.is_empty() { Origin::Unnamed } else { Origin::Named };
        let statement = Arc::new(Statement::new(sql, types, origin, analysis));
        self.admit(&statement)?;
        let is_local = statement.local().is_some() || statement.analysis.executes.is_some();
        if is_local {
            self.flush().await?;
        }
        self.add_statement(name, &statement)?;
        if is_local {
            statement.accept();
            return self.client.put(ParseComplete::new());
        }
        self.enqueue(Request::Parse(statement), Shown::All).await
    }

    pub(super) fn add_statement(&mut self, name: String, statement: &Arc<Statement>) -> Outcome {
        if !name.is_empty() && self.statements.get(&name).is_some() {
            return Err(Failure::new(
                "42P05",
                format!("prepared statement \"{name}\" already exists"),
            ));
        }
        self.statements.insert(name, statement.clone(), statement.size())
    }

    pub(super) fn statement(&self, name: &str) -> Outcome<Arc<Statement>> {
        let missing =
            || Failure::new("26000", format!("prepared statement \"{name}\" does not exist"));
        self.statements.get(name).cloned().ok_or_else(missing)
    }

    /// A portal that the client has not bound may be a cursor.
    fn portal(&self, name: Option<String>) -> Arc<Portal> {
        let known = self.portals.get(name.as_deref().unwrap_or_default()).cloned();
        known.unwrap_or_else(|| {
            let cursor = Command::Cursor(name.clone().unwrap_or_default());
            Portal::plain(name, Statement::own(String::new(), cursor))
        })
    }

    /// Points an `EXECUTE` at the statement that has its name now.
    fn resolve(&self, statement: Arc<Statement>) -> Outcome<Arc<Statement>> {
        let Some((name, span)) = &statement.analysis.executes else { return Ok(statement) };
        self.admit(&statement)?;
        let target = self.statement(name)?;
        match target.local().is_some() || target.analysis.executes.is_some() {
            true => Err(Failure::new("0A000", format!("the gateway cannot EXECUTE \"{name}\""))),
            false => Ok(Arc::new(statement.executing(&target, span.clone()))),
        }
    }

    /// A transaction that has failed takes only what ends the failure.
    fn admit(&self, statement: &Statement) -> Outcome {
        match statement.command() {
            Command::Local(Local::End { .. } | Local::Empty) | Command::RollbackTo(_) => Ok(()),
            _ if self.transaction.has_failed => Err(failure::aborted()),
            _ => Ok(()),
        }
    }

    async fn bind(&mut self, portal: &Arc<Portal>, shown: Shown) -> Outcome {
        let statement = &portal.statement;
        self.admit(statement)?;
        match statement.command() {
            Command::Local(_) if shown != Shown::All => return Ok(()),
            Command::Local(_) => {
                self.flush().await?;
                return self.client.put(BindComplete::new());
            }
            Command::Savepoint(_) | Command::Release(_) | Command::RollbackTo(_)
                if !self.transaction.is_explicit =>
            {
                return Err(Failure::new(
                    "25P01",
                    "savepoints can only be used in transaction blocks",
                ));
            }
            command @ (Command::Schema | Command::Maintenance) if !self.is_alone() => {
                return Err(failure::several_databases(command));
            }
            command if command.is_query() && self.transaction.is_misnamed() => {
                return Err(failure::key_changed());
            }
            _ => {}
        }
        for call in &statement.analysis.set_configs {
            let [name, _, is_local] =
                call.arguments().map(|it| it.value(&portal.bind, &statement.types));
            let Some(name) = name? else { continue };
            if is_reserved(&name) && *statement.command() != Command::Setting {
                return Err(failure::unreadable_key());
            } else if !is_local?.is_some_and(|text| is_true(&text)) {
                self.transaction.effects.note_setting(&String::from_utf8_lossy(&name));
            }
        }
        self.enqueue(Request::Bind(portal.clone()), shown).await
    }

    async fn describe(&mut self, Describe { target_type, name, .. }: Describe) -> Outcome {
        if target_type == b'P' {
            return self.describe_portal(&self.portal(name), Shown::All).await;
        }
        let statement = self.resolve(self.statement(&name.unwrap_or_default())?)?;
        self.admit(&statement)?;
        let Some(local) = statement.local() else {
            return self.enqueue(Request::DescribeStatement(statement), Shown::All).await;
        };
        self.flush().await?;
        self.describe_local_parameters(local, &statement.types)?;
        self.describe_local_result(local, false, Shown::All)
    }

    async fn describe_portal(&mut self, portal: &Arc<Portal>, shown: Shown) -> Outcome {
        self.admit(&portal.statement)?;
        match portal.statement.local() {
            None => self.enqueue(Request::DescribePortal(portal.clone()), shown).await,
            // The queue stays, so that a `COMMIT` can travel with it.
            Some(Local::End { .. }) if shown != Shown::All => Ok(()),
            Some(local) => {
                self.flush().await?;
                self.describe_local_result(local, portal.has_binary_results(), shown)
            }
        }
    }

    async fn execute(&mut self, portal: &Arc<Portal>, most_rows: i32, shown: Shown) -> Outcome {
        let (statement, request) = (&portal.statement, Request::Execute(portal.clone(), most_rows));
        self.admit(statement)?;
        match statement.command() {
            Command::Local(local) => return self.execute_local(local, portal).await,
            Command::Cursor(name) if name.is_empty() && statement.analysis.effects.cursors => {
                self.flush().await?;
                self.held.clear();
            }
            Command::Setting => {
                for call in &statement.analysis.set_configs {
                    self.set_config(call, portal).await?;
                }
            }
            _ => {}
        }
        self.enqueue(request, shown).await?;
        match statement.command() {
            // The client's next messages may be the data.
            Command::Copy if shown == Shown::All => self.flush().await,
            Command::Savepoint(_)
            | Command::Release(_)
            | Command::RollbackTo(_)
            | Command::ResetAll => {
                self.flush().await?;
                self.transaction.follow(statement.command(), &self.initial);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn close(&mut self, Close { target_type, name, .. }: Close) -> Outcome {
        let key = name.as_deref().unwrap_or_default();
        if target_type == b'P' {
            let is_local = self.portals.get(key).is_some_and(|it| it.statement.local().is_some());
            let is_bound = self.portals.remove(key);
            if !is_local && (is_bound || !key.is_empty()) {
                self.transaction.effects.cursors |= !is_bound;
                return self.enqueue(Request::ClosePortal(name), Shown::All).await;
            }
        }
        self.flush().await?;
        if target_type != b'P' {
            self.statements.remove(key);
        }
        self.client.put(CloseComplete::new())
    }

    pub(super) async fn enqueue(&mut self, request: Request, shown: Shown) -> Outcome {
        // A statement stays in one batch with its portal, however large it is.
        let is_new = matches!(request, Request::Parse(_) | Request::Bind(_));
        if is_new && self.queued_bytes >= BUFFER_BYTES && self.queue.len() > 2
            || self.queue.len() >= 1024
        {
            self.flush().await?;
        }
        self.transaction.check_prelude()?;
        let step = Step { request, shown };
        self.queued_bytes += step.size();
        self.queue.push_back(step);
        Ok(())
    }
}
