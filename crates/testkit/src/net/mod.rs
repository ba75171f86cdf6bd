//! An in-memory network that understands frames, for a current-thread runtime with a paused clock.
//!
//! Left alone it behaves like TCP: frames arrive once and in order, or their connection breaks.
//! Rules make it lose, delay, hold and repeat messages.

mod message;
mod pipe;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bucketry::{Credentials, Result};
use bucketry_core::access::CLUSTER_USER;
use bucketry_rpc::call::read_result;
use bucketry_rpc::wire::{Dialer, Link, Socket};
use bucketry_tasks::{Tasks, deadline_in};
pub use message::Message;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;

/// Of every member on such a network.
pub const SECRET: &str = "simulated";

/// What a rule does to a message.
pub enum Fate {
    /// Its connection carries nothing more, and breaks after this long.
    Lose(Duration),
    /// Later ones overtake it.
    Delay(Duration),
    /// It arrives, and after this long arrives again: a request even at a restarted member.
    Repeat(Duration),
    /// It waits for `true`, which delivers it, or `false`, which breaks its connection.
    Hold(oneshot::Receiver<bool>),
}

type Rule = Box<dyn FnMut(&Message) -> Option<Fate> + Send>;

/// A host is a member or a router. Its address is its name and a port.
#[derive(Clone)]
pub struct Net(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    rules: Mutex<Vec<Rule>>,
    mended: Notify,
    calmed: Notify,
    born: Instant,
}

#[derive(Default)]
struct State {
    /// By host, what ends its connections when it is killed.
    lives: BTreeMap<String, Tasks>,
    listeners: BTreeMap<String, mpsc::UnboundedSender<Socket>>,
    cuts: BTreeSet<(String, String)>,
    isolated: BTreeSet<String>,
    paused: BTreeSet<String>,
    slowest_ms: u64,
    trace: DefaultHasher,
}

/// A message that a [trap](Net::trap) has stopped.
pub struct Held {
    pub message: Message,
    verdict: oneshot::Sender<bool>,
}

impl Held {
    pub fn release(self) {
        self.verdict.send(true).ok();
    }

    pub fn lose(self) {
        self.verdict.send(false).ok();
    }
}

pub fn credentials() -> Credentials {
    Credentials::new(CLUSTER_USER, SECRET)
}

pub fn host(replicaset: &str, number: usize) -> String {
    format!("{replicaset}-{number}")
}

pub fn address_of(host: &str) -> String {
    format!("{host}:3311")
}

pub fn host_of(address: &str) -> &str {
    address.split_once(':').map_or(address, |(host, _)| host)
}

impl Default for Net {
    fn default() -> Self {
        Self(Arc::new(Shared {
            state: Mutex::new(State { slowest_ms: 1, ..State::default() }),
            rules: Mutex::default(),
            mended: Notify::new(),
            calmed: Notify::new(),
            born: Instant::now(),
        }))
    }
}

impl Net {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    /// For the host's present life: once it is killed, this link reaches nobody.
    pub fn link(&self, host: &str) -> Link {
        let life = self.state().lives.entry(host.to_owned()).or_default().clone();
        let end = pipe::End { net: self.clone(), host: host.to_owned(), life };
        Link { network: Some(Arc::new(end)), always_socket: true, ..Link::default() }
    }

    /// Nothing more leaves or reaches the host, and its peers see their connections close.
    pub fn kill(&self, host: &str) {
        let mut state = self.state();
        state.listeners.remove(host);
        state.lives.remove(host).inspect(|life| life.cancel());
    }

    /// A frame takes from 1 ms up to this long.
    pub fn set_latency(&self, slowest_ms: u64) {
        self.state().slowest_ms = slowest_ms.max(1);
    }

    /// Nothing passes between the two. A connection that is used meanwhile breaks when they meet.
    pub fn cut(&self, one: &str, other: &str) {
        self.state().cuts.extend([(one.into(), other.into()), (other.into(), one.into())]);
    }

    /// Cuts the host off from all others.
    pub fn isolate(&self, host: &str) {
        self.state().isolated.insert(host.to_owned());
    }

    /// Its frames wait, in and out, and all arrive later. Its timers go on.
    pub fn pause(&self, host: &str) {
        self.state().paused.insert(host.to_owned());
    }

    /// Ends the host's cuts, isolation and pause.
    pub fn mend(&self, host: &str) {
        let mut state = self.state();
        state.cuts.retain(|(one, other)| one != host && other != host);
        state.isolated.remove(host);
        state.paused.remove(host);
        self.0.mended.notify_waiters();
    }

    /// Ends every fault: drops the rules, mends all hosts, and delivers what is delayed.
    pub fn calm(&self) {
        self.0.rules.lock().unwrap().clear();
        let mut state = self.state();
        (state.cuts, state.isolated, state.paused) = Default::default();
        self.0.mended.notify_waiters();
        self.0.calmed.notify_waiters();
    }

    /// The first rule that gives a fate decides. A rule must not add rules.
    pub fn rule(&self, rule: impl FnMut(&Message) -> Option<Fate> + Send + 'static) {
        self.0.rules.lock().unwrap().push(Box::new(rule));
    }

    /// Holds the first message from now on that is `wanted`, unless the future has been dropped.
    pub fn trap<F: FnMut(&Message) -> bool + Send + 'static>(
        &self,
        mut wanted: F,
    ) -> impl Future<Output = Held> + use<F> {
        let (catch, caught) = oneshot::channel();
        let mut catch = Some(catch);
        self.rule(move |message| {
            let catch = catch.take_if(|catch| !catch.is_closed() && wanted(message))?;
            let (verdict, awaited) = oneshot::channel();
            catch.send(Held { message: message.clone(), verdict }).ok()?;
            Some(Fate::Hold(awaited))
        });
        async { caught.await.expect("the trap is still set") }
    }

    /// Collects the messages from now on that are `wanted`, as far as no earlier rule takes them.
    pub fn record(&self, wanted: fn(&Message) -> bool) -> Arc<Mutex<Vec<Message>>> {
        let seen = Arc::<Mutex<Vec<_>>>::default();
        let kept = seen.clone();
        self.rule(move |message| {
            kept.lock().unwrap().extend(wanted(message).then(|| message.clone()));
            None
        });
        seen
    }

    /// Sends a request again, from a host of its own, and gives its encoded result.
    pub async fn replay(&self, request: &Message) -> Result<Vec<u8>> {
        let dialer = Dialer::new(self.link("echo"), Some(credentials()));
        let (peer, deadline) = (dialer.peer(&address_of(&request.to)), deadline_in(REPLAY_WAIT));
        let reply = peer.call(&request.function, &request.arguments, deadline).await?;
        read_result(&reply).map(<[u8]>::to_vec)
    }

    /// Of the time, the ends and the function of every message so far.
    pub fn digest(&self) -> u64 {
        self.state().trace.finish()
    }

    fn judge(&self, message: &Message) -> Option<Fate> {
        let Message { from, to, function, .. } = message;
        (self.0.born.elapsed(), from, to, function).hash(&mut self.state().trace);
        self.0.rules.lock().unwrap().iter_mut().find_map(|rule| rule(message))
    }

    /// Waits until frames can pass between two hosts. False if they were cut apart meanwhile.
    async fn passage(&self, one: &str, other: &str) -> bool {
        let mut intact = true;
        loop {
            let mended = self.0.mended.notified();
            {
                let State { cuts, isolated, paused, .. } = &*self.state();
                let either =
                    |hosts: &BTreeSet<String>| hosts.contains(one) || hosts.contains(other);
                let cut = either(isolated) || cuts.iter().any(|(a, b)| a == one && b == other);
                intact &= !cut;
                if !cut && !either(paused) {
                    return intact;
                }
            }
            mended.await;
        }
    }

    async fn travel(&self) {
        let slowest_ms = self.state().slowest_ms;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=slowest_ms))).await;
    }

    async fn linger(&self, longest: Duration) {
        tokio::time::timeout(longest, self.0.calmed.notified()).await.ok();
    }
}

const REPLAY_WAIT: Duration = Duration::from_secs(5);
