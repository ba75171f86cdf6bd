//! The feed gives each change once and in order, whatever happens to buckets and members.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bucketry::{
    Batch, BucketEvent, BucketEventKind, Change, ChangeKind, ErrorKind, Event, Feed, FeedBuilder,
    FieldType, Space,
};
use bucketry_testkit::{Lab, LabBuilder, Row, Sink, Writers, eventually, within};
use futures::{StreamExt, TryStreamExt};

const NEVER: usize = usize::MAX;

async fn next(feed: &mut Feed) -> Event {
    within("an event", feed.next()).await.unwrap().unwrap()
}

async fn next_change(feed: &mut Feed) -> Change {
    loop {
        if let Event::Change(change) = next(feed).await {
            return change;
        }
    }
}

/// The events up to now.
async fn events(feed: FeedBuilder) -> bucketry::Result<Vec<Event>> {
    within("the feed's end", feed.once().start().await?.try_collect()).await
}

async fn put(lab: &Lab, id: u64, value: &str) {
    lab.router().space("kv").replace(Row::new(id, value)).await.unwrap();
}

fn value_of(change: &Change) -> String {
    change.after().unwrap().decode::<Row>().unwrap().value
}

/// One consumer stays up, one is killed at random, one starts in the middle, and one sleeps.
pub async fn sinks_survive_growth_a_drain_and_crashes(plan: LabBuilder) {
    let mut lab = plan.start().await;
    let router = lab.router().clone();
    lab.load("kv", 0..2000).await;
    lab.load("docs", 0..2000).await;
    let mut sleeper = Sink::default();
    sleeper.catch_up(&router).await;
    let writers = ["kv", "docs"].map(|space| Writers::start(&router, space, 0..2500));
    let steady = Sink::default().follow(&router, NEVER).await;
    let fragile = Sink::default().follow(&router, 300).await;
    lab.add_replicaset("rs3").await;
    let late = Sink::default().follow(&router, 1000).await;
    lab.await_balance().await;
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    for writers in writers {
        writers.progress().await;
        writers.finish(&mut BTreeMap::new()).await;
    }
    lab.admin().set_weight("rs1", 2.0).await.unwrap();
    for (round, replicaset) in (1..).zip(["rs2", "rs1", "rs3"]) {
        lab.crash_and_restart(replicaset, 0).await;
        lab.load("kv", round * 3000..round * 3000 + 100).await;
    }
    lab.await_balance().await;
    for consumer in [steady, fragile, late] {
        assert!(consumer.finish().await.changes > 2000);
    }
    sleeper.catch_up(&router).await;
    sleeper.assert_equals(&router).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn strict_sinks_equal_the_cluster_after_growth_a_drain_and_crashes() {
    sinks_survive_growth_a_drain_and_crashes(Lab::builder().buckets(150)).await;
}

pub async fn sinks_survive_opposite_and_aborted_moves(plan: LabBuilder) {
    let refuses = Arc::new(AtomicBool::new(false));
    let switch = refuses.clone();
    let trigger = move |event: BucketEvent| {
        let fails = event.kind() == BucketEventKind::DataRecv && switch.load(Relaxed);
        async move { if fails { Err(std::io::Error::other("no room").into()) } else { Ok(()) } }
    };
    let lab =
        plan.buckets(2).each(move |member| member.on_bucket_event(trigger.clone())).start().await;
    lab.load("kv", 0..12_000).await;
    let writers = Writers::start(lab.router(), "kv", 0..200);
    let consumers = [
        Sink::default().follow(lab.router(), NEVER).await,
        Sink::default().follow(lab.router(), 3000).await,
    ];
    let admin = lab.admin();
    for (one, two) in [("rs2", "rs1"), ("rs1", "rs2"), ("rs2", "rs1")] {
        for aborts in [true, false] {
            refuses.store(aborts, Relaxed);
            writers.progress().await;
            let moved = tokio::join!(admin.move_bucket(1, one), admin.move_bucket(2, two));
            assert_eq!((moved.0.is_err(), moved.1.is_err()), (aborts, aborts), "{moved:?}");
        }
    }
    writers.progress().await;
    writers.finish(&mut BTreeMap::new()).await;
    for consumer in consumers {
        consumer.finish().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn strict_sinks_equal_the_cluster_after_opposite_and_aborted_moves_without_markers() {
    sinks_survive_opposite_and_aborted_moves(Lab::builder().without_markers()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_stays_valid_across_failovers() {
    let mut lab = Lab::builder().members(3).start().await;
    let consumer = Sink::default().follow(lab.router(), 400).await;
    for (round, replicaset) in (0..).zip(["rs1", "rs2"]) {
        lab.load("kv", round * 200..round * 200 + 400).await;
        let leader = lab.leader(replicaset).await;
        lab.crash(replicaset, leader);
        lab.leader(replicaset).await;
    }
    lab.load("docs", 0..400).await;
    assert!(consumer.finish().await.changes >= 1000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_is_down_is_named_and_holds_up_only_what_came_from_it() {
    let mut lab = Lab::builder().buckets(2).start().await;
    let [staying, moving] = [1, 2].map(|bucket| lab.ids_in(bucket).next().unwrap());
    let cursor = Feed::builder(lab.router()).start().await.unwrap().cursor();
    put(&lab, moving, "on rs2").await;
    put(&lab, staying, "before the move").await;
    lab.admin().move_bucket(2, "rs1").await.unwrap();
    put(&lab, moving, "on rs1").await;
    lab.crash("rs2", 0);

    let mut feed = Feed::builder(lab.router()).resume(cursor).start().await.unwrap();
    assert_eq!(value_of(&next_change(&mut feed).await), "before the move");
    eventually("the feed names rs2", async || {
        assert!(futures::poll!(feed.next()).is_pending());
        (feed.waiting_for() == ["rs2"]).then_some(())
    })
    .await;
    lab.start_member("rs2", 0).await;
    assert_eq!(value_of(&next_change(&mut feed).await), "on rs2");
    assert_eq!(value_of(&next_change(&mut feed).await), "on rs1");
    assert_eq!(feed.waiting_for(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_has_its_key_images_and_transaction_also_when_resumed_inside_it() {
    let lab = Lab::start().await;
    let [a, b] = <[u64; 2]>::try_from(Vec::from_iter(lab.ids_in(7).take(2))).unwrap();
    put(&lab, a, "too early").await;
    let mut feed = Feed::builder(lab.router()).start().await.unwrap();
    assert_eq!(next(&mut feed).await, Event::CaughtUp);
    let batch =
        Batch::new().replace("kv", Row::new(a, "new")).insert("docs", Row::of(b)).delete("kv", a);
    lab.router().batch(7, &batch).await.unwrap();

    let mut changes = vec![next_change(&mut feed).await];
    let mut feed = Feed::builder(lab.router()).resume(feed.cursor()).start().await.unwrap();
    changes.extend([next_change(&mut feed).await, next_change(&mut feed).await]);
    let row = |image: Option<&bucketry::Value>| image.map(|row| row.decode::<Row>().unwrap());
    let seen = Vec::from_iter(changes.iter().map(|it| {
        let key = it.key().unwrap().decode::<[u64; 1]>().unwrap();
        (
            it.space(),
            it.kind(),
            it.bucket(),
            key,
            row(it.before()),
            row(it.after()),
            it.ends_transaction(),
        )
    }));
    let (old, new) = (Some(Row::new(a, "too early")), Some(Row::new(a, "new")));
    let expected = [
        ("kv", ChangeKind::Update, 7, [a], old, new.clone(), false),
        ("docs", ChangeKind::Insert, 7, [b], None, Some(Row::of(b)), false),
        ("kv", ChangeKind::Delete, 7, [a], new, None, true),
    ];
    assert_eq!(seen, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn consumers_share_the_work_by_bucket_and_space() {
    let lab = Lab::start().await;
    lab.load("kv", 0..300).await;
    lab.load("docs", 0..300).await;
    let half = |buckets| Feed::builder(lab.router()).spaces(["kv"]).buckets(buckets).snapshot();
    let (mut sink, mut cursors) = (Sink::default(), Vec::new());
    for buckets in [1..=10, 11..=30] {
        sink.drain(half(buckets).once().start().await.unwrap()).await;
        cursors.extend(sink.cursor.take());
    }
    assert_eq!(sink.changes, 300);
    lab.admin().move_bucket(3, "rs2").await.unwrap();
    lab.load("kv", 200..400).await;
    lab.load("docs", 200..400).await;
    let other = half(1..=11).resume(cursors[0].clone()).start().await.unwrap_err();
    assert_eq!(other.kind(), ErrorKind::InvalidInput);
    for cursor in cursors {
        sink.drain(Feed::builder(lab.router()).resume(cursor).once().start().await.unwrap()).await;
    }
    assert_eq!(sink.changes, 500);
}

#[tokio::test(flavor = "multi_thread")]
async fn spaces_come_and_go_as_events() {
    let lab = Lab::start().await;
    let cursor = Feed::builder(lab.router()).start().await.unwrap().cursor();
    let space = Space::memory("brief").key("id", FieldType::Int);
    lab.admin().create_space(space).await.unwrap();
    lab.load("brief", 0..50).await;
    lab.admin().drop_space("brief").await.unwrap();
    let events = events(Feed::builder(lab.router()).resume(cursor)).await.unwrap();
    assert!(matches!(&events[0], Event::CreateSpace { space, .. } if space.name() == "brief"));
    assert!(matches!(&events[51..], [Event::DropSpace { name, .. }] if name == "brief"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_feed_goes_on_from_its_acknowledgement_and_serves_one_consumer() {
    let lab = Lab::start().await;
    let named = Feed::builder(lab.router()).name("audit");
    assert_eq!(events(named.clone()).await.unwrap(), []);
    for value in ["one", "two", "three"] {
        put(&lab, 1, value).await;
    }
    let status = lab.admin().status().await.unwrap();
    assert!(status.feeds[0].name == "audit" && status.feeds[0].unread_bytes > 0, "{status:?}");

    let mut first = named.clone().start().await.unwrap();
    assert_eq!(value_of(&next_change(&mut first).await), "one");
    first.ack().await.unwrap();
    assert_eq!(value_of(&next_change(&mut first).await), "two");
    let mut second = named.start().await.unwrap();
    assert_eq!(value_of(&next_change(&mut second).await), "two");
    assert_eq!(first.ack().await.unwrap_err().kind(), ErrorKind::Blocked);

    assert_eq!(Feed::names(lab.router()).await.unwrap(), ["audit"]);
    Feed::drop_named(lab.router(), "audit").await.unwrap();
    assert_eq!(second.ack().await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(lab.admin().status().await.unwrap().feeds, []);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_own_cursor_at_another_event_takes_the_place_of_a_names() {
    let lab = Lab::start().await;
    let earlier = Feed::builder(lab.router()).start().await.unwrap().cursor();
    put(&lab, 1, "one").await;
    let named = Feed::builder(lab.router()).name("audit");
    assert_eq!(events(named.clone()).await.unwrap(), []);
    let mut feed = named.resume(earlier).start().await.unwrap();
    assert_eq!(value_of(&next_change(&mut feed).await), "one");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_holds_history_that_a_bare_cursor_loses_also_on_a_new_replicaset() {
    let short = |member: bucketry::StorageBuilder| {
        member.log_retention(0).tune(|options| options.checkpoint_bytes = 256 << 10)
    };
    let mut lab = Lab::builder().replicasets(1).each(short).start().await;
    let named = Feed::builder(lab.router()).name("keeper");
    let cursor = named.clone().start().await.unwrap().cursor();
    lab.add_replicaset("rs2").await;
    lab.await_balance().await;
    lab.load("kv", 0..30_000).await;
    lab.stop("rs2", 0).await;
    lab.start_member("rs2", 0).await;
    let (mut feed, mut given) = (named.once().start().await.unwrap(), 0);
    while feed.try_next().await.unwrap().is_some() {
        given += 1;
    }
    assert_eq!(given, 30_000);
    feed.ack().await.unwrap();

    let gap = eventually("the log is trimmed", async || {
        lab.load("kv", 0..3000).await;
        let feed = Feed::builder(lab.router()).resume(cursor.clone());
        feed.once().start().await.unwrap().try_next().await.err()
    })
    .await;
    assert_eq!(gap.kind(), ErrorKind::Gap);
    assert!(gap.to_string().contains("take a new snapshot"), "{gap}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replicaset_is_removed_once_named_feeds_have_read_it() {
    let mut lab = Lab::start().await;
    let named = Feed::builder(lab.router()).name("audit");
    let unread = named.clone().start().await.unwrap().cursor();
    lab.load("kv", 0..300).await;
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    let refusal = lab.admin().remove_replicaset("rs1").await.unwrap_err();
    assert!(refusal.to_string().contains("audit"), "{refusal}");

    let (mut feed, mut sink) = (named.clone().start().await.unwrap(), Sink::default());
    while sink.changes < 300 {
        sink.apply(next(&mut feed).await);
    }
    let own = feed.cursor();
    feed.ack().await.unwrap();
    // The moves that follow are no events, so the feed has to save its way past them unasked.
    let admin = lab.admin();
    tokio::select! {
        removed = admin.remove_replicaset("rs1") => removed.unwrap(),
        change = next_change(&mut feed) => panic!("{change:?}"),
    }
    drop(feed);
    lab.stop("rs1", 0).await;
    lab.load("kv", 200..400).await;
    // The consumer's own cursor is before those moves, and has missed nothing.
    sink.drain(named.resume(own).once().start().await.unwrap()).await;
    sink.assert_equals(lab.router()).await;
    let gap = events(Feed::builder(lab.router()).resume(unread)).await.unwrap_err();
    assert_eq!(gap.kind(), ErrorKind::Gap);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_that_cannot_work_is_refused_and_leaves_no_feed() {
    let (lab, other) = tokio::join!(Lab::start(), Lab::builder().replicasets(1).start());
    let foreign = Feed::builder(other.router()).start().await.unwrap().cursor();
    let named = Feed::builder(lab.router()).name("audit");
    for (feed, kind, cause) in [
        (named.clone().resume(foreign), ErrorKind::InvalidInput, "is of cluster"),
        (named.clone().spaces(["kvv"]), ErrorKind::NoSuchSpace, "did you mean"),
        (named.clone().spaces(["_cursors"]), ErrorKind::InvalidInput, "system space"),
        (named.clone().buckets(1..), ErrorKind::InvalidInput, "no bucket 31"),
        (named.name("_view"), ErrorKind::InvalidInput, "reserved"),
    ] {
        let error = feed.start().await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
    assert_eq!(Feed::names(lab.router()).await.unwrap(), [""; 0]);
}

async fn remove(lab: &mut Lab, replicaset: &str) {
    lab.admin().set_weight(replicaset, 0.0).await.unwrap();
    lab.await_balance().await;
    lab.admin().remove_replicaset(replicaset).await.unwrap();
    lab.stop(replicaset, 0).await;
}

pub async fn bare_cursors_outlive_a_removal(plan: LabBuilder) {
    let mut lab = plan.buckets(4).start().await;
    let router = lab.router().clone();
    let [staying, leaving] = [4, 1].map(|bucket| lab.ids_in(bucket).next().unwrap());
    let start = async |feed: FeedBuilder| feed.start().await.unwrap().cursor();
    let all = Feed::builder(&router);
    let missed_a_space = start(all.clone()).await;
    let missed_a_bucket = start(all.clone().buckets([1])).await;
    let of_another_space = start(all.clone().spaces(["kv"])).await;
    let of_another_bucket = start(all.clone().buckets([2])).await;
    lab.admin().create_space(Space::memory("new").key("id", FieldType::Int)).await.unwrap();
    let batch = Batch::new().insert("new", Row::of(leaving)).insert("docs", Row::of(leaving));
    router.batch(1, &batch).await.unwrap();
    let mut feed = all.clone().resume(missed_a_space.clone()).start().await.unwrap();
    next_change(&mut feed).await;
    let inside_a_transaction = feed.cursor();
    next_change(&mut feed).await;
    let of_the_last_event = feed.cursor();
    // The bucket passes through the removed replicaset, and its changes must keep their order.
    lab.add_replicaset("rs3").await;
    lab.await_balance().await;
    lab.admin().pause_rebalancer().await.unwrap();
    for (value, to) in [("first", "rs3"), ("second", "rs1")] {
        put(&lab, staying, value).await;
        lab.admin().move_bucket(4, to).await.unwrap();
    }
    lab.admin().move_bucket(4, "rs2").await.unwrap();
    put(&lab, staying, "third").await;
    lab.admin().resume_rebalancer().await.unwrap();
    remove(&mut lab, "rs1").await;

    let values = async |cursor| {
        let events = events(all.clone().resume(cursor)).await.map_err(|error| error.kind())?;
        Ok(Vec::from_iter(events.iter().filter_map(|event| match event {
            Event::Change(change) => Some(value_of(change)),
            _ => None,
        })))
    };
    for cursor in [of_the_last_event, of_another_space] {
        assert_eq!(values(cursor).await.unwrap(), ["first", "second", "third"]);
    }
    assert_eq!(values(of_another_bucket).await, Ok(vec![]));
    for cursor in [missed_a_space, missed_a_bucket, inside_a_transaction] {
        assert_eq!(values(cursor).await, Err(ErrorKind::Gap));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn after_a_removal_a_bare_cursor_has_a_gap_only_if_it_missed_a_change() {
    bare_cursors_outlive_a_removal(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bare_cursor_outlives_a_replicaset_that_came_and_went_without_a_change() {
    let mut lab = Lab::builder().replicasets(1).buckets(4).start().await;
    lab.load("kv", 0..50).await;
    let mut sink = Sink::default();
    sink.catch_up(lab.router()).await;
    lab.add_replicaset("rs2").await;
    remove(&mut lab, "rs1").await;
    lab.add_replicaset("rs3").await;
    remove(&mut lab, "rs2").await;
    lab.load("kv", 40..60).await;
    sink.catch_up(lab.router()).await;
    sink.assert_equals(lab.router()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_space_gives_its_unread_changes_before_one_of_its_name_is_created() {
    let lab = Lab::start().await;
    let space = Space::memory("brief").key("id", FieldType::Int);
    lab.admin().create_space(space.clone()).await.unwrap();
    let cursor = Feed::builder(lab.router()).start().await.unwrap().cursor();
    lab.load("brief", 0..50).await;
    lab.admin().drop_space("brief").await.unwrap();
    lab.admin().create_space(space).await.unwrap();
    let events = events(Feed::builder(lab.router()).resume(cursor)).await.unwrap();
    assert_eq!(events.len(), 52);
    assert!(matches!(&events[50..], [Event::DropSpace { .. }, Event::CreateSpace { .. }]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_feed_gives_the_delete_of_a_snapshot_row_that_was_not_acknowledged() {
    let lab = Lab::start().await;
    put(&lab, 7, "brief").await;
    let named = Feed::builder(lab.router()).name("search").snapshot();
    let mut crashed = named.clone().start().await.unwrap();
    assert_eq!(value_of(&next_change(&mut crashed).await), "brief");
    drop(crashed);
    lab.router().space("kv").delete(7).await.unwrap();
    let events = events(named).await.unwrap();
    let is_delete = matches!(&events[..], [Event::Change(it)] if it.kind() == ChangeKind::Delete);
    assert!(is_delete, "{events:?}");
}
