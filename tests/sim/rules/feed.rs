//! The rules of the feed. The scene's strict sinks do most of the checking.

use bucketry::{Event, Feed};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::scene;
use crate::scene::{SOURCE, Scene, Step, TARGET, Word};
use crate::stage::ms;
use crate::support::net::Fate;

impl Scene {
    async fn write(&self) {
        assert!(self.client.put(self.client.keys[0]).await);
    }

    /// Lets this host's readers see the target's log well before the source's.
    fn slow_the_source_for(&self, host: &'static str) {
        self.world.net.rule(move |message| {
            let is_slow = message.is_reply_to("read_log")
                && (&*message.from, &*message.to) == ("rs2-0", host);
            is_slow.then_some(Fate::Delay(ms(1000)))
        });
    }
}

#[test]
fn feed_rule_1_a_feed_that_starts_during_a_move_gets_the_writes_at_the_source() {
    scene(1, async |scene| {
        let moving = scene.order_move(TARGET);
        let copied = scene.reach(Step::Before(Word::Expect)).await;
        let router = scene.world.router("late", 3000).await;
        scene.world.add_feed(&router, false, false);
        scene.slow_the_source_for("late");
        sleep(ms(500)).await;
        scene.write().await;
        drop(copied);
        moving.await.unwrap().unwrap();
        scene.write().await;
        sleep(ms(3000)).await;
    });
}

#[test]
fn feed_rule_2_a_move_between_two_start_positions_neither_disorders_nor_stalls_the_feed() {
    for late in ["rs2-0", "rs3-0"] {
        scene(1, async |scene| {
            let router = scene.world.router("late", 3000).await;
            scene.world.add_feed(&router, false, false);
            let end =
                scene.world.net.trap(move |m| m.is_request("log_end") && &*m.to == late).await;
            scene.slow_the_source_for("late");
            sleep(ms(50)).await;
            scene.write().await;
            scene.order_move(TARGET).await.unwrap().unwrap();
            end.release();
            sleep(ms(100)).await;
            scene.write().await;
            sleep(ms(3000)).await;
        });
    }
}

#[test]
fn feed_rule_3_a_target_is_held_until_the_hand_over_is_read_even_if_moves_cross() {
    scene(1, async |scene| {
        sleep(ms(500)).await;
        scene.slow_the_source_for("reader");
        scene.write().await;
        let admin = scene.world.lab.admin();
        let (there, back) = tokio::join!(scene.order_move(TARGET), admin.move_bucket(3, SOURCE));
        there.unwrap().and(back).unwrap();
        scene.write().await;
        sleep(ms(3000)).await;
    });
}

#[test]
fn feed_rule_4_a_snapshot_fits_the_changes_around_it_whichever_arrives_first() {
    for is_reply in [false, true] {
        scene(1, async |scene| {
            let router = scene.world.router("late", 3000).await;
            scene.world.add_feed(&router, true, false);
            let page = scene.world.net.trap(move |m| {
                m.name() == "read_rows"
                    && m.is_reply == is_reply
                    && [&*m.from, &*m.to].contains(&"rs2-0")
            });
            let page = page.await;
            scene.write().await;
            scene.order_move(TARGET).await.unwrap().unwrap();
            scene.write().await;
            sleep(ms(100)).await;
            page.release();
        });
    }
}

#[test]
fn a_named_feed_holds_the_log_until_its_cursor_is_saved() {
    scene(1, async |scene| {
        let router = scene.world.router("late", 3000).await;
        let mut feed = Feed::builder(&router).name("own").start().await.unwrap();
        let hold = async || {
            let holds = scene.report(SOURCE).await.holds;
            holds.into_iter().find(|hold| hold.feed == "own").unwrap().position
        };
        scene.write().await;
        while !matches!(feed.next().await.unwrap().unwrap(), Event::Change(_)) {}
        let before = hold().await;
        let save = scene.world.net.trap(|m| m.is_request("save_cursor") && &*m.from == "late");
        assert!(timeout(ms(1000), feed.ack()).await.is_err());
        assert_eq!(hold().await, before);
        save.await.release();
        feed.ack().await.unwrap();
        assert!(hold().await > before);
    });
}
