//! The operator's health and metrics. The gauges are read from the cached statuses at each scrape, so a
//! deleted resource leaves no series behind.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::liveness::Liveness;
use super::reconcile::Reconciled;
use super::watch::Caches;
use crate::crd::{PulseSubscription, PulseWorkerPool, Status};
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

/// Those of subscriptions and pools alike.
const SERIES: [Series; 7] = [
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
    ("dead_letters", "Events that were given up on", |status| {
        one(status.backlog.as_ref().map(|it| it.dead_letters))
    }),
    ("ready_workers", "Ready worker pods", |status| one(Some(status.ready_replicas.into()))),
    ("rollout_phase", "1 for the rollout's phase", |status| {
        status
            .rollout
            .iter()
            .map(|rollout| (vec![("phase", rollout.phase.to_string())], 1))
            .collect()
    }),
    ("upgrade_failed", "1 if the workers could not take the operator's new image", |status| {
        one(status.rollout.as_ref().map(|it| (it.upgrade && it.has_failed()).into()))
    }),
    ("condition", "1 if the condition is true", |status| {
        let sample = |kind: &str| (vec![("type", kind.to_owned())], i64::from(status.is(kind)));
        let others = match status.members {
            Some(_) => &["MembersHealthy"][..],
            None => &["ConfigSynced", "BacklogHealthy"],
        };
        ["Ready", "Stalled"].iter().chain(others).copied().map(sample).collect()
    }),
];

const OF_SUBSCRIPTIONS: [Series; 4] = [
    ("backlog_problem", "1 for the reason why BacklogHealthy is false", |status| {
        let unhealthy = status.condition("BacklogHealthy").filter(|it| it.status == "False");
        Vec::from_iter(unhealthy.map(|it| (vec![("reason", it.reason.clone())], 1)))
    }),
    ("recent_loss", "1 for 24 hours after owed events have expired, or may have", |status| {
        one(status.backlog.as_ref().map(|it| it.expired.is_some().into()))
    }),
    ("expired_events", "How many events that loss is known to have cost, or 0", |status| {
        one(status.backlog.as_ref().map(|it| it.expired.as_ref().map_or(0, |it| it.events)))
    }),
    ("config_version", "The stored version", |status| one(status.config_version)),
];

const OF_POOLS: [Series; 2] = [
    ("members", "Subscriptions that name the pool", |status| one(status.members.map(Into::into))),
    ("ready_members", "Those of them that are Ready", |status| {
        one(status.ready_members.map(Into::into))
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

    fn register<R: Reconciled>(
        &self,
        registry: &mut Registry,
        own_series: &[Series],
        labels: fn(&R) -> Labels,
    ) {
        let caches = self.caches.get().into_iter().flatten();
        let cached: Vec<_> = caches.flat_map(|it| R::cache(it).state()).collect();
        for (name, help, samples) in SERIES.iter().chain(own_series) {
            let family = Family::<Labels, Gauge>::default();
            for resource in cached.iter().filter_map(|guarded| guarded.0.as_ref().ok()) {
                for (own, value) in resource.status().into_iter().flat_map(samples) {
                    family.get_or_create(&[labels(resource), own].concat()).set(value);
                }
            }
            registry.register(*name, *help, family);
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
        let subscriptions = registry.sub_registry_with_prefix("subscription");
        self.register(subscriptions, &OF_SUBSCRIPTIONS, subscription_labels);
        self.register(registry.sub_registry_with_prefix("pool"), &OF_POOLS, pool_labels);
        registry
    }
}

/// Not `namespace`, which Prometheus gives the operator's own.
fn subscription_labels(resource: &PulseSubscription) -> Labels {
    vec![
        ("subscription_namespace", resource.namespace().unwrap_or_default()),
        ("subscription", resource.name_any()),
        ("consumer_group", resource.spec.consumer_group.clone()),
        ("topic", resource.spec.topic.clone()),
    ]
}

fn pool_labels(pool: &PulseWorkerPool) -> Labels {
    vec![("pool_namespace", pool.namespace().unwrap_or_default()), ("pool", pool.name_any())]
}
