//! Sinks that fail by halves, over a real socket. The simulation has many more cases of each kind.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{http::StatusCode, response::IntoResponse};
use bson::doc;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpSocket,
    time::sleep,
};

use crate::support::*;

/// A worker with short waits between retries, so that an event that is charged dies at once.
fn worker(db: &TestDb, url: String, more: Value) -> WorkerProcess {
    let mut spec = json!({"sink": {"url": url}, "retryDelayMs": 20});
    spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    db.worker(spec)
}

/// Waits until this many deliveries have ended, and returns how many of them are dead letters.
async fn dead_of(db: &TestDb, deliveries: u64) -> u64 {
    let ended = async || db.count("deliveries", doc! {"endedAt": {"$exists": true}}).await;
    until_equal("ended deliveries", deliveries, ended).await;
    db.count("deliveries", doc! {"status": "v2-error"}).await
}

/// Answers with the status that `status` gives for the event's number and the call's, from 0.
async fn sink_with(status: impl Fn(u32, usize) -> u16 + Clone + Send + Sync + 'static) -> Sink {
    let calls = Arc::new(AtomicUsize::new(0));
    Sink::start(move |request| {
        std::future::ready(
            StatusCode::from_u16(status(request.n(), calls.fetch_add(1, Relaxed))).unwrap(),
        )
    })
    .await
}

#[tokio::test]
async fn one_lucky_success_in_an_outage_kills_no_event() {
    for status in [503, 500, 422] {
        let db = TestDb::new().await;
        db.publish(0..500).await;
        let sink =
            sink_with(move |_, call| if call == 20 || call >= 90 { 200 } else { status }).await;
        let _worker = worker(&db, sink.url(), json!({"maxRetries": 0}));
        assert_eq!(dead_of(&db, 500).await, 0, "{status}");
    }
}

#[tokio::test]
async fn one_tenants_503s_use_no_retries_and_the_other_events_flow() {
    let (db, mended) = (TestDb::new().await, Arc::new(AtomicBool::new(false)));
    let works = mended.clone();
    let status = move |n: u32, _| match n % 5 {
        3 if !works.load(Relaxed) => [429, 502, 503, 504][n as usize / 5 % 4],
        _ => 200,
    };
    let sink = sink_with(status).await;
    let _worker = worker(&db, sink.url(), json!({}));
    db.publish(0..200).await;
    db.wait_status("v2-success", 160).await;
    let past_their_retries =
        doc! {"$or": [{"attempts.5": {"$exists": true}}, {"status": "v2-error"}]};
    // With no other events at all, the tenant's failures could not be told from an outage.
    let others = AtomicU32::new(0);
    until_equal("six failures each", 40, async || {
        let n = 200 + 5 * others.fetch_add(1, Relaxed);
        db.publish(n..n + 1).await;
        db.count("deliveries", past_their_retries.clone()).await
    })
    .await;
    let others = u64::from(others.into_inner());
    db.wait_status("v2-success", 160 + others).await;
    mended.store(true, Relaxed);
    assert_eq!(dead_of(&db, 200 + others).await, 0);
}

#[tokio::test]
async fn a_sink_with_a_rate_limit_refuses_fewer_calls_than_it_accepts_and_kills_no_event() {
    let (db, start, window) = (TestDb::new().await, Instant::now(), Arc::new(Mutex::new((0, 0))));
    let sink = Sink::start(move |_| {
        let (mut window, second) = (window.lock(), start.elapsed().as_secs());
        *window = (second, if window.0 == second { window.1 + 1 } else { 1 });
        let refusal = (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]);
        std::future::ready(if window.1 > 10 { Err(refusal) } else { Ok(()) })
    })
    .await;
    db.publish(0..200).await;
    let _worker = worker(&db, sink.url(), json!({"maxRetries": 1}));
    assert_eq!(dead_of(&db, 200).await, 0);
    assert!(sink.requests().len() < 400, "{} calls", sink.requests().len());
}

#[tokio::test]
async fn delivery_goes_on_while_nine_calls_in_ten_get_503() {
    let db = TestDb::new().await;
    // Random failures would come in long runs, each of which rightly makes the worker pause for seconds.
    let sink = sink_with(|_, call| if call % 10 == 9 { 200 } else { 503 }).await;
    db.publish(0..100).await;
    let _worker = worker(&db, sink.url(), json!({}));
    let count = async |status| db.count("deliveries", doc! {"status": status}).await;
    until_equal("half to be delivered", true, async || count("v2-success").await >= 50).await;
    assert_eq!(count("v2-error").await, 0);
}

#[tokio::test]
async fn a_sink_that_slows_down_with_each_call_gets_fewer_at_once() {
    let (db, running) = (TestDb::new().await, Arc::new(AtomicUsize::new(0)));
    let sink = Sink::start(move |_| {
        let (running, calls) = (running.clone(), running.fetch_add(1, Relaxed) as u32 + 1);
        // As in a real service, the work goes on after the caller has given up.
        let work = tokio::spawn(async move {
            sleep((Duration::from_millis(20) * calls * calls).min(Duration::from_secs(2))).await;
            running.fetch_sub(1, Relaxed);
        });
        async { work.await.unwrap() }
    })
    .await;
    db.publish(0..400).await;
    let _worker = db.worker(json!({"sink": {"url": sink.url(), "timeoutMs": 1000}}));
    assert_eq!(dead_of(&db, 400).await, 0);
    assert!(sink.requests().len() < 480, "{} calls", sink.requests().len());
    assert!(db.store.worker_reports(&db.key()).await.unwrap()[0].throttled);
}

#[tokio::test]
async fn at_a_trickle_the_second_event_to_fail_shows_an_outage() {
    const RESET: u16 = 0;
    let case = async |status: u16| {
        let (db, mended) = (TestDb::new().await, Arc::new(AtomicBool::new(false)));
        let works = mended.clone();
        let sink = Sink::start(move |_| {
            let status = if works.load(Relaxed) { 200 } else { status };
            async move {
                if status == RESET {
                    reset_connection()
                } else {
                    StatusCode::from_u16(status).unwrap()
                }
            }
        })
        .await;
        let _worker = worker(&db, sink.url(), json!({}));
        for n in 0..4 {
            let id = db.publish(n..n + 1).await.remove(0);
            let tried_out = doc! {"eventId": id, "attempts.3": {"$exists": true}};
            until_equal("four calls", 1, async || db.count("deliveries", tried_out.clone()).await)
                .await;
        }
        mended.store(true, Relaxed);
        // No other event was tried during the first one's retries.
        assert_eq!(dead_of(&db, 4).await, 1, "{status}");
    };
    futures::future::join_all([500, 404, 401, RESET].map(case)).await;
}

#[tokio::test]
async fn under_ordered_rejections_in_a_row_are_believed_and_shown() {
    let (db, release) = (TestDb::for_ordering().await, tokio_util::sync::CancellationToken::new());
    let held = release.clone();
    let sink = Sink::start(move |request| {
        let held = held.clone();
        async move {
            if request.n() < 5 {
                return StatusCode::UNPROCESSABLE_ENTITY.into_response();
            }
            held.cancelled().await;
            StatusCode::OK.into_response()
        }
    })
    .await;
    db.publish(0..8).await;
    let _worker = worker(&db, sink.url(), json!({"ordered": true}));
    db.wait_status("v2-error", 5).await;
    let state = async || {
        let status = db.command(&["status", "-o", "json"]).output().await.unwrap();
        serde_json::from_slice::<Value>(&status.stdout).unwrap()["subscriptions"][0]["state"]
            .clone()
    };
    until_equal("the state", json!("Rejecting"), state).await;
    release.cancel();
    assert_eq!(dead_of(&db, 8).await, 5);
    assert_eq!(sink.requests().iter().map(Request::n).collect::<Vec<_>>(), Vec::from_iter(0..8));
    until_equal("the state", json!("Running"), state).await;
}

#[tokio::test]
async fn under_ordered_an_event_that_crashes_its_sink_runs_out_of_retries() {
    let listen = |address| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        socket
    };
    let mut socket = listen("127.0.0.1:0".parse().unwrap());
    let (address, crashes) = (socket.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = crashes.clone();
    let _server = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let listener = socket.listen(16).unwrap();
            let fatal = loop {
                let (mut stream, mut request) = (listener.accept().await.unwrap().0, Vec::new());
                while !request.ends_with(b"}") && stream.read_buf(&mut request).await.unwrap() > 0 {
                }
                if request.ends_with(br#"{"n":2}"#) {
                    break stream;
                }
                stream
                    .write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
                    .await
                    .unwrap();
            };
            counted.fetch_add(1, Relaxed);
            drop((listener, fatal));
            // The port stays ours, and refuses connections while the sink starts again.
            socket = listen(address);
            sleep(Duration::from_millis(500)).await;
        }
    }));
    let db = TestDb::for_ordering().await;
    let ids = db.publish(0..5).await;
    let _worker = worker(&db, format!("http://{address}/"), json!({"ordered": true}));
    assert_eq!((dead_of(&db, 5).await, crashes.load(Relaxed)), (1, 4));
    assert_eq!(db.delivery(&ids[2]).await.get_str("status").unwrap(), "v2-error");
}

#[tokio::test]
async fn waits_between_retries_are_spread_and_never_shortened() {
    let db = TestDb::new().await;
    let sink = sink_with(|n, _| if n % 10 == 0 { 500 } else { 200 }).await;
    db.publish(0..200).await;
    let _worker = worker(&db, sink.url(), json!({"retryDelayMs": 3_600_000}));
    let waiting = doc! {"status": "v2-pending", "attempt": 1};
    until_equal("retries", 20, async || db.count("deliveries", waiting.clone()).await).await;
    let minutes: HashSet<_> = db
        .find("deliveries", waiting)
        .await
        .iter()
        .map(|delivery| {
            let started = *attempts(delivery)[0].get_datetime("startedAt").unwrap();
            delivery
                .get_datetime("nextAttemptAt")
                .unwrap()
                .saturating_duration_since(started)
                .as_secs()
                / 60
        })
        .collect();
    assert!(minutes.len() > 1 && minutes.iter().all(|it| (60..=66).contains(it)), "{minutes:?}");
}
