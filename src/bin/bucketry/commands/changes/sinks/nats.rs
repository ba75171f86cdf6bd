//! Publishes changes to NATS JetStream, in Debezium's envelope.
//!
//! A message's id lets the server drop a repeat. A bucket has one change in flight at a time, since
//! one that is lost and sent again would otherwise be stored after its successor.

use std::collections::BTreeSet;
use std::time::Duration;

use async_nats::jetstream::context::{GetStreamByNameErrorKind, PublishErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::{self, Context, stream};
use async_nats::{ConnectErrorKind, ConnectOptions};
use bucketry::{Change, ChangeKind, Cursor, Error, Event, Result, Router, Sink, SinkStart};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::super::debezium;
use crate::access::{ClusterAccess, given};
use crate::output::usage;

const BUCKETS_AT_ONCE: usize = 256;
/// For how long a stream that is created here knows a repeat.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(600);

pub struct NatsSink {
    address: String,
    /// A space's subject is this, a dot and its name.
    subject: String,
    feed: String,
    cluster: String,
    /// Whether TLS is needed, if the URL or a flag says so. Otherwise it is needed beyond loopback.
    needs_tls: Option<bool>,
    context: Option<Context>,
    /// A random id, which is new each time the sink is opened.
    run: u64,
    /// The buckets of which this run has stored a change.
    stored: Mutex<BTreeSet<u32>>,
}

/// A subject's token, or a stream's name.
fn token(name: &str) -> String {
    name.replace(|c: char| !c.is_alphanumeric() && c != '-', "_")
}

fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("NATS: {cause}"))
}

impl NatsSink {
    pub fn new(
        url: &str,
        feed: String,
        router: &Router,
        access: &ClusterAccess,
    ) -> anyhow::Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (host, subject) = rest.split_once('/').unwrap_or((rest, ""));
        let subject = if subject.is_empty() { "bucketry" } else { subject };
        if host.contains('@') {
            return Err(usage(
                "other users can read a URL; set NATS_USER and NATS_PASSWORD, or NATS_TOKEN",
            ));
        } else if subject.split('.').any(|part| part.is_empty() || token(part) != part) {
            return Err(usage(format!(
                "{subject:?} is no subject; use letters, digits, `-` and `_` between dots"
            )));
        }
        let has_port = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        Ok(Self {
            address: if has_port { host.to_owned() } else { format!("{host}:4222") },
            subject: subject.to_owned(),
            feed,
            cluster: router.inner().config().cluster.clone(),
            needs_tls: if scheme == "tls" {
                Some(true)
            } else {
                access.allow_plaintext.then_some(false)
            },
            context: None,
            run: 0,
            stored: Mutex::default(),
        })
    }

    async fn connect(&self) -> Result<Context> {
        let mut addresses = tokio::net::lookup_host(&self.address).await.map_err(unavailable)?;
        let needs_tls =
            self.needs_tls.unwrap_or_else(|| !addresses.all(|it| it.ip().is_loopback()));
        let variable = |name| std::env::var(name).ok();
        let options = ConnectOptions::new().name("bucketry").require_tls(needs_tls);
        // The server may name others of its cluster, and those may be beyond loopback.
        let options = if needs_tls { options } else { options.ignore_discovered_servers() };
        let login = variable("NATS_USER").zip(variable("NATS_PASSWORD"));
        let options =
            given(options, login, |it, (user, password)| it.user_and_password(user, password));
        let options = given(options, variable("NATS_TOKEN"), ConnectOptions::token);
        let client = options.connect(&self.address).await.map_err(|cause| match cause.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                Error::invalid(format!("NATS refuses the login: {cause}; set NATS_USER and NATS_PASSWORD, or NATS_TOKEN"))
            }
            ConnectErrorKind::Tls => Error::invalid(format!("TLS with NATS failed: {cause}; name its authority in SSL_CERT_FILE, or pass --allow-plaintext")),
            _ => unavailable(format!("cannot reach {}: {cause}", self.address)),
        })?;
        Ok(jetstream::new(client))
    }

    /// A scan that begins again may give a stamp to another row, so a row's id names the run too.
    fn message_id(&self, change: &Change) -> String {
        let [epoch, entry, transaction, index] = change.stamp().to_array();
        let id = format!(
            "{}.{}:{}:{epoch}.{entry}.{transaction}.{index}",
            self.cluster,
            self.feed,
            change.bucket()
        );
        if change.kind() == ChangeKind::Snapshot { format!("{id}:{:x}", self.run) } else { id }
    }

    /// Returns whether the server took it for a repeat.
    async fn publish(&self, event: &Event, with_id: bool) -> Result<bool> {
        let mut body = Vec::new();
        let (space, id, written) = match event {
            Event::Change(change) => (
                change.space(),
                with_id.then(|| self.message_id(change)),
                debezium::change(change, &mut body),
            ),
            Event::DropSpace { name, .. } => {
                (&**name, None, debezium::dropped_space(name, &mut body))
            }
            Event::AlterSpace { name, .. } => {
                (&**name, None, debezium::altered_space(name, &mut body))
            }
            _ => return Ok(false),
        };
        written.map_err(|cause| Error::invalid(cause.to_string()))?;
        let (bytes, subject) = (body.len(), format!("{}.{}", self.subject, token(space)));
        let message =
            given(PublishMessage::build().payload(body.into()), id, PublishMessage::message_id);
        let context = self.context.as_ref().ok_or_else(|| unavailable("not connected"))?;
        let stored = async { context.send_publish(subject, message).await?.await };
        stored.await.map(|ack| ack.duplicate).map_err(|cause| match cause.kind() {
            PublishErrorKind::MaxPayloadExceeded => Error::invalid(format!(
                "a change to {space:?} has {bytes} bytes; raise the NATS server's max_payload"
            )),
            _ => unavailable(cause),
        })
    }

    async fn publish_in_turn(&self, events: &[&Event]) -> Result<()> {
        for event in events {
            let is_repeat = self.publish(event, true).await?;
            let Some((bucket, false)) = place(event) else { continue };
            if !is_repeat {
                self.stored.lock().insert(bucket);
            } else if self.stored.lock().contains(&bucket) {
                // This run has stored an earlier change again, whose id the server had forgotten.
                // So this one is stored again too, or the stream would end on the older row.
                self.publish(event, false).await?;
            }
        }
        Ok(())
    }
}

/// The bucket of a change, and whether it is a row of the snapshot.
fn place(event: &Event) -> Option<(u32, bool)> {
    let Event::Change(change) = event else { return None };
    Some((change.bucket(), change.kind() == ChangeKind::Snapshot))
}

impl Sink for NatsSink {
    async fn open(&mut self) -> Result<SinkStart> {
        (self.context, self.run, self.stored) = (None, fastrand::u64(..), Mutex::default());
        let (context, subjects) = (self.connect().await?, format!("{}.>", self.subject));
        match context.stream_by_subject(&subjects).await {
            Ok(_) => {}
            Err(cause) if cause.kind() == GetStreamByNameErrorKind::NotFound => {
                let (name, subjects) = (token(&self.subject), vec![subjects]);
                let config = stream::Config {
                    name,
                    subjects,
                    duplicate_window: DUPLICATE_WINDOW,
                    ..Default::default()
                };
                context.create_stream(config).await.map_err(unavailable)?;
            }
            Err(cause) => return Err(unavailable(format!("{cause}; check that JetStream is on"))),
        }
        self.context = Some(context);
        Ok(SinkStart::Confirmed)
    }

    async fn write(&mut self, events: &[Event], _: &Cursor) -> Result<()> {
        let is_alike =
            |a: &Event, b: &Event| place(a).zip(place(b)).is_some_and(|(a, b)| a.1 == b.1);
        for run in events.chunk_by(is_alike) {
            let mut run = Vec::from_iter(run);
            run.sort_by_key(|event| place(event));
            // A snapshot's rows have no order among themselves.
            let queues =
                run.chunk_by(|a, b| place(a) == place(b) && matches!(place(a), Some((_, false))));
            let sends = Vec::from_iter(queues.map(|queue| self.publish_in_turn(queue)));
            futures::stream::iter(sends)
                .buffer_unordered(BUCKETS_AT_ONCE)
                .try_collect::<()>()
                .await?;
        }
        Ok(())
    }
}
