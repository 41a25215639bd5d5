//! The planner: an [`Observation`] in, a [`Plan`] out, with no I/O and no clock.
//!
//! A pass first makes sure of the subscription document and its ownership, then takes one step of the
//! rollout, and last describes the result as conditions. All that it remembers is in the status.

mod backlog;
mod canary;
mod conditions;
mod notices;
mod observation;
mod requests;
mod rollout;
#[cfg(test)]
mod tests;

pub use notices::{Notice, notices};
pub use observation::*;
pub use rollout::FAILED;

use requests::{forget_withdrawn, takes_over, update_handled};

use crate::crd::{self, Phase, PositionStatus, Status, StoredSettings};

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
pub enum DeploymentPlan {
    Untouched,
    Absent,
    /// Lower the replicas and leave the rest.
    Shrink(u32),
    Run {
        template: Template,
        replicas: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Template {
    /// The one in `status.rollout.stableTemplate`.
    Stable,
    /// The one that the spec asks for.
    Target,
}

/// When to look again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    Now,
    /// Something in MongoDB is being waited for, and no watch will tell.
    Soon,
    Later,
}

pub fn plan(seen: &Observation) -> Plan {
    let mut plan = Plan {
        writes: Vec::new(),
        stable: DeploymentPlan::Untouched,
        canary: DeploymentPlan::Untouched,
        status: seen.resource.status.clone().unwrap_or_default(),
        next: Next::Later,
    };
    let asked = seen.resource.requests();
    forget_withdrawn(&asked, &mut plan.status);

    let problem = match &seen.database {
        Err(problem) => {
            rollout::hold(seen, problem, &mut plan);
            Some(problem.clone())
        }
        Ok(database) => match &database.document {
            None => return acquire(creation(&plan.status), plan),
            Some(document) => match &document.ownership {
                Ownership::Ours => {
                    update_handled(&mut plan.status, |handled| handled.take_over = asked.take_over);
                    manage(seen, database, document, &mut plan)
                }
                Ownership::Free => return acquire(Write::Claim, plan),
                Ownership::Theirs(owner) if takes_over(&asked, &plan.status, owner) => {
                    return acquire(Write::Claim, plan);
                }
                Ownership::Theirs(owner) => Some(stand_down(owner, &mut plan)),
            },
        },
    };
    conditions::describe(seen, problem, &mut plan.status);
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
    database: &Database,
    document: &Document,
    plan: &mut Plan,
) -> Option<Problem> {
    let status = &mut plan.status;
    status.database = Some(database.name.clone());
    status.config_version = Some(document.version);
    status.settings = Some(document.settings.clone());
    status.position = Some(
        database.backlog.as_ref().map_or(&document.position, |backlog| &backlog.position).clone(),
    );

    let problem =
        conditions::version_problem(seen, document).or_else(|| seen.workers.obstacle.clone());
    match &problem {
        Some(problem) => rollout::hold(seen, problem, plan),
        None => rollout::advance(seen, database, document, plan),
    }

    let control = Control {
        paused: seen.resource.spec.paused,
        canary_revision: canary::revision_on_trial(seen, document, plan.status.rollout.as_ref()),
    };
    if control != document.control {
        plan.writes.insert(0, Write::Control(control));
    }
    if database.indexes != Indexes::Usable {
        // First, since the other writes may need the index that is missing.
        plan.writes.insert(0, Write::BuildIndexes);
    }
    let phase = plan.status.rollout.as_ref().map(|rollout| rollout.phase);
    let polled = matches!(phase, Some(Phase::Canary | Phase::Draining | Phase::Committing))
        && problem.is_none();
    if plan.next == Next::Later && (polled || matches!(database.indexes, Indexes::Building(_))) {
        plan.next = Next::Soon;
    }
    problem
}
