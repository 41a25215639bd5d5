//! The operator's health and metrics. The gauges are read from the cached statuses at each scrape, so a
//! deleted resource leaves no series behind.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use kube::ResourceExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::liveness::Liveness;
use super::watch::Caches;
use crate::crd::{PulseSubscription, Status};
use crate::worker::Probes;

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    /// The API server has answered. A standby is ready too, or an upgrade would never finish.
    pub ready: AtomicBool,
    pub liveness: Liveness,
    /// Set once this process leads.
    pub caches: OnceLock<Vec<Caches>>,
    reconciles: Family<Labels, Counter>,
    durations: Histogram,
}

/// A gauge's name, its help, and its samples for one status, each with the value of its own label.
type Series = (&'static str, &'static str, fn(&Status) -> Vec<(Labels, i64)>);

fn one(value: Option<u64>) -> Vec<(Labels, i64)> {
    Vec::from_iter(value.map(|value| (Vec::new(), value as i64)))
}

const SERIES: [Series; 10] = [
    ("backlog_events", "Events that are still owed", |status| {
        one(status.backlog.as_ref().map(|it| it.total))
    }),
    ("backlog_age_seconds", "The age of the oldest owed event, or 0", |status| {
        let age =
            |oldest: Timestamp| (Timestamp::now().as_second() - oldest.as_second()).max(0) as u64;
        one(status
            .backlog
            .as_ref()
            .map(|it| it.oldest_event_time.as_ref().map_or(0, |oldest| age(oldest.0))))
    }),
    ("backlog_problem", "1 for the reason why BacklogHealthy is false", |status| {
        let unhealthy = status.condition("BacklogHealthy").filter(|it| it.status == "False");
        Vec::from_iter(unhealthy.map(|it| (vec![("reason", it.reason.clone())], 1)))
    }),
    ("dead_letters", "Events that were given up on", |status| {
        one(status.backlog.as_ref().map(|it| it.dead_letters))
    }),
    ("recent_loss", "1 for 24 hours after owed events have expired, or may have", |status| {
        one(status.backlog.as_ref().map(|it| it.expired.is_some().into()))
    }),
    ("expired_events", "How many events that loss is known to have cost, or 0", |status| {
        one(status.backlog.as_ref().map(|it| it.expired.as_ref().map_or(0, |it| it.events)))
    }),
    ("config_version", "The stored version", |status| one(status.config_version)),
    ("ready_workers", "Ready worker pods", |status| one(Some(status.ready_replicas.into()))),
    ("rollout_phase", "1 for the rollout's phase", |status| {
        status
            .rollout
            .iter()
            .map(|rollout| (vec![("phase", rollout.phase.to_string())], 1))
            .collect()
    }),
    ("condition", "1 if the condition is true", |status| {
        let sample = |kind: &str| (vec![("type", kind.to_owned())], i64::from(status.is(kind)));
        ["Ready", "Stalled", "ConfigSynced", "BacklogHealthy"].map(sample).into()
    }),
];

impl Metrics {
    pub fn new() -> Self {
        let durations = Histogram::new(exponential_buckets(0.005, 3.0, 9));
        Self {
            ready: AtomicBool::new(false),
            liveness: Liveness::default(),
            caches: OnceLock::new(),
            reconciles: Family::default(),
            durations,
        }
    }

    pub fn reconciled(&self, succeeded: bool, took: std::time::Duration) {
        self.reconciles
            .get_or_create(&vec![("result", if succeeded { "ok" } else { "error" }.into())])
            .inc();
        self.durations.observe(took.as_secs_f64());
    }
}

impl Probes for Metrics {
    fn readiness(&self) -> Result<(), String> {
        let ready = self.ready.load(Ordering::Relaxed);
        if ready { Ok(()) } else { Err("the API server has not answered\n".into()) }
    }

    fn liveness(&self) -> Result<(), String> {
        self.liveness.check(std::time::Instant::now())
    }

    fn metrics(self: Arc<Self>) -> Registry {
        let mut registry = Registry::with_prefix("pulse");
        let leader = Gauge::<i64>::default();
        leader.set(self.caches.get().is_some().into());
        registry.register("operator_leader", "1 on the replica that leads", leader);
        registry.register("operator_reconciles", "Reconciles, by result", self.reconciles.clone());
        registry.register(
            "operator_reconcile_seconds",
            "How long a reconcile takes",
            self.durations.clone(),
        );

        let cached: Vec<_> = self
            .caches
            .get()
            .into_iter()
            .flatten()
            .flat_map(|it| it.subscriptions.state())
            .collect();
        for (name, help, samples) in SERIES {
            let family = Family::<Labels, Gauge>::default();
            for resource in cached.iter().filter_map(|guarded| guarded.0.as_ref().ok()) {
                for (own, value) in resource.status.iter().flat_map(samples) {
                    family.get_or_create(&[labels(resource), own].concat()).set(value);
                }
            }
            registry.register(format!("subscription_{name}"), help, family);
        }
        registry
    }
}

/// Not `namespace`, which Prometheus gives the operator's own.
fn labels(resource: &PulseSubscription) -> Labels {
    vec![
        ("subscription_namespace", resource.namespace().unwrap_or_default()),
        ("subscription", resource.name_any()),
        ("consumer_group", resource.spec.consumer_group.clone()),
        ("topic", resource.spec.topic.clone()),
    ]
}
