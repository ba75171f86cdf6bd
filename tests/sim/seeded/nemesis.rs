//! The faults that strike members, links and disks. They overlap, and each ends by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bucketry::{Durability, Router};
use bucketry_embedded::Fault;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::message_faults;
use crate::runtime::{any, count, log, ms, note, one_in, tick};
use crate::simulation::{Simulation, member_of};

/// No work waits longer for a slow disk, so none is under way this long after a crash.
const SLOWEST_DISK: Duration = Duration::from_millis(800);
const CLIENT_HOSTS: [&str; 4] = ["app0", "app1", "reader", "operator"];

#[derive(Clone, Copy, Debug)]
enum HostFault {
    Crash,
    PowerCut,
    Blackout,
    Shutdown,
    Wipe,
    Pause,
    Isolation,
    Deposal,
    CutLink,
    Partition,
    FullDisk,
    SlowDisk,
}

const HOST_FAULTS: [HostFault; 12] = {
    use HostFault::*;
    [
        Crash, PowerCut, Blackout, Shutdown, Wipe, Pause, Isolation, Deposal, CutLink, Partition,
        FullDisk, SlowDisk,
    ]
};

#[derive(Debug)]
enum Undo {
    Restart,
    RestorePower,
    ReplaceDisk,
    MendLinks,
    MendDisk,
}

pub struct Nemesis<'a> {
    pub sim: &'a mut Simulation,
    pub operator: Router,
    pub reader: Router,
    pub orders: JoinSet<()>,
    /// The replicasets that have lost or gained a member. A second change could cost the quorum.
    pub altered: BTreeSet<String>,
    /// Each case has only some kinds of fault, so that they do not hide each other.
    blows: Vec<HostFault>,
    recoveries: BTreeMap<(Instant, u64), (String, Undo)>,
    full_disks: BTreeSet<String>,
    /// Those that lose acknowledged bytes stay down until their peers surely have them.
    unpowered: Vec<String>,
}

impl<'a> Nemesis<'a> {
    pub fn new(sim: &'a mut Simulation, operator: Router, reader: Router) -> Self {
        let blows = HOST_FAULTS.into_iter().filter(|_| fastrand::bool()).collect();
        let (orders, altered, recoveries, full_disks, unpowered) = Default::default();
        Self { sim, operator, reader, orders, altered, blows, recoveries, full_disks, unpowered }
    }

    pub async fn run_for(mut self, time: Duration) {
        message_faults::disturb_messages(self.sim);
        message_faults::disturb_triggers(self.sim);
        let (end, odds) = (Instant::now() + time, any(&[2, 4, 10]));
        while Instant::now() < end {
            sleep(ms(fastrand::u64(..250))).await;
            self.heal(Instant::now()).await;
            self.give_order().await;
            if !self.blows.is_empty() && one_in(odds) {
                self.attack().await;
            }
        }
        self.orders.abort_all();
        self.sim.net.heal_all();
        sleep(SLOWEST_DISK).await;
        self.heal(end + Duration::from_secs(3600)).await;
        if !self.unpowered.is_empty() {
            self.sim.down.retain(|host| !self.unpowered.contains(host));
            self.sim.heal_all().await;
            sleep(ms(3000)).await;
            self.sim.down.extend(self.unpowered.iter().cloned());
            self.unpowered.iter().for_each(|host| self.sim.disk(host).lose_unsynced().unwrap());
        }
    }

    /// Strikes any member, or lies in wait for one side of a move.
    async fn attack(&mut self) {
        let (step, is_reply) = (any(&["greet", "begin", "store", "expect", "compare"]), one_in(2));
        let ambush = self.sim.net.trap(move |m| m.name() == step && m.is_reply == is_reply);
        let Ok(held) = timeout(ms(any(&[0, 300, 300])), ambush).await else {
            return self.inject(&any(&self.sim.hosts())).await;
        };
        let (message, victim) =
            (held.message.clone(), any(&[&held.message.from, &held.message.to]));
        let victim = victim.to_string();
        if member_of(&victim).is_none() {
            return;
        }
        count(&format!("ambush at {step}"));
        log(format_args!("ambush at {message:?}"));
        if one_in(2) {
            held.release();
            sleep(ms(fastrand::u64(..6))).await;
        }
        self.inject(&victim).await;
    }

    async fn inject(&mut self, host: &str) {
        let (failure, net) = (any(&self.blows), self.sim.net.clone());
        if self.sim.down.contains(host) {
            return;
        }
        let others = [self.sim.hosts(), CLIENT_HOSTS.map(String::from).into()].concat();
        match failure {
            HostFault::Crash => return self.crash(host, Undo::Restart),
            HostFault::PowerCut => return self.cut_power(host),
            HostFault::Blackout => return self.black_out(host),
            HostFault::Shutdown => return self.shut_down(host).await,
            HostFault::Wipe => return self.wipe(host),
            HostFault::FullDisk | HostFault::SlowDisk => return self.break_disk(host, failure),
            HostFault::Pause => net.pause(host),
            HostFault::Isolation => net.isolate(host),
            HostFault::Deposal => self.sim.depose(host),
            HostFault::CutLink => net.cut(host, &any(&others)),
            HostFault::Partition => {
                let (near, far): (Vec<_>, _) =
                    others.into_iter().partition(|other| other == host || one_in(3));
                log(format_args!("{near:?} part from {far:?}"));
                for one in &near {
                    far.iter().for_each(|other| net.cut(one, other));
                    self.schedule(one, Undo::MendLinks);
                }
            }
        }
        note(&format!("{failure:?}").to_lowercase(), host);
        self.schedule(host, Undo::MendLinks);
    }

    fn schedule(&mut self, host: &str, recovery: Undo) {
        let least = match recovery {
            Undo::RestorePower | Undo::ReplaceDisk => SLOWEST_DISK,
            _ => Duration::ZERO,
        };
        let due = Instant::now() + least + ms(fastrand::u64(10..any(&[200, 2000, 5000])));
        self.recoveries.insert((due, tick()), (host.to_owned(), recovery));
    }

    fn crash(&mut self, host: &str, recovery: Undo) {
        self.sim.crash(host);
        self.schedule(host, recovery);
    }

    fn may_alter(&mut self, host: &str) -> bool {
        let (replicaset, _) = member_of(host).unwrap();
        self.sim.shape.members == 3 && self.altered.insert(replicaset.to_owned())
    }

    /// Writes that are under way are torn.
    fn cut_power(&mut self, host: &str) {
        if self.sim.shape.durability == Durability::Fsync {
            note("power cut", host);
            self.crash(host, Undo::RestorePower);
        } else if self.may_alter(host) {
            note("power cut without fsync", host);
            self.sim.crash(host);
            self.unpowered.push(host.to_owned());
        } else {
            return;
        }
        self.sim.disk(host).fail(Some(Fault::All));
    }

    fn black_out(&mut self, host: &str) {
        note("blackout", host);
        for peer in self.sim.peers(host) {
            if !self.sim.down.contains(&peer) {
                match self.sim.shape.durability {
                    Durability::Fsync => self.cut_power(&peer),
                    _ => self.crash(&peer, Undo::Restart),
                }
            }
        }
    }

    async fn shut_down(&mut self, host: &str) {
        if !self.full_disks.contains(host) {
            note("shutdown", host);
            let (replicaset, number) = member_of(host).unwrap();
            self.sim.lab.stop(replicaset, number).await;
            self.sim.net.kill(host);
            self.sim.down.insert(host.to_owned());
            self.schedule(host, Undo::Restart);
        }
    }

    fn wipe(&mut self, host: &str) {
        if self.may_alter(host) {
            note("wipe", host);
            self.crash(host, Undo::ReplaceDisk);
        }
    }

    fn break_disk(&mut self, host: &str, failure: HostFault) {
        if let HostFault::SlowDisk = failure {
            note("slow disk", host);
            self.sim.disk(host).delay(any(&[SLOWEST_DISK / 8, SLOWEST_DISK]));
        } else {
            let fault = any(&[Fault::Log, Fault::Checkpoint, Fault::Tables, Fault::All]);
            note(&format!("disk error in {fault:?}").to_lowercase(), host);
            self.sim.disk(host).fail(Some(fault));
            self.full_disks.insert(host.to_owned());
        }
        self.schedule(host, Undo::MendDisk);
    }

    /// Ends the faults that are due by then.
    async fn heal(&mut self, then: Instant) {
        while let Some(due) = self.recoveries.first_entry().filter(|due| due.key().0 <= then) {
            let (host, recovery) = due.remove();
            log(format_args!("{recovery:?} for {host}"));
            match recovery {
                Undo::MendLinks => self.sim.net.heal(&host),
                Undo::MendDisk => self.sim.heal_disk(&host),
                Undo::Restart => self.sim.restart(&host).await,
                Undo::RestorePower => {
                    self.sim.disk(&host).lose_unsynced().unwrap();
                    self.sim.restart(&host).await;
                }
                Undo::ReplaceDisk => {
                    let (replicaset, number) = member_of(&host).unwrap();
                    std::fs::remove_dir_all(self.sim.lab.dir(replicaset, number)).unwrap();
                    self.sim.restart(&host).await;
                }
            }
        }
    }
}
