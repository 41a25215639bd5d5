//! One timed drain by each kind of consumer.

use std::slice;

use pulse::Listener;
use serde_json::{Value, json};

use crate::{
    contenders::{self, Binary, NODE, OURS, Process, merged},
    lab::{Backlog, CALLS, Drain, Handled, Lab},
    sink::Sink,
    table::{RATE, Row},
};

/// Node's rate does not rise with a larger backlog, and this one takes it a few seconds.
pub const NODE_BACKLOG: usize = 1500;

/// Drains, each with the name of its contender. Ours is the first.
pub type Drains = Vec<(&'static str, Drain)>;

pub fn rate_row(work: &str, drains: &Drains) -> Row {
    Row::of(work, RATE, drains, |drain| drain.rate)
}

pub async fn by_library(lab: &Lab, backlog: &Backlog, listener: Listener) -> Drains {
    lab.reset().await;
    let handled = Handled::default();
    let subscribing = contenders::library(&lab.uri, listener, handled.clone());
    let (drain, pulse) =
        tokio::join!(lab.time_drain(slice::from_ref(backlog), &handled), subscribing);
    pulse.close().await;
    vec![(OURS, drain)]
}

/// Empty if Node Pulse is left out. Without a sink, its handler only counts.
pub async fn by_node(
    lab: &Lab,
    uri: &str,
    backlog: &Backlog,
    sink: Option<&Sink>,
    job: Value,
) -> Drains {
    lab.reset().await;
    let (handled, more) = match sink {
        Some(sink) => (sink.handled.clone(), json!({"sinkUrl": sink.url})),
        None => (Handled::default(), json!({"count": backlog.count})),
    };
    match contenders::node(uri, &backlog.topic, &merged(job, &more), &handled) {
        Some(_node) => vec![(NODE, lab.time_drain(slice::from_ref(backlog), &handled).await)],
        None => Vec::new(),
    }
}

/// Each `pulse` program, and the topics that it drains.
pub struct Backlogs(Vec<(Binary, Vec<Backlog>)>);

impl Backlogs {
    /// One topic with the usual payloads. The counts are for ours and for the last release.
    pub async fn fill(lab: &Lab, counts: [usize; 2]) -> Self {
        Self::fill_with(counts, async |topic, count| vec![lab.fill(topic, count).await]).await
    }

    /// `fill` gets a topic name and a count for each program.
    pub async fn fill_with(
        counts: [usize; 2],
        fill: impl AsyncFn(&str, usize) -> Vec<Backlog>,
    ) -> Self {
        let mut all = Vec::new();
        for ((binary, topic), count) in
            Binary::all().into_iter().zip(["ours", "release"]).zip(counts)
        {
            all.push((binary, fill(topic, count).await));
        }
        Self(all)
    }
}

/// How `pulse worker` is run.
pub struct Workers {
    pub uri: String,
    pub sink: Sink,
    pub spec: Value,
    /// The data of a Secret named `sink`.
    pub secret: Value,
    pub replicas: usize,
}

impl Workers {
    pub fn new(lab: &Lab, sink: Sink) -> Self {
        let spec = json!({"sink": {"url": sink.url}, "maxConcurrency": CALLS});
        Self { uri: lab.uri.clone(), sink, spec, secret: json!({}), replicas: 1 }
    }

    /// Returns the workers too, which still run.
    pub async fn drain(
        &self,
        lab: &Lab,
        binary: &Binary,
        backlogs: &[Backlog],
    ) -> (Drain, Vec<Process>) {
        lab.reset().await;
        let topics: Vec<_> = backlogs.iter().map(|backlog| backlog.topic.as_str()).collect();
        let start = |_| binary.worker_with_secret(&self.uri, &topics, &self.spec, &self.secret);
        let workers = (0..self.replicas).map(start).collect();
        (lab.time_drain(backlogs, &self.sink.handled).await, workers)
    }

    /// The drain of each program, and a row with the memory of its first worker.
    pub async fn drain_each(&self, lab: &Lab, backlogs: &Backlogs) -> (Drains, Row) {
        let (mut drains, mut memory) = (Vec::new(), Vec::new());
        for (binary, backlogs) in &backlogs.0 {
            let (drain, workers) = self.drain(lab, binary, backlogs).await;
            drains.push((binary.name, drain));
            memory.push((binary.name, workers[0].peak_megabytes()));
        }
        (drains, Row::of("The worker's peak memory meanwhile", "MB", &memory, |peak| *peak))
    }

    pub async fn rate(&self, work: &str, lab: &Lab, backlogs: &Backlogs) -> Row {
        rate_row(work, &self.drain_each(lab, backlogs).await.0)
    }

    pub async fn rate_and_memory(&self, work: &str, lab: &Lab, backlogs: &Backlogs) -> [Row; 2] {
        let (drains, memory) = self.drain_each(lab, backlogs).await;
        [rate_row(work, &drains), memory]
    }
}
