//! A publisher's trace, from the gateway to the sink and to an OTLP collector.

use serde_json::json;

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PUBLISHERS_SPAN: &str = "00f067aa0ba902b7";

#[tokio::test]
async fn a_trace_reaches_the_sink_and_each_call_is_exported_when_a_collector_is_named() {
    let (db, token) = (TestDb::new().await, "the-token-of-the-shop");
    let gateway = WorkerProcess::gateway(&db.uri, &format!("shop {token}"), &[]);
    let traceparent = format!("00-{TRACE}-{PUBLISHERS_SPAN}-01");
    let url = format!("http://{}/v1/topics/{TOPIC}/events", gateway.address_of("the API").await);
    let post = reqwest::Client::new().post(url).bearer_auth(token).body("{}");
    let post = post.header("content-type", "application/json").header("tracestate", "shop=1");
    assert_eq!(post.header("traceparent", &traceparent).send().await.unwrap().status(), 201);

    let sink = Sink::accepting().await;
    let _plain = db.worker(json!({"sink": {"url": sink.url()}, "consumerGroup": "plain"}));
    let call = sink.wait_requests(1).await.remove(0);
    assert_eq!([call.header("traceparent"), call.header("tracestate")], [&traceparent, "shop=1"]);

    let collector = Sink::accepting().await;
    let manifest = db.manifest(json!({"sink": {"url": sink.url()}}));
    let mut exporting = WorkerProcess::start(&[manifest], &[("mongodb/uri", &db.uri)], |command| {
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.address));
    });
    let call = sink.wait_requests(2).await.remove(1);
    let parts: Vec<_> = call.header("traceparent").split('-').collect();
    assert!(parts[1] == TRACE && parts[2] != PUBLISHERS_SPAN, "{parts:?}");
    exporting.terminate().await;

    let export = collector.requests().pop().expect("the span is sent before the worker exits");
    assert_eq!(export.header("content-type"), "application/x-protobuf");
    // A span's fields 1, 2 and 4 are its trace, its id and its parent's.
    let fields = [format!("0a10{TRACE}1208{}", parts[2]), format!("2208{PUBLISHERS_SPAN}")];
    let export = hex::encode(&export.body);
    for expected in fields.into_iter().chain(["process orders", "pulse-worker"].map(hex::encode)) {
        assert!(export.contains(&expected), "{expected} in {export}");
    }
}
