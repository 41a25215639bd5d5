//! One subscription at a glance, from MongoDB alone.

use std::time::Duration;

use bson::DateTime;
use serde::Serialize;

use super::restore::arguments_for;
use crate::{
    Result,
    model::{ExpiredEvents, SubscriptionKey},
    store::{BACKLOG_COUNT_LIMIT, Store, Subscription, WorkerReport, as_rfc3339},
};

/// The most pressing thing to know about a subscription.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub enum State {
    MigrationRequired,
    /// After a restore, new events land behind the cursor and are not delivered.
    ClockBehind,
    Seeking,
    Paused,
    SinkUnavailable,
    /// Under `ordered`, the sink rejects one event after another, and each becomes a dead letter.
    Rejecting,
    KeyBlocked,
    /// Calls are held back, because the sink said it was busy or timed out.
    Throttled,
    /// No worker of ours and no Node consumer was seen.
    Unserved,
    /// Owed events have expired in the last 24 hours.
    EventsExpired,
    Running,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SubscriptionStatus {
    #[serde(flatten)]
    pub key: SubscriptionKey,
    pub state: State,
    pub config_version: i64,
    pub backlog: BacklogFigures,
    pub published_per_second: f64,
    pub delivered_per_second: f64,
    pub workers: Vec<Worker>,
    /// True, or else not known: an idle Node consumer leaves no trace.
    pub node_consumer_active: Option<bool>,
    /// The name of the worker that leads discovery, or `node`.
    pub leader: Option<String>,
    /// `Canary`, or `Rolling` while workers of two revisions run.
    pub rollout: Option<String>,
    pub last_error: Option<LastError>,
    /// The latest loss of events, however old.
    pub expired: Option<Expired>,
    /// What a person must know that the figures do not show, in sentences.
    pub warnings: Vec<String>,
}

/// [`ExpiredEvents`], with times that people can read.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Expired {
    pub events: u64,
    pub maybe_more: bool,
    #[serde(serialize_with = "as_rfc3339")]
    pub from: DateTime,
    #[serde(serialize_with = "as_rfc3339")]
    pub until: DateTime,
    #[serde(serialize_with = "as_rfc3339")]
    pub noticed_at: DateTime,
}

impl From<ExpiredEvents> for Expired {
    fn from(ExpiredEvents { events, maybe_more, from, until, noticed_at }: ExpiredEvents) -> Self {
        Self { events, maybe_more, from, until, noticed_at }
    }
}

/// All count events.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BacklogFigures {
    pub total: u64,
    pub undiscovered: u64,
    pub pending: u64,
    pub in_flight: u64,
    pub retrying: u64,
    pub dead_letters: u64,
    #[serde(serialize_with = "as_rfc3339")]
    pub oldest_event_time: Option<DateTime>,
    pub oldest_event_age_seconds: Option<u64>,
    /// A count stopped at its limit, so the truth is higher.
    pub approximate: bool,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Worker {
    pub name: String,
    pub revision: Option<String>,
    pub canary: bool,
    pub in_flight: i64,
    pub successes: i64,
    pub failures: i64,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastError {
    pub message: String,
    /// Not known for an error that left no attempt behind.
    pub age_seconds: Option<u64>,
}

impl SubscriptionStatus {
    /// Rates are averages over `window`.
    pub async fn read(
        store: &Store,
        subscription: &Subscription,
        window: Duration,
    ) -> Result<Self> {
        let Subscription { key, lease, control, .. } = subscription;
        let backlog = store.backlog(subscription, BACKLOG_COUNT_LIMIT).await?;
        let mut reports = store.worker_reports(key).await?;
        reports.sort_by(|left, right| left.name.cmp(&right.name));
        let node_consumer_active = store.node_consumer_active(subscription).await?;
        let (now, stable) = (store.now(), || reports.iter().filter(|it| !it.canary));
        let outage = stable().find_map(|it| it.sink_trouble(now));
        let rejecting = stable().find_map(|it| it.rejecting.as_ref());
        let throttled = stable().find(|it| it.throttled);
        let cause_of_state =
            outage.or(rejecting).map(|it| &it.cause).or_else(|| throttled?.last_error.as_ref());
        let expired = store.expired_events(subscription).await?;
        let recent_loss = expired.as_ref().filter(|it| it.is_recent(now));
        let restore = store.restore_problem(subscription).await?;
        let restore_warning =
            restore.map(|it| format!("{}. {}", it.cause(), it.fix(&arguments_for(key))));
        let warnings =
            restore_warning.into_iter().chain(recent_loss.map(ToString::to_string)).collect();
        let states = [
            (State::MigrationRequired, store.needs_migration(subscription).await?),
            (State::ClockBehind, restore.is_some()),
            (State::Seeking, subscription.seek().is_some()),
            (
                State::Paused,
                control.paused && reports.is_empty() || reports.iter().any(|it| it.paused),
            ),
            (State::SinkUnavailable, outage.is_some()),
            (State::Rejecting, rejecting.is_some()),
            (State::KeyBlocked, stable().any(|it| it.key_blocked)),
            (State::Throttled, throttled.is_some()),
            (State::Unserved, reports.is_empty() && !lease.is_held(now) && !node_consumer_active),
            (State::EventsExpired, recent_loss.is_some()),
        ];
        let age = |time| now.saturating_duration_since(time).as_secs();
        let reported = |message: &String| LastError { message: message.clone(), age_seconds: None };
        let stored = store.last_failure(key).await?.map(|(time, error)| LastError {
            message: error.to_string(),
            age_seconds: Some(age(time)),
        });
        let leader = lease.is_held(now).then(|| {
            let worker = reports.iter().find(|it| Some(&it.id) == lease.owner.as_ref());
            worker.map_or(if lease.ours { "pulse" } else { "node" }, |it| &it.name).into()
        });
        let rolling = stable().any(|it| stable().any(|other| it.revision != other.revision));
        let rollout =
            control.canary_runs(&reports).then_some("Canary").or(rolling.then_some("Rolling"));
        Ok(Self {
            key: key.clone(),
            state: states.into_iter().find(|(_, holds)| *holds).map_or(State::Running, |it| it.0),
            config_version: subscription.settings.config_version,
            backlog: BacklogFigures {
                total: backlog.total(),
                undiscovered: backlog.undiscovered,
                pending: backlog.pending,
                in_flight: backlog.in_flight,
                retrying: backlog.retrying,
                dead_letters: backlog.dead_letters,
                oldest_event_time: backlog.oldest_event_time,
                oldest_event_age_seconds: backlog.oldest_event_time.map(age),
                approximate: backlog.approximate,
            },
            published_per_second: store.publish_rate(&key.topic, window).await?,
            delivered_per_second: store.delivery_rate(key, window).await?,
            node_consumer_active: node_consumer_active.then_some(true),
            leader,
            rollout: rollout.map(Into::into),
            last_error: cause_of_state
                .map(reported)
                .or(stored)
                .or_else(|| reports.iter().find_map(|it| it.last_error.as_ref()).map(reported)),
            expired: expired.map(Into::into),
            warnings,
            workers: reports.into_iter().map(Worker::from).collect(),
        })
    }
}

impl From<WorkerReport> for Worker {
    fn from(report: WorkerReport) -> Self {
        let WorkerReport { name, revision, canary, in_flight, successes, failures, .. } = report;
        Self { name, revision, canary, in_flight, successes, failures }
    }
}
