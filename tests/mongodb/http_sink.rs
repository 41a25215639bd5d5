//! The HTTP sink: its requests, and what it makes of each answer.

use std::{
    convert::Infallible,
    fs,
    path::Path,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use bson::{DateTime, doc};
use pulse::{
    Event, NewEvent,
    consumer::{Call, Handler},
    model::{Cause, Verdict},
    sink::{HttpSink, SinkOptions},
};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::*;

async fn verdict(url: &str, n: u16) -> Verdict {
    let event = Event {
        id: "e".into(),
        topic: TOPIC.into(),
        data: bson::rawdoc! {"n": i32::from(n)}.into(),
        publisher: None,
        headers: Default::default(),
        created_at: DateTime::now(),
        expires_at: None,
    };
    let timeout = Duration::from_secs(if n == HANG { 1 } else { 60 });
    let sink = HttpSink::new(&SinkOptions { timeout, ..SinkOptions::new(url) }).unwrap();
    let events = &[Arc::new(event)];
    sink.call(Call { consumer_group: GROUP, attempt: 1, at_most_once: false, events }).await
}

const HANG: u16 = 1;
const RESET: u16 = 2;
const ENDLESS: u16 = 3;

async fn answer_as_told(request: Request) -> Response {
    match request.n() as u16 {
        HANG => std::future::pending().await,
        RESET => reset_connection(),
        ENDLESS => {
            Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>("more"))).into_response()
        }
        status => {
            let headers = [("retry-after", "7"), ("location", "/elsewhere")];
            (StatusCode::from_u16(status).unwrap(), headers, "because").into_response()
        }
    }
}

#[tokio::test]
async fn each_answer_has_its_outcome() {
    let sink = Sink::start(answer_as_told).await;
    let url = sink.url();
    for n in [200, 202, 204, ENDLESS] {
        assert_eq!(verdict(&url, n).await, Verdict::Success, "{n}");
    }
    for n in [400, 413, 415, 422] {
        assert!(matches!(verdict(&url, n).await, Verdict::Reject(_)), "{n}");
    }
    for n in [301, 307, 401, 404, 408, 429, 500, 502, 503, 504] {
        let Verdict::Retry { failure, after, cause } = verdict(&url, n).await else {
            panic!("{n}")
        };
        assert_eq!(failure.message, format!("{} because", StatusCode::from_u16(n).unwrap()));
        assert_eq!(
            (after, cause == Cause::Busy),
            (Some(Duration::from_secs(7)), [429, 502, 503, 504].contains(&n))
        );
    }
    assert_eq!(sink.requests().len(), 18, "a redirect was followed");
    for (n, name) in [(HANG, "Timeout"), (RESET, "BrokenConnection")] {
        let found = verdict(&url, n).await;
        assert!(
            matches!(&found, Verdict::Retry { failure, .. } if failure.name == name),
            "{found:?}"
        );
    }
    let unheard = tokio::net::TcpSocket::new_v4().unwrap();
    unheard.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://user:hunter2@{}/?key=hunter2", unheard.local_addr().unwrap());
    let Verdict::NotSent(failure) = verdict(&url, 200).await else { panic!("it was sent") };
    assert!(
        failure.message.contains("refused") && !failure.message.contains("hunter2"),
        "{failure}"
    );
}

#[tokio::test]
async fn the_pulse_format_sends_what_a_node_handler_gets() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let event = doc! {
        "_id": "e", "topic": TOPIC, "sequence": bson::Timestamp { time: 0, increment: 0 },
        "data": {"params": {"big": i64::MAX}}, "publisher": "shop", "createdAt": DateTime::from_millis(1500),
        "headers": {"authorization": "the publisher's", "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"},
    };
    db.collection("events").insert_one(event).await.unwrap();
    let headers = json!([
        {"name": "X-Team", "value": "billing"},
        {"name": "Authorization", "secretRef": {"name": "sink", "key": "token"}},
    ]);
    let spec = json!({"sink": {"url": sink.url(), "format": "pulse", "envelope": "echoes", "headers": headers}});
    let secrets = [("mongodb/uri", db.uri.as_str()), ("sink/token", "Bearer one\n")];
    let worker = WorkerProcess::start(&[db.manifest(spec)], &secrets, |_| {});

    let request = sink.wait_requests(1).await.remove(0);
    let expected = json!({
        "id": "e", "topic": TOPIC, "data": {"big": i64::MAX}, "publisher": "shop",
        "headers": {"authorization": "the publisher's", "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"},
        "createdAt": "1970-01-01T00:00:01.500Z", "consumerGroup": GROUP, "attempt": 1,
    });
    assert_eq!(request.json(), expected);
    let sent = ["x-team", "authorization", "traceparent", "pulse-attempt"]
        .map(|name| request.header(name));
    assert_eq!(
        sent,
        ["billing", "Bearer one", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01", "1"]
    );

    worker.set_secret("sink/token", "Bearer two");
    until_equal("the rotated token", "Bearer two".to_owned(), async || {
        let before = sink.requests().len();
        db.publish(0..1).await;
        sink.wait_requests(before + 1).await[before].header("authorization").into()
    })
    .await;
    assert!(!worker.log().contains("Bearer"));
}

#[tokio::test]
async fn odd_names_and_every_bson_type_reach_the_sink_as_text() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let (topic, group) = ("$gt.\u{1b}[2J \"日本\"\r\nX: y", "{$ne: 1}\t\\ \u{202e}");
    let every = json!({
        "double": 1.5, "string": "\u{0}", "array": [{}], "binary": {"$binary": {"base64": "AA==", "subType": "80"}},
        "undefined": {"$undefined": true}, "id": {"$oid": "6b38fb2e666b8042612f13b2"}, "bool": true,
        "date": {"$date": {"$numberLong": "-1"}}, "null": null, "int": 1, "long": {"$numberLong": "2"},
        "regex": {"$regularExpression": {"pattern": "a", "options": "i"}}, "code": {"$code": "f"},
        "pointer": {"$dbPointer": {"$ref": "a.b", "$id": {"$oid": "6b38fb2e666b8042612f13b2"}}},
        "symbol": {"$symbol": "s"}, "scoped": {"$code": "f", "$scope": {"a": 1}}, "decimal": {"$numberDecimal": "1E+6000"},
        "stamp": {"$timestamp": {"t": 1, "i": 2}}, "min": {"$minKey": 1}, "max": {"$maxKey": 1},
    });
    let mut publish =
        db.command(&["publish", topic, "--extended-json", "--data", &every.to_string()]);
    assert!(publish.args(["--header", "$a.é\n=\r\n"]).output().await.unwrap().status.success());
    let mut manifest =
        db.manifest(json!({"topic": topic, "consumerGroup": group, "sink": {"url": sink.url()}}));
    manifest["metadata"]["name"] = json!("odd");
    let worker = WorkerProcess::start(&[manifest], &[("mongodb/uri", &db.uri)], |_| {});

    let request = sink.wait_requests(1).await.remove(0);
    let decoded =
        |name| percent_encoding::percent_decode_str(request.header(name)).decode_utf8().unwrap();
    assert_eq!(["ce-type", "pulse-consumer-group", "ce-a"].map(decoded), [topic, group, "\r\n"]);
    let body = request.json();
    assert!(body.as_object().unwrap().keys().eq(every.as_object().unwrap().keys()));
    assert_eq!(
        [&body["date"], &body["decimal"], &body["regex"]],
        ["1969-12-31T23:59:59.999Z", "1E+6000", "/a/i"]
    );
    db.wait_status("v2-success", 1).await;
    let (_, metrics) = worker.get("/metrics").await;
    assert!(
        metrics.lines().all(|line| line.starts_with("pulse_") || line.starts_with("# ")),
        "{metrics}"
    );
    for command in [&["status"][..], &["history"], &["doctor"]] {
        let printed =
            String::from_utf8(db.command(command).output().await.unwrap().stdout).unwrap();
        assert!(
            !printed.is_empty() && !printed.contains(['\u{1b}', '\r', '\u{202e}']),
            "{printed:?}"
        );
    }
}

#[tokio::test]
async fn a_credential_that_a_sink_repeats_is_neither_stored_nor_logged() {
    let echo = async |it: Request| {
        (
            StatusCode::BAD_REQUEST,
            format!("{} is unknown: hunter2, long-secret", it.header("authorization")),
        )
    };
    let (db, sink) = (TestDb::new().await, Sink::start(echo).await);
    let headers = ["authorization", "cookie"]
        .map(|it| json!({"name": it, "secretRef": {"name": "sink", "key": it}}));
    let manifest = db.manifest(json!({"sink": {"url": sink.url(), "headers": headers}}));
    let worker = WorkerProcess::start(
        &[manifest],
        &[
            ("mongodb/uri", &db.uri),
            ("sink/authorization", "Bearer hunter2"),
            ("sink/cookie", "session=long-secret; a=b"),
        ],
        |_| {},
    );
    let id = db.publish(0..1).await.remove(0);
    db.wait_status("v2-error", 1).await;
    assert_eq!(
        error_field(&db.delivery(&id).await, "message"),
        "400 Bad Request *** is unknown: ***, ***"
    );
    assert!(worker.log().contains("is unknown") && !worker.log().contains("hunter2"));
}

#[tokio::test]
async fn a_lone_event_outlasts_a_sink_that_says_it_is_unavailable() {
    let calls = Arc::new(AtomicUsize::new(0));
    let down_for_six_calls = move |_| {
        let down = calls.fetch_add(1, Relaxed) < 6;
        std::future::ready(if down { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK })
    };
    let (db, sink) = (TestDb::new().await, Sink::start(down_for_six_calls).await);
    let _worker = db.worker(json!({"sink": {"url": sink.url()}, "retryDelayMs": 10}));
    let id = db.publish(0..1).await.remove(0);
    until_equal("ended deliveries", 1, async || {
        db.count("deliveries", doc! {"finalAttempt": 1}).await
    })
    .await;
    assert_eq!(db.delivery(&id).await.get_str("status").unwrap(), "v2-success");
}

#[tokio::test]
async fn the_envelope_is_taken_off_in_cloudevents_too() {
    for (batch_size, place) in [(json!(null), "/n"), (json!(5), "/0/data/n")] {
        let (db, sink) = (TestDb::new().await, Sink::accepting().await);
        db.publisher().await.publish(TOPIC, &json!({"params": {"n": 7}})).await.unwrap();
        let sink_spec = json!({"url": sink.url(), "envelope": "echoes"});
        let _worker = db.worker(json!({"sink": sink_spec, "batchSize": batch_size}));
        assert_eq!(sink.wait_requests(1).await[0].json().pointer(place), Some(&json!(7)));
    }
}

#[tokio::test]
async fn a_proxy_in_the_environment_gets_no_call_to_loopback() {
    let (db, sink, proxy) = (TestDb::new().await, Sink::accepting().await, Sink::accepting().await);
    let manifest = db.manifest(json!({"sink": {"url": sink.url()}}));
    let _worker = WorkerProcess::start(&[manifest], &[("mongodb/uri", &db.uri)], |command| {
        command.env_remove("NO_PROXY").env_remove("no_proxy");
        command.env("HTTP_PROXY", format!("http://{}", proxy.address));
    });
    db.publish(0..1).await;
    db.wait_status("v2-success", 1).await;
    assert_eq!((sink.requests().len(), proxy.requests().len()), (1, 0));
}

fn make_certificates(dir: &Path) {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, more) in
        [("ca", "-addext keyUsage=keyCertSign"), ("server", signed), ("client", signed)]
    {
        let args = format!("{request} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}");
        let made =
            std::process::Command::new("openssl").args(args.split(' ')).current_dir(dir).output();
        assert!(made.unwrap().status.success());
    }
}

#[tokio::test]
async fn the_official_libraries_read_our_signed_requests_over_mutual_tls() {
    let keys =
        ["whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "whsec_c2Vjb25kIGtleSBmb3IgYSByb3RhdGlvbg=="];
    let (db, dir) = (TestDb::new().await, tempfile::tempdir().unwrap());
    make_certificates(dir.path());
    let mut server = tokio::process::Command::new("python")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mongodb/official_sink.py"))
        .args(["server.crt", "server.key", "ca.crt"])
        .args(keys)
        .current_dir(&dir)
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut next_line = async || {
        let line = tokio::time::timeout(Duration::from_secs(120), lines.next_line()).await;
        serde_json::from_str::<Value>(&line.unwrap().unwrap().unwrap()).unwrap()
    };
    let url = format!("https://127.0.0.1:{}/", next_line().await);

    let awkward = "a \"b\" 100% é\r\nX: y";
    let event = NewEvent::new(TOPIC, &json!({"text": awkward})).unwrap().id(awkward);
    let event = event.header("Trace-Id", awkward).header("id", "not the id").header("tenant", "t");
    let second = NewEvent::new(TOPIC, &json!({})).unwrap();
    db.publisher().await.publish_many([event, second]).await.unwrap();

    let pem = |name| fs::read_to_string(dir.path().join(name)).unwrap();
    let (ca, certificate, key, keys) =
        (pem("ca.crt"), pem("client.crt"), pem("client.key"), keys.join("\n"));
    let secrets = [
        ("mongodb/uri", db.uri.as_str()),
        ("signing/keys", &keys),
        ("tls/ca.crt", &ca),
        ("tls/tls.crt", &certificate),
        ("tls/tls.key", &key),
    ];
    let sink = json!({"url": url, "tlsSecretRef": {"name": "tls"}, "signingSecretRef": {"name": "signing", "key": "keys"}});
    let batch = json!({"sink": sink, "consumerGroup": "batches", "batchSize": 5});
    for (spec, count) in [(batch, 2), (json!({"sink": sink, "ordered": true}), 1)] {
        let _worker = WorkerProcess::start(&[db.manifest(spec)], &secrets, |_| {});
        let events = next_line().await;
        assert_eq!(events.as_array().unwrap().len(), count);
        let event = &events[0];
        let read =
            ["id", "type", "source", "traceid", "tenant"].map(|name| event[name].as_str().unwrap());
        assert_eq!(read, [awkward, TOPIC, "/pulse/shop", awkward, "t"]);
        assert_eq!(event["data"], json!({"text": awkward}));
        let exact: Value = serde_json::from_str(event["pulseheaders"].as_str().unwrap()).unwrap();
        assert_eq!(exact, json!({"Trace-Id": awkward, "id": "not the id", "tenant": "t"}));
    }
}
