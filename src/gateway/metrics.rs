//! The gateway's Prometheus metrics. Topics are the clients' to choose, so none is a label.

use std::{sync::Arc, time::Duration};

use axum::http::StatusCode;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::worker::Probes;

pub(super) struct Metrics {
    requests: Family<[(&'static str, u16); 1], Counter>,
    events: Family<[(&'static str, String); 1], Counter>,
    durations: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let durations = Histogram::new(exponential_buckets(0.001, 2.5, 12));
        Self { requests: Family::default(), events: Family::default(), durations }
    }

    pub fn published(&self, client: Option<&str>, events: usize) {
        let labels = [("client", client.unwrap_or_default().to_owned())];
        self.events.get_or_create(&labels).inc_by(events as u64);
    }

    pub fn answered(&self, status: StatusCode, duration: Duration) {
        self.requests.get_or_create(&[("code", status.as_u16())]).inc();
        self.durations.observe(duration.as_secs_f64());
    }
}

impl Probes for Metrics {
    /// These are served once MongoDB has answered. In a later outage a 503 says more than no pod.
    fn readiness(&self) -> Result<(), String> {
        Ok(())
    }

    fn metrics(self: Arc<Self>) -> Registry {
        let mut registry = Registry::with_prefix("pulse_gateway");
        registry.register("requests", "Requests, by status code", self.requests.clone());
        registry.register("events", "New events stored, by client", self.events.clone());
        registry.register("request_seconds", "How long a request takes", self.durations.clone());
        registry
    }
}
