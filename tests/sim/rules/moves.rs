//! The rules of a move, but for rule 8.

use bucketry::BucketState::*;
use bucketry::{BucketEventKind, ErrorKind, Result};
use bucketry_rpc::call::{Call, Extras, Mode, STORAGE_CALL, read_outcome};
use bucketry_tasks::deadline_in;
use bucketry_testkit::TIME_LIMIT;
use bucketry_testkit::net::{self, MessageFault};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::scenario;
use crate::runtime::ms;
use crate::scenario::Step::{After, Before};
use crate::scenario::{BUCKET, CATALOG, MoveMessage, SOURCE, Scenario, TARGET};

impl Scenario {
    fn write_meanwhile(&self, pause_ms: u64) -> JoinHandle<bool> {
        let client = self.client.clone();
        tokio::spawn(async move { client.swap(client.keys[1], pause_ms).await })
    }

    /// One attempt, with no router to follow a redirect.
    pub fn knock(&self, replicaset: &str) -> JoinHandle<Result<()>> {
        let address = net::address_of(&net::host(replicaset, 0));
        let (peer, mut call) = (self.client.router.inner().dialer().peer(&address), Vec::new());
        let (mode, extras) = (Mode::Write, Extras::default());
        Call { bucket: BUCKET, mode, procedure: "total", arguments: &[0x90], extras }
            .write(&mut call);
        tokio::spawn(async move {
            read_outcome(&peer.call(STORAGE_CALL, &call, deadline_in(TIME_LIMIT)).await?).map(drop)
        })
    }

    async fn assert_redirects(&self) {
        let refusal = self.knock(SOURCE).await.unwrap().unwrap_err();
        assert_eq!((refusal.kind(), refusal.redirect()), (ErrorKind::WrongBucket, Some(TARGET)));
    }

    async fn rows_on(&self, replicaset: &str) -> u64 {
        let sizes = self.report(replicaset).await.sizes;
        sizes.iter().filter(|(bucket, ..)| *bucket == BUCKET).map(|(_, rows, _)| rows).sum()
    }

    /// A copy that was not emptied would bring these rows back.
    async fn delete_registers(&self) {
        for key in &self.client.keys {
            self.client.delete(*key).await;
        }
    }
}

#[test]
fn rule_1_a_chunk_of_an_aborted_attempt_is_not_stored_by_the_next() {
    scenario(1, async |scenario| {
        let attempt = scenario.order_move(TARGET);
        let old_chunk = scenario.reach(Before(MoveMessage::FirstChunk)).await.held();
        assert!(scenario.sim.lab.admin().cancel_move(BUCKET).await.unwrap());
        attempt.await.unwrap().unwrap_err();
        assert_eq!(scenario.state(SOURCE).await, Some((Active, 1)));
        scenario.await_state(TARGET, Gone, 1).await;
        scenario.delete_registers().await;

        let retry = scenario.order_move(TARGET);
        let ready = scenario.reach(After(MoveMessage::Begin)).await;
        let refusal = scenario.sim.net.replay(&old_chunk.message).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Blocked);
        drop(ready);
        retry.await.unwrap().unwrap();
        assert_eq!(scenario.state(TARGET).await, Some((Active, 2)));
    });
}

#[test]
fn rule_1_a_record_changes_only_from_what_was_seen() {
    scenario(1, async |scenario| {
        let attempt = scenario.order_move(TARGET);
        let preparing = scenario.hold_trigger(BucketEventKind::SendPrepare, 1).await;
        scenario.sim.lab.admin().pin_bucket(BUCKET).await.unwrap();
        drop(preparing);
        assert!(attempt.await.unwrap().unwrap_err().to_string().contains("pinned"));
        assert_eq!(scenario.state(SOURCE).await, Some((Active, 0)));
    });
}

#[test]
fn rule_1_the_target_hears_of_no_hand_over_that_a_quorum_lacks() {
    scenario(3, async |scenario| {
        let leader = scenario.sim.leader(SOURCE).await;
        let order = scenario.order_move(TARGET);
        let last_acknowledgement = scenario.reach(After(MoveMessage::FrozenChunk)).await;
        order.abort();
        scenario.sim.depose(&leader);
        drop(last_acknowledgement);
        scenario.await_state(TARGET, Gone, 1).await;
    });
}

#[test]
fn rule_2_a_write_that_spans_the_copy_reaches_the_target() {
    scenario(1, async |scenario| {
        let moving = scenario.order_move(TARGET);
        let started = scenario.reach(After(MoveMessage::Begin)).await;
        let write = scenario.write_meanwhile(500);
        sleep(ms(50)).await;
        drop(started);
        moving.await.unwrap().unwrap();
        assert!(write.await.unwrap());
    });
}

#[test]
fn rule_2_a_write_that_waited_out_a_freeze_is_admitted_afresh() {
    scenario(1, async |scenario| {
        scenario.order_move(TARGET);
        let frozen = scenario.reach(After(MoveMessage::FrozenChunk)).await;
        let write = scenario.write_meanwhile(0);
        sleep(ms(200)).await;
        assert!(!write.is_finished());
        drop(frozen);
        assert!(write.await.unwrap());
    });
}

#[test]
fn rule_2_a_transaction_does_not_commit_under_a_record_that_has_changed() {
    scenario(1, async |scenario| {
        scenario.order_move(TARGET);
        let storing = scenario.hold_trigger(BucketEventKind::DataRecv, 1).await;
        assert!(scenario.sim.lab.admin().cancel_move(BUCKET).await.unwrap());
        scenario.await_state(TARGET, Garbage, 1).await;
        drop(storing);
        scenario.await_state(TARGET, Gone, 1).await;
    });
}

#[test]
fn rule_3_without_the_last_acknowledgement_the_freeze_ends_in_an_abort() {
    scenario(1, async |scenario| {
        let attempt = scenario.order_move(TARGET);
        let _unacknowledged = scenario.reach(Before(MoveMessage::FrozenChunk)).await;
        assert!(scenario.write_meanwhile(0).await.unwrap());
        assert_eq!(scenario.state(SOURCE).await, Some((Active, 1)));
        assert_eq!(attempt.await.unwrap().unwrap_err().kind(), ErrorKind::Blocked);
    });
}

#[test]
fn rule_3_a_new_leader_aborts_before_it_admits_a_call() {
    scenario(3, async |scenario| {
        let leader = scenario.sim.leader(SOURCE).await;
        let order = scenario.order_move(TARGET);
        let _frozen = scenario.reach(After(MoveMessage::FrozenChunk)).await;
        order.abort();
        scenario.sim.peers(&leader).iter().for_each(|host| scenario.sim.disk(host).delay(ms(300)));
        scenario.sim.crash(&leader);
        let admin = scenario.sim.lab.admin();
        let ask = async |after_ms| {
            sleep(ms(after_ms)).await;
            let info = admin.bucket_info(BUCKET).await.unwrap();
            assert_eq!((&*info.replicaset, info.state, info.generation), (SOURCE, Active, 1));
        };
        futures::future::join_all((0..100).step_by(10).map(ask)).await;
    });
}

#[test]
fn rule_4_an_abandoned_copy_is_emptied_before_the_next_begins() {
    scenario(1, async |scenario| {
        scenario.mute(&[SOURCE, TARGET]);
        let attempt = scenario.order_move(TARGET);
        let copied = scenario.reach(Before(MoveMessage::Expect)).await;
        assert!(scenario.sim.lab.admin().cancel_move(BUCKET).await.unwrap());
        drop((copied, attempt.await));
        scenario.delete_registers().await;
        assert_eq!(scenario.state(TARGET).await, Some((Receiving, 1)));

        scenario.order_move(TARGET);
        let _begun = scenario.reach(After(MoveMessage::Begin)).await;
        assert_eq!(
            (scenario.state(TARGET).await, scenario.rows_on(TARGET).await),
            (Some((Receiving, 2)), 0)
        );
    });
}

#[test]
fn rule_4_a_sent_copy_is_emptied_before_the_bucket_comes_back() {
    scenario(1, async |scenario| {
        scenario.mute(&[SOURCE]);
        scenario.order_move(TARGET);
        scenario.await_state(TARGET, Active, 1).await;
        scenario.delete_registers().await;
        assert_eq!(scenario.state(SOURCE).await, Some((Sent, 1)));

        scenario.order_move(SOURCE);
        let _begun = scenario.reach(After(MoveMessage::Begin)).await;
        assert_eq!(
            (scenario.state(SOURCE).await, scenario.rows_on(SOURCE).await),
            (Some((Receiving, 2)), 0)
        );
    });
}

#[test]
fn rule_4_a_late_begin_does_not_reopen_a_finished_attempt() {
    scenario(1, async |scenario| {
        scenario.order_move(TARGET);
        let begin = scenario.reach(Before(MoveMessage::Begin)).await.held().message;
        scenario.await_state(TARGET, Active, 1).await;
        scenario.order_move(SOURCE).await.unwrap().unwrap();
        scenario.await_state(TARGET, Gone, 2).await;
        assert_eq!(scenario.sim.net.replay(&begin).await.unwrap_err().kind(), ErrorKind::Blocked);
        assert_eq!(
            (scenario.state(TARGET).await, scenario.rows_on(TARGET).await),
            (Some((Gone, 2)), 0)
        );
    });
}

#[test]
fn rule_5_a_target_waits_while_its_source_is_sending_or_away_and_then_asks() {
    scenario(1, async |scenario| {
        scenario.mute(&[SOURCE]);
        scenario.order_move(TARGET);
        let copied = scenario.reach(Before(MoveMessage::Expect)).await;
        sleep(ms(3000)).await;
        assert_eq!(scenario.state(TARGET).await, Some((Receiving, 1)));
        drop(copied);
        scenario.await_state(SOURCE, Sent, 1).await;
        scenario.sim.crash("rs2-0");
        sleep(ms(30_000)).await;
        assert_eq!(scenario.state(TARGET).await, Some((Receiving, 1)));
        scenario.sim.restart("rs2-0").await;
        scenario.await_state(TARGET, Active, 1).await;
    });
}

#[test]
fn rule_5_a_target_discards_its_copy_when_the_bucket_was_sent_elsewhere() {
    scenario(1, async |scenario| {
        scenario.sim.net.rule(|message| {
            let is_lost =
                message.is_request("compare") && [&*message.from, &*message.to].contains(&"rs3-0");
            is_lost.then_some(MessageFault::Lose(ms(0)))
        });
        let attempt = scenario.order_move(TARGET);
        let copied = scenario.reach(Before(MoveMessage::Expect)).await;
        assert!(scenario.sim.lab.admin().cancel_move(BUCKET).await.unwrap());
        drop((copied, attempt.await));
        scenario.order_move(CATALOG).await.unwrap().unwrap();
        sleep(ms(4000)).await;
        scenario.sim.net.heal_all();
        scenario.await_state(TARGET, Gone, 1).await;
    });
}

#[test]
fn rule_6_a_source_keeps_its_rows_until_the_target_has_been_active() {
    scenario(1, async |scenario| {
        let rows = scenario.rows_on(SOURCE).await;
        scenario.mute(&[SOURCE]);
        scenario.order_move(TARGET);
        let question = scenario.sim.net.trap(|message| message.is_reply_to("compare")).await;
        scenario.mute(&[TARGET]);
        question.lose();
        sleep(ms(30_000)).await;
        assert_eq!(
            (scenario.state(SOURCE).await, scenario.rows_on(SOURCE).await),
            (Some((Sent, 1)), rows)
        );
        scenario.sim.net.heal_all();
        scenario.await_state(SOURCE, Gone, 1).await;
    });
}

#[test]
fn rule_7_a_source_redirects_and_a_target_parks_the_call() {
    scenario(1, async |scenario| {
        scenario.mute(&[TARGET]);
        scenario.order_move(TARGET);
        let activation = scenario.reach(Before(MoveMessage::Activate)).await;
        scenario.assert_redirects().await;
        let (asked, refusal) = (Instant::now(), scenario.knock(TARGET).await.unwrap().unwrap_err());
        assert_eq!((refusal.kind(), refusal.redirect()), (ErrorKind::Unavailable, None));
        assert!(asked.elapsed() < ms(1000));

        let parked = scenario.knock(TARGET);
        sleep(ms(100)).await;
        drop(activation);
        let cleaning = scenario.hold_trigger(BucketEventKind::DataGc, 1).await;
        parked.await.unwrap().unwrap();
        // The clean-up has the bucket's turn, so the call is answered between its transactions.
        tokio::join!(scenario.assert_redirects(), async {
            sleep(ms(50)).await;
            drop(cleaning);
        });
        scenario.await_state(SOURCE, Gone, 1).await;
        scenario.assert_redirects().await;
    });
}

#[test]
fn rule_9_moves_and_their_recovery_need_no_catalog() {
    scenario(1, async |scenario| {
        scenario.sim.crash("rs1-0");
        scenario.order_move(TARGET);
        let activation = scenario.reach(Before(MoveMessage::Activate)).await.held();
        for host in ["rs2-0", "rs3-0"] {
            scenario.sim.crash(host);
        }
        activation.lose();
        for host in ["rs2-0", "rs3-0"] {
            scenario.sim.restart(host).await;
        }
        scenario.await_arrival().await;
        scenario.order_move(SOURCE).await.unwrap().unwrap();
        assert!(scenario.write_meanwhile(0).await.unwrap());
    });
}
