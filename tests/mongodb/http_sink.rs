//! The HTTP sink: its requests, and what it makes of each answer.

use std::{
    assert_matches,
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
use parking_lot::Mutex;
use pulse::{
    Event, NewEvent,
    consumer::{Call, Handler},
    model::{Cause, Verdict},
    sink::{HttpSink, SinkOptions},
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines, copy_bidirectional},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout, Command},
};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

/// Calls the sink once, with the data `{"n": n}`.
pub async fn call(sink: &HttpSink, n: u16, at_most_once: bool) -> Verdict {
    let event = Event {
        id: "e".into(),
        topic: TOPIC.into(),
        data: bson::rawdoc! {"n": i32::from(n)}.into(),
        publisher: None,
        headers: Default::default(),
        created_at: DateTime::now(),
        expires_at: None,
    };
    let events = &[Arc::new(event)];
    sink.call(Call { consumer_group: GROUP, attempt: 1, at_most_once, events }).await
}

async fn verdict(url: &str, n: u16) -> Verdict {
    let timeout = Duration::from_secs(if n == HANG { 1 } else { 60 });
    let sink = HttpSink::new(&SinkOptions { timeout, ..SinkOptions::new(url) }).unwrap();
    call(&sink, n, false).await
}

const HANG: u16 = 1;
const RESET: u16 = 2;
const ENDLESS: u16 = 3;
const STALLED_BODY: u16 = 4;

async fn answer_as_told(request: Request) -> Response {
    match request.n() as u16 {
        HANG => std::future::pending().await,
        RESET => reset_connection(),
        ENDLESS => {
            Body::from_stream(futures::stream::repeat(Ok::<_, Infallible>("more"))).into_response()
        }
        STALLED_BODY => Body::from_stream(futures::stream::pending::<Result<&str, Infallible>>())
            .into_response(),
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
    for n in [200, 202, 204, ENDLESS, STALLED_BODY] {
        assert_eq!(verdict(&url, n).await, Verdict::Success, "{n}");
    }
    for n in [400, 413, 415, 422] {
        assert_matches!(verdict(&url, n).await, Verdict::Reject(_), "{n}");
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
    assert_eq!(sink.requests().len(), 19, "a redirect was followed");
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
async fn a_host_that_never_finishes_connecting_was_sent_nothing() {
    // The kernel accepts the connection, and nothing answers the TLS handshake.
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let found = verdict(&format!("https://{}/", silent.local_addr().unwrap()), HANG).await;
    assert!(
        matches!(&found, Verdict::NotSent(it) if it.message.contains("timed out")),
        "{found:?}"
    );
}

#[tokio::test]
async fn configured_headers_replace_those_that_come_from_the_url() {
    let sink = Sink::accepting().await;
    let mut options = SinkOptions::new(format!("http://us%40er:p%3Ass@{}/", sink.address));
    call(&HttpSink::new(&options).unwrap(), 0, false).await;
    let own = [("Host", "billing.example"), ("Authorization", "Bearer b")];
    options.headers = own.map(|(name, value)| (name.into(), value.into())).into();
    call(&HttpSink::new(&options).unwrap(), 0, false).await;

    let requests = sink.requests();
    let sent =
        |name| -> Vec<_> { requests.iter().flat_map(|it| it.headers.get_all(name)).collect() };
    assert_eq!(sent("host"), [&sink.address.to_string(), "billing.example"]);
    assert_eq!(sent("authorization"), ["Basic dXNAZXI6cDpzcw==", "Bearer b"]);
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

/// Reaches this machine, but is no loopback address, so calls to it follow the proxy variables.
const PROXIED_HOST: &str = "0.0.0.0";
const PROXY_AUTHORIZATION: &str = "proxy-authorization: basic YWdlbnQ6cEBzcw==";

/// An HTTP proxy in front of one port on loopback.
struct HttpProxy {
    url: String,
    /// The head of each connection's first request.
    heads: Arc<Mutex<Vec<String>>>,
    _server: AbortOnDropHandle<()>,
}

impl HttpProxy {
    async fn before(port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://agent:p%40ss@{}", listener.local_addr().unwrap());
        let heads = Arc::<Mutex<Vec<String>>>::default();
        let seen = heads.clone();
        let server = tokio::spawn(async move {
            loop {
                let mut client = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = String::new();
                while client.read_line(&mut head).await.unwrap() > "\r\n".len() {}
                seen.lock().push(head.clone());
                let mut sink = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                if head.starts_with("CONNECT ") {
                    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                } else {
                    sink.write_all(head.as_bytes()).await.unwrap();
                }
                tokio::spawn(async move { copy_bidirectional(&mut client, &mut sink).await });
            }
        });
        Self { url, heads, _server: AbortOnDropHandle::new(server) }
    }

    fn assert_got(&self, request_line: &str) {
        let head = self.heads.lock().first().expect("the proxy got a request").clone();
        assert_eq!(head.lines().next(), Some(request_line));
        assert!(head.lines().any(|line| line.eq_ignore_ascii_case(PROXY_AUTHORIZATION)), "{head}");
    }
}

/// Leaves the command with no proxy variables but these.
fn set_proxy_variables(command: &mut Command, variables: &[(&str, &str)]) {
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    command.envs(variables.iter().copied());
}

#[tokio::test]
async fn a_proxy_gets_plain_calls_except_those_to_loopback_and_exempt_hosts() {
    for (host, variable, exempt, proxied) in [
        (PROXIED_HOST, "HTTP_PROXY", "", true),
        (PROXIED_HOST, "ALL_PROXY", "other.example", true),
        (PROXIED_HOST, "HTTPS_PROXY", "", false),
        (PROXIED_HOST, "HTTP_PROXY", PROXIED_HOST, false),
        ("127.0.0.1", "HTTP_PROXY", "", false),
    ] {
        let (db, sink) = (TestDb::new().await, Sink::accepting().await);
        let proxy = HttpProxy::before(sink.address.port()).await;
        let url = format!("http://{host}:{}/events?a=b", sink.address.port());
        let manifest = db.manifest(json!({"sink": {"url": url}}));
        let _worker = WorkerProcess::start(&[manifest], &[("mongodb/uri", &db.uri)], |command| {
            set_proxy_variables(command, &[(variable, &proxy.url), ("NO_PROXY", exempt)])
        });
        db.publish(0..1).await;
        let request = sink.wait_requests(1).await.remove(0);
        if proxied {
            proxy.assert_got(&format!("POST {url} HTTP/1.1"));
        } else {
            assert!(proxy.heads.lock().is_empty(), "{host} {variable} {exempt}");
            assert!(!request.headers.contains_key("proxy-authorization"));
        }
    }
}

#[tokio::test]
async fn an_https_call_goes_through_a_tunnel_of_the_proxy() {
    let (db, mut sink) = (TestDb::new().await, OfficialSink::start().await);
    let proxy = HttpProxy::before(sink.port).await;
    let _worker = sink.worker(&db, PROXIED_HOST, json!({}), |command| {
        set_proxy_variables(command, &[("HTTPS_PROXY", &proxy.url)])
    });
    db.publish(7..8).await;
    assert_eq!(sink.next_line().await[0]["data"], json!({"n": 7}));
    proxy.assert_got(&format!("CONNECT {PROXIED_HOST}:{} HTTP/1.1", sink.port));
}

#[tokio::test]
async fn a_sink_whose_certificate_the_system_does_not_trust_is_sent_nothing() {
    let sink = OfficialSink::start().await;
    let found = verdict(&format!("https://127.0.0.1:{}/", sink.port), 200).await;
    let untrusted = matches!(&found, Verdict::NotSent(it) if it.message.contains("UnknownIssuer"));
    assert!(untrusted, "{found:?}");
}

fn make_certificates(dir: &Path) {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,IP:0.0.0.0";
    for (name, more) in
        [("ca", "-addext keyUsage=keyCertSign"), ("server", signed), ("client", signed)]
    {
        let args = format!("{request} -subj /CN={name} -keyout {name}.key -out {name}.crt {more}");
        let made =
            std::process::Command::new("openssl").args(args.split(' ')).current_dir(dir).output();
        assert!(made.unwrap().status.success());
    }
}

const SIGNING_KEYS: [&str; 2] =
    ["whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "whsec_c2Vjb25kIGtleSBmb3IgYSByb3RhdGlvbg=="];

/// A Python server that requires mutual TLS and signatures, and prints the events of each call.
struct OfficialSink {
    port: u16,
    lines: Lines<BufReader<ChildStdout>>,
    certificates: TempDir,
    _server: Child,
}

impl OfficialSink {
    async fn start() -> Self {
        let certificates = TempDir::new().unwrap();
        make_certificates(certificates.path());
        let mut server = Command::new("python")
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mongodb/official_sink.py"))
            .args(["server.crt", "server.key", "ca.crt"])
            .args(SIGNING_KEYS)
            .current_dir(&certificates)
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let lines = BufReader::new(server.stdout.take().unwrap()).lines();
        let mut sink = Self { port: 0, lines, certificates, _server: server };
        sink.port = serde_json::from_value(sink.next_line().await).unwrap();
        sink
    }

    async fn next_line(&mut self) -> Value {
        let line = tokio::time::timeout(Duration::from_mins(2), self.lines.next_line()).await;
        serde_json::from_str(&line.unwrap().unwrap().unwrap()).unwrap()
    }

    /// A worker that calls this sink at `host`.
    fn worker(
        &self,
        db: &TestDb,
        host: &str,
        mut spec: Value,
        adjust: impl FnOnce(&mut Command),
    ) -> WorkerProcess {
        let pem = |name| fs::read_to_string(self.certificates.path().join(name)).unwrap();
        let secrets = [
            ("mongodb/uri", db.uri.as_str()),
            ("signing/keys", &SIGNING_KEYS.join("\n")),
            ("tls/ca.crt", &pem("ca.crt")),
            ("tls/tls.crt", &pem("client.crt")),
            ("tls/tls.key", &pem("client.key")),
        ];
        spec["sink"] = json!({
            "url": format!("https://{host}:{}/", self.port),
            "tlsSecretRef": {"name": "tls"}, "signingSecretRef": {"name": "signing", "key": "keys"},
        });
        WorkerProcess::start(&[db.manifest(spec)], &secrets, adjust)
    }
}

#[tokio::test]
async fn the_official_libraries_read_our_signed_requests_over_mutual_tls() {
    let (db, mut sink) = (TestDb::new().await, OfficialSink::start().await);
    let awkward = "a \"b\" 100% é\r\nX: y";
    let event = NewEvent::new(TOPIC, &json!({"text": awkward})).unwrap().id(awkward);
    let event = event.header("Trace-Id", awkward).header("id", "not the id").header("tenant", "t");
    let second = NewEvent::new(TOPIC, &json!({})).unwrap();
    db.publisher().await.publish_many([event, second]).await.unwrap();

    let batch = json!({"consumerGroup": "batches", "batchSize": 5});
    for (spec, count) in [(batch, 2), (json!({"ordered": true}), 1)] {
        let _worker = sink.worker(&db, "127.0.0.1", spec, |_| {});
        let events = sink.next_line().await;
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
