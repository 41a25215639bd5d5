//! Publishing, and the time from there to the sink.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    contenders::{self, node_publish_rate},
    floor,
    lab::{Lab, PAYLOAD_BYTES, payload},
    network::sink,
    table::{Table, median, medians},
};

/// Calls a second, from this many tasks.
async fn rate<Done>(
    tasks: usize,
    count: usize,
    call: impl Fn() -> Done + Clone + Send + 'static,
) -> Option<f64>
where
    Done: Future<Output = ()> + Send + 'static,
{
    let began = Instant::now();
    let task = |call: &_| {
        let call = Clone::clone(call);
        tokio::spawn(repeat(count / tasks, call))
    };
    join_all(std::iter::repeat_n(&call, tasks).map(task))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    Some(count as f64 / began.elapsed().as_secs_f64())
}

async fn repeat<Done: Future<Output = ()>>(times: usize, call: impl Fn() -> Done) {
    for _ in 0..times {
        call().await;
    }
}

pub async fn rates(table: &mut Table) {
    for (work, tasks, count) in
        [("Publish from 64 tasks, library", 64, 64_000), ("Publish one at a time", 1, 1600)]
    {
        let lab = Lab::new().await;
        let shared = Arc::new((lab.pulse.clone(), payload(0, PAYLOAD_BYTES)));
        let publish = move || {
            let shared = shared.clone();
            async move { drop(shared.0.publish("ours", &shared.1).await.unwrap()) }
        };
        let run = async || {
            let ours = rate(tasks, count, publish.clone()).await;
            [
                ours,
                node_publish_rate(&lab.uri, tasks, count.min(12_800)),
                Some(floor::events(&lab, tasks, count).await),
            ]
        };
        table.row(work, "events/s", medians(run).await);
    }
}

pub async fn gateway(table: &mut Table) {
    let lab = Lab::new().await;
    let address =
        std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let token = "a-token-for-the-benchmark";
    let tokens = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&tokens, format!("bench {token}")).unwrap();
    let mut command = contenders::pulse(&lab.uri, &["gateway", "--listen", &address]);
    let _gateway = contenders::spawn(command.arg("--tokens-file").arg(tokens.path()));
    while tokio::net::TcpStream::connect(&address).await.is_err() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let request = reqwest::Client::new()
        .post(format!("http://{address}/v1/topics/ours/events"))
        .bearer_auth(token)
        .header("content-type", "application/json")
        .body(payload(0, PAYLOAD_BYTES).to_string());
    let request = Arc::new(request);
    let post = move || {
        let sent = request.try_clone().unwrap().send();
        async { drop(sent.await.unwrap().error_for_status().unwrap().bytes().await) }
    };
    let run = async || {
        [rate(64, 64_000, post.clone()).await, node_publish_rate(&lab.uri, 64, 12_800), None]
    };
    table.row(
        "Publish through the gateway, 64 clients (Node: in process)",
        "events/s",
        medians(run).await,
    );
}

/// The median milliseconds from the start of a publish to its end, and to the sink, at 50 a second.
async fn trickle(
    lab: &Lab,
    start: impl FnOnce(&str) -> Option<contenders::Process>,
) -> [Option<f64>; 2] {
    const WARM_UP: usize = 25;
    const COUNT: usize = 200;
    lab.collection("events").delete_many(bson::doc! {}).await.unwrap();
    lab.reset().await;
    let (epoch, (arrived, mut arrivals)) = (Instant::now(), tokio::sync::mpsc::unbounded_channel());
    let since = move |sent: f64| epoch.elapsed().as_secs_f64() * 1000.0 - sent;
    let note = move |body: axum::body::Bytes| {
        arrived
            .send(since(serde_json::from_slice::<Value>(&body).unwrap()["sent"].as_f64().unwrap()))
            .ok();
        StatusCode::OK
    };
    let Some(_consumer) = start(&sink(Duration::ZERO, note).await) else { return [None; 2] };
    let (mut publishes, mut latencies) = (Vec::new(), Vec::new());
    for index in 0..WARM_UP + COUNT {
        let sent = since(0.0);
        lab.pulse.publish("ours", &json!({"sent": sent})).await.unwrap();
        publishes.push(since(sent));
        if index == 0 {
            latencies.extend(arrivals.recv().await);
        }
        // Uneven gaps, so that no poll falls into step with them.
        tokio::time::sleep(Duration::from_millis(fastrand::u64(8..=28))).await;
    }
    while latencies.len() < WARM_UP + COUNT {
        latencies.extend(arrivals.recv().await);
    }
    [publishes, latencies].map(|mut times| Some(median(times.split_off(WARM_UP))))
}

pub async fn latency(table: &mut Table) {
    let lab = Lab::new().await;
    let ours = async |change_stream: bool| {
        let spec = |url: &str| json!({"sink": {"url": url}, "changeStream": change_stream});
        trickle(&lab, |url| Some(contenders::worker(&lab.uri, &["ours"], &spec(url)))).await
    };
    let [publish, polled, streamed, node] = medians(async || {
        let ([publish, polled], [_, streamed]) = (ours(false).await, ours(true).await);
        let [_, node] =
            trickle(&lab, |url| contenders::node(&lab.uri, "ours", &json!({"sinkUrl": url}))).await;
        [publish, polled, streamed, node]
    })
    .await;
    table.alone("One publish at 50 events/s, p50", "ms", publish);
    table.row("From there to the sink, p50 (Node: 50 ms polls)", "ms", [polled, node, None]);
    table.row("The same with `changeStream`", "ms", [streamed, node, None]);
}
