//! Real processes take writes and move buckets while they are killed, paused, cut off and given a
//! full disk. `docs/testing.md` says what is checked.

mod injector;
mod network;
mod open_files;
mod watch;
mod workload;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bucketry::{Admin, FieldType, RebalancerOption, Router, Space, View, Views};
use bucketry_needs::needs;
use bucketry_testkit::{Row, Sink, TIME_LIMIT, eventually, within};
use fastrand::Rng;
use futures::TryStreamExt;
use injector::{Injector, MEMBERS, ProcessFault, REPLICASETS, name};
use tokio::time::{Instant, sleep};
use watch::{Move, PHASES, Watch};
use workload::{PROBES, SPACES, Workload, write_to_every_bucket};

const VIEW: &str = "by_value";
/// How long a fault waits for a move in the phase that it is aimed at.
const AIMING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Source,
    Target,
    Catalog,
    AnyMember,
}

const VICTIMS: [Victim; 4] = [Victim::Source, Victim::Target, Victim::Catalog, Victim::AnyMember];

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn embedded_replicasets_keep_every_promise_under_chaos() {
    let mut rng = seeded();
    let injector = Injector::start(None, &mut rng).await;
    Run::start(injector, rng).await.go().await;
}

#[needs(postgres_15, prlimit)]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn postgres_replicasets_keep_every_promise_under_chaos() {
    let binaries = bucketry_testkit::postgres::Binaries::at_least(15);
    let mut rng = seeded();
    let injector = Injector::start(Some(binaries), &mut rng).await;
    Run::start(injector, rng).await.go().await;
}

fn seeded() -> Rng {
    let seed = setting("BUCKETRY_CHAOS_SEED").unwrap_or_else(|| fastrand::u64(..1 << 32));
    println!("BUCKETRY_CHAOS_SEED={seed}");
    Rng::with_seed(seed)
}

/// Keeps changing the weights. A weight of 0 moves the catalog too.
async fn keep_rebalancing(admin: Admin, mut rng: Rng) {
    let mut weights = [1.0; REPLICASETS];
    loop {
        let replicaset = rng.usize(..REPLICASETS);
        let weight = if weights.contains(&0.0) { 1 << rng.u8(..4) } else { rng.u8(..3) / 2 * 8 };
        if admin.set_weight(&name(replicaset), weight.into()).await.is_ok() {
            weights[replicaset] = weight.into();
        }
        tokio::time::timeout(Duration::from_secs(4), admin.wait_balanced()).await.ok();
    }
}

struct Run {
    injector: Injector,
    router: Router,
    watch: Watch,
    workload: Workload,
    rng: Rng,
    began: Instant,
    faults: BTreeMap<ProcessFault, BTreeMap<Victim, u32>>,
    /// The phases that the victim's moves were last seen in.
    phases: BTreeMap<Victim, BTreeMap<&'static str, u32>>,
    usage: Vec<(u64, usize)>,
}

impl Run {
    async fn start(injector: Injector, mut rng: Rng) -> Self {
        let router = injector.init().await;
        for space in [Space::memory(SPACES[0]), Space::disk(SPACES[1]), Space::memory(PROBES)] {
            router.admin().create_space(space.key("id", FieldType::Int)).await.unwrap();
        }
        router.admin().set_rebalancer(RebalancerOption::MaxMoves(4)).await.unwrap();
        let (watch, workload) = (Watch::start(&injector), Workload::start(&router, &mut rng).await);
        let view = View::new(VIEW, SPACES[0]).key("value", FieldType::String);
        Views::new(&router).create(view).await.unwrap();
        let (faults, phases, usage) = Default::default();
        Self {
            injector,
            router,
            watch,
            workload,
            rng,
            began: Instant::now(),
            faults,
            phases,
            usage,
        }
    }

    /// Deals every fault at least once, and goes on until the time is up.
    async fn go(mut self) {
        let length = Duration::from_secs(setting("BUCKETRY_CHAOS_SECONDS").unwrap_or(25));
        let consumer = Sink::default().follow(&self.router, 2000).await;
        let rebalancing = tokio::spawn(keep_rebalancing(self.router.admin(), self.rng.fork()));
        let (kinds, mut pending) = (self.injector.faults(), Vec::new());
        for victim in VICTIMS.into_iter().cycle() {
            if self.began.elapsed() > length && self.faults.len() == kinds.len() {
                break;
            }
            if pending.is_empty() {
                pending.clone_from(&kinds);
                self.rng.shuffle(&mut pending);
            }
            self.round(pending.pop().unwrap(), victim).await;
        }
        eventually("a move", async || (self.watch.hand_overs() > 0).then_some(())).await;
        rebalancing.abort();
        self.report();
        self.assert_flat();

        let mut written = self.workload.stop().await;
        await_health(&self.router.admin()).await;
        let base = written.assert_kept(&self.router, SPACES[0]).await;
        written.assert_kept(&self.router, SPACES[1]).await;
        println!("the feed gave {} changes", consumer.finish().await.changes);
        let views = Views::new(&self.router);
        within("the view", views.wait(VIEW)).await.unwrap();
        let mut view: Vec<Row> = views.scan(VIEW).try_collect().await.unwrap();
        view.sort_by_key(|row| row.id);
        let differing = view.iter().zip(&base).find(|(theirs, own)| theirs != own);
        assert_eq!((view.len(), differing), (base.len(), None), "the view differs from its base");
        self.watch.check();
        (0..self.injector.cluster.members.len())
            .for_each(|member| self.injector.assert_no_panic(member));
    }

    /// One fault, which may get a second on top of it, or last until the cluster has got round it.
    async fn round(&mut self, fault: ProcessFault, victim: Victim) {
        if fault == ProcessFault::Wipe {
            self.until_whole().await;
        }
        let (victim, member) = self.aim(fault, victim).await;
        let mut injected = vec![self.inject(fault, victim, member)];
        let pause = Duration::from_millis(self.rng.u64(50..1500));
        sleep(pause).await;
        let second = (self.pick(&self.injector.faults()), self.any_member());
        match self.rng.u8(..3) {
            0 if self.go_together((fault, member), second) => {
                injected.push(self.inject(second.0, Victim::AnyMember, second.1));
                sleep(pause).await;
            }
            1 if fault.leaves_service() => write_to_every_bucket(&self.router).await,
            _ => sleep(pause).await,
        }
        // A member starts only while its database runs.
        injected.sort_by_key(|(fault, _)| !fault.is_of_database());
        injected.into_iter().for_each(|(fault, member)| self.injector.heal(fault, member));
        if fault == ProcessFault::Wipe {
            self.until_whole().await;
        }
        let enough = self.workload.tally.acknowledged.load(Relaxed) + 20;
        let resumed = async || {
            self.workload.check();
            (self.workload.tally.acknowledged.load(Relaxed) >= enough).then_some(())
        };
        eventually("writes to resume", resumed).await;
        self.watch.check();
        self.usage.push(self.injector.usage());
    }

    fn go_together(
        &self,
        (one, member): (ProcessFault, usize),
        (two, other): (ProcessFault, usize),
    ) -> bool {
        let ends =
            |fault, injected, whom| self.injector.ended_members(fault, injected).contains(&whom);
        let clashes = member == other
            || ends(one, member, other)
            || ends(two, other, member)
            || [one, two].contains(&ProcessFault::Wipe)
            || one.is_of_database() && two.is_of_database();
        !clashes && self.is_fair(two, other)
    }

    /// Losing one member's data is safe only while the others have theirs.
    async fn until_whole(&self) {
        let since = Instant::now() + Duration::from_millis(500);
        let is_whole = |replicaset| self.watch.is_whole(replicaset, since);
        eventually("every member to vote", async || (0..REPLICASETS).all(is_whole).then_some(()))
            .await;
    }

    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())]
    }

    fn any_member(&mut self) -> usize {
        self.rng.usize(..self.injector.cluster.members.len())
    }

    fn is_fair(&self, fault: ProcessFault, member: usize) -> bool {
        !self.injector.ended_members(fault, member).contains(&self.injector.never_restarted)
    }

    /// Prefers the phase that has been hit least. Without a fitting move, any member will do.
    async fn aim(&mut self, fault: ProcessFault, victim: Victim) -> (Victim, usize) {
        let hits = |phase| self.phases.get(&victim).and_then(|hits| hits.get(phase));
        let (least, began) = (PHASES.into_iter().map(hits).min().flatten(), Instant::now());
        while victim != Victim::AnyMember && began.elapsed() < 3 * AIMING {
            let is_wanted = |it: &Move| hits(it.phase) == least || began.elapsed() > AIMING;
            let moves = self.watch.moves().into_iter().filter(is_wanted);
            let mut leaders = moves.filter_map(|it| self.watch.leader(self.side(victim, it)?));
            if let Some(member) = leaders.find(|member| self.is_fair(fault, *member)) {
                return (victim, member);
            }
            sleep(Duration::from_millis(2)).await;
        }
        loop {
            let member = self.any_member();
            if self.is_fair(fault, member) {
                return (Victim::AnyMember, member);
            }
        }
    }

    fn side(&self, victim: Victim, of: Move) -> Option<usize> {
        match victim {
            Victim::Source => Some(of.source),
            Victim::Target => Some(of.target),
            Victim::Catalog => self.watch.catalog(),
            Victim::AnyMember => None,
        }
    }

    fn inject(
        &mut self,
        fault: ProcessFault,
        victim: Victim,
        member: usize,
    ) -> (ProcessFault, usize) {
        let mut moves = self.watch.moves();
        self.injector.inject(fault, member, &mut self.rng);
        moves.retain(|it| self.side(victim, *it) == Some(member / MEMBERS));
        let (at, address) =
            (bucketry_core::journal::now_ms(), &self.injector.cluster.members[member].address);
        let phases = PHASES.into_iter().filter(|phase| moves.iter().any(|it| it.phase == *phase));
        let phases: Vec<_> = phases.collect();
        println!("{at} {fault:?} of {victim:?}, member {member} at {address}, in {phases:?}");
        *self.faults.entry(fault).or_default().entry(victim).or_default() += 1;
        for phase in phases {
            *self.phases.entry(victim).or_default().entry(phase).or_default() += 1;
        }
        (fault, member)
    }

    fn report(&self) {
        println!("after {} s, writes: {}", self.began.elapsed().as_secs(), self.workload.tally);
        println!("{} buckets were seen to change hands", self.watch.hand_overs());
        self.faults.iter().for_each(|(fault, victims)| println!("{fault:?}: {victims:?}"));
        self.phases.iter().for_each(|(victim, phases)| println!("{victim:?}: {phases:?}"));
    }

    /// A leak would make the second half's peak twice the first's.
    fn assert_flat(&self) {
        let peak = |part: &[(u64, usize)]| {
            part.iter().fold((0, 0), |most, one| (one.0.max(most.0), one.1.max(most.1)))
        };
        let tenths = Vec::from_iter(self.usage.chunks(self.usage.len().div_ceil(10)).map(peak));
        println!("a member's peak (MiB, open files) as the run went on: {tenths:?}");
        let (early, late) = self.usage.split_at(self.usage.len() / 2);
        let ((memory, files), (later_memory, later_files)) = (peak(early), peak(late));
        assert!(later_memory <= memory * 3 / 2 + 32, "memory grows");
        assert!(later_files <= files + 24, "open files grow");
    }
}

/// With no operator, the cluster becomes balanced, sound, whole and free of alerts.
async fn await_health(admin: &Admin) {
    within("balance", admin.wait_balanced()).await.unwrap();
    let began = Instant::now();
    loop {
        let status = admin.status().await.unwrap();
        let mut members = status.replicasets.iter().flat_map(|replicaset| &replicaset.members);
        // A failed move stays on show for a minute.
        let has_no_alert = status.alerts.iter().all(|alert| alert.code == "move_failed");
        if status.balanced && has_no_alert && members.all(|it| it.up && it.voter) {
            break;
        }
        assert!(began.elapsed() < TIME_LIMIT, "the cluster does not recover: {status:#?}");
        sleep(Duration::from_millis(100)).await;
    }
    let check = admin.check().await.unwrap();
    assert!(check.is_ok(), "{check:?}");
}
