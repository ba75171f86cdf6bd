//! The processes of a run, and the harm that can be done to one of them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use bucketry::{Cluster, Router};
use bucketry_testkit::TIME_LIMIT;
use bucketry_testkit::postgres::{Binaries, Server};
use bucketry_testkit::processes::{MemberProcess, ProcessCluster, Signal};
use fastrand::Rng;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use super::network::{Cut, Proxies};

pub const REPLICASETS: usize = 3;
/// Of each replicaset. Members are numbered through the whole cluster.
pub const MEMBERS: usize = 3;
const BUCKETS: u32 = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProcessFault {
    Kill,
    /// Kills the other members of the replicaset too.
    KillAll,
    /// Kills the member and empties its directory.
    Wipe,
    /// A clean stop, which leaves a checkpoint.
    Stop,
    Pause,
    CutFromServers,
    CutFromAll,
    FullDisk,
    FullDatabase,
    CrashDatabase,
}

impl ProcessFault {
    pub fn is_of_database(self) -> bool {
        matches!(self, Self::FullDatabase | Self::CrashDatabase)
    }

    /// Whether the replicaset can serve while it lasts.
    pub fn leaves_service(self) -> bool {
        self != Self::KillAll && !self.is_of_database()
    }
}

pub struct Injector {
    pub cluster: ProcessCluster,
    /// Where the cluster and its clients reach each member.
    proxies: Vec<String>,
    /// One for each replicaset, on PostgreSQL.
    databases: Vec<Server>,
    network: Arc<Proxies>,
    /// Never restarted, so that a leak has the whole run to show.
    pub never_restarted: usize,
}

pub fn name(replicaset: usize) -> String {
    format!("rs{}", replicaset + 1)
}

impl Injector {
    pub async fn start(postgres: Option<Binaries>, rng: &mut Rng) -> Self {
        let mut injector = Self {
            cluster: ProcessCluster::empty(&[]),
            proxies: Vec::new(),
            databases: Vec::new(),
            network: Arc::default(),
            never_restarted: rng.usize(..REPLICASETS * MEMBERS),
        };
        for replicaset in 0..REPLICASETS {
            let mut flags = ["--durability", ["fsync", "write"][replicaset % 2]];
            let url;
            if let Some(binaries) = &postgres {
                let port = injector.databases.push_mut(Server::start(binaries, "")).port;
                let proxy = injector.network.proxy(None, format!("127.0.0.1:{port}")).await;
                url = format!("postgres://postgres@{proxy}/postgres");
                flags = ["--postgres", &url];
            }
            for number in replicaset * MEMBERS..(replicaset + 1) * MEMBERS {
                let member = injector.cluster.spawn_member(&name(replicaset), &flags);
                injector.network.note_process(number, member.process.id());
                // On PostgreSQL, what a member can be cut off from is its database.
                injector.proxies.push(match postgres {
                    Some(_) => member.address.clone(),
                    None => injector.network.proxy(Some(number), member.address.clone()).await,
                });
            }
        }
        injector
    }

    pub async fn init(&self) -> Router {
        let replicasets = self.proxies.chunks(MEMBERS).enumerate().map(|(n, at)| (name(n), at));
        Cluster::builder(replicasets)
            .bucket_count(BUCKETS)
            .timeout(TIME_LIMIT)
            .init()
            .await
            .unwrap();
        Router::builder(&self.proxies).timeout(TIME_LIMIT).connect().await.unwrap()
    }

    pub fn faults(&self) -> Vec<ProcessFault> {
        use ProcessFault::*;
        let own: &[_] = match self.databases[..] {
            [] => &[Wipe, CutFromAll, FullDisk],
            _ => &[FullDatabase, CrashDatabase],
        };
        [&[Kill, KillAll, Stop, Pause, CutFromServers], own].concat()
    }

    /// The members whose processes a fault ends.
    pub fn ended_members(&self, fault: ProcessFault, member: usize) -> Vec<usize> {
        let first = member - member % MEMBERS;
        match fault {
            ProcessFault::Kill | ProcessFault::Wipe | ProcessFault::Stop => vec![member],
            ProcessFault::KillAll => (first..first + MEMBERS).collect(),
            _ => Vec::new(),
        }
    }

    pub fn inject(&mut self, fault: ProcessFault, member: usize, rng: &mut Rng) {
        match fault {
            ProcessFault::Kill | ProcessFault::KillAll | ProcessFault::Wipe => self
                .ended_members(fault, member)
                .iter()
                .for_each(|n| self.cluster.members[*n].process.kill()),
            ProcessFault::Stop => drop(self.cluster.members[member].process.stop()),
            ProcessFault::Pause => self.cluster.members[member].process.signal(Signal::STOP),
            ProcessFault::CutFromServers => self.network.cut(member, Cut::FromServers),
            ProcessFault::CutFromAll => self.network.cut(member, Cut::FromAll),
            ProcessFault::FullDisk => {
                // Either no file can be written, or the log takes a part of one more entry.
                let room = if rng.bool() { 0 } else { self.log_bytes(member) + rng.u64(1..200) };
                limit_files(self.cluster.members[member].process.id(), Some(room)).unwrap();
            }
            ProcessFault::FullDatabase => self.databases[member / MEMBERS].fill_disk(),
            ProcessFault::CrashDatabase => self.databases[member / MEMBERS].crash(),
        }
    }

    pub fn heal(&mut self, fault: ProcessFault, member: usize) {
        match fault {
            ProcessFault::Wipe => fs::remove_dir_all(self.cluster.member_dir(member)).unwrap(),
            ProcessFault::Pause => self.cluster.members[member].process.signal(Signal::CONT),
            ProcessFault::CutFromServers | ProcessFault::CutFromAll => self.network.heal(member),
            ProcessFault::FullDisk => {
                limit_files(self.cluster.members[member].process.id(), None).unwrap()
            }
            ProcessFault::FullDatabase | ProcessFault::CrashDatabase => {
                // PostgreSQL stops by itself once it cannot write its WAL.
                self.databases[member / MEMBERS].crash();
                self.databases[member / MEMBERS].launch();
            }
            ProcessFault::Kill | ProcessFault::KillAll | ProcessFault::Stop => {}
        }
        for number in self.ended_members(fault, member) {
            self.assert_no_panic(number);
            self.cluster.members[number].restart();
            self.network.note_process(number, self.cluster.members[number].process.id());
        }
    }

    fn log_bytes(&self, member: usize) -> u64 {
        let segments = fs::read_dir(self.cluster.member_dir(member).join("log")).unwrap().flatten();
        let last = segments.max_by_key(|segment| segment.file_name());
        last.and_then(|segment| segment.metadata().ok()).map_or(0, |file| file.len())
    }

    pub fn assert_no_panic(&self, member: usize) {
        let said = self.cluster.members[member].process.stderr();
        assert!(!said.contains("panicked"), "member {member} has panicked");
    }

    /// The most memory, in MiB, and the most open files that a member has. All must be running.
    pub fn usage(&self) -> (u64, usize) {
        let of = |(number, member): (usize, &MemberProcess)| {
            let process = PathBuf::from(format!("/proc/{}", member.process.id()));
            let status = fs::read_to_string(process.join("status")).unwrap();
            let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
            let kib = kib.unwrap_or_else(|| panic!("member {number} has ended by itself"));
            let kib: u64 = kib.trim_end_matches("kB").trim().parse().unwrap();
            (kib >> 10, fs::read_dir(process.join("fd")).unwrap().count())
        };
        self.cluster
            .members
            .iter()
            .enumerate()
            .map(of)
            .fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)))
    }
}

/// Makes a process's writes fail beyond this offset of any file, as they would on a full disk.
fn limit_files(pid: u32, bytes: Option<u64>) -> rustix::io::Result<()> {
    let usual = getrlimit(Resource::Fsize);
    let limit = Rlimit { current: bytes.or(usual.current), ..usual };
    prlimit(Some(Pid::from_raw(pid as i32).unwrap()), Resource::Fsize, limit).map(drop)
}
