//! Turns the plan for a subscription's stable workers into what it asks of pools.
//!
//! A revision runs either in the subscription's own Deployment or in a pool. The subscription asks a pool
//! by listing it in `status.pools`, which the pool's passes read. When a rollout moves it, it stays where
//! it was until it runs in its new place.

use super::{Deployment, DeploymentPlan, Observation, Plan, Revision, Template};
use crate::crd::{Membership, Phase, Status};

/// `None` for the template of a subscription's own pods.
pub fn membership_in(template: &str) -> Option<Membership> {
    serde_json::from_str(template).ok()
}

/// The pool that the stable workers are in, or are being moved to.
pub fn current_pool(status: Option<&Status>, target: &Revision) -> Option<String> {
    let rollout = status.and_then(|status| status.rollout.as_ref());
    let stable =
        rollout.filter(|it| it.phase != Phase::Rolling).and_then(|it| it.stable_template.as_ref());
    Some(membership_in(stable.unwrap_or(&target.template))?.pool)
}

pub fn place(seen: &Observation, plan: &mut Plan) {
    let is_draining = plan.status.rollout.as_ref().is_some_and(|it| it.phase == Phase::Draining);
    match plan.stable {
        DeploymentPlan::Absent => plan.status.pools.clear(),
        DeploymentPlan::Shrink(0) if is_draining => plan.status.pools.clear(),
        DeploymentPlan::Shrink(_) | DeploymentPlan::Untouched => {}
        DeploymentPlan::Run { template, .. } => run(seen, template, plan),
    }
}

fn run(seen: &Observation, template: Template, plan: &mut Plan) {
    let (revision, template) = template.of(seen.target, &plan.status);
    let runs = |it: &Deployment| {
        it.revision == revision && it.observed && it.updated.min(it.ready) >= it.wanted
    };
    let (runs_there, membership) =
        (seen.workers.stable.as_ref().is_some_and(runs), membership_in(template));
    let pools = &mut plan.status.pools;
    if runs_there {
        pools.clear();
    }
    if let Some(membership) = membership {
        pools.retain(|it| it.pool != membership.pool);
        pools.push(membership);
        plan.stable = if runs_there { DeploymentPlan::Absent } else { DeploymentPlan::Untouched };
    }
}
