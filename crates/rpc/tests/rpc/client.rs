//! What a caller learns from a connection. The clock is virtual.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bucketry_core::msgpack::Write;
use bucketry_core::{Error, ErrorKind, limits, value};
use bucketry_rpc::wire::{Credentials, Dialer, Limits, Network};
use bucketry_tasks::deadline_in;
use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use crate::mock::{Mocks, ann, call, frame, soon};

fn within(millis: u64) -> Instant {
    deadline_in(Duration::from_millis(millis))
}

#[tokio::test(start_paused = true)]
async fn calls_arrive_in_order_while_connecting_and_when_the_outbox_is_full() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let peer = mocks.peer("a:1");
    let padding = |n: usize| Bytes::from(vec![0; if n % 50 == 7 { 1 << 20 } else { n }]);
    let sent: Vec<_> = (0..500).map(|n| value::encode(&(n, padding(n))).unwrap()).collect();
    for _ in 0..2 {
        let calls: FuturesOrdered<_> = sent.iter().map(|a| peer.call("echo", a, soon())).collect();
        assert!(calls.map(Result::unwrap).collect::<Vec<_>>().await == sent);
        assert!(std::mem::take(&mut *service.seen.lock()) == sent);
    }
    assert_eq!(mocks.network.connections.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn an_error_keeps_its_kind_across_the_wire() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    for function in ["fail", "vshard.storage.fail"] {
        let sent = Error::of(ErrorKind::NotInitialized, "wait").redirected(Some("b:1".into()));
        let got = call(&mocks.peer("a:1"), function, (&sent,)).await.unwrap_err();
        assert_eq!(
            (got.kind(), got.redirect(), got.to_string()),
            (sent.kind(), Some("b:1"), "wait".into())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_never_sent_is_unavailable() {
    let mocks = Mocks::default();
    assert_eq!(
        call(&mocks.peer("a:1"), "echo", ()).await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    let _server = mocks.serve("a:1", Limits::default()).await;
    mocks.network.paused.send_replace(Some("a:1".into()));
    for (deadline, waited) in [(100, 100), (60_000, 5000)] {
        let start = Instant::now();
        let error = mocks.peer("a:1").call("echo", &[0x90], within(deadline)).await.unwrap_err();
        assert_eq!((error.kind(), start.elapsed().as_millis()), (ErrorKind::Unavailable, waited));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_link_is_an_unknown_outcome_and_the_next_call_reconnects() {
    let mocks = Mocks::default();
    let (service, server) = mocks.serve("a:1", Limits::default()).await;
    let peer = mocks.peer("a:1");
    let crash = async {
        service.has_started(1).await;
        drop(server);
    };
    let (cut, ()) = tokio::join!(call(&peer, "wait", ()), crash);
    assert_eq!(cut.unwrap_err().kind(), ErrorKind::UnknownOutcome);
    let _server = mocks.serve("a:1", Limits::default()).await;
    call(&peer, "echo", ()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_late_call_does_not_fail_a_slower_one() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let (peer, start) = (mocks.peer("a:1"), Instant::now());
    call(&peer, "echo", ()).await.unwrap();
    let hasty = async {
        let error = peer.call("wait", &[0x90], within(50)).await.unwrap_err();
        assert_eq!((error.kind(), start.elapsed().as_millis()), (ErrorKind::UnknownOutcome, 50));
        sleep(Duration::from_secs(600)).await;
        service.gate.add_permits(2);
    };
    tokio::join!(peer.call("wait", &[0x90], within(3_600_000)), hasty).0.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_is_given_up_long_before_a_far_deadline() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    for (first_deadline, given_up_by) in [(1000, 4), (3_600_000, 63)] {
        let (peer, start) = (mocks.peer("a:1"), Instant::now());
        call(&peer, "echo", ()).await.unwrap();
        mocks.network.paused.send_replace(Some("a:1".into()));
        let calls = [first_deadline, 3_600_000].map(|ms| peer.call("echo", &[0x90], within(ms)));
        for reply in futures::future::join_all(calls).await {
            assert_eq!(reply.unwrap_err().kind(), ErrorKind::UnknownOutcome);
        }
        assert!((4..=given_up_by).contains(&start.elapsed().as_secs()));
        mocks.network.paused.send_replace(None);
        call(&peer, "echo", ()).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn new_credentials_apply_to_the_next_call() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let dialer = Dialer::new(mocks.link(), ann());
    let peer = dialer.peer("a:1");
    call(&peer, "echo", ()).await.unwrap();
    let wrong = Credentials::new("ann", "hunter2");
    dialer.set_credentials(Some(wrong.clone()));
    let refusal = call(&peer, "echo", ()).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::AccessDenied);
    assert!(!format!("{refusal:?} {wrong:?} {wrong:#?}").contains("hunter2"));
}

#[tokio::test(start_paused = true)]
async fn an_oversized_call_or_reply_fails_alone() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let peer = mocks.peer("a:1");
    let refusal = peer.call("echo", &vec![0; limits::FRAME_BYTES], soon()).await.unwrap_err();
    assert_eq!((refusal.kind(), *service.started.borrow()), (ErrorKind::LimitExceeded, 0));
    let dropped = call(&peer, "zeros", (limits::FRAME_BYTES,)).await.unwrap_err();
    assert!(dropped.to_string().contains("frame limit of 64 MiB"), "{dropped}");
    call(&peer, "echo", ()).await.unwrap();
    assert_eq!(mocks.network.connections.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn the_errors_of_tarantool_get_their_kinds() {
    let disabled = r#"{"code":33,"name":"STORAGE_IS_DISABLED","message":"Storage is disabled"}"#;
    let cases = [
        (32, disabled, ErrorKind::Unavailable),
        (32, "boom", ErrorKind::Aborted),
        (33, "Procedure 'f' is not defined", ErrorKind::NoSuchProcedure),
        (42, "Execute access is denied", ErrorKind::AccessDenied),
    ];
    for (code, text, kind) in cases {
        let mocks = Mocks::default();
        let mut acceptor = mocks.network.listen("a:1").await.unwrap();
        let tarantool = async {
            let mut socket = acceptor.accept().await.unwrap();
            let greeting = format!("{:63}\n{:63}\n", "Tarantool 2.6.0 (Binary)", "A".repeat(44));
            socket.write.write_all(greeting.as_bytes()).await.unwrap();
            let failure = frame(0x8000 | code, 2, Vec::new().map(1).int(0x31).str(text));
            for reply in [frame(0, 1, &[0x80]), failure] {
                assert!(socket.read.read(&mut [0; 999]).await.unwrap() > 0);
                socket.write.write_all(&reply).await.unwrap();
            }
        };
        let peer = mocks.peer("a:1");
        assert_eq!(tokio::join!(call(&peer, "f", ()), tarantool).0.unwrap_err().kind(), kind);
    }
}
