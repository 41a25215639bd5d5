//! Events that are published at a set rate, and how long each takes to reach the sink.

use std::time::Duration;

use futures::future::try_join_all;
use serde_json::Value;
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::{Instant, sleep_until, timeout},
};

use crate::{
    lab::{Lab, PAYLOAD_BYTES, payload},
    sink::{Behaviour, Sink},
    support::PATIENCE,
    table::median,
};

pub const TOPIC: &str = "traffic";

/// Medians in milliseconds, from the start of a publish.
pub struct Latency {
    pub publish: f64,
    pub to_sink: f64,
}

/// A publisher, and the sink that `groups` consumer groups deliver its events to.
pub struct Traffic {
    pub sink: Sink,
    groups: usize,
    arrivals: UnboundedReceiver<(Instant, Vec<u8>)>,
}

impl Traffic {
    pub fn new(groups: usize) -> Self {
        let (sender, arrivals) = unbounded_channel();
        let sink = Sink::start(Behaviour { arrivals: Some(sender), ..Behaviour::default() });
        Self { sink, groups, arrivals }
    }

    /// Returns once every group has delivered an event.
    pub async fn wait_for_consumers(&mut self, lab: &Lab) {
        self.run(lab, 1000.0, 1).await;
    }

    /// Publishes `count` events, and returns once every group has delivered them.
    pub async fn run(&mut self, lab: &Lab, per_second: f64, count: usize) -> Latency {
        let publishes = publish(lab, per_second, count).await;
        let mut to_sink = Vec::new();
        for _ in 0..count * self.groups {
            let arrival = timeout(PATIENCE, self.arrivals.recv()).await;
            let (arrived, body) = arrival.expect("an event did not reach the sink").unwrap();
            let n = serde_json::from_slice::<Value>(&body).unwrap()["n"].as_u64().unwrap();
            to_sink.push(arrived - publishes[n as usize].0);
        }
        let median_millis = |times: Vec<Duration>| {
            median(times.iter().map(|time| time.as_secs_f64() * 1000.0).collect())
        };
        Latency {
            publish: median_millis(publishes.iter().map(|(_, took)| *took).collect()),
            to_sink: median_millis(to_sink),
        }
    }
}

/// When each publish began, and how long it took. A slow one does not delay the next.
pub async fn publish(lab: &Lab, per_second: f64, count: usize) -> Vec<(Instant, Duration)> {
    let (mut due, mut publishes) = (Instant::now(), Vec::new());
    for n in 0..count {
        // The gaps are uneven, so that no poll always comes at the same point in them.
        due += Duration::from_secs_f64((0.5 + fastrand::f64()) / per_second);
        sleep_until(due).await;
        let (pulse, payload) = (lab.pulse.clone(), payload(n, PAYLOAD_BYTES));
        publishes.push(tokio::spawn(async move {
            let began = Instant::now();
            pulse.publish(TOPIC, &payload).await.unwrap();
            (began, began.elapsed())
        }));
    }
    try_join_all(publishes).await.unwrap()
}
