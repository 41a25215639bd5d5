//! Judges a canary against the stable pods.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Database, Document, Load, Observation, Report};
use crate::consumer::canary_may_take_deliveries;
use crate::crd::{CanarySpec, CanaryStatus, Phase, RolloutStatus, Tally};

pub enum Verdict {
    Promote(String),
    Abort(&'static str, String),
    /// Waiting on something that the progress deadline bounds.
    Blocked(&'static str, String),
    Analysing(String),
    AwaitPerson(String),
}

/// The revision that may take deliveries as a canary. It gets none until its whole pod is ready, so
/// that a sidecar that is slow to start does not count against it.
pub fn revision_on_trial(
    seen: &Observation,
    document: &Document,
    rollout: Option<&RolloutStatus>,
) -> Option<String> {
    let rollout = rollout
        .filter(|rollout| rollout.phase == Phase::Canary && takes_traffic(seen, document))?;
    rollout.canary.as_ref()?.ready_since.as_ref().map(|_| rollout.revision.clone())
}

/// An image of the user's may be the handler itself. An at-most-once event that a bad canary failed
/// could not be tried again.
fn takes_traffic(seen: &Observation, document: &Document) -> bool {
    let spec = &seen.resource.spec;
    (spec.sink.is_some() || spec.workers.image.is_some())
        && canary_may_take_deliveries(&document.settings.at_version(document.version))
}

/// Reports outlive their pods, and those of an earlier try at this revision must not count.
fn canary_reports<'a>(
    seen: &'a Observation,
    database: &'a Database,
) -> impl Iterator<Item = &'a Report> {
    let is_current = |report: &Report| {
        seen.workers.running(&seen.target.id, true).any(|pod| pod.name == report.pod)
    };
    database.reports.iter().filter(move |report| report.canary && is_current(report))
}

fn stable_reports(database: &Database) -> impl Iterator<Item = &Report> {
    database.reports.iter().filter(|report| !report.canary)
}

fn sum<'a>(reports: impl Iterator<Item = &'a Report>) -> Tally {
    reports.fold(Tally::default(), |sum, report| Tally {
        successes: sum.successes + report.tally.successes,
        failures: sum.failures + report.tally.failures,
    })
}

pub fn measure(
    seen: &Observation,
    database: &Database,
    before: Option<CanaryStatus>,
) -> CanaryStatus {
    let stable = sum(stable_reports(database));
    let (ready_since, baseline) =
        before.map_or((None, stable), |before| (before.ready_since, before.baseline));
    // The sums fall when a stable pod's report expires, and counting then starts again.
    let fell = stable.successes < baseline.successes || stable.failures < baseline.failures;
    let baseline = if fell { stable } else { baseline };
    let ready = seen.workers.running(&seen.target.id, true).any(|pod| pod.ready);
    CanaryStatus {
        ready_since: ready.then(|| ready_since.unwrap_or(Time(seen.now))),
        promotion: None,
        tally: sum(canary_reports(seen, database)),
        stable: Tally {
            successes: stable.successes - baseline.successes,
            failures: stable.failures - baseline.failures,
        },
        baseline,
    }
}

pub fn judge(
    seen: &Observation,
    database: &Database,
    document: &Document,
    figures: &CanaryStatus,
    promoted: bool,
) -> Verdict {
    let limits = &seen.resource.spec.rollout.canary;
    if let Some(refusal) = seen.workers.refusal.as_ref().filter(|refusal| refusal.stalled) {
        return Verdict::Abort(refusal.reason, refusal.message.clone());
    }
    let trouble = seen.workers.trouble(&seen.target.id, true);
    if let Some(trouble) = trouble.as_ref().filter(|trouble| trouble.fatal) {
        return Verdict::Abort("CanaryFailing", trouble.message.clone());
    }
    let Some(Time(ready_since)) = figures.ready_since else {
        let detail = trouble.map_or("If this lasts, read its log".into(), |it| it.message);
        return Verdict::Blocked("CanaryStarting", format!("The canary is not ready. {detail}"));
    };
    if promoted {
        return Verdict::Promote("a person asked for it".into());
    }

    let passed = if takes_traffic(seen, document) {
        match analyse(seen, database, figures, |seconds| seen.passed(ready_since, seconds)) {
            Verdict::Promote(why) => why,
            other => return other,
        }
    } else {
        "it became ready, which is all that is asked without a sink or under at-most-once".into()
    };
    if limits.manual {
        let busy =
            overload(database.load, limits).map(|busy| format!(" {busy}.")).unwrap_or_default();
        return Verdict::AwaitPerson(format!(
            "The canary has passed.{busy} Go on with `pulse rollout promote`"
        ));
    }
    match overload(database.load, limits) {
        Some(busy) => Verdict::Blocked(
            "DatabaseBusy",
            format!(
                "The canary has passed, but promotion waits. {busy}; lower its load, or raise that limit"
            ),
        ),
        None => Verdict::Promote(passed),
    }
}

fn analyse(
    seen: &Observation,
    database: &Database,
    figures: &CanaryStatus,
    ready_for: impl Fn(u32) -> bool,
) -> Verdict {
    let limits = &seen.resource.spec.rollout.canary;
    let CanaryStatus { tally, stable, .. } = *figures;
    let tried = attempts(tally);
    let needed = u64::from(limits.min_deliveries);
    let lasted = ready_for(limits.duration_seconds);
    let idle = lasted && ready_for(limits.idle_seconds);

    let stable_rate = stable.failures as f64 / attempts(stable).max(1) as f64;
    // With little traffic it has failed once successes up to `minDeliveries` could no longer save it.
    let sample = if idle { tried.max(1) } else { tried.max(needed) };
    let too_many = tally.failures as f64 / sample as f64 > stable_rate + limits.max_error_rate;
    if too_many && (lasted || tried >= needed) {
        let error = canary_reports(seen, database).find_map(|report| report.last_error.as_ref());
        return Verdict::Abort(
            "CanaryErrors",
            format!(
                "The canary failed {} of {tried} deliveries, and the stable pods {} of {}{}",
                tally.failures,
                stable.failures,
                attempts(stable),
                error.map(|error| format!("; its last error: {error}")).unwrap_or_default(),
            ),
        );
    }
    if (idle || lasted && tried >= needed) && tally.successes == 0 && tried > 0 {
        let message =
            "Every call of the canary has failed, as have the stable pods'. Mend the sink";
        Verdict::Blocked("CanaryUnproven", message.into())
    } else if lasted && tried >= needed {
        Verdict::Promote(format!("it delivered {} of {tried}", tally.successes))
    } else if idle {
        Verdict::Promote(format!(
            "it was idle, with {tried} of {needed} deliveries in {} s",
            limits.idle_seconds
        ))
    } else {
        Verdict::Analysing(format!(
            "The canary must run for {} s and try {needed} deliveries",
            limits.duration_seconds
        ))
    }
}

fn attempts(tally: Tally) -> u64 {
    tally.successes + tally.failures
}

/// Names the limit and not the reading, which would change the status on every pass.
fn overload(load: Load, limits: &CanarySpec) -> Option<String> {
    let over = |reading: Option<u64>, limit: u32| {
        reading.is_some_and(|reading| reading > u64::from(limit))
    };
    if over(load.queued_operations, limits.max_queued_operations) {
        Some(format!("MongoDB has more than {} operations queued", limits.max_queued_operations))
    } else if over(load.replication_lag_seconds, limits.max_replication_lag_seconds) {
        Some(format!(
            "A MongoDB secondary is more than {} s behind",
            limits.max_replication_lag_seconds
        ))
    } else {
        None
    }
}
