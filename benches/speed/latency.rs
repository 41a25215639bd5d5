//! The time from a publish to the sink, at 50 events a second.

use serde_json::json;

use crate::{
    contenders::{self, Binary, NODE, Process},
    knobs::scaled,
    lab::{Handled, Lab},
    table::{Row, Table},
    traffic::{Latency, TOPIC, Traffic},
};

const PER_SECOND: f64 = 50.0;

/// `start` gets the URI of MongoDB and the URL of the sink.
async fn measure(start: impl FnOnce(&str, &str) -> Option<Process>) -> Option<Latency> {
    let (lab, mut traffic) = (Lab::new().await, Traffic::new(1));
    lab.reset().await;
    let _consumer = start(&lab.uri, &traffic.sink.url)?;
    traffic.wait_for_consumers(&lab).await;
    // The first events are not measured, because the consumer's polls adapt to the rate.
    traffic.run(&lab, PER_SECOND, 25).await;
    Some(traffic.run(&lab, PER_SECOND, scaled(200)).await)
}

pub async fn latency(table: &mut Table) {
    for (work, change_stream) in [
        ("From a publish to the sink at 50 events/s, p50", false),
        ("From a publish to the sink with `changeStream`, p50", true),
    ] {
        let run = async || {
            let mut results = Vec::new();
            for binary in Binary::all() {
                let spec = |url: &str| json!({"sink": {"url": url}, "changeStream": change_stream});
                let latency = measure(|uri, url| Some(binary.worker(uri, &[TOPIC], &spec(url))));
                results.push((binary.name, latency.await.unwrap()));
            }
            if !change_stream {
                let node = measure(|uri, url| {
                    contenders::node(uri, TOPIC, &json!({"sinkUrl": url}), &Handled::default())
                });
                results.extend(node.await.map(|latency| (NODE, latency)));
            }
            [
                Row::of(work, "ms", &results, |it| it.to_sink),
                Row::of("One publish meanwhile, p50", "ms", &results, |it| it.publish),
                Row::of(
                    "The time to the sink, in units of one publish",
                    "publishes",
                    &results,
                    |it| it.to_sink / it.publish,
                ),
            ]
        };
        table.add_medians(run).await;
    }
}
