//! The rollout's state machine.
//!
//! ```text
//! WaitingForIndexes ─► (Queued) ─► Canary ─► Rolling ─► Committing ─► Complete
//!                              └─► Draining ─► Committing ─► Rolling ─► Complete
//! ```
//!
//! A pass either records a new phase or carries out the recorded one, never both. So whatever has been
//! done to a pod or to MongoDB was written in the status first, and the operator can die anywhere.

mod phases;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;

use super::requests::{Asked, consume_requests};
use super::{
    DeploymentPlan, Indexes, Load, Next, Plan, Problem, Report, Revision, Template, Upgrade,
    UpgradePermit, Workers, Write,
};
use crate::crd::{Phase, Requests, RolloutSpec, RolloutStatus, Strategy};

/// What a rollout knows from Kubernetes, of a subscription or a pool.
pub struct Situation<'a> {
    pub now: Timestamp,
    pub spec: RolloutSpec,
    pub replicas: u32,
    pub requests: Requests,
    pub target: &'a Revision,
    pub workers: &'a Workers,
    pub upgrade: &'a Upgrade,
}

/// What it knows from MongoDB.
pub struct Readings<'a> {
    pub indexes: &'a Indexes,
    /// The declared version, if it is yet to be stored.
    pub pending_version: Option<u64>,
    pub reports: &'a [Report],
    pub load: Load,
    pub in_flight: bool,
    /// Whether a canary gets deliveries.
    pub takes_traffic: bool,
    /// Whether a canary must be able to connect to the sink.
    pub needs_connection: bool,
    /// For a pool: a member that is tried by a canary of its own, and not by the pool's.
    pub member_on_trial: Option<String>,
}

impl Situation<'_> {
    /// Whether more than `seconds` have passed since `start`.
    pub fn passed(&self, start: Timestamp, seconds: u32) -> bool {
        super::passed(start, self.now, seconds)
    }
}

/// Takes one step.
pub fn advance(seen: &Situation, readings: &Readings, plan: &mut Plan) {
    keep_aborted(seen, plan);
    let recorded = plan.status.rollout.clone();
    let asked = Asked::of(seen, &plan.status);
    let pending = readings.pending_version.is_some();
    let state = recorded.clone().unwrap_or_else(|| fresh(seen));
    let mut rollout = Rollout { seen, readings, pending, asked, state };
    if rollout.may_commit_during_upgrade() {
        plan.writes.push(Write::Commit);
        (rollout.pending, plan.next) = (false, Next::Now);
    }

    let same_revision =
        recorded.as_ref().is_some_and(|recorded| recorded.revision == seen.target.id);
    let work = if same_revision { rollout.step() } else { rollout.restart() };
    let mut state = rollout.state;
    state.spec_hash = Some(seen.target.spec_hash.clone());
    state.indexes = match readings.indexes {
        Indexes::Building(builds) => builds.clone(),
        _ => Vec::new(),
    };
    match work {
        Some(Work { stable, canary, commit }) => {
            (plan.stable, plan.canary) = (stable, canary);
            if commit {
                plan.writes.push(Write::Commit);
                plan.next = Next::Now;
            }
        }
        None => plan.next = Next::Now,
    }
    if same_revision {
        consume_requests(seen, state.phase, &mut plan.status);
    }
    plan.status.rollout = Some(state);
}

/// An upgrade of the operator gives every spec a new revision, which is no reason to try a bad one again.
fn keep_aborted(seen: &Situation, plan: &mut Plan) {
    if let Some(state) = &mut plan.status.rollout
        && state.phase == Phase::Aborted
        && !state.upgrade
        && state.spec_hash.as_ref() == Some(&seen.target.spec_hash)
    {
        state.revision = seen.target.id.clone();
    }
}

/// Keeps the stable pods going and stops the rollout's clocks, while `problem` lasts.
pub fn hold(seen: &Situation, problem: &Problem, indexes: &Indexes, plan: &mut Plan) {
    let asked = Asked::of(seen, &plan.status);
    let Some(state) = &mut plan.status.rollout else { return };
    // The canary may be what has brought the database down, so an abort needs no database.
    if asked.abort && abort_on_request(seen, state) {
        plan.next = Next::Now;
        return consume_requests(seen, Phase::Aborted, &mut plan.status);
    }
    state.progressing_since = None;
    if let Some(canary) = state.canary.as_mut().filter(|_| state.phase == Phase::Canary) {
        canary.ready_since = None;
    }
    let on_stable =
        matches!(state.phase, Phase::Queued | Phase::Canary | Phase::Complete | Phase::Aborted);
    plan.stable = if on_stable && *indexes == Indexes::Usable {
        run_stable(seen, state)
    } else {
        shrink_only(seen)
    };
    if state.phase != Phase::Canary || problem.stalled {
        plan.canary = DeploymentPlan::Absent;
    }
}

/// What carrying out a phase takes.
struct Work {
    stable: DeploymentPlan,
    canary: DeploymentPlan,
    commit: bool,
}

impl Work {
    fn on(stable: DeploymentPlan) -> Option<Self> {
        Some(Self { stable, canary: DeploymentPlan::Absent, commit: false })
    }
}

/// Its methods return `None` when they have recorded a new phase.
struct Rollout<'a> {
    seen: &'a Situation<'a>,
    readings: &'a Readings<'a>,
    /// The declared version is yet to be stored.
    pending: bool,
    asked: Asked,
    state: RolloutStatus,
}

impl Rollout<'_> {
    fn step(&mut self) -> Option<Work> {
        if self.asked.abort && abort_on_request(self.seen, &mut self.state) {
            return None;
        }
        let usable = *self.readings.indexes == Indexes::Usable;
        let stable =
            if usable { run_stable(self.seen, &self.state) } else { shrink_only(self.seen) };
        match self.state.phase {
            Phase::Aborted if self.asked.retry || self.is_reverted() => self.restart(),
            Phase::Aborted
                if self.state.upgrade
                    && self.pending
                    && self.seen.spec.strategy == Strategy::Drain
                    && usable =>
            {
                self.drain_after_failed_upgrade()
            }
            Phase::Aborted => {
                self.state.progressing_since = None;
                Work::on(stable)
            }
            Phase::WaitingForIndexes | Phase::Queued | Phase::Complete
                if self.route() != self.state.phase =>
            {
                self.restart()
            }
            Phase::Queued => {
                self.explain(Phase::Queued);
                Work::on(stable)
            }
            Phase::WaitingForIndexes | Phase::Complete => Work::on(stable),
            Phase::Canary if !usable => self.restart(),
            _ if !usable => {
                self.state.progressing_since = None;
                Work::on(stable)
            }
            Phase::Canary => self.try_canary(stable),
            Phase::Draining => self.drain(),
            Phase::Rolling => self.roll(),
            Phase::Committing => self.commit(),
        }
    }

    fn changed(&self) -> bool {
        self.state.stable_revision.as_ref() != Some(&self.seen.target.id)
    }

    /// What was aborted is no longer asked for, although an upgrade may have come since.
    fn is_reverted(&self) -> bool {
        !(self.changed() || self.pending) || !self.state.upgrade && self.is_upgrade()
    }

    /// The pods differ from the declared ones only because the operator has changed.
    fn only_operator_changed(&self) -> bool {
        self.changed() && self.state.stable_spec_hash.as_ref() == Some(&self.seen.target.spec_hash)
    }

    /// The operator has changed, and the resource has not.
    fn is_upgrade(&self) -> bool {
        self.only_operator_changed() && !self.pending
    }

    /// The owner's new version does not wait for an upgrade. The old pods and the new ones were made from
    /// the same spec, so it suits them all.
    fn may_commit_during_upgrade(&self) -> bool {
        let Situation { workers, target, spec, .. } = self.seen;
        let deployments = workers.stable.iter().chain(&workers.canary).map(|it| &it.revision);
        let mut revisions = deployments.chain(workers.pods.iter().map(|pod| &pod.revision));
        self.pending
            && self.only_operator_changed()
            && spec.strategy != Strategy::Drain
            && *self.readings.indexes == Indexes::Usable
            && revisions
                .all(|it| *it == target.id || Some(it) == self.state.stable_revision.as_ref())
    }

    fn is_first_install(&self) -> bool {
        let workers = &self.seen.workers;
        self.state.stable_revision.is_none() && workers.stable.is_none() && workers.all_stopped()
    }

    fn wants_canary(&self) -> bool {
        let Situation { spec, replicas, .. } = self.seen;
        spec.strategy == Strategy::Canary
            && (*replicas > 0 || spec.canary.manual)
            && self.state.stable_revision.is_some()
    }

    /// The phase in which the work that is left begins.
    fn route(&self) -> Phase {
        let pods_differ = self.changed() || !self.seen.workers.all_on(&self.seen.target.id);
        if !pods_differ && !self.pending {
            Phase::Complete
        } else if *self.readings.indexes != Indexes::Usable {
            Phase::WaitingForIndexes
        } else if self.is_first_install() {
            if self.pending { Phase::Committing } else { Phase::Rolling }
        } else if self.is_upgrade()
            && self.seen.upgrade.permit != UpgradePermit::Granted
            && !self.asked.retry
        {
            Phase::Queued
        } else if self.seen.spec.strategy == Strategy::Drain {
            Phase::Draining
        } else if self.changed() && self.wants_canary() {
            Phase::Canary
        } else if pods_differ {
            Phase::Rolling
        } else {
            Phase::Committing
        }
    }

    fn restart(&mut self) -> Option<Work> {
        self.state.revision = self.seen.target.id.clone();
        self.state.canary = None;
        self.go_on()
    }

    fn go_on(&mut self) -> Option<Work> {
        let phase = self.route();
        let is_operator_rollback = self.state.upgrade && !self.changed() && !self.pending;
        self.state.upgrade = self.is_upgrade() || is_operator_rollback && phase != Phase::Complete;
        self.state.drained = self.is_first_install();
        self.enter(phase)
    }

    fn enter(&mut self, phase: Phase) -> Option<Work> {
        self.state.drained &= phase == Phase::Committing;
        enter(self.seen, &mut self.state, phase);
        self.explain(phase);
        None
    }

    fn explain(&mut self, phase: Phase) {
        let revision = &self.state.revision;
        let promotion = self.state.canary.as_ref().and_then(|canary| canary.promotion.as_ref());
        let promotion =
            promotion.map(|why| format!(". The canary was promoted: {why}")).unwrap_or_default();
        self.state.reason = phase.to_string();
        self.state.message = match (phase, &self.seen.upgrade.permit) {
            (Phase::WaitingForIndexes, _) => {
                "No new worker starts until the indexes are usable".into()
            }
            (Phase::Queued, UpgradePermit::Held(failed)) => {
                self.state.reason = "UpgradeHeld".into();
                format!(
                    "The operator's upgrade failed on {failed}, so these workers keep their image. \
                     Mend that resource, or go ahead here with `pulse rollout retry`"
                )
            }
            (Phase::Queued, _) => {
                "The workers wait for their turn to take the operator's upgrade".into()
            }
            (Phase::Canary, _) => format!("Starting a canary of revision {revision}"),
            (Phase::Draining, _) => {
                "Stopping the workers, and waiting until nothing is in flight".into()
            }
            (Phase::Rolling, _) => format!("Moving the workers to revision {revision}{promotion}"),
            (Phase::Committing, _) => {
                format!(
                    "Storing configVersion {}",
                    self.readings.pending_version.unwrap_or_default()
                )
            }
            (Phase::Complete | Phase::Aborted, _) => {
                format!("Revision {revision} is rolled out{promotion}")
            }
        };
    }

    fn abort(&mut self, reason: &str, cause: &str) -> Option<Work> {
        abort(self.seen, &mut self.state, reason, cause);
        None
    }
}

fn fresh(seen: &Situation) -> RolloutStatus {
    RolloutStatus {
        phase: Phase::WaitingForIndexes,
        since: Time(seen.now),
        progressing_since: None,
        revision: seen.target.id.clone(),
        stable_revision: None,
        reason: String::new(),
        message: String::new(),
        upgrade: false,
        drained: false,
        indexes: Vec::new(),
        canary: None,
        spec_hash: None,
        stable_spec_hash: None,
        stable_template: None,
    }
}

fn enter(seen: &Situation, state: &mut RolloutStatus, phase: Phase) {
    state.phase = phase;
    state.since = Time(seen.now);
    state.progressing_since =
        matches!(phase, Phase::Canary | Phase::Draining | Phase::Rolling).then_some(Time(seen.now));
}

fn abort(seen: &Situation, state: &mut RolloutStatus, reason: &str, cause: &str) {
    enter(seen, state, Phase::Aborted);
    state.reason = reason.into();
    state.message = format!(
        "Revision {} was aborted. {cause}. Fix or revert the spec, or run `pulse rollout retry`",
        state.revision
    );
}

fn abort_on_request(seen: &Situation, state: &mut RolloutStatus) -> bool {
    let possible = state.can_abort();
    if possible {
        abort(seen, state, "AbortRequested", "A person asked for it");
    }
    possible
}

fn run_stable(seen: &Situation, state: &RolloutStatus) -> DeploymentPlan {
    match state.stable_template {
        Some(_) => DeploymentPlan::Run { template: Template::Stable, replicas: seen.replicas },
        None => shrink_only(seen),
    }
}

/// Starts no pod, but lets a person scale down.
fn shrink_only(seen: &Situation) -> DeploymentPlan {
    let declared = seen.replicas;
    let too_many = seen.workers.stable.as_ref().is_some_and(|stable| stable.wanted > declared);
    if too_many { DeploymentPlan::Shrink(declared) } else { DeploymentPlan::Untouched }
}
