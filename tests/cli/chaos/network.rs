//! Loopback proxies in front of the servers, which can cut a member off in both directions.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bucketry_testkit::free_address;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, watch};

/// A cut holds bytes back, so they arrive late once it heals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Clients still reach the member, which tempts a deposed leader to answer them.
    FromServers,
    FromAll,
}

/// Members go by their numbers.
#[derive(Default)]
pub struct Proxies {
    cuts: watch::Sender<BTreeMap<usize, Cut>>,
    pids: Mutex<BTreeMap<usize, u32>>,
}

impl Proxies {
    /// Returns the address of a new proxy for a member, or else for a database.
    pub async fn proxy(self: &Arc<Self>, member: Option<usize>, server: String) -> String {
        let listener = TcpListener::bind(free_address()).await.unwrap();
        let (network, address) = (self.clone(), listener.local_addr().unwrap());
        tokio::spawn(async move {
            loop {
                let Ok((caller, from)) = listener.accept().await else { continue };
                let (network, ends, dialer) = (network.clone(), (from, address), OnceCell::new());
                tokio::spawn(
                    ProxiedConnection { network, ends, dialer, member }.run(caller, server.clone()),
                );
            }
        });
        address.to_string()
    }

    pub fn note_process(&self, member: usize, pid: u32) {
        self.pids.lock().unwrap().insert(member, pid);
    }

    pub fn cut(&self, member: usize, cut: Cut) {
        self.cuts.send_modify(|cuts| cuts.extend([(member, cut)]));
    }

    pub fn heal(&self, member: usize) {
        self.cuts.send_modify(|cuts| cuts.retain(|cut, _| *cut != member));
    }

    /// The member whose process holds the dialing end of a connection.
    fn dialer(&self, (from, to): (SocketAddr, SocketAddr)) -> Option<usize> {
        let [from, to] = [from, to].map(|end| format!(":{:04X}", end.port()));
        let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
        let socket = sockets.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let is_it = fields[1].ends_with(&from) && fields[2].ends_with(&to);
            is_it.then(|| format!("socket:[{}]", fields[9]))
        })?;
        let holds = |pid| {
            let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.as_os_str() == &*socket))
        };
        let pids = self.pids.lock().unwrap().clone();
        pids.into_iter().find(|(_, pid)| holds(*pid)).map(|(member, _)| member)
    }
}

struct ProxiedConnection {
    network: Arc<Proxies>,
    ends: (SocketAddr, SocketAddr),
    /// Looked up at the first cut. `None` is a client.
    dialer: OnceCell<Option<usize>>,
    member: Option<usize>,
}

impl ProxiedConnection {
    async fn run(self, mut caller: TcpStream, server: String) -> std::io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        caller.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((asked, answers), (answered, asks)) = (caller.split(), server.split());
        tokio::select! {
            end = self.pump(asked, asks) => end,
            end = self.pump(answered, answers) => end,
        }
    }

    async fn pump(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> std::io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let read = from.read(&mut buffer).await;
            self.until_open().await;
            match read? {
                0 => return Ok(()),
                len => to.write_all(&buffer[..len]).await?,
            }
        }
    }

    async fn until_open(&self) {
        if self.network.cuts.borrow().is_empty() {
            return;
        }
        let dialer = *self.dialer.get_or_init(async || self.network.dialer(self.ends)).await;
        let is_open = |cuts: &BTreeMap<usize, Cut>| {
            let cut_of = |end: Option<usize>| cuts.get(&end?);
            match dialer {
                None => cut_of(self.member) != Some(&Cut::FromAll),
                _ => dialer == self.member || cut_of(dialer).or(cut_of(self.member)).is_none(),
            }
        };
        self.network.cuts.subscribe().wait_for(is_open).await.unwrap();
    }
}
