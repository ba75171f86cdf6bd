//! The rules of a move, but for rule 8.

use bucketry::BucketState::*;
use bucketry::{BucketEventKind, ErrorKind, Result};
use bucketry_rpc::call::{Call, Extras, Mode, STORAGE_CALL, read_outcome};
use bucketry_tasks::deadline_in;
use bucketry_testkit::PATIENCE;
use bucketry_testkit::net::{self, Fate};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::scene;
use crate::scene::Step::{After, Before};
use crate::scene::{BUCKET, CATALOG, SOURCE, Scene, TARGET, Word};
use crate::stage::ms;

impl Scene {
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
            read_outcome(&peer.call(STORAGE_CALL, &call, deadline_in(PATIENCE)).await?).map(drop)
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
    scene(1, async |scene| {
        let attempt = scene.order_move(TARGET);
        let old_chunk = scene.reach(Before(Word::FirstChunk)).await.held();
        assert!(scene.world.lab.admin().cancel_move(BUCKET).await.unwrap());
        attempt.await.unwrap().unwrap_err();
        assert_eq!(scene.state(SOURCE).await, Some((Active, 1)));
        scene.await_state(TARGET, Gone, 1).await;
        scene.delete_registers().await;

        let retry = scene.order_move(TARGET);
        let ready = scene.reach(After(Word::Begin)).await;
        let refusal = scene.world.net.replay(&old_chunk.message).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Blocked);
        drop(ready);
        retry.await.unwrap().unwrap();
        assert_eq!(scene.state(TARGET).await, Some((Active, 2)));
    });
}

#[test]
fn rule_1_a_record_changes_only_from_what_was_seen() {
    scene(1, async |scene| {
        let attempt = scene.order_move(TARGET);
        let preparing = scene.hold_trigger(BucketEventKind::SendPrepare, 1).await;
        scene.world.lab.admin().pin_bucket(BUCKET).await.unwrap();
        drop(preparing);
        assert!(attempt.await.unwrap().unwrap_err().to_string().contains("pinned"));
        assert_eq!(scene.state(SOURCE).await, Some((Active, 0)));
    });
}

#[test]
fn rule_1_the_target_hears_of_no_hand_over_that_a_quorum_lacks() {
    scene(3, async |scene| {
        let leader = scene.world.leader(SOURCE).await;
        let order = scene.order_move(TARGET);
        let last_acknowledgement = scene.reach(After(Word::FrozenChunk)).await;
        order.abort();
        scene.world.depose(&leader);
        drop(last_acknowledgement);
        scene.await_state(TARGET, Gone, 1).await;
    });
}

#[test]
fn rule_2_a_write_that_spans_the_copy_reaches_the_target() {
    scene(1, async |scene| {
        let moving = scene.order_move(TARGET);
        let started = scene.reach(After(Word::Begin)).await;
        let write = scene.write_meanwhile(500);
        sleep(ms(50)).await;
        drop(started);
        moving.await.unwrap().unwrap();
        assert!(write.await.unwrap());
    });
}

#[test]
fn rule_2_a_write_that_waited_out_a_freeze_is_admitted_afresh() {
    scene(1, async |scene| {
        scene.order_move(TARGET);
        let frozen = scene.reach(After(Word::FrozenChunk)).await;
        let write = scene.write_meanwhile(0);
        sleep(ms(200)).await;
        assert!(!write.is_finished());
        drop(frozen);
        assert!(write.await.unwrap());
    });
}

#[test]
fn rule_2_a_transaction_does_not_commit_under_a_record_that_has_changed() {
    scene(1, async |scene| {
        scene.order_move(TARGET);
        let storing = scene.hold_trigger(BucketEventKind::DataRecv, 1).await;
        assert!(scene.world.lab.admin().cancel_move(BUCKET).await.unwrap());
        scene.await_state(TARGET, Garbage, 1).await;
        drop(storing);
        scene.await_state(TARGET, Gone, 1).await;
    });
}

#[test]
fn rule_3_without_the_last_acknowledgement_the_freeze_ends_in_an_abort() {
    scene(1, async |scene| {
        let attempt = scene.order_move(TARGET);
        let _unacknowledged = scene.reach(Before(Word::FrozenChunk)).await;
        assert!(scene.write_meanwhile(0).await.unwrap());
        assert_eq!(scene.state(SOURCE).await, Some((Active, 1)));
        assert_eq!(attempt.await.unwrap().unwrap_err().kind(), ErrorKind::Blocked);
    });
}

#[test]
fn rule_3_a_new_leader_aborts_before_it_admits_a_call() {
    scene(3, async |scene| {
        let leader = scene.world.leader(SOURCE).await;
        let order = scene.order_move(TARGET);
        let _frozen = scene.reach(After(Word::FrozenChunk)).await;
        order.abort();
        scene.world.peers(&leader).iter().for_each(|host| scene.world.disk(host).delay(ms(300)));
        scene.world.crash(&leader);
        let admin = scene.world.lab.admin();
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
    scene(1, async |scene| {
        scene.mute(&[SOURCE, TARGET]);
        let attempt = scene.order_move(TARGET);
        let copied = scene.reach(Before(Word::Expect)).await;
        assert!(scene.world.lab.admin().cancel_move(BUCKET).await.unwrap());
        drop((copied, attempt.await));
        scene.delete_registers().await;
        assert_eq!(scene.state(TARGET).await, Some((Receiving, 1)));

        scene.order_move(TARGET);
        let _begun = scene.reach(After(Word::Begin)).await;
        assert_eq!(
            (scene.state(TARGET).await, scene.rows_on(TARGET).await),
            (Some((Receiving, 2)), 0)
        );
    });
}

#[test]
fn rule_4_a_sent_copy_is_emptied_before_the_bucket_comes_back() {
    scene(1, async |scene| {
        scene.mute(&[SOURCE]);
        scene.order_move(TARGET);
        scene.await_state(TARGET, Active, 1).await;
        scene.delete_registers().await;
        assert_eq!(scene.state(SOURCE).await, Some((Sent, 1)));

        scene.order_move(SOURCE);
        let _begun = scene.reach(After(Word::Begin)).await;
        assert_eq!(
            (scene.state(SOURCE).await, scene.rows_on(SOURCE).await),
            (Some((Receiving, 2)), 0)
        );
    });
}

#[test]
fn rule_4_a_late_begin_does_not_reopen_a_finished_attempt() {
    scene(1, async |scene| {
        scene.order_move(TARGET);
        let begin = scene.reach(Before(Word::Begin)).await.held().message;
        scene.await_state(TARGET, Active, 1).await;
        scene.order_move(SOURCE).await.unwrap().unwrap();
        scene.await_state(TARGET, Gone, 2).await;
        assert_eq!(scene.world.net.replay(&begin).await.unwrap_err().kind(), ErrorKind::Blocked);
        assert_eq!((scene.state(TARGET).await, scene.rows_on(TARGET).await), (Some((Gone, 2)), 0));
    });
}

#[test]
fn rule_5_a_target_waits_while_its_source_is_sending_or_away_and_then_asks() {
    scene(1, async |scene| {
        scene.mute(&[SOURCE]);
        scene.order_move(TARGET);
        let copied = scene.reach(Before(Word::Expect)).await;
        sleep(ms(3000)).await;
        assert_eq!(scene.state(TARGET).await, Some((Receiving, 1)));
        drop(copied);
        scene.await_state(SOURCE, Sent, 1).await;
        scene.world.crash("rs2-0");
        sleep(ms(30_000)).await;
        assert_eq!(scene.state(TARGET).await, Some((Receiving, 1)));
        scene.world.restart("rs2-0").await;
        scene.await_state(TARGET, Active, 1).await;
    });
}

#[test]
fn rule_5_a_target_discards_its_copy_when_the_bucket_was_sent_elsewhere() {
    scene(1, async |scene| {
        scene.world.net.rule(|message| {
            let is_lost =
                message.is_request("compare") && [&*message.from, &*message.to].contains(&"rs3-0");
            is_lost.then_some(Fate::Lose(ms(0)))
        });
        let attempt = scene.order_move(TARGET);
        let copied = scene.reach(Before(Word::Expect)).await;
        assert!(scene.world.lab.admin().cancel_move(BUCKET).await.unwrap());
        drop((copied, attempt.await));
        scene.order_move(CATALOG).await.unwrap().unwrap();
        sleep(ms(4000)).await;
        scene.world.net.calm();
        scene.await_state(TARGET, Gone, 1).await;
    });
}

#[test]
fn rule_6_a_source_keeps_its_rows_until_the_target_has_been_active() {
    scene(1, async |scene| {
        let rows = scene.rows_on(SOURCE).await;
        scene.mute(&[SOURCE]);
        scene.order_move(TARGET);
        let question = scene.world.net.trap(|message| message.is_reply_to("compare")).await;
        scene.mute(&[TARGET]);
        question.lose();
        sleep(ms(30_000)).await;
        assert_eq!(
            (scene.state(SOURCE).await, scene.rows_on(SOURCE).await),
            (Some((Sent, 1)), rows)
        );
        scene.world.net.calm();
        scene.await_state(SOURCE, Gone, 1).await;
    });
}

#[test]
fn rule_7_a_source_redirects_and_a_target_parks_the_call() {
    scene(1, async |scene| {
        scene.mute(&[TARGET]);
        scene.order_move(TARGET);
        let activation = scene.reach(Before(Word::Activate)).await;
        scene.assert_redirects().await;
        let (asked, refusal) = (Instant::now(), scene.knock(TARGET).await.unwrap().unwrap_err());
        assert_eq!((refusal.kind(), refusal.redirect()), (ErrorKind::Unavailable, None));
        assert!(asked.elapsed() < ms(1000));

        let parked = scene.knock(TARGET);
        sleep(ms(100)).await;
        drop(activation);
        let cleaning = scene.hold_trigger(BucketEventKind::DataGc, 1).await;
        parked.await.unwrap().unwrap();
        // The clean-up has the bucket's turn, so the call is answered between its transactions.
        tokio::join!(scene.assert_redirects(), async {
            sleep(ms(50)).await;
            drop(cleaning);
        });
        scene.await_state(SOURCE, Gone, 1).await;
        scene.assert_redirects().await;
    });
}

#[test]
fn rule_9_moves_and_their_recovery_need_no_catalog() {
    scene(1, async |scene| {
        scene.world.crash("rs1-0");
        scene.order_move(TARGET);
        let activation = scene.reach(Before(Word::Activate)).await.held();
        for host in ["rs2-0", "rs3-0"] {
            scene.world.crash(host);
        }
        activation.lose();
        for host in ["rs2-0", "rs3-0"] {
            scene.world.restart(host).await;
        }
        scene.await_arrival().await;
        scene.order_move(SOURCE).await.unwrap().unwrap();
        assert!(scene.write_meanwhile(0).await.unwrap());
    });
}
