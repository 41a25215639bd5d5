//! A consumer's figures, and the task that publishes them in MongoDB.

use std::{sync::Arc, time::Duration};

use bson::DateTime;
use parking_lot::Mutex;
use prometheus_client::metrics::{
    counter::Counter,
    histogram::{Histogram, exponential_buckets},
};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{context::Context, dispatch::Dispatch, leader::Term};
use crate::{
    model::{Event, LatestAnswers, SinkTrouble, Trouble, Verdict},
    store::WorkerReport,
};

const REPORT_INTERVAL: Duration = Duration::from_secs(2);
/// While a failure waits for evidence, reports are written and read this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(400);
/// A report is renewed this often, to show that the worker lives.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

/// Counts since the consumer started.
pub struct Stats {
    pub successes: Counter,
    /// Calls that failed or were rejected.
    pub failures: Counter,
    pub not_sent: Counter,
    /// Events in the calls that succeeded.
    pub delivered_events: Counter,
    pub dead_letters: Counter,
    pub late_events: Counter,
    pub call_seconds: Histogram,
    /// From publishing to success.
    pub delivery_seconds: Histogram,
    last_error: Mutex<Option<String>>,
    /// Set by the check of the sink.
    pub(super) unreachable: Mutex<Option<Trouble>>,
    started_at: DateTime,
}

impl Stats {
    pub(super) fn new(started_at: DateTime) -> Self {
        Self {
            successes: Counter::default(),
            failures: Counter::default(),
            not_sent: Counter::default(),
            delivered_events: Counter::default(),
            dead_letters: Counter::default(),
            late_events: Counter::default(),
            call_seconds: Histogram::new(exponential_buckets(0.001, 2.5, 13)),
            delivery_seconds: Histogram::new(exponential_buckets(0.005, 3.0, 15)),
            last_error: Mutex::new(None),
            unreachable: Mutex::new(None),
            started_at,
        }
    }

    pub(super) fn observe(
        &self,
        verdict: &Verdict,
        took: Duration,
        events: &[Arc<Event>],
        now: DateTime,
    ) {
        self.call_seconds.observe(took.as_secs_f64());
        match verdict {
            Verdict::Success | Verdict::Partial(_) => &self.successes,
            Verdict::NotSent(_) => &self.not_sent,
            Verdict::Retry { .. } | Verdict::Reject(_) => &self.failures,
        }
        .inc();
        if let Some(failure) = verdict.failure() {
            *self.last_error.lock() = Some(failure.to_string());
            return;
        }
        self.delivered_events.inc_by(events.len() as u64);
        for event in events {
            self.delivery_seconds
                .observe(now.saturating_duration_since(event.created_at).as_secs_f64());
        }
    }
}

pub(super) fn current(
    context: &Context,
    dispatch: Option<&Dispatch>,
    term: Option<&Term>,
) -> WorkerReport {
    let Context { stats, options, .. } = context;
    let count = |counter: &Counter| counter.get() as i64;
    let subscription = context.subscription();
    let (config_version, paused) =
        (subscription.settings.config_version, options.is_paused(&subscription));
    let SinkTrouble { outage, rejecting, throttled } =
        dispatch.map(Dispatch::trouble).unwrap_or_default();
    WorkerReport {
        id: context.id.clone(),
        name: options.name.clone(),
        revision: options.revision.clone(),
        canary: options.canary,
        leader: term.is_some(),
        config_version,
        paused,
        successes: count(&stats.successes),
        failures: count(&stats.failures) + count(&stats.not_sent),
        dead_letters: count(&stats.dead_letters),
        late_events: count(&stats.late_events),
        in_flight: dispatch.map_or(0, Dispatch::claimed) as i64,
        outage,
        unreachable: stats.unreachable.lock().clone(),
        rejecting,
        throttled,
        latest_answers: dispatch.map(Dispatch::latest_answers).unwrap_or_default(),
        last_error: stats.last_error.lock().clone(),
        key_blocked: term.is_some_and(Term::is_key_blocked),
        started_at: stats.started_at,
        updated_at: context.store.now(),
    }
}

/// Publishes this worker's report, and reads the others' while the policy needs their answers.
pub(super) async fn run(
    context: &Context,
    dispatch: &Arc<Dispatch>,
    current: impl Fn() -> WorkerReport,
    until: &CancellationToken,
) {
    let saved = Mutex::new(None);
    let keep_alive = async {
        loop {
            if !matches!(context.store.renew_report_within(&context.id, KEEP_ALIVE).await, Ok(true))
            {
                *saved.lock() = None;
            }
        }
    };
    tokio::select! {
        () = publish_news(context, dispatch, current, &saved, until) => {}
        () = keep_alive => {}
    }
}

async fn publish_news(
    context: &Context,
    dispatch: &Arc<Dispatch>,
    current: impl Fn() -> WorkerReport,
    saved: &Mutex<Option<WorkerReport>>,
    until: &CancellationToken,
) {
    loop {
        let report = current();
        let is_news = saved.lock().as_ref().is_none_or(|saved| {
            *saved != WorkerReport { updated_at: saved.updated_at, ..report.clone() }
        });
        if is_news {
            match context.store.save_report(&context.key, &report).await {
                Ok(()) => *saved.lock() = Some(report),
                Err(error) => context.log_failure("reporting", &error),
            }
        }
        if dispatch.wants_others_answers() {
            match context.store.worker_reports(&context.key).await {
                Ok(reports) => {
                    let others = reports.into_iter().filter(|it| it.id != context.id && !it.canary);
                    let answers = others.map(|it| it.latest_answers).reduce(LatestAnswers::merged);
                    dispatch.hear_from_others(answers.unwrap_or_default());
                }
                Err(error) => context.log_failure("reading the other workers' reports", &error),
            }
        }
        let pause = async {
            sleep(SHORTEST_INTERVAL).await;
            timeout(REPORT_INTERVAL - SHORTEST_INTERVAL, dispatch.evidence_wanted.notified()).await
        };
        if until.run_until_cancelled(pause).await.is_none() {
            break;
        }
    }
}
