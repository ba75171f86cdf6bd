//! A network in memory that passes bytes unread, for tests against mocks.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use async_trait::async_trait;
use bucketry_rpc::wire::{Acceptor, Network, Socket};
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::sync::{mpsc, watch};

#[derive(Default)]
pub struct MemoryNetwork {
    listeners: Mutex<BTreeMap<String, mpsc::UnboundedSender<Socket>>>,
    is_pausable: bool,
    /// A paused address takes connections and passes no byte.
    pub paused: watch::Sender<Option<String>>,
    pub connections: AtomicUsize,
}

impl MemoryNetwork {
    /// A task relays each connection through small buffers, until its address is paused.
    pub fn pausable() -> Self {
        Self { is_pausable: true, ..Self::default() }
    }

    fn relay(&self, address: &str) -> (DuplexStream, DuplexStream) {
        let ((client, mut near), (mut far, server)) = (duplex(4096), duplex(4096));
        let (mut paused, address) = (self.paused.subscribe(), Some(address.to_owned()));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = async { paused.wait_for(|paused| *paused == address).await.is_ok() } => {}
                _ = copy_bidirectional(&mut near, &mut far) => return,
            }
            std::future::pending().await
        });
        (client, server)
    }
}

#[async_trait]
impl Network for MemoryNetwork {
    async fn connect(&self, address: &str) -> io::Result<Socket> {
        let listener = self.listeners.lock().unwrap().get(address).cloned();
        let listener = listener.filter(|it| !it.is_closed());
        let listener = listener.ok_or(io::ErrorKind::ConnectionRefused)?;
        let (client, server) = if self.is_pausable { self.relay(address) } else { duplex(1 << 16) };
        listener.send(Socket::new(server)).map_err(|_| io::ErrorKind::ConnectionRefused)?;
        self.connections.fetch_add(1, SeqCst);
        Ok(Socket::new(client))
    }

    async fn listen(&self, address: &str) -> io::Result<Box<dyn Acceptor>> {
        let (sender, arrivals) = mpsc::unbounded_channel();
        self.listeners.lock().unwrap().insert(address.to_owned(), sender);
        Ok(Box::new(Listener { address: address.to_owned(), arrivals }))
    }
}

pub(crate) struct Listener {
    pub address: String,
    pub arrivals: mpsc::UnboundedReceiver<Socket>,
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
