//! `pulse gateway`.

use bson::{Document, doc};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

const SHOP: &str = "the-token-of-the-shop";
const OPS: &str = "the-token-of-operations";

struct Gateway {
    process: WorkerProcess,
    address: String,
    client: reqwest::Client,
}

impl Gateway {
    async fn start(db: &TestDb, more: &[&str]) -> Self {
        let process =
            WorkerProcess::gateway(&db.uri, &format!("shop {SHOP} order*\nops {OPS}"), more);
        Self { address: process.address_of("the API").await, process, client: Default::default() }
    }

    fn request(&self, topic: &str, form: &str, body: impl ToString) -> RequestBuilder {
        let post = self.client.post(format!("http://{}/v1/topics/{topic}/events", self.address));
        post.header("content-type", form).body(body.to_string())
    }

    fn post(&self, form: &str, body: impl ToString) -> RequestBuilder {
        self.request(TOPIC, form, body).bearer_auth(SHOP)
    }

    fn json(&self, body: impl ToString) -> RequestBuilder {
        self.post("application/json", body)
    }
}

/// Also checks that the OpenAPI file has this status, with this body's type and fields.
async fn send(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let (status, form) = (response.status().as_u16(), response.headers()["content-type"].clone());
    assert_eq!(response.headers().contains_key("connection"), status >= 400, "{status}");
    let body: Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
    let api: Value = serde_saphyr::from_str(include_str!("../../docs/openapi.yaml")).unwrap();
    let follow =
        |it: &Value| it["$ref"].as_str().map_or(it, |to| api.pointer(&to[1..]).unwrap()).clone();
    let described =
        &api["paths"]["/v1/topics/{topic}/events"]["post"]["responses"][status.to_string()];
    let schema = follow(&follow(described)["content"][form.to_str().unwrap()]["schema"]);
    assert_eq!(
        json!(Vec::from_iter(body.as_object().unwrap().keys())),
        schema["required"],
        "{status}"
    );
    (status, body)
}

async fn stored(db: &TestDb, receipt: &Value) -> Vec<Document> {
    let mut events = Vec::new();
    for id in receipt["ids"].as_array().unwrap() {
        events.extend(db.find("events", doc! {"_id": id.as_str()}).await);
    }
    events
}

fn cloud_event(id: &str, data: Value) -> Value {
    json!({"specversion": "1.0", "id": id, "source": "/till", "type": "sale", "subject": "é 1", "data": data})
}

#[tokio::test]
async fn json_reaches_a_sink_as_it_was_written() {
    let (db, sink) = (TestDb::new().await, Sink::accepting().await);
    let (gateway, _worker) =
        (Gateway::start(&db, &[]).await, db.worker(json!({"sink": {"url": sink.url()}})));
    let data = r#"{"$set":{"a.b":9007199254740993},"$date":"x"}"#;
    let post = gateway.post("Application/JSON; charset=utf-8", format!("\u{feff}{data}\r\n"));
    let (status, receipt) = send(post.header("Pulse-Header-Tenant", "caf%C3%A9")).await;
    assert_eq!(status, 201);
    let call = sink.wait_requests(1).await.remove(0);
    assert_eq!(call.body, data);
    let attributes = ["ce-id", "ce-source", "ce-tenant"].map(|name| call.header(name));
    assert_eq!(attributes, [receipt["ids"][0].as_str().unwrap(), "/pulse/shop", "caf%C3%A9"]);
    let (_, metrics) = gateway.process.get("/metrics").await;
    assert!(metrics.contains(r#"pulse_gateway_events_total{client="shop"} 1"#), "{metrics}");
    assert!(metrics.contains(r#"pulse_gateway_requests_total{code="201"} 1"#), "{metrics}");
}

#[tokio::test]
async fn batches_and_cloudevents_in_each_mode_are_stored_in_order() {
    let db = TestDb::new().await;
    let gateway = Gateway::start(&db, &["--envelope=echoes"]).await;
    let binary = [
        ("specversion", "1.0"),
        ("id", "b"),
        ("source", "/till"),
        ("type", "sale"),
        ("subject", "%C3%A9%201"),
    ];
    let batch = json!([cloud_event("4", json!(4)), cloud_event("5", json!(5))]);
    let mut events = Vec::new();
    for request in [
        gateway.post("application/x-ndjson", "0\r\n\r\n1"),
        binary
            .iter()
            .fold(gateway.json(2), |post, (name, value)| post.header(format!("ce-{name}"), *value)),
        gateway.post("application/cloudevents+json", cloud_event("3", json!(3))),
        gateway.post("application/cloudevents-batch+json", batch),
    ] {
        events.extend(stored(&db, &send(request).await.1).await);
    }
    let data: Vec<_> = events.iter().map(|it| it.get_document("data").unwrap().clone()).collect();
    assert_eq!(data, Vec::from_iter((0..6).map(|n| doc! {"params": n})));
    assert!(events.is_sorted_by_key(|it| it.get_timestamp("sequence").unwrap()));
    for (event, id) in [(&events[2], "b"), (&events[5], "5")] {
        let headers = doc! {"originalid": id, "originalsource": "/till", "originaltype": "sale", "subject": "é 1"};
        assert_eq!(event.get_document("headers").unwrap(), &headers);
    }
}

#[tokio::test]
async fn a_repeat_stores_nothing_and_a_reused_key_is_refused() {
    let db = TestDb::new().await;
    let gateway = Gateway::start(&db, &[]).await;
    let keyed = |topic, token, body| {
        send(
            gateway
                .request(topic, "application/jsonl", body)
                .bearer_auth(token)
                .header("Idempotency-Key", "7"),
        )
    };
    let racing = futures::future::join_all((0..8).map(|_| keyed(TOPIC, SHOP, "1\n2"))).await;
    assert!(racing.iter().all(|(status, it)| *status < 300 && it["ids"] == racing[0].1["ids"]));
    assert_eq!(
        keyed(TOPIC, SHOP, "1\n 2\n").await,
        (200, json!({"ids": racing[0].1["ids"], "repeated": 2}))
    );
    let (status, problem) = keyed(TOPIC, SHOP, "1\n3\n4").await;
    assert!(
        status == 422 && problem["detail"].as_str().unwrap().starts_with("event 2"),
        "{problem}"
    );
    assert_eq!(db.count("events", doc! {}).await, 2);

    assert_eq!(keyed(TOPIC, OPS, "1").await.0, 201, "another client's key");
    assert_eq!(keyed("orders-2", SHOP, "1").await.0, 201, "another topic's key");
    for (data, expected) in [(1, 201), (1, 200), (2, 422)] {
        let event = cloud_event("e", json!(data));
        assert_eq!(send(gateway.post("application/cloudevents+json", event)).await.0, expected);
    }
}

#[tokio::test]
async fn each_bad_request_is_refused_by_name_and_stores_nothing() {
    let db = TestDb::new().await;
    let gateway = Gateway::start(&db, &["--max-body-bytes=30000"]).await;
    let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
    let structured = |event| gateway.post("application/cloudevents+json", event);
    let anonymous = |topic| gateway.request(topic, "application/json", 1);
    let mut in_base64 = cloud_event("a", json!(null));
    in_base64["data_base64"] = json!("AA==");
    for (request, expected, cause) in [
        (anonymous(TOPIC), 401, "Bearer"),
        (anonymous(TOPIC).bearer_auth("the-token-of-nobody"), 401, "not known"),
        (anonymous("refunds").bearer_auth(SHOP), 403, "topic"),
        (anonymous("%20").bearer_auth(OPS), 400, "topic: must not be empty"),
        (anonymous("%ff").bearer_auth(OPS), 400, "UTF-8"),
        (gateway.json("{"), 400, "JSON"),
        (gateway.json(""), 400, "JSON"),
        (gateway.json(r#"{"\u0000": 1}"#), 400, "NUL"),
        (gateway.json(nested(99)), 400, "deeper than 98"),
        (gateway.json(nested(10_000)), 400, "recursion limit"),
        (gateway.json(1).header("Idempotency-Key", ""), 400, "Idempotency-Key"),
        (gateway.json(1).header("Pulse-Header-A", "%C3%A9".repeat(700)), 413, "headers"),
        (
            (0..65).fold(gateway.json(1), |it, n| it.header(format!("Pulse-Header-{n}"), n)),
            413,
            "64 headers",
        ),
        (gateway.json("[18446744073709551617]"), 400, "beyond 64 bits"),
        (
            gateway.post(
                "application/cloudevents-batch+json",
                json!([1, 2].map(|n| cloud_event("a", json!(n)))),
            ),
            422,
            "event 2",
        ),
        (gateway.json(" ".repeat(30_001)), 413, "30000 bytes"),
        (gateway.post("application/jsonl", "1\n".repeat(1001)), 413, "1000 events"),
        (gateway.post("application/jsonl", "1\n\n{\n2"), 400, "line 3"),
        (gateway.post("text/plain", "1"), 415, "Content-Type"),
        (structured(cloud_event("", json!(1))), 400, "its id"),
        (structured(cloud_event(&"a".repeat(5000), json!(1))), 413, "attributes"),
        (structured(json!({"id": "a"})), 400, "specversion"),
        (structured(in_base64), 415, "JSON"),
        (
            gateway
                .post("application/cloudevents-batch+json", json!([cloud_event("a", json!(1)), 2])),
            400,
            "event 2",
        ),
    ] {
        let (status, problem) = send(request).await;
        assert!(
            status == expected && problem["detail"].as_str().unwrap().contains(cause),
            "{cause}: {problem}"
        );
    }
    assert_eq!(db.count("events", doc! {}).await, 0);
    assert_eq!(send(gateway.json(nested(98))).await.0, 201);

    let mut chunked = tokio::net::TcpStream::connect(&gateway.address).await.unwrap();
    let head = format!(
        "Authorization: Bearer {SHOP}\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked"
    );
    let start =
        format!("POST /v1/topics/{TOPIC}/events HTTP/1.1\r\nHost: x\r\n{head}\r\n\r\nffffff\r\n");
    chunked.write_all((start + &" ".repeat(30_001)).as_bytes()).await.unwrap();
    let mut answer = [0; 12];
    chunked.read_exact(&mut answer).await.unwrap();
    assert_eq!(&answer, b"HTTP/1.1 413", "before the body has ended");
}

#[tokio::test]
async fn it_answers_only_after_a_majority_write_and_turns_away_what_is_over_the_limit() {
    let servers = Servers::replica_set(3).await;
    let db = TestDb::on(&format!("{}&w=1", servers.uri)).await;
    let mut gateway = Gateway::start(&db, &["--max-in-flight=2"]).await;
    servers.stop_replication(true).await;
    let held = [1, 2].map(|n| tokio::spawn(send(gateway.json(n).header("Idempotency-Key", n))));
    until_equal("the status", 429, async || send(gateway.json("{")).await.0).await;
    for request in held {
        let (status, problem) = request.await.unwrap();
        assert!(status == 503 || status == 429, "{problem}");
        assert!(!problem.to_string().contains("127.0.0.1"));
    }
    assert!(db.count("events", doc! {}).await > 0, "the primary alone has them");

    servers.stop_replication(false).await;
    for n in [1, 2] {
        let again = async || send(gateway.json(n).header("Idempotency-Key", n)).await.0 < 300;
        until_equal("a success", true, again).await;
    }
    assert_eq!(db.count("events", doc! {}).await, 2);
    gateway.process.terminate().await;
}

#[tokio::test]
async fn changed_secrets_take_effect_and_a_broken_one_changes_nothing() {
    let (db, other) = (TestDb::new().await, TestDb::new().await);
    let gateway = Gateway::start(&db, &[]).await;
    gateway.process.set_secret("gateway/tokens", SHOP);
    until_equal("the complaint", true, async || gateway.process.log().contains("line 1")).await;
    assert_eq!(send(gateway.json(1)).await.0, 201);

    gateway.process.set_secret("mongodb/uri", &other.uri);
    until_equal("an event in the other database", true, async || {
        assert_eq!(send(gateway.json(1)).await.0, 201);
        other.count("events", doc! {}).await > 0
    })
    .await;
    gateway.process.set_secret("gateway/tokens", "");
    until_equal("the withdrawn token", 401, async || send(gateway.json(1)).await.0).await;
    assert!(!gateway.process.log().contains(SHOP));
}

#[tokio::test]
async fn connections_past_the_limit_are_closed_until_others_end() {
    let db = TestDb::new().await;
    let (gateway, mut held) = (Gateway::start(&db, &[]).await, Vec::new());
    for _ in 0..=4096 {
        held.push(tokio::net::TcpStream::connect(&gateway.address).await.unwrap());
    }
    assert!(gateway.json(1).send().await.is_err());
    drop(held);
    eventually("an answer", async || gateway.json(1).send().await).await;
}

#[tokio::test]
async fn it_does_not_start_without_tokens() {
    let db = TestDb::new().await;
    let output = db.command(&["gateway", "--listen=127.0.0.1:0"]).output().await.unwrap();
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("--tokens-file")
    );
    let mut empty = WorkerProcess::gateway(&db.uri, "# nobody yet\n", &[]);
    assert!(!empty.exit().await.success() && empty.log().contains("holds no token"));
}
