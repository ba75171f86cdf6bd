//! Each fault at each step of a move, under calls and a feed. Every case ends with all the checks
//! of [`Simulation::finish`]: one owner, every row, no leftovers, a flawless feed.

use bucketry::BucketState;
use bucketry_testkit::eventually;
use bucketry_testkit::net::{Held, Message};
use tokio::time::sleep;

use crate::runtime::{ms, run_case};
use crate::scenario::{CATALOG, MoveMessage, SOURCE, Scenario, Step, TARGET};
use crate::simulation::Simulation;

async fn under_calls(members: usize) -> Scenario {
    let mut scenario = Scenario::start(members).await;
    scenario.keep_calling();
    scenario
}

/// It comes back at once, or after the other side has timed out.
fn crash_at_every_step(replicaset: &str) {
    for (step, absence_ms) in Step::all().flat_map(|step| [(step, 50), (step, 4000)]) {
        run_case(format_args!("{step:?}, away for {absence_ms} ms"), || async move {
            let mut scenario = under_calls(1).await;
            let victim = scenario.sim.leader(replicaset).await;
            scenario.drain_source().await;
            let stop = scenario.reach(step).await;
            scenario.sim.crash(&victim);
            drop(stop);
            sleep(ms(absence_ms)).await;
            scenario.sim.restart(&victim).await;
            scenario.await_arrival().await;
            scenario.finish().await;
        });
    }
}

#[test]
fn a_move_survives_a_crash_of_its_source_at_every_step() {
    crash_at_every_step(SOURCE);
}

#[test]
fn a_move_survives_a_crash_of_its_target_at_every_step() {
    crash_at_every_step(TARGET);
}

fn mishandle_every_message(mishandle: impl AsyncFn(&Scenario, Held) + Sync) {
    for step in Step::messages() {
        run_case(format_args!("{step:?}"), || async {
            let scenario = under_calls(1).await;
            scenario.drain_source().await;
            mishandle(&scenario, scenario.reach(step).await.held()).await;
            scenario.await_arrival().await;
            scenario.finish().await;
        });
    }
}

#[test]
fn a_move_survives_the_loss_of_any_message() {
    mishandle_every_message(async |_, held| held.lose());
}

#[test]
fn a_move_survives_any_message_being_overtaken() {
    mishandle_every_message(async |_, held| {
        sleep(ms(700)).await;
        held.release();
    });
}

#[test]
fn a_move_survives_any_message_arriving_after_it_was_given_up_and_retried() {
    mishandle_every_message(async |scenario, held| {
        scenario.await_arrival().await;
        held.release();
    });
}

/// Before a held request it is the copy that comes first; behind a held reply, the original.
#[test]
fn a_move_survives_any_request_being_repeated_at_once_and_afterwards() {
    mishandle_every_message(async |scenario, held| {
        let mut request = held.message.clone();
        if request.is_reply {
            request.to = request.from.clone();
        }
        scenario.sim.net.replay(&request).await.unwrap();
        held.release();
        scenario.await_arrival().await;
        scenario.sim.net.replay(&request).await.ok();
    });
}

/// The past holds an aborted attempt, a move there and a move back.
#[test]
fn old_messages_change_nothing_at_any_step_of_a_later_move() {
    for step in Step::all() {
        run_case(format_args!("{step:?}"), || async move {
            let scenario = under_calls(1).await;
            let (net, admin) = (&scenario.sim.net, scenario.sim.lab.admin());
            let recorded = net.record(|message| message.is_of_a_move() && !message.is_reply);
            let attempt = scenario.order_move(TARGET);
            let stop = scenario.reach(Step::After(MoveMessage::Expect)).await;
            assert!(admin.cancel_move(crate::scenario::BUCKET).await.unwrap());
            drop(stop);
            attempt.await.unwrap().unwrap_err();
            for to in [TARGET, SOURCE] {
                scenario.order_move(to).await.unwrap().unwrap();
            }
            scenario.await_state(TARGET, BucketState::Gone, 3).await;
            let past = recorded.lock().unwrap().clone();
            let again = scenario.order_move(TARGET);
            let stop = scenario.reach(step).await;
            replay_all(&scenario.sim, &past).await;
            drop(stop);
            again.await.unwrap().unwrap();
            replay_all(&scenario.sim, &past).await;
            scenario.finish().await;
        });
    }
}

async fn replay_all(sim: &Simulation, requests: &[Message]) {
    futures::future::join_all(requests.iter().map(|request| sim.net.replay(request))).await;
}

/// Nine unoptimized members are slow, so each test takes only a share of the steps unless
/// `SIM_EVERY_STEP` is set. Together they still reach every step.
const STRIDE: usize = 8;

/// The move must end while the old leader is still away. Then it comes back with its old news.
fn lose_the_leader_at_every_step(replicaset: &str, fault: fn(&mut Simulation, &str), first: usize) {
    let stride = if std::env::var_os("SIM_EVERY_STEP").is_some() { 1 } else { STRIDE };
    for step in Step::all().skip(first % stride).step_by(stride) {
        run_case(format_args!("{step:?}"), || async move {
            let mut scenario = under_calls(3).await;
            let victim = scenario.sim.leader(replicaset).await;
            scenario.drain_source().await;
            let stop = scenario.reach(step).await;
            fault(&mut scenario.sim, &victim);
            if replicaset == CATALOG {
                // Long enough for a new coordinator to find the move under way.
                sleep(ms(1800)).await;
            }
            drop(stop);
            scenario.await_arrival().await;
            let is_replaced =
                async || (scenario.sim.leader(replicaset).await != victim).then_some(());
            eventually("a new leader", is_replaced).await;
            scenario.finish().await;
        });
    }
}

macro_rules! failovers {
    ($($test:ident: $replicaset:expr, $fault:expr, $first:expr;)*) => {$(
        #[test]
        fn $test() {
            lose_the_leader_at_every_step($replicaset, $fault, $first);
        }
    )*};
}

fn pause(sim: &mut Simulation, host: &str) {
    sim.net.pause(host);
}

fn cut_off(sim: &mut Simulation, host: &str) {
    sim.net.isolate(host);
}

failovers! {
    a_move_survives_a_crashed_source_leader_at_every_step: SOURCE, Simulation::crash, 3;
    a_move_survives_a_crashed_target_leader_at_every_step: TARGET, Simulation::crash, 3;
    a_move_survives_a_crashed_catalog_leader_at_every_step: CATALOG, Simulation::crash, 4;
    a_move_survives_a_paused_source_leader_at_every_step: SOURCE, pause, 1;
    a_move_survives_a_paused_target_leader_at_every_step: TARGET, pause, 2;
    a_move_survives_a_paused_catalog_leader_at_every_step: CATALOG, pause, 6;
    a_move_survives_a_cut_off_source_leader_at_every_step: SOURCE, cut_off, 5;
    a_move_survives_a_cut_off_target_leader_at_every_step: TARGET, cut_off, 7;
    a_move_survives_a_cut_off_catalog_leader_at_every_step: CATALOG, cut_off, 0;
    a_move_survives_a_source_leader_without_a_quorum_at_every_step: SOURCE, Simulation::depose, 4;
    a_move_survives_a_target_leader_without_a_quorum_at_every_step: TARGET, Simulation::depose, 2;
}
