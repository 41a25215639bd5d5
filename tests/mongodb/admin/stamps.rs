//! A server that stores an empty `sequence` as it is, as FerretDB does, is refused.

use bson::doc;
use pulse::{NewEvent, Options, Pulse};

use crate::support::*;

const REFUSAL: &str = "does not stamp";

/// A proxy that changes each empty `sequence` to `Timestamp(0, 1)`, which MongoDB leaves alone.
struct WithoutStamps {
    db: TestDb,
    uri: String,
    _proxy: Proxy,
}

impl WithoutStamps {
    async fn start() -> Self {
        let db = TestDb::new().await;
        let proxy = Proxy::rewriting(&db.uri, fill_empty_sequences).await;
        Self { db, uri: proxy.uri.clone(), _proxy: proxy }
    }

    async fn pulse(&self) -> Pulse {
        Pulse::connect(Options::new(&self.uri, GROUP)).await.unwrap()
    }
}

fn fill_empty_sequences(request: &mut [u8]) {
    const EMPTY: &[u8] = b"\x11sequence\0\0\0\0\0\0\0\0\0";
    while let Some(at) = request.windows(EMPTY.len()).position(|it| it == EMPTY) {
        request[at + EMPTY.len() - 8] = 1;
    }
}

#[track_caller]
fn assert_refused<T>(result: pulse::Result<T>) {
    let error = result.err().expect("it was accepted").to_string();
    assert!(error.contains(REFUSAL), "{error}");
}

#[tokio::test]
async fn the_library_refuses_to_publish_and_to_subscribe() {
    let server = WithoutStamps::start().await;
    let pulse = server.pulse().await;
    for n in 0..2 {
        assert_refused(pulse.publish(TOPIC, &Numbered { n }).await);
    }

    let pulse = server.pulse().await;
    let mut session = pulse.client().start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    assert_refused(pulse.publish_in(&mut session, [NewEvent::new(TOPIC, &1).unwrap()]).await);
    session.abort_transaction().await.unwrap();

    let accept = async |_: pulse::Received<Numbered>| Ok(());
    assert_refused(server.pulse().await.subscribe(quick(), accept).await);
    for collection in ["events", "subscriptions", "workers"] {
        assert_eq!(server.db.count(collection, doc! {}).await, 0, "{collection}");
    }
}

#[tokio::test]
async fn the_command_and_the_gateway_refuse_to_publish() {
    let server = WithoutStamps::start().await;
    let publish = ["publish", TOPIC, "--mongodb-uri", &server.uri];
    server.db.run(&[&publish[..], &["--data", "1"]].concat()).await.fails(REFUSAL);
    server.db.run_with(&[&publish[..], &["--file", "-"]].concat(), b"1\n2\n").await.fails(REFUSAL);

    let token = "0123456789abcdef0123456789abcdef";
    let gateway = WorkerProcess::gateway(&server.uri, &format!("shop {token} *\n"), &[]);
    let url = format!("http://{}/v1/topics/{TOPIC}/events", gateway.address_of("the API").await);
    let request = reqwest::Client::new().post(url).bearer_auth(token);
    let request = request.header("content-type", "application/json").body("1");
    let response = request.send().await.unwrap();
    assert_eq!(response.status(), 500);
    assert!(response.text().await.unwrap().contains(REFUSAL));
    assert_eq!(server.db.count("events", doc! {}).await, 0);
}
