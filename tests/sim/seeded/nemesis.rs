//! The faults that strike members, links and disks. They overlap, and each ends by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bucketry::{Durability, Router};
use bucketry_embedded::Fault;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::mischief;
use crate::stage::{any, count, log, ms, note, one_in, tick};
use crate::world::{World, member_of};

/// No work waits longer for a slow disk, so none is under way this long after a crash.
const SLOWEST_DISK: Duration = Duration::from_millis(800);
const CLIENT_HOSTS: [&str; 4] = ["app0", "app1", "reader", "operator"];

#[derive(Clone, Copy, Debug)]
enum Blow {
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

const BLOWS: [Blow; 12] = {
    use Blow::*;
    [
        Crash, PowerCut, Blackout, Shutdown, Wipe, Pause, Isolation, Deposal, CutLink, Partition,
        FullDisk, SlowDisk,
    ]
};

#[derive(Debug)]
enum Remedy {
    Restart,
    RestorePower,
    ReplaceDisk,
    MendLinks,
    MendDisk,
}

pub struct Nemesis<'a> {
    pub world: &'a mut World,
    pub operator: Router,
    pub reader: Router,
    pub orders: JoinSet<()>,
    /// The replicasets that have lost or gained a member. A second change could cost the quorum.
    pub altered: BTreeSet<String>,
    /// Each story has only some kinds of fault, so that they do not hide each other.
    blows: Vec<Blow>,
    remedies: BTreeMap<(Instant, u64), (String, Remedy)>,
    full_disks: BTreeSet<String>,
    /// Those that lose acknowledged bytes stay down until their peers surely have them.
    unpowered: Vec<String>,
}

impl<'a> Nemesis<'a> {
    pub fn new(world: &'a mut World, operator: Router, reader: Router) -> Self {
        let blows = BLOWS.into_iter().filter(|_| fastrand::bool()).collect();
        let (orders, altered, remedies, full_disks, unpowered) = Default::default();
        Self { world, operator, reader, orders, altered, blows, remedies, full_disks, unpowered }
    }

    pub async fn rage(mut self, time: Duration) {
        mischief::harass_messages(self.world);
        mischief::spoil_triggers(self.world);
        let (end, odds) = (Instant::now() + time, any(&[2, 4, 10]));
        while Instant::now() < end {
            sleep(ms(fastrand::u64(..250))).await;
            self.mend(Instant::now()).await;
            self.give_order().await;
            if !self.blows.is_empty() && one_in(odds) {
                self.attack().await;
            }
        }
        self.orders.abort_all();
        self.world.net.calm();
        sleep(SLOWEST_DISK).await;
        self.mend(end + Duration::from_secs(3600)).await;
        if !self.unpowered.is_empty() {
            self.world.down.retain(|host| !self.unpowered.contains(host));
            self.world.calm().await;
            sleep(ms(3000)).await;
            self.world.down.extend(self.unpowered.iter().cloned());
            self.unpowered.iter().for_each(|host| self.world.disk(host).lose_unsynced().unwrap());
        }
    }

    /// Strikes any member, or lies in wait for one side of a move.
    async fn attack(&mut self) {
        let (step, is_reply) = (any(&["greet", "begin", "store", "expect", "compare"]), one_in(2));
        let ambush = self.world.net.trap(move |m| m.name() == step && m.is_reply == is_reply);
        let Ok(held) = timeout(ms(any(&[0, 300, 300])), ambush).await else {
            return self.strike(&any(&self.world.hosts())).await;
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
        self.strike(&victim).await;
    }

    async fn strike(&mut self, host: &str) {
        let (blow, net) = (any(&self.blows), self.world.net.clone());
        if self.world.down.contains(host) {
            return;
        }
        let others = [self.world.hosts(), CLIENT_HOSTS.map(String::from).into()].concat();
        match blow {
            Blow::Crash => return self.crash(host, Remedy::Restart),
            Blow::PowerCut => return self.cut_power(host),
            Blow::Blackout => return self.black_out(host),
            Blow::Shutdown => return self.shut_down(host).await,
            Blow::Wipe => return self.wipe(host),
            Blow::FullDisk | Blow::SlowDisk => return self.spoil_disk(host, blow),
            Blow::Pause => net.pause(host),
            Blow::Isolation => net.isolate(host),
            Blow::Deposal => self.world.depose(host),
            Blow::CutLink => net.cut(host, &any(&others)),
            Blow::Partition => {
                let (near, far): (Vec<_>, _) =
                    others.into_iter().partition(|other| other == host || one_in(3));
                log(format_args!("{near:?} part from {far:?}"));
                for one in &near {
                    far.iter().for_each(|other| net.cut(one, other));
                    self.schedule(one, Remedy::MendLinks);
                }
            }
        }
        note(&format!("{blow:?}").to_lowercase(), host);
        self.schedule(host, Remedy::MendLinks);
    }

    fn schedule(&mut self, host: &str, remedy: Remedy) {
        let least = match remedy {
            Remedy::RestorePower | Remedy::ReplaceDisk => SLOWEST_DISK,
            _ => Duration::ZERO,
        };
        let due = Instant::now() + least + ms(fastrand::u64(10..any(&[200, 2000, 5000])));
        self.remedies.insert((due, tick()), (host.to_owned(), remedy));
    }

    fn crash(&mut self, host: &str, remedy: Remedy) {
        self.world.crash(host);
        self.schedule(host, remedy);
    }

    fn may_alter(&mut self, host: &str) -> bool {
        let (replicaset, _) = member_of(host).unwrap();
        self.world.shape.members == 3 && self.altered.insert(replicaset.to_owned())
    }

    /// Writes that are under way are torn.
    fn cut_power(&mut self, host: &str) {
        if self.world.shape.durability == Durability::Fsync {
            note("power cut", host);
            self.crash(host, Remedy::RestorePower);
        } else if self.may_alter(host) {
            note("power cut without fsync", host);
            self.world.crash(host);
            self.unpowered.push(host.to_owned());
        } else {
            return;
        }
        self.world.disk(host).fail(Some(Fault::All));
    }

    fn black_out(&mut self, host: &str) {
        note("blackout", host);
        for peer in self.world.peers(host) {
            if !self.world.down.contains(&peer) {
                match self.world.shape.durability {
                    Durability::Fsync => self.cut_power(&peer),
                    _ => self.crash(&peer, Remedy::Restart),
                }
            }
        }
    }

    async fn shut_down(&mut self, host: &str) {
        if !self.full_disks.contains(host) {
            note("shutdown", host);
            let (replicaset, number) = member_of(host).unwrap();
            self.world.lab.stop(replicaset, number).await;
            self.world.net.kill(host);
            self.world.down.insert(host.to_owned());
            self.schedule(host, Remedy::Restart);
        }
    }

    fn wipe(&mut self, host: &str) {
        if self.may_alter(host) {
            note("wipe", host);
            self.crash(host, Remedy::ReplaceDisk);
        }
    }

    fn spoil_disk(&mut self, host: &str, blow: Blow) {
        if let Blow::SlowDisk = blow {
            note("slow disk", host);
            self.world.disk(host).delay(any(&[SLOWEST_DISK / 8, SLOWEST_DISK]));
        } else {
            let fault = any(&[Fault::Log, Fault::Checkpoint, Fault::Tables, Fault::All]);
            note(&format!("disk error in {fault:?}").to_lowercase(), host);
            self.world.disk(host).fail(Some(fault));
            self.full_disks.insert(host.to_owned());
        }
        self.schedule(host, Remedy::MendDisk);
    }

    /// Ends the faults that are due by then.
    async fn mend(&mut self, then: Instant) {
        while let Some(due) = self.remedies.first_entry().filter(|due| due.key().0 <= then) {
            let (host, remedy) = due.remove();
            log(format_args!("{remedy:?} for {host}"));
            match remedy {
                Remedy::MendLinks => self.world.net.mend(&host),
                Remedy::MendDisk => self.world.mend_disk(&host),
                Remedy::Restart => self.world.restart(&host).await,
                Remedy::RestorePower => {
                    self.world.disk(&host).lose_unsynced().unwrap();
                    self.world.restart(&host).await;
                }
                Remedy::ReplaceDisk => {
                    let (replicaset, number) = member_of(&host).unwrap();
                    std::fs::remove_dir_all(self.world.lab.dir(replicaset, number)).unwrap();
                    self.world.restart(&host).await;
                }
            }
        }
    }
}
