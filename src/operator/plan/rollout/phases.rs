//! The four phases in which a rollout changes something.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Rollout, Situation, Work};
use crate::crd::{Phase, RolloutStatus, Strategy};
use crate::operator::plan::canary::{self, Verdict};
use crate::operator::plan::{DeploymentPlan, Template};

impl Rollout<'_> {
    /// Starts the deadline's clock if it was stopped, and tells whether it has run out.
    fn overdue(&mut self) -> bool {
        let start = self.state.progressing_since.get_or_insert(Time(self.seen.now)).0;
        self.seen.passed(start, self.seen.spec.progress_deadline_seconds)
    }

    pub(super) fn try_canary(&mut self, stable: DeploymentPlan) -> Option<Work> {
        // Not the replicas: an autoscaler that goes to zero must not promote it.
        if self.seen.spec.strategy != Strategy::Canary {
            return self.restart();
        }
        let figures = canary::measure(self.seen, self.readings, self.state.canary.take());
        let trial = canary::Trial {
            seen: self.seen,
            readings: self.readings,
            figures: &figures,
            image_is_proven: self.state.upgrade && self.seen.upgrade.is_proven,
        };
        let verdict = trial.judge(self.asked.promote);
        let figures = self.state.canary.insert(figures);
        let (reason, message) = match verdict {
            Verdict::Promote(why) => {
                figures.promotion = Some(why);
                return self.enter(Phase::Rolling);
            }
            Verdict::Abort(reason, cause) => return self.abort(reason, &cause),
            Verdict::Blocked(_, cause) if self.overdue() => {
                return self.abort(
                    "ProgressDeadlineExceeded",
                    &format!("The progress deadline passed. {cause}"),
                );
            }
            Verdict::Blocked(reason, message) => (reason, message),
            Verdict::Analysing(message) => {
                self.state.progressing_since = None;
                ("Analysing", message)
            }
            Verdict::AwaitPerson(message) => {
                self.state.progressing_since = None;
                ("AwaitingPromotion", message)
            }
        };
        (self.state.reason, self.state.message) = (reason.into(), message);
        Some(Work {
            stable,
            canary: DeploymentPlan::Run { template: Template::Target, replicas: 1 },
            commit: false,
        })
    }

    pub(super) fn drain(&mut self) -> Option<Work> {
        if self.seen.spec.strategy != Strategy::Drain {
            return self.restart();
        }
        if self.is_drained() {
            self.state.drained = true;
            return self.enter(if self.pending { Phase::Committing } else { Phase::Rolling });
        }
        self.stop_workers()
    }

    /// Stores the owner's new version and stays aborted, so that the old image runs again afterwards.
    pub(super) fn drain_after_failed_upgrade(&mut self) -> Option<Work> {
        if self.is_drained() {
            let (stable, canary) = (DeploymentPlan::Untouched, DeploymentPlan::Absent);
            return Some(Work { stable, canary, commit: true });
        }
        let work = self.stop_workers();
        // If the drain has failed, it is the owner's change that is aborted now.
        self.state.upgrade = work.is_some();
        work
    }

    fn is_drained(&self) -> bool {
        self.seen.workers.all_stopped() && !self.readings.in_flight
    }

    fn stop_workers(&mut self) -> Option<Work> {
        if self.overdue() {
            let cause = "The progress deadline passed with deliveries still in flight; is a Node consumer running?";
            return self.abort("ProgressDeadlineExceeded", cause);
        }
        Work::on(DeploymentPlan::Shrink(0))
    }

    pub(super) fn roll(&mut self) -> Option<Work> {
        let Situation { workers, target, .. } = self.seen;
        let declared = self.seen.replicas;
        let stable = workers.stable.clone().unwrap_or_default();
        let full =
            [stable.wanted, stable.updated, stable.ready].iter().all(|count| *count == declared);
        if full && stable.observed && workers.all_on(&target.id) && workers.refusal.is_none() {
            self.state.stable_revision = Some(target.id.clone());
            self.state.stable_spec_hash = Some(target.spec_hash.clone());
            self.state.stable_template = Some(target.template.clone());
            return self.go_on();
        }

        self.explain(Phase::Rolling);
        let trouble = workers.trouble(&target.id, false);
        let failed = self.overdue() || trouble.as_ref().is_some_and(|trouble| trouble.fatal);
        let waiting = match (trouble, workers.pods.iter().find(|pod| pod.revision != target.id)) {
            (Some(trouble), _) => Some(trouble.message),
            (None, Some(old)) if failed && full => {
                Some(format!("Pod {} of an older revision has not stopped", old.name))
            }
            (None, _) => {
                failed.then(|| "They did not become ready within the progress deadline".into())
            }
        };
        if let Some(cause) = waiting {
            let new_pods_run = workers.running(&target.id, false).filter(|pod| pod.ready).count()
                >= declared as usize;
            // No owner is watching, and a pool could take up no change of its members meanwhile.
            if failed && !new_pods_run && self.state.upgrade && self.changed() {
                let cause = format!("Its workers do not run. {cause}");
                return self.abort("WorkersFailing", &cause);
            }
            self.state.message =
                format!("The workers of revision {} do not run. {cause}", target.id);
        }
        if failed {
            self.state.reason = RolloutStatus::FAILED.into();
            self.state.message += ". Mend the cause or revert the spec";
            if self.pending {
                self.state.message += "; nothing was committed";
            }
        }
        // A first install tries one pod before the rest.
        let unproven =
            self.state.stable_revision.is_none() && stable.ready == 0 && stable.wanted <= 1;
        Work::on(DeploymentPlan::Run {
            template: Template::Target,
            replicas: if unproven { declared.min(1) } else { declared },
        })
    }

    pub(super) fn commit(&mut self) -> Option<Work> {
        let drained = self.state.drained;
        if !self.pending && drained {
            return self.enter(Phase::Rolling);
        }
        let safe = if drained {
            self.seen.workers.all_stopped()
        } else {
            self.route() == Phase::Committing
        };
        if !self.pending || !safe {
            return self.go_on();
        }
        Some(Work {
            stable: DeploymentPlan::Untouched,
            canary: DeploymentPlan::Untouched,
            commit: true,
        })
    }
}
