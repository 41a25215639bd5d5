//! What 300 quiet subscriptions in one process cost, and how long a lone event then waits.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::{
    contenders::{self, Binary, NODE, Process},
    knobs::scaled,
    lab::{Handled, Lab},
    support::until_equal,
    table::{Row, Table},
    traffic::{TOPIC, Traffic},
};

/// Long enough for all that is done once a minute.
const WINDOW_SECONDS: usize = 60;

struct Quiet {
    /// Commands a second, with the heartbeats of the consumer's driver.
    commands: f64,
    cpu_percent: f64,
    megabytes: f64,
    lone_event_millis: f64,
}

/// `start` gets the URI of MongoDB, the topics and the URL of the sink.
async fn measure(start: impl FnOnce(&str, &[&str], &str) -> Option<Process>) -> Option<Quiet> {
    let (lab, mut traffic) = (Lab::new().await, Traffic::new(1));
    let others: Vec<_> = (1..300).map(|number| format!("topic-{number}")).collect();
    let topics: Vec<_> = others.iter().map(String::as_str).chain([TOPIC]).collect();
    let [own_commands, _] = lab.load_over(Duration::from_secs(3)).await;
    let consumer = start(&lab.uri, &topics, &traffic.sink.url)?;
    let subscriptions = lab.collection("subscriptions");
    until_equal("subscriptions", 300, async || {
        subscriptions.estimated_document_count().await.unwrap()
    })
    .await;
    sleep(Duration::from_secs(10)).await;

    let window = Duration::from_secs(scaled(WINDOW_SECONDS) as u64);
    let [commands, cpu_percent] = lab.load_over(window).await;
    let lone_event_millis = traffic.run(&lab, 0.5, scaled(11)).await.to_sink;
    let (commands, megabytes) = (commands - own_commands, consumer.peak_megabytes());
    Some(Quiet { commands, cpu_percent, megabytes, lone_event_millis })
}

pub async fn quiet(table: &mut Table) {
    let mut results = Vec::new();
    for binary in Binary::all() {
        let spec = |url: &str| json!({"sink": {"url": url}, "offsetReset": "latest"});
        let quiet = measure(|uri, topics, url| Some(binary.worker(uri, topics, &spec(url))));
        results.extend(quiet.await.map(|quiet| (binary.name, quiet)));
    }
    let node = measure(|uri, topics, url| {
        let job = json!({"topics": topics, "sinkUrl": url, "settings": {"replicas": 1}});
        contenders::node(uri, TOPIC, &job, &Handled::default())
    });
    results.extend(node.await.map(|quiet| (NODE, quiet)));
    let work = "300 quiet subscriptions in one process";
    table.add(Row::of(work, "commands/s", &results, |it| it.commands));
    table.add(Row::of("mongod's CPU meanwhile", "% of a core", &results, |it| it.cpu_percent));
    table.add(Row::of("The process's memory", "MB", &results, |it| it.megabytes));
    table.add(Row::of("A lone event to the sink, p50", "ms", &results, |it| it.lone_event_millis));
}
