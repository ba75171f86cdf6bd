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
pub enum MessageFault {
    /// Its connection carries nothing more, and breaks after this long.
    Lose(Duration),
    /// Later ones overtake it.
    Delay(Duration),
    /// It arrives, and after this long arrives again: a request even at a restarted member.
    Repeat(Duration),
    /// It waits for `true`, which delivers it, or `false`, which breaks its connection.
    Hold(oneshot::Receiver<bool>),
}

type Rule = Box<dyn FnMut(&Message) -> Option<MessageFault> + Send>;

/// A host is a member or a router. Its address is its name and a port.
#[derive(Clone)]
pub struct Net(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    rules: Mutex<Vec<Rule>>,
    healed: Notify,
    all_healed: Notify,
    started: Instant,
}

#[derive(Default)]
struct State {
    /// By host, what ends its connections when it is killed.
    incarnations: BTreeMap<String, Tasks>,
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
    delivers: oneshot::Sender<bool>,
}

impl Held {
    pub fn release(self) {
        self.delivers.send(true).ok();
    }

    pub fn lose(self) {
        self.delivers.send(false).ok();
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
            healed: Notify::new(),
            all_healed: Notify::new(),
            started: Instant::now(),
        }))
    }
}

impl Net {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap()
    }

    /// For the host's present incarnation: once it is killed, this link reaches nobody.
    pub fn link(&self, host: &str) -> Link {
        let incarnation = self.state().incarnations.entry(host.to_owned()).or_default().clone();
        let end = pipe::End { net: self.clone(), host: host.to_owned(), incarnation };
        Link { network: Some(Arc::new(end)), always_socket: true, ..Link::default() }
    }

    /// Nothing more leaves or reaches the host, and its peers see their connections close.
    pub fn kill(&self, host: &str) {
        let mut state = self.state();
        state.listeners.remove(host);
        state.incarnations.remove(host).inspect(|incarnation| incarnation.cancel());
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
    pub fn heal(&self, host: &str) {
        let mut state = self.state();
        state.cuts.retain(|(one, other)| one != host && other != host);
        state.isolated.remove(host);
        state.paused.remove(host);
        self.0.healed.notify_waiters();
    }

    /// Ends every fault: drops the rules, heals all hosts, and delivers what is delayed.
    pub fn heal_all(&self) {
        self.0.rules.lock().unwrap().clear();
        let mut state = self.state();
        (state.cuts, state.isolated, state.paused) = Default::default();
        self.0.healed.notify_waiters();
        self.0.all_healed.notify_waiters();
    }

    /// The first rule that gives a fault decides. A rule must not add rules.
    pub fn rule(&self, rule: impl FnMut(&Message) -> Option<MessageFault> + Send + 'static) {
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
            let (delivers, awaited) = oneshot::channel();
            catch.send(Held { message: message.clone(), delivers }).ok()?;
            Some(MessageFault::Hold(awaited))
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

    fn fault_for(&self, message: &Message) -> Option<MessageFault> {
        let Message { from, to, function, .. } = message;
        (self.0.started.elapsed(), from, to, function).hash(&mut self.state().trace);
        self.0.rules.lock().unwrap().iter_mut().find_map(|rule| rule(message))
    }

    /// Waits until frames can pass between two hosts. False if they were cut apart meanwhile.
    async fn await_route(&self, one: &str, other: &str) -> bool {
        let mut intact = true;
        loop {
            let healed = self.0.healed.notified();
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
            healed.await;
        }
    }

    async fn latency(&self) {
        let slowest_ms = self.state().slowest_ms;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=slowest_ms))).await;
    }

    async fn delay_for(&self, longest: Duration) {
        tokio::time::timeout(longest, self.0.all_healed.notified()).await.ok();
    }
}

const REPLAY_WAIT: Duration = Duration::from_secs(5);
