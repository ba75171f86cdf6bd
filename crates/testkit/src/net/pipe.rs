//! Connections: a task for each direction carries frames from one end to the other.

use std::io;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bucketry_rpc::wire::{Acceptor, Network, Socket};
use bucketry_tasks::Tasks;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::mpsc;

use super::message::{Calls, is_farewell, split_frame};
use super::{Fate, Message, Net, host_of};

const BUFFER_BYTES: usize = 1 << 20;
const GREETING_BYTES: usize = 128;

/// One life of a host.
pub(super) struct End {
    pub net: Net,
    pub host: String,
    pub life: Tasks,
}

struct Listener {
    address: String,
    arrivals: mpsc::UnboundedReceiver<Socket>,
}

#[async_trait]
impl Acceptor for Listener {
    fn address(&self) -> String {
        self.address.clone()
    }

    async fn accept(&mut self) -> io::Result<Socket> {
        match self.arrivals.recv().await {
            Some(socket) => Ok(socket),
            None => std::future::pending().await,
        }
    }
}

#[async_trait]
impl Network for End {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Acceptor>> {
        let (door, arrivals) = mpsc::unbounded_channel();
        self.net.state().listeners.insert(self.host.clone(), door);
        Ok(Box::new(Listener { address: address.to_owned(), arrivals }))
    }

    async fn connect(&self, address: &str) -> io::Result<Socket> {
        let (net, server) = (&self.net, host_of(address));
        net.travel().await;
        net.passage(&self.host, server).await;
        let refused = || io::Error::from(io::ErrorKind::ConnectionRefused);
        let state = net.state();
        let door = state.listeners.get(server).filter(|_| !self.life.is_cancelled());
        let (door, life) = door.zip(state.lives.get(server)).ok_or_else(refused)?;
        let connection = Arc::new(Connection {
            net: net.clone(),
            hosts: [self.host.as_str().into(), server.into()],
            lives: [self.life.clone(), life.clone()],
            calls: Mutex::default(),
            open: Tasks::default(),
        });
        let (client_writes, server_reads) = connection.clone().lay(false);
        let (server_writes, client_reads) = connection.lay(true);
        let socket = |read, write| Socket { read: Box::new(read), write: Box::new(write) };
        door.send(socket(server_reads, server_writes)).map_err(|_| refused())?;
        Ok(socket(client_reads, client_writes))
    }
}

/// The client comes first in each pair.
struct Connection {
    net: Net,
    hosts: [Arc<str>; 2],
    lives: [Tasks; 2],
    calls: Mutex<Calls>,
    open: Tasks,
}

/// One direction. Its receiver sees the end once no late frame has a clone of it.
#[derive(Clone)]
struct Lane {
    of: Arc<Connection>,
    is_reply: bool,
    out: Arc<tokio::sync::Mutex<DuplexStream>>,
}

impl Connection {
    /// Returns the sender's end and the receiver's.
    fn lay(self: Arc<Self>, is_reply: bool) -> (DuplexStream, DuplexStream) {
        let ((sender, mut input), (out, receiver)) = (duplex(BUFFER_BYTES), duplex(BUFFER_BYTES));
        let lane = Lane { of: self.clone(), is_reply, out: Arc::new(out.into()) };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = self.lives[0].cancelled() => {}
                () = self.lives[1].cancelled() => {}
                () = self.open.cancelled() => {}
                _ = lane.carry(&mut input) => {}
            }
            self.open.cancel();
            // The news of the end needs a way through too.
            self.net.passage(&self.hosts[0], &self.hosts[1]).await;
            drop((lane, input));
        });
        (sender, receiver)
    }
}

impl Lane {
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
            net.travel().await;
            while let Some(frame) = split_frame(&mut bytes) {
                // Replies may pass each other, as a server's do, but on TCP none follows a farewell.
                if self.is_reply && Arc::strong_count(&self.out) > 1 && is_farewell(&frame) {
                    return None;
                }
                let message =
                    self.of.calls.lock().unwrap().read(&frame, self.ends(), self.is_reply);
                match message.and_then(|message| Some((net.judge(&message)?, message))) {
                    None => self.deliver(&frame).await?,
                    Some((fate, message)) => self.inflict(fate, message, frame).await?,
                }
            }
        }
    }

    async fn deliver(&self, frame: &[u8]) -> Option<()> {
        let [from, to] = self.ends();
        let receiver = &self.of.lives[usize::from(!self.is_reply)];
        (self.of.net.passage(from, to).await && !receiver.is_cancelled()).then_some(())?;
        self.out.lock().await.write_all(frame).await.ok()
    }

    async fn inflict(&self, fate: Fate, message: Message, frame: Vec<u8>) -> Option<()> {
        let (lane, net) = (self.clone(), self.of.net.clone());
        match fate {
            Fate::Lose(silence) => {
                net.linger(silence).await;
                return None;
            }
            Fate::Delay(delay) => tokio::spawn(async move {
                net.linger(delay).await;
                lane.deliver_late(&frame, true).await;
            }),
            Fate::Hold(verdict) => tokio::spawn(async move {
                lane.deliver_late(&frame, verdict.await.unwrap_or(true)).await;
            }),
            Fate::Repeat(delay) => {
                self.deliver(&frame).await?;
                let lane = self.is_reply.then_some(lane);
                tokio::spawn(async move {
                    net.linger(delay).await;
                    match lane {
                        Some(lane) => lane.deliver_late(&frame, true).await,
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
