//! The HTTP sink's connections: when a call is sent again, and when connections are replaced.

use std::{assert_matches, sync::Arc, time::Duration};

use axum::http::StatusCode;
use bson::doc;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use pulse::{
    model::{Cause, Verdict},
    sink::{HttpSink, SinkOptions},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{http_sink::call, support::*};

/// What a [`ScriptedSink`] does with a request.
#[derive(Clone, Copy)]
enum Step {
    Accept,
    Close,
    Hang,
    /// Stop listening, and then close the connection.
    Crash,
}

/// Treats each request as the next step says, and accepts all that come after the last.
struct ScriptedSink {
    url: String,
    /// For each request, the number of its connection, from 0.
    connections: Arc<Mutex<Vec<usize>>>,
    _server: AbortOnDropHandle<Option<()>>,
}

impl ScriptedSink {
    async fn start(script: &'static [Step]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let connections = Arc::<Mutex<Vec<usize>>>::default();
        let (crash, stopped) = (CancellationToken::new(), CancellationToken::new());
        let (seen, crashed) = (connections.clone(), crash.clone());
        let serve = async move {
            let _stopped = stopped.clone().drop_guard();
            // Declared after the guard, so that it is closed before the guard says so.
            let listener = listener;
            for connection in 0..usize::MAX {
                let stream = TokioIo::new(listener.accept().await.unwrap().0);
                let (seen, crash, stopped) = (seen.clone(), crash.clone(), stopped.clone());
                let answer = service_fn(move |_| {
                    let mut seen = seen.lock();
                    let step = script.get(seen.len()).copied().unwrap_or(Step::Accept);
                    seen.push(connection);
                    let (crash, stopped) = (crash.clone(), stopped.clone());
                    async move {
                        match step {
                            Step::Accept => return Ok(hyper::Response::new(String::new())),
                            Step::Close => {}
                            Step::Hang => std::future::pending().await,
                            Step::Crash => {
                                crash.cancel();
                                stopped.cancelled().await
                            }
                        }
                        Err("no answer")
                    }
                });
                tokio::spawn(http1::Builder::new().serve_connection(stream, answer));
            }
        };
        let server = tokio::spawn(crashed.run_until_cancelled_owned(serve));
        Self { url, connections, _server: AbortOnDropHandle::new(server) }
    }

    fn connections(&self) -> Vec<usize> {
        self.connections.lock().clone()
    }
}

/// Sends two events with no retries, one after the other. Returns the connection of each request,
/// and the error of each dead letter.
async fn two_events(script: &'static [Step], delivery: &str) -> (Vec<usize>, Vec<String>) {
    let (db, sink) = (TestDb::new().await, ScriptedSink::start(script).await);
    db.publish(0..2).await;
    let hangs = script.iter().any(|step| matches!(step, Step::Hang));
    let _worker = db.worker(json!({
        "sink": {"url": sink.url, "timeoutMs": if hangs { 2000 } else { 60_000 }},
        "maxRetries": 0, "maxConcurrency": 1, "delivery": delivery,
    }));
    let ended = doc! {"status": {"$in": ["v2-success", "v2-error"]}};
    until_equal("ended deliveries", 2, async || db.count("deliveries", ended.clone()).await).await;
    let dead = db.find("deliveries", doc! {"status": "v2-error"}).await;
    (sink.connections(), dead.iter().map(|it| error_field(it, "name").to_owned()).collect())
}

#[tokio::test]
async fn a_reused_connection_that_closes_gets_a_free_resend_on_a_new_one() {
    let (connections, errors) = two_events(&[Step::Accept, Step::Close], "at-least-once").await;
    assert_eq!((connections, errors), (vec![0, 0, 1], vec![]));
}

#[tokio::test]
async fn a_call_is_resent_only_once() {
    let script = &[Step::Accept, Step::Close, Step::Close];
    let (connections, errors) = two_events(script, "at-least-once").await;
    assert_eq!((connections, errors), (vec![0, 0, 1], vec!["BrokenConnection".into()]));
}

#[tokio::test]
async fn a_new_connection_that_closes_is_a_failed_call() {
    let (connections, errors) = two_events(&[Step::Close], "at-least-once").await;
    assert_eq!((connections, errors), (vec![0, 1], vec!["BrokenConnection".into()]));
}

#[tokio::test]
async fn a_call_that_timed_out_is_not_resent() {
    let (connections, errors) = two_events(&[Step::Accept, Step::Hang], "at-least-once").await;
    assert_eq!((connections, errors), (vec![0, 0], vec!["Timeout".into()]));
}

#[tokio::test]
async fn a_call_counts_as_sent_when_its_resend_finds_no_connection() {
    let (connections, errors) = two_events(&[Step::Accept, Step::Crash], "at-least-once").await;
    assert_eq!((connections, errors), (vec![0, 0], vec!["BrokenConnection".into()]));
}

#[tokio::test]
async fn at_most_once_never_resends() {
    let (connections, errors) = two_events(&[Step::Accept, Step::Close], "at-most-once").await;
    assert_eq!((connections.len(), errors), (2, vec!["BrokenConnection".into()]));
}

#[tokio::test]
async fn at_most_once_does_not_reuse_a_connection_that_has_been_idle() {
    let (db, sink) = (TestDb::new().await, ScriptedSink::start(&[]).await);
    let _worker = db.worker(json!({"sink": {"url": sink.url}, "delivery": "at-most-once"}));
    db.publish(0..1).await;
    db.wait_status("v2-success", 1).await;
    // The idle time is the input here. A longer one gives the same result.
    tokio::time::sleep(Duration::from_millis(500)).await;
    db.publish(1..2).await;
    db.wait_status("v2-success", 2).await;
    assert_eq!(sink.connections(), [0, 1]);
}

async fn listener_and_its_sink() -> (TcpListener, HttpSink) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let options = SinkOptions::new(format!("http://{}/", listener.local_addr().unwrap()));
    (listener, HttpSink::new(&options).unwrap())
}

/// Makes a call that must succeed on a new connection. Returns the server's end of that connection.
async fn call_on_new_connection(
    listener: &TcpListener,
    sink: &HttpSink,
    at_most_once: bool,
) -> TcpStream {
    let answer = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        // The request ends with its JSON body.
        while stream.read_u8().await.unwrap() != b'}' {}
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await.unwrap();
        stream
    };
    let succeed = async { assert_eq!(call(sink, 0, at_most_once).await, Verdict::Success) };
    tokio::join!(answer, succeed).0
}

async fn wait_until_closed(mut stream: TcpStream) {
    let read = tokio::time::timeout(PATIENCE, stream.read(&mut [0])).await;
    assert_eq!(read.expect("the connection stayed open").unwrap(), 0);
}

#[tokio::test]
async fn at_most_once_passes_over_a_connection_that_the_sink_has_closed() {
    let (listener, sink) = listener_and_its_sink().await;
    let mut first = call_on_new_connection(&listener, &sink, true).await;
    first.shutdown().await.unwrap();
    wait_until_closed(first).await;
    call_on_new_connection(&listener, &sink, true).await;
}

#[tokio::test]
async fn idle_connections_are_closed_without_a_further_call() {
    let (listener, sink) = listener_and_its_sink().await;
    for _ in 0..2 {
        wait_until_closed(call_on_new_connection(&listener, &sink, false).await).await;
    }
}

#[tokio::test]
async fn a_call_that_times_out_closes_its_connection() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let options = SinkOptions::new(format!("http://{}/", listener.local_addr().unwrap()));
    let sink = HttpSink::new(&SinkOptions { timeout: Duration::from_secs(2), ..options }).unwrap();
    let verdict = call(&sink, 0, false).await;
    assert_matches!(verdict, Verdict::Retry { cause: Cause::Timeout, .. });
    let (mut stream, _) = listener.accept().await.unwrap();
    while stream.read_u8().await.unwrap() != b'}' {}
    wait_until_closed(stream).await;
}

#[tokio::test]
async fn pods_that_join_a_service_during_a_backlog_get_calls() {
    let slow = async |_| {
        tokio::time::sleep(Duration::from_millis(200)).await;
        StatusCode::OK
    };
    let pods = [Sink::start(slow).await, Sink::start(slow).await, Sink::start(slow).await];
    // Like a Kubernetes Service, it chooses a pod for each connection.
    let service = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", service.local_addr().unwrap());
    let endpoints = Arc::new(Mutex::new(vec![pods[0].address]));
    let current = endpoints.clone();
    let _service = AbortOnDropHandle::new(tokio::spawn(async move {
        for connection in 0..usize::MAX {
            let (mut client, _) = service.accept().await.unwrap();
            let endpoints = current.lock().clone();
            let mut pod =
                TcpStream::connect(endpoints[connection % endpoints.len()]).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut pod).await });
        }
    }));

    // The backlog outlasts the test's patience, so no connection is ever idle.
    let db = TestDb::new().await;
    db.publish(0..4000).await;
    let _worker = db.worker(json!({"sink": {"url": url}, "maxConcurrency": 3}));
    pods[0].wait_requests(20).await;
    endpoints.lock().extend([pods[1].address, pods[2].address]);
    for pod in &pods[1..] {
        pod.wait_requests(5).await;
    }
    assert_eq!(db.count("deliveries", doc! {"attempts.status": "error"}).await, 0);
}
