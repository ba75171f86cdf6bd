//! Connections: a task for each direction carries frames from one end to the other.

use std::io;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bucketry_rpc::wire::{Acceptor, Network, Socket};
use bucketry_tasks::Tasks;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc;

use super::message::{PendingCalls, is_closing_frame, split_frame};
use super::{Message, MessageFault, Net, host_of};
use crate::memory::Listener;

const BUFFER_BYTES: usize = 1 << 20;
const GREETING_BYTES: usize = 128;

/// One incarnation of a host.
pub(super) struct End {
    pub net: Net,
    pub host: String,
    pub incarnation: Tasks,
}

#[async_trait]
impl Network for End {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Acceptor>> {
        let (listener, arrivals) = mpsc::unbounded_channel();
        self.net.state().listeners.insert(self.host.clone(), listener);
        Ok(Box::new(Listener { address: address.to_owned(), arrivals }))
    }

    async fn connect(&self, address: &str) -> io::Result<Socket> {
        let (net, server) = (&self.net, host_of(address));
        net.latency().await;
        net.await_route(&self.host, server).await;
        let refused = || io::Error::from(io::ErrorKind::ConnectionRefused);
        let state = net.state();
        let listener = state.listeners.get(server).filter(|_| !self.incarnation.is_cancelled());
        let (listener, incarnation) =
            listener.zip(state.incarnations.get(server)).ok_or_else(refused)?;
        let connection = Arc::new(Connection {
            net: net.clone(),
            hosts: [self.host.as_str().into(), server.into()],
            incarnations: [self.incarnation.clone(), incarnation.clone()],
            calls: Mutex::default(),
            open: Tasks::default(),
        });
        let (client_writes, server_reads) = connection.clone().open_direction(false);
        let (server_writes, client_reads) = connection.open_direction(true);
        let socket = |read, write| Socket { read: Box::new(read), write: Box::new(write) };
        listener.send(socket(server_reads, server_writes)).map_err(|_| refused())?;
        Ok(socket(client_reads, client_writes))
    }
}

/// The client comes first in each pair.
struct Connection {
    net: Net,
    hosts: [Arc<str>; 2],
    incarnations: [Tasks; 2],
    calls: Mutex<PendingCalls>,
    open: Tasks,
}

/// One direction. Its receiver sees the end once no late frame has a clone of it.
#[derive(Clone)]
struct Direction {
    of: Arc<Connection>,
    is_reply: bool,
    out: Arc<tokio::sync::Mutex<DuplexStream>>,
}

impl Connection {
    /// Returns the sender's end and the receiver's.
    fn open_direction(self: Arc<Self>, is_reply: bool) -> (DuplexStream, DuplexStream) {
        let ((sender, mut input), (out, receiver)) = (duplex(BUFFER_BYTES), duplex(BUFFER_BYTES));
        let direction = Direction { of: self.clone(), is_reply, out: Arc::new(out.into()) };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = self.incarnations[0].cancelled() => {}
                () = self.incarnations[1].cancelled() => {}
                () = self.open.cancelled() => {}
                _ = direction.carry(&mut input) => {}
            }
            self.open.cancel();
            // The news of the end needs a way through too.
            self.net.await_route(&self.hosts[0], &self.hosts[1]).await;
            drop((direction, input));
        });
        (sender, receiver)
    }
}

impl Direction {
    fn ends(&self) -> [&Arc<str>; 2] {
        let sender = usize::from(self.is_reply);
        [&self.of.hosts[sender], &self.of.hosts[1 - sender]]
    }

    /// Returns when the connection breaks.
    async fn carry(&self, input: &mut DuplexStream) -> Option<()> {
        let (net, mut bytes) = (&self.of.net, Vec::new());
        if self.is_reply {
            let mut greeting = [0; GREETING_BYTES];
            input.read_exact(&mut greeting).await.ok()?;
            self.deliver(&greeting).await?;
        }
        loop {
            bytes.reserve(1 << 10);
            input.read_buf(&mut bytes).await.ok().filter(|count| *count > 0)?;
            net.latency().await;
            while let Some(frame) = split_frame(&mut bytes) {
                // Replies may pass each other, as a server's do, but on TCP none follows the closing frame.
                if self.is_reply && Arc::strong_count(&self.out) > 1 && is_closing_frame(&frame) {
                    return None;
                }
                let message =
                    self.of.calls.lock().unwrap().read(&frame, self.ends(), self.is_reply);
                match message.and_then(|message| Some((net.fault_for(&message)?, message))) {
                    None => self.deliver(&frame).await?,
                    Some((fault, message)) => self.apply(fault, message, frame).await?,
                }
            }
        }
    }

    async fn deliver(&self, frame: &[u8]) -> Option<()> {
        let [from, to] = self.ends();
        let receiver = &self.of.incarnations[usize::from(!self.is_reply)];
        (self.of.net.await_route(from, to).await && !receiver.is_cancelled()).then_some(())?;
        self.out.lock().await.write_all(frame).await.ok()
    }

    async fn apply(&self, fault: MessageFault, message: Message, frame: Vec<u8>) -> Option<()> {
        let (direction, net) = (self.clone(), self.of.net.clone());
        match fault {
            MessageFault::Lose(silence) => {
                net.delay_for(silence).await;
                return None;
            }
            MessageFault::Delay(delay) => tokio::spawn(async move {
                net.delay_for(delay).await;
                direction.deliver_late(&frame, true).await;
            }),
            MessageFault::Hold(delivers) => tokio::spawn(async move {
                direction.deliver_late(&frame, delivers.await.unwrap_or(true)).await;
            }),
            MessageFault::Repeat(delay) => {
                self.deliver(&frame).await?;
                let direction = self.is_reply.then_some(direction);
                tokio::spawn(async move {
                    net.delay_for(delay).await;
                    match direction {
                        Some(direction) => direction.deliver_late(&frame, true).await,
                        None => drop(net.replay(&message).await),
                    }
                })
            }
        };
        Some(())
    }

    async fn deliver_late(&self, frame: &[u8], arrives: bool) {
        if !arrives || self.deliver(frame).await.is_none() {
            self.of.open.cancel();
        }
    }
}
