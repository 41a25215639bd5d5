//! Judges a canary against the stable pods.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::rollout::{Readings, Situation};
use super::{Document, Load, Observation, Report};
use crate::consumer::canary_may_take_deliveries;
use crate::crd::{CanarySpec, CanaryStatus, Phase, Status, Tally};

/// A canary has this long at least to get a connection, however short its other times are.
const SECONDS_TO_CONNECT: u32 = 15;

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
pub fn revision_on_trial(status: &Status) -> Option<String> {
    let rollout = status.rollout.as_ref().filter(|rollout| rollout.phase == Phase::Canary)?;
    rollout.canary.as_ref()?.ready_since.as_ref().map(|_| rollout.revision.clone())
}

/// An image of the user's may be the handler itself. An at-most-once event that a bad canary failed
/// could not be tried again.
pub fn takes_traffic(seen: &Observation, document: &Document) -> bool {
    let spec = &seen.resource.spec;
    let image = seen.pool.map_or(&spec.workers.image, |pool| &pool.spec.image);
    (spec.sink.is_some() || image.is_some())
        && canary_may_take_deliveries(&document.settings.at_version(document.version))
}

/// Reports outlive their pods, and those of an earlier try at this revision must not count.
fn canary_reports<'a>(
    seen: &'a Situation,
    readings: &'a Readings,
) -> impl Iterator<Item = &'a Report> {
    let is_current = |report: &Report| {
        seen.workers.running(&seen.target.id, true).any(|pod| pod.name == report.pod)
    };
    readings.reports.iter().filter(move |report| report.canary && is_current(report))
}

fn stable_reports<'a>(readings: &'a Readings) -> impl Iterator<Item = &'a Report> {
    readings.reports.iter().filter(|report| !report.canary)
}

fn sum<'a>(reports: impl Iterator<Item = &'a Report>) -> Tally {
    reports.fold(Tally::default(), |sum, report| Tally {
        successes: sum.successes + report.tally.successes,
        failures: sum.failures + report.tally.failures,
    })
}

/// Counts fall when a pod restarts or its report expires, and counting then starts again.
pub fn baseline(earlier: Option<Tally>, now: Tally) -> Tally {
    earlier.filter(|it| it.successes <= now.successes && it.failures <= now.failures).unwrap_or(now)
}

pub fn since(baseline: Tally, now: Tally) -> Tally {
    Tally {
        successes: now.successes - baseline.successes,
        failures: now.failures - baseline.failures,
    }
}

pub fn measure(
    seen: &Situation,
    readings: &Readings,
    before: Option<CanaryStatus>,
) -> CanaryStatus {
    let stable = sum(stable_reports(readings));
    let baseline = baseline(before.as_ref().map(|it| it.baseline), stable);
    let ready_since = before.and_then(|it| it.ready_since);
    let ready = seen.workers.running(&seen.target.id, true).any(|pod| pod.ready);
    CanaryStatus {
        ready_since: ready.then(|| ready_since.unwrap_or(Time(seen.now))),
        promotion: None,
        tally: sum(canary_reports(seen, readings)),
        stable: since(baseline, stable),
        baseline,
    }
}

/// A canary, with all that it is judged by.
pub struct Trial<'a> {
    pub seen: &'a Situation<'a>,
    pub readings: &'a Readings<'a>,
    pub figures: &'a CanaryStatus,
    /// It only tries the operator's new image, which has passed elsewhere.
    pub image_is_proven: bool,
}

impl Trial<'_> {
    fn reports(&self) -> impl Iterator<Item = &Report> {
        canary_reports(self.seen, self.readings)
    }

    fn is_ready_for(&self, seconds: u32) -> bool {
        self.figures.ready_since.as_ref().is_some_and(|since| self.seen.passed(since.0, seconds))
    }

    pub fn judge(&self, promoted: bool) -> Verdict {
        let (Situation { workers, target, .. }, limits) = (self.seen, &self.seen.spec.canary);
        if let Some(refusal) = workers.refusal.as_ref().filter(|refusal| refusal.stalled) {
            return Verdict::Abort(refusal.reason, refusal.message.clone());
        }
        let trouble = workers.trouble(&target.id, true);
        if let Some(trouble) = trouble.as_ref().filter(|trouble| trouble.fatal) {
            return Verdict::Abort("CanaryFailing", trouble.message.clone());
        }
        if self.figures.ready_since.is_none() {
            let detail = trouble.map_or("If this lasts, read its log".into(), |it| it.message);
            return Verdict::Blocked(
                "CanaryStarting",
                format!("The canary is not ready. {detail}"),
            );
        }
        if promoted {
            return Verdict::Promote("a person asked for it".into());
        }

        let passed = match self.readings.takes_traffic {
            true => self.analyse(),
            false => {
                Verdict::Promote("it became ready, and no deliveries could be given to it".into())
            }
        };
        let Verdict::Promote(passed) = passed else { return passed };
        if let Some(objection) = self.missing_report().or_else(|| self.missing_connection()) {
            return objection;
        }
        if let Some(member) = &self.readings.member_on_trial {
            return Verdict::Analysing(format!(
                "The canary waits for that of the member {member}, which has the same pods"
            ));
        }
        let busy = overload(self.readings.load, limits);
        if limits.manual {
            let busy = busy.map(|busy| format!(" {busy}.")).unwrap_or_default();
            return Verdict::AwaitPerson(format!(
                "The canary has passed.{busy} Go on with `pulse rollout promote`"
            ));
        }
        match busy {
            Some(busy) => Verdict::Blocked(
                "DatabaseBusy",
                format!(
                    "The canary has passed, but promotion waits. {busy}; lower its load, or raise that limit"
                ),
            ),
            None => Verdict::Promote(passed),
        }
    }

    /// A canary that reports nothing would otherwise pass as idle.
    fn missing_report(&self) -> Option<Verdict> {
        let is_missing = |stable: &&Report| self.reports().all(|it| it.member != stable.member);
        let message = format!(
            "The canary has not reported{}: read its log",
            of(stable_reports(self.readings).find(is_missing)?)
        );
        Some(Verdict::Blocked("CanaryStarting", message))
    }

    /// It waits as long as for an idle canary, since the sink may have been deployed at the same time.
    fn missing_connection(&self) -> Option<Verdict> {
        let report = self.reports().find(|it| it.unreachable.is_some());
        let report = report.filter(|_| self.readings.needs_connection)?;
        let cause = report.unreachable.as_ref()?;
        let message = format!("The canary cannot connect to the sink{}: {cause}", of(report));
        Some(match self.is_ready_for(self.seen.spec.canary.idle_seconds.max(SECONDS_TO_CONNECT)) {
            true => Verdict::Abort("SinkUnreachable", message),
            false => Verdict::Analysing(message),
        })
    }

    fn analyse(&self) -> Verdict {
        let (limits, CanaryStatus { tally, stable, .. }) =
            (&self.seen.spec.canary, self.figures.clone());
        let (tried, needed) = (attempts(tally), u64::from(limits.min_deliveries));
        let has_traffic = tried > 0 || stable_reports(self.readings).any(|it| it.delivered_lately);
        if self.image_is_proven && !has_traffic {
            return Verdict::Promote("it became ready, and its image has passed elsewhere".into());
        }
        let lasted = self.is_ready_for(limits.duration_seconds);
        let idle = lasted && (self.image_is_proven || self.is_ready_for(limits.idle_seconds));

        let errors = |tally: Tally, stable: Tally, report: Option<&Report>, whose: String| {
            let tried = attempts(tally);
            let stable_rate = stable.failures as f64 / attempts(stable).max(1) as f64;
            // With little traffic it has failed once successes up to `minDeliveries` could no longer save it.
            let sample = if idle { tried.max(1) } else { tried.max(needed) };
            let too_many =
                tally.failures as f64 / sample as f64 > stable_rate + limits.max_error_rate;
            (too_many && (lasted || tried >= needed)).then(|| {
                let error = report.and_then(|report| report.last_error.as_ref());
                format!(
                    "The canary failed {} of {tried} deliveries{whose}, and the stable pods {} of {}{}",
                    tally.failures,
                    stable.failures,
                    attempts(stable),
                    error.map(|error| format!("; its last error: {error}")).unwrap_or_default(),
                )
            })
        };
        // In a pool, the successes of the others must not hide that one member fails.
        let of_a_member = self.reports().filter(|it| it.member.is_some()).find_map(|report| {
            let stable = stable_reports(self.readings).filter(|it| it.member == report.member);
            errors(report.tally, sum(stable), Some(report), of(report))
        });
        let with_error = self.reports().find(|it| it.last_error.is_some());
        if let Some(cause) =
            of_a_member.or_else(|| errors(tally, stable, with_error, String::new()))
        {
            return Verdict::Abort("CanaryErrors", cause);
        }
        if (idle || lasted && tried >= needed) && tally.successes == 0 && tried > 0 {
            let message =
                "Every call of the canary has failed, as have the stable pods'. Mend the sink";
            Verdict::Blocked("CanaryUnproven", message.into())
        } else if lasted && tried >= needed || idle && self.image_is_proven {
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
}

/// Names the member of a pool that a report is about.
fn of(report: &Report) -> String {
    report.member.as_ref().map(|member| format!(" for {member}")).unwrap_or_default()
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
