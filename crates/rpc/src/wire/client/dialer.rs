//! Keeps one connection for each address, opened on demand and again after it closes.
//!
//! An address may be taken over by a member of another replicaset or cluster. So a call that names
//! the member it expects is sent only after that connection's server has said who it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use bucketry_core::{Error, ErrorKind, Result, limits, value};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use super::connection::{ClientConnection, unanswered};
use super::local::LocalConnection;
use crate::call;
use crate::messages::{GetReport, Identify, MemberId, Rpc, Sizes};
use crate::wire::link::{Credentials, Link};
use crate::wire::message::ENVELOPE_BYTES;

/// A pool of peers. Its connections close once it, its clones and its peers are dropped.
#[derive(Clone)]
pub struct Dialer {
    settings: Arc<DialSettings>,
    peers: Arc<Mutex<BTreeMap<String, Arc<Peer>>>>,
}

struct DialSettings {
    link: Link,
    credentials: Mutex<Option<Credentials>>,
}

impl Dialer {
    pub fn new(link: Link, credentials: Option<Credentials>) -> Self {
        let settings = Arc::new(DialSettings { link, credentials: Mutex::new(credentials) });
        Self { settings, peers: Arc::default() }
    }

    pub fn link(&self) -> &Link {
        &self.settings.link
    }

    pub fn has_credentials(&self) -> bool {
        self.settings.credentials.lock().is_some()
    }

    /// Later calls use new connections; calls in flight end on the old ones.
    pub fn set_credentials(&self, credentials: Option<Credentials>) {
        let before = std::mem::replace(&mut *self.settings.credentials.lock(), credentials.clone());
        if before != credentials {
            let peers: Vec<_> = self.peers.lock().values().cloned().collect();
            for peer in peers {
                let _opening = peer.opening.lock();
                peer.channel.store(None);
            }
        }
    }

    pub fn peer(&self, address: &str) -> Arc<Peer> {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get(address) {
            return peer.clone();
        }
        let peer = Arc::new(Peer {
            address: address.to_owned(),
            settings: self.settings.clone(),
            channel: ArcSwapOption::empty(),
            opening: Mutex::new(()),
        });
        peers.insert(address.to_owned(), peer.clone());
        peer
    }
}

/// A server, and the connection to it if there is one.
pub struct Peer {
    address: String,
    settings: Arc<DialSettings>,
    channel: ArcSwapOption<Channel>,
    opening: Mutex<()>,
}

struct Channel {
    transport: Transport,
    /// Who is at the other end, once it has been asked and is part of a cluster.
    member: OnceCell<MemberId>,
}

enum Transport {
    Socket(ClientConnection),
    Local(LocalConnection),
}

/// The replicaset that a server must be a member of.
#[derive(Clone, Debug)]
pub(super) struct ExpectedMember {
    pub cluster: String,
    pub replicaset: String,
}

impl ExpectedMember {
    fn check(&self, address: &str, member: &MemberId) -> Result<()> {
        let found = match &member.cluster {
            None => {
                let message = format!(
                    "the member at {address} has none of the data of {}; a majority of the other members takes it in, or else see `bucketry replicaset recover --help`",
                    self.replicaset
                );
                return Err(Error::of(ErrorKind::NotInitialized, message));
            }
            Some(cluster) if *cluster != self.cluster => "another cluster",
            Some(_) if member.replicaset != self.replicaset => &member.replicaset,
            Some(_) => return Ok(()),
        };
        Err(Error::unavailable(format!(
            "a member of {found} listens at {address}, where {} belongs; stop it, and start the right one",
            self.replicaset
        )))
    }
}

impl Peer {
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Gives the encoded array of return values.
    ///
    /// A call that was not sent fails with `Unavailable`, and one that was sent and not answered
    /// with `UnknownOutcome`. Calls reach the server in the order in which they are first polled.
    pub async fn call(&self, function: &str, arguments: &[u8], deadline: Instant) -> Result<Bytes> {
        self.call_member(None, function, arguments, deadline).await
    }

    /// Like [`call`](Self::call), but nothing is sent to another server than the `expected` one.
    pub(super) async fn call_member(
        &self,
        expected: Option<&ExpectedMember>,
        function: &str,
        arguments: &[u8],
        deadline: Instant,
    ) -> Result<Bytes> {
        let size = ENVELOPE_BYTES + function.len() + arguments.len();
        limits::check_size("frame", size, limits::FRAME_BYTES)?;
        if deadline <= Instant::now() {
            return Err(Error::unavailable(format!("no time was left to call {}", self.address)));
        }
        let channel = self.channel();
        match (expected, channel.member.get()) {
            (Some(expected), Some(member)) => expected.check(&self.address, member)?,
            (Some(expected), None) => Box::pin(self.verify(&channel, expected, deadline)).await?,
            (None, _) => {}
        }
        self.call_on(&channel, function, arguments, deadline).await
    }

    async fn call_on(
        &self,
        channel: &Channel,
        function: &str,
        arguments: &[u8],
        deadline: Instant,
    ) -> Result<Bytes> {
        match &channel.transport {
            Transport::Socket(connection) => connection.call(function, arguments, deadline).await,
            Transport::Local(local) => {
                local.call(&self.address, function, arguments, deadline).await
            }
        }
    }

    /// Checks who the server is. Calls that come meanwhile wait for the same answer.
    async fn verify(
        &self,
        channel: &Channel,
        expected: &ExpectedMember,
        deadline: Instant,
    ) -> Result<()> {
        let ask = || async {
            let member = self.identify_on(channel, deadline).await?;
            // A member that has no cluster yet may join any, so its answer is not kept.
            match member.cluster {
                Some(_) => Ok(member),
                None => expected.check(&self.address, &member).map(|()| member),
            }
        };
        let silent = |_| unanswered(&self.address).repeatable();
        let member = timeout_at(deadline, channel.member.get_or_try_init(ask)).await;
        expected.check(&self.address, member.map_err(silent)??)
    }

    /// Asks the server who it is.
    pub async fn identify(&self, deadline: Instant) -> Result<MemberId> {
        self.identify_on(&self.channel(), deadline).await
    }

    async fn identify_on(&self, channel: &Channel, deadline: Instant) -> Result<MemberId> {
        let brief = value::encode(&(Identify {},))?;
        let mut reply = self.call_on(channel, Identify::FUNCTION, &brief, deadline).await;
        // A member of release 0.1 lacks `Identify`, but its report has the same fields.
        if reply.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSuchProcedure) {
            let long = value::encode(&(GetReport { sizes: Sizes::Omit },))?;
            reply = self.call_on(channel, GetReport::FUNCTION, &long, deadline).await;
        }
        read_rpc::<Identify>(reply.map_err(|error| match error.kind() {
            ErrorKind::NoSuchProcedure => Error::unavailable(format!(
                "the server at {} is no Bucketry member; stop it, and start the member",
                self.address
            )),
            _ => error.repeatable(),
        })?)
    }

    /// Sends a request once.
    pub async fn rpc<R: Rpc>(&self, request: &R, deadline: Instant) -> Result<R::Reply> {
        let reply = self.call(R::FUNCTION, &value::encode(&(request,))?, deadline).await;
        read_rpc::<R>(reply.map_err(|error| repeatable_if(error, R::REPEATABLE))?)
    }

    /// Fails the calls in flight, unless the server soon answers a ping.
    pub(super) fn check_liveness(&self) {
        if let Some(Channel { transport: Transport::Socket(connection), .. }) =
            self.channel.load().as_deref()
        {
            connection.check_liveness();
        }
    }

    fn open_channel(&self) -> Option<Arc<Channel>> {
        self.channel.load_full().filter(|channel| match &channel.transport {
            Transport::Socket(connection) => connection.is_open(),
            Transport::Local(local) => local.is_open(),
        })
    }

    fn channel(&self) -> Arc<Channel> {
        self.open_channel().unwrap_or_else(|| {
            let _opening = self.opening.lock();
            self.open_channel().unwrap_or_else(|| self.connect())
        })
    }

    fn connect(&self) -> Arc<Channel> {
        let (address, link) = (&self.address, &self.settings.link);
        let credentials = self.settings.credentials.lock().clone();
        let transport = match LocalConnection::open(address, link, credentials.as_ref()) {
            Some(local) => Transport::Local(local),
            None => Transport::Socket(ClientConnection::open(address, link.clone(), credentials)),
        };
        let channel = Arc::new(Channel { transport, member: OnceCell::new() });
        self.channel.store(Some(channel.clone()));
        channel
    }
}

pub(super) fn repeatable_if(error: Error, repeatable: bool) -> Error {
    if repeatable { error.repeatable() } else { error }
}

pub(super) fn read_rpc<R: Rpc>(reply: Bytes) -> Result<R::Reply> {
    let result = call::read_result(&reply).map_err(|error| repeatable_if(error, R::REPEATABLE))?;
    value::decode(result).map_err(|cause| {
        Error::protocol(format!("the reply to {} is not understood: {cause}", R::FUNCTION))
    })
}
