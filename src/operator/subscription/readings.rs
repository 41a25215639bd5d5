//! Turns what the store reads into the plain data that the planner takes.

use std::time::Duration;

use bson::DateTime;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use crate::crd::{BacklogStatus, ExpiredStatus, PositionStatus, Tally};
use crate::model::ExpiredEvents;
use crate::operator::plan;
use crate::store::{
    self, BACKLOG_COUNT_LIMIT, EXPIRY_CHECK_INTERVAL, Quiet, Store, Subscription, WorkerReport,
};

/// Where to resume if the document is lost. From the settled mark no late event is missed, and the
/// deliveries above it, which are never cleaned up, prevent repeats. The cursor serves where Node has
/// led and may have cleaned them up, and under at-most-once, which would rather miss than repeat.
pub fn position(stored: &Subscription) -> PositionStatus {
    if !stored.lease.ours || stored.settings.at_most_once() {
        return (&stored.cursor).into();
    }
    stored.done_through().into()
}

/// Events also expire while no worker runs, so the operator does the leader's work against that too.
/// Returns the loss on record. If a write fails, the backlog must still be counted.
async fn guard_against_expiry(store: &Store, stored: &Subscription) -> Option<ExpiredEvents> {
    let guard = async {
        let expired = store.check_expiry(stored, EXPIRY_CHECK_INTERVAL).await?;
        if !(stored.lease.ours && stored.lease.is_held(store.now())) {
            store.copy_events_of_dead_letters(&stored.key).await?;
        }
        Ok::<_, store::Error>(expired)
    };
    guard.await.unwrap_or_else(|error| {
        tracing::warn!(subscription = %stored.key, %error, "checking for expired events failed");
        stored.expired_events()
    })
}

pub async fn count(store: Store, stored: Subscription) -> store::Result<plan::Backlog> {
    let backlog = store.backlog(&stored, BACKLOG_COUNT_LIMIT).await?;
    let expired = guard_against_expiry(&store, &stored).await;
    describe(&store, &stored, (backlog, store.node_last_seen(&stored).await?), expired).await
}

pub async fn count_quiet(store: Store, quiet: Quiet) -> store::Result<plan::Backlog> {
    let counted = store.backlog_of_quiet(&quiet, BACKLOG_COUNT_LIMIT).await?;
    describe(&store, &quiet.subscription, counted, quiet.subscription.expired_events()).await
}

async fn describe(
    store: &Store,
    stored: &Subscription,
    (backlog, node_last_seen): (store::Backlog, Option<DateTime>),
    expired: Option<ExpiredEvents>,
) -> store::Result<plan::Backlog> {
    let seconds =
        |time: DateTime| Timestamp::from_second(time.timestamp_millis().max(0) / 1000).ok();
    let minutes =
        |time: DateTime| Timestamp::from_second(time.timestamp_millis() / 60_000 * 60).ok();
    let expired = expired.filter(|it| it.is_recent(store.now())).map(|expired| ExpiredStatus {
        events: expired.events,
        maybe_more: expired.maybe_more,
        from: Time(seconds(expired.from).unwrap_or_default()),
        until: Time(seconds(expired.until).unwrap_or_default()),
        message: expired.to_string(),
    });
    Ok(plan::Backlog {
        counts: BacklogStatus {
            total: backlog.total(),
            undiscovered: backlog.undiscovered,
            pending: backlog.pending,
            in_flight: backlog.in_flight,
            retrying: backlog.retrying,
            dead_letters: backlog.dead_letters,
            oldest_event_time: backlog.oldest_event_time.and_then(seconds).map(Time),
            approximate: backlog.approximate,
            expired,
        },
        oldest_expires: backlog.oldest_event_expiry.and_then(seconds),
        position: position(stored),
        restore_problem: store.restore_problem(stored).await?,
        node_consumer_active: store.is_lately(node_last_seen),
        node_last_seen: node_last_seen.and_then(minutes),
    })
}

pub fn report(report: &WorkerReport, now: DateTime) -> plan::Report {
    const MAX_ERROR_CHARACTERS: usize = 300;
    const LATELY: Duration = Duration::from_mins(1);
    let shortened = |error: &String| error.chars().take(MAX_ERROR_CHARACTERS).collect();
    let trouble = report.sink_trouble(now);
    let error = trouble.or(report.rejecting.as_ref()).map(|it| &it.cause);
    let last_success = report.latest_answers.success_at;
    plan::Report {
        pod: report.name.clone(),
        member: None,
        canary: report.canary,
        tally: Tally {
            successes: report.successes.max(0) as u64,
            failures: report.failures.max(0) as u64,
        },
        delivered_lately: last_success.is_some_and(|at| now.saturating_duration_since(at) < LATELY),
        sink_unavailable: trouble.is_some(),
        unreachable: report.unreachable.as_ref().map(|it| shortened(&it.cause)),
        rejecting: report.rejecting.is_some(),
        throttled: report.throttled,
        last_error: error.or(report.last_error.as_ref()).map(shortened),
        key_blocked: report.key_blocked,
    }
}
