//! `BacklogHealthy`. Its messages name limits and not readings, so they stay put while the cause does.

use kube::ResourceExt;

use super::{Backlog, Observation, Problem, Report, passed};
use crate::model::{ExpiredEvents, is_near_expiry};

/// The most urgent thing that is wrong with the backlog.
pub fn problem(seen: &Observation, backlog: &Backlog, reports: &[Report]) -> Option<Problem> {
    let spec = &seen.resource.spec;
    let oldest = backlog.counts.oldest_event_time.as_ref().map(|time| time.0);
    // A stopped pod's report lingers for a while.
    let is_live = |report: &&Report| {
        seen.workers.pods.iter().any(|pod| pod.name == report.pod && !pod.canary)
    };
    let live = || reports.iter().filter(is_live);
    let replicas = match &spec.workers.pool {
        Some(pool) => format!("the replicas of the pool {pool}"),
        None => "spec.workers.replicas".into(),
    };
    let step = if spec.paused {
        "Unset spec.paused".into()
    } else if spec.sink.is_none() {
        "Check the Node services that consume in this group".into()
    } else if seen.replicas() == 0 {
        format!("Raise {replicas}")
    } else if live().any(|report| report.throttled) {
        "The workers are throttled, because the sink says it is busy or times out. \
         Give the sink more capacity; more workers will not help"
            .into()
    } else {
        format!("Check the sink, or raise {replicas} or spec.maxConcurrency")
    };

    if let Some(problem) = backlog.restore_problem {
        let (name, namespace) = (seen.resource.name_any(), seen.resource.namespace());
        let fix = problem.fix(&format!("{name} -n {}", namespace.unwrap_or_default()));
        return Some(Problem::waiting("ClockBehind", format!("{}. {fix}", problem.cause())));
    }
    let date =
        |time: k8s_openapi::jiff::Timestamp| bson::DateTime::from_millis(time.as_millisecond());
    if let (Some(published), Some(expires)) = (oldest, backlog.oldest_expires)
        && is_near_expiry(date(published), date(expires), date(seen.now))
    {
        let message =
            format!("Undelivered events are about to reach their time to live and be lost. {step}");
        return Some(Problem::waiting("NearExpiry", message));
    }
    let first_that = |holds: fn(&Report) -> bool| {
        live().filter(|report| holds(report)).min_by_key(|report| &report.pod)
    };
    if let Some(report) = first_that(|report| report.sink_unavailable) {
        let error = report.last_error.as_deref().unwrap_or("no answer");
        let message =
            format!("The sink fails for every event: {error}. Mend it; delivery resumes by itself");
        return Some(Problem::waiting("SinkUnavailable", message));
    }
    if let Some(report) = first_that(|report| report.rejecting) {
        let error = report.last_error.as_deref().unwrap_or("no reason given");
        let message = format!(
            "The sink rejects one event after another, and each becomes a dead letter: {error}. \
             See them with `pulse dead-letters list`; set spec.paused if they should be accepted"
        );
        return Some(Problem::waiting("Rejecting", message));
    }
    if live().any(|report| report.key_blocked) {
        let message = "Events behind one ordering key fill the look-ahead, so other keys wait too. \
                       Find the event that is retrying with `pulse history`";
        return Some(Problem::waiting("KeyBlocked", message));
    }
    let limits = &spec.backlog_threshold;
    if oldest.is_some_and(|oldest| passed(oldest, seen.now, limits.max_age_seconds)) {
        let message = format!(
            "The oldest undelivered event is more than {} s old. {step}",
            limits.max_age_seconds
        );
        return Some(Problem::waiting("Lagging", message));
    }
    if let Some(most) = limits.max_events.filter(|most| backlog.counts.total > u64::from(*most)) {
        let message = format!("More than {most} events are undelivered. {step}");
        return Some(Problem::waiting("Lagging", message));
    }
    // This comes last because it lasts for a day, and must not hide what is wrong now.
    let expired = backlog.counts.expired.as_ref()?;
    Some(Problem::waiting(
        "EventsExpired",
        format!("{}. {}", expired.message, ExpiredEvents::ADVICE),
    ))
}
