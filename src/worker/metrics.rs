//! A worker's health, and its Prometheus metrics, labelled by consumer group and topic alone.

use std::{fmt, sync::Arc, time::Instant};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::gauge::ConstGauge,
    registry::Registry,
};

use super::{Probes, Readiness, runner::Runner};
use crate::consumer::Consumer;

pub(super) struct Metrics {
    pub runners: Arc<[Arc<Runner>]>,
    pub readiness: Readiness,
    pub started: Instant,
}

impl Probes for Metrics {
    fn readiness(&self) -> Result<(), String> {
        self.readiness.check(&self.runners, self.started.elapsed())
    }

    fn liveness(&self) -> Result<(), String> {
        self.runners.iter().filter_map(|runner| runner.running()).try_for_each(|running| {
            running
                .consumer
                .liveness()
                .map_err(|why| format!("{}: {why}\n", running.consumer.key()))
        })
    }

    fn metrics(self: Arc<Self>) -> Registry {
        let mut registry = Registry::with_prefix("pulse_worker");
        registry.register_collector(Box::new(self));
        registry
    }
}

type Read = fn(&Consumer) -> Box<dyn EncodeMetric>;

fn gauge(value: impl Into<i64>) -> Box<dyn EncodeMetric> {
    Box::new(ConstGauge::new(value.into()))
}

const METRICS: [(&str, &str, Read); 16] = [
    ("calls_succeeded", "Calls that succeeded", |it| Box::new(it.stats().successes.clone())),
    ("calls_failed", "Calls that failed or were rejected", |it| {
        Box::new(it.stats().failures.clone())
    }),
    ("calls_not_sent", "Calls that found no connection", |it| {
        Box::new(it.stats().not_sent.clone())
    }),
    ("events_delivered", "Events in calls that succeeded", |it| {
        Box::new(it.stats().delivered_events.clone())
    }),
    ("dead_letters", "Deliveries made dead letters", |it| {
        Box::new(it.stats().dead_letters.clone())
    }),
    ("late_events", "Events found behind the cursor", |it| {
        Box::new(it.stats().late_events.clone())
    }),
    ("call_seconds", "How long calls take", |it| Box::new(it.stats().call_seconds.clone())),
    ("delivery_seconds", "From publishing to success", |it| {
        Box::new(it.stats().delivery_seconds.clone())
    }),
    ("in_flight", "Deliveries claimed and not yet ended", |it| gauge(it.report().in_flight)),
    ("breaker_open", "1 while every call fails", |it| gauge(it.report().outage.is_some())),
    (
        "rejecting",
        "1 while an ordered subscription's events are rejected one after another",
        |it| gauge(it.report().rejecting.is_some()),
    ),
    ("throttled", "1 while calls are held back for a busy or slow sink", |it| {
        gauge(it.report().throttled)
    }),
    ("key_blocked", "1 while a failing key fills the look-ahead", |it| {
        gauge(it.report().key_blocked)
    }),
    ("leader", "1 on the worker that leads discovery", |it| gauge(it.report().leader)),
    ("paused", "1 while claiming is paused", |it| gauge(it.report().paused)),
    ("config_version", "The version of the settings in use", |it| {
        gauge(it.report().config_version)
    }),
];

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let running: Vec<_> = self.runners.iter().filter_map(|runner| runner.running()).collect();
        let Some(first) = running.first() else { return Ok(()) };
        for (name, help, read) in METRICS {
            let mut family =
                encoder.encode_descriptor(name, help, None, read(&first.consumer).metric_type())?;
            for consumer in running.iter().map(|running| &running.consumer) {
                let key = consumer.key();
                let labels = [
                    ("consumer_group", key.consumer_group.as_str()),
                    ("topic", key.topic.as_str()),
                ];
                read(consumer).encode(family.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Metrics")
    }
}
