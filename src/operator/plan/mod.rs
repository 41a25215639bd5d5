//! The planner: an [`Observation`] in, a [`Plan`] out, with no I/O and no clock.
//!
//! A pass first makes sure of the subscription document and its ownership, then takes one step of the
//! rollout, and last describes the result as conditions. All that it remembers is in the status.

mod backlog;
mod canary;
mod conditions;
mod membership;
mod new_sink;
mod notices;
mod observation;
mod pool;
mod requests;
mod rollout;
#[cfg(test)]
mod tests;

pub use membership::{current_pool, membership_in};
pub use notices::{Notice, notices};
pub use observation::*;
pub use pool::{Gathering, MemberReading, PoolMember, PoolObservation, plan_pool};

use requests::{forget_withdrawn, takes_over, update_handled};
use rollout::{Readings, Situation};

use crate::crd::{self, Phase, PositionStatus, PulseResource, Status, StoredSettings};

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Carried out in order, and before the Deployments are touched.
    pub writes: Vec<Write>,
    pub stable: DeploymentPlan,
    pub canary: DeploymentPlan,
    pub status: Status,
    pub next: Next,
}

/// A change to MongoDB.
#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    /// Create the document from the spec, and claim it.
    Create,
    /// Make a deleted document again as it last was, and claim it.
    Restore {
        version: u64,
        settings: StoredSettings,
        position: PositionStatus,
    },
    /// Replace the owner that was observed.
    Claim,
    /// Start building the missing indexes, unless that is under way.
    BuildIndexes,
    Control(Control),
    /// Store the declared version and settings.
    Commit,
}

/// What becomes of a Deployment.
#[derive(Clone, Debug, PartialEq)]
pub enum DeploymentPlan<T = Template> {
    Untouched,
    Absent,
    /// Lower the replicas and leave the rest.
    Shrink(u32),
    Run {
        template: T,
        replicas: u32,
    },
}

impl<T> DeploymentPlan<T> {
    pub fn map<U>(self, build: impl FnOnce(T) -> U) -> DeploymentPlan<U> {
        match self {
            Self::Untouched => DeploymentPlan::Untouched,
            Self::Absent => DeploymentPlan::Absent,
            Self::Shrink(replicas) => DeploymentPlan::Shrink(replicas),
            Self::Run { template, replicas } => {
                DeploymentPlan::Run { template: build(template), replicas }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Template {
    /// The one in `status.rollout.stableTemplate`.
    Stable,
    /// The one that the spec asks for.
    Target,
}

impl Template {
    /// Its revision, and its JSON.
    pub fn of<'a>(self, target: &'a Revision, status: &'a Status) -> (&'a str, &'a str) {
        let stable = status.rollout.as_ref().filter(|_| self == Self::Stable);
        let stable =
            stable.and_then(|it| it.stable_revision.as_ref().zip(it.stable_template.as_ref()));
        let (revision, json) = stable.unwrap_or((&target.id, &target.template));
        (revision, json)
    }
}

/// When to look again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Now,
    /// Something in MongoDB is being waited for, and no watch will tell.
    Soon,
    Later,
}

impl Plan {
    fn keeping(status: Option<&Status>) -> Self {
        let (stable, canary) = (DeploymentPlan::Untouched, DeploymentPlan::Untouched);
        let status = status.cloned().unwrap_or_default();
        Self { writes: Vec::new(), stable, canary, status, next: Next::Later }
    }
}

fn situation<'a>(seen: &'a Observation, upgrade: &'a Upgrade) -> Situation<'a> {
    let mut spec = seen.resource.spec.rollout.clone();
    if seen.pool.is_some() {
        spec.progress_deadline_seconds += pool::LONGEST_SECONDS_FOR_CANARIES as u32;
    }
    let Observation { now, target, workers, .. } = seen;
    let (replicas, requests) = (seen.replicas(), seen.resource.requests());
    Situation { now: *now, spec, replicas, requests, target, workers, upgrade }
}

pub fn plan(seen: &Observation, upgrade: &Upgrade) -> Plan {
    let (mut plan, situation) = (Plan::keeping(seen.resource.status()), situation(seen, upgrade));
    let asked = situation.requests.clone();
    forget_withdrawn(&asked, &mut plan.status);

    let problem = match &seen.database {
        Err(problem) => {
            rollout::hold(&situation, problem, &Indexes::Usable, &mut plan);
            Some(problem.clone())
        }
        Ok(database) => match &database.document {
            None => return acquire(creation(&plan.status), plan),
            Some(document) => match &document.ownership {
                Ownership::Ours => {
                    update_handled(&mut plan.status, |handled| handled.take_over = asked.take_over);
                    manage(seen, &situation, (database, document), &mut plan)
                }
                Ownership::Free => return acquire(Write::Claim, plan),
                Ownership::Theirs(owner) if takes_over(&asked, &plan.status, owner) => {
                    return acquire(Write::Claim, plan);
                }
                Ownership::Theirs(owner) => Some(stand_down(owner, &mut plan)),
            },
        },
    };
    membership::place(seen, &mut plan);
    conditions::describe(seen, &situation, problem, &mut plan.status);
    plan
}

/// The next pass follows at once, and reports.
fn acquire(write: Write, plan: Plan) -> Plan {
    Plan { writes: vec![write], next: Next::Now, ..plan }
}

/// The declared settings may never have been committed, so a deleted document comes back as it was stored.
fn creation(status: &Status) -> Write {
    match (status.config_version, status.settings.clone(), status.position.clone()) {
        (Some(version), Some(settings), Some(position)) => {
            Write::Restore { version, settings, position }
        }
        _ => Write::Create,
    }
}

fn stand_down(owner: &str, plan: &mut Plan) -> Problem {
    (plan.stable, plan.canary) = (DeploymentPlan::Absent, DeploymentPlan::Absent);
    let Status { conditions, handled, .. } = std::mem::take(&mut plan.status);
    plan.status = Status { conditions, handled, ..Status::default() };
    let step = format!(
        "Delete one of the two, or take over with the annotation {}={owner}",
        crd::TAKE_OVER
    );
    Problem::stalled(
        "Conflict",
        format!("This consumer group and topic belong to the resource {owner}. {step}"),
    )
}

fn manage(
    seen: &Observation,
    situation: &Situation,
    (database, document): (&Database, &Document),
    plan: &mut Plan,
) -> Option<Problem> {
    let status = &mut plan.status;
    status.database = Some(database.name.clone());
    status.config_version = Some(document.version);
    status.settings = Some(document.settings.clone());
    status.position = Some(
        database.backlog.as_ref().map_or(&document.position, |backlog| &backlog.position).clone(),
    );

    new_sink::note_successes(seen, &database.reports, status);
    let sink_is_untried = new_sink::is_untried(seen, status);
    let readings = Readings {
        indexes: &database.indexes,
        pending_version: (document.versions == Versions::Pending)
            .then_some(seen.resource.spec.config_version),
        reports: &database.reports,
        load: database.load,
        in_flight: database.in_flight,
        takes_traffic: canary::takes_traffic(seen, document),
        needs_connection: sink_is_untried,
        member_on_trial: None,
    };

    let problem =
        conditions::version_problem(seen, document).or_else(|| seen.workers.obstacle.clone());
    match &problem {
        Some(problem) => rollout::hold(situation, problem, &database.indexes, plan),
        None => rollout::advance(situation, &readings, plan),
    }

    // A member's own canary comes before its pool's.
    let statuses = [Some(&plan.status), seen.pool.and_then(|pool| pool.status())];
    let on_trial = statuses.into_iter().flatten().find_map(canary::revision_on_trial);
    let control = Control {
        paused: seen.resource.spec.paused,
        canary_revision: on_trial.filter(|_| readings.takes_traffic),
        sink_is_untried,
    };
    if control != document.control {
        plan.writes.insert(0, Write::Control(control));
    }
    if database.indexes != Indexes::Usable {
        // First, since the other writes may need the index that is missing.
        plan.writes.insert(0, Write::BuildIndexes);
    }
    let phase = |status: &Status| status.rollout.as_ref().map(|rollout| rollout.phase);
    let is_waiting =
        matches!(phase(&plan.status), Some(Phase::Canary | Phase::Draining | Phase::Committing))
            || seen.pool.and_then(|pool| phase(pool.status()?)) == Some(Phase::Canary);
    let polled = is_waiting && problem.is_none();
    if plan.next == Next::Later && (polled || matches!(database.indexes, Indexes::Building(_))) {
        plan.next = Next::Soon;
    }
    problem
}
