//! One pass over a pool. It reads nothing from MongoDB: its members' passes have done that.

use kube::ResourceExt;
use serde_json::Value;

use super::Options;
use super::cluster::ApiError;
use super::plan::{self, DeploymentPlan, Gathering, Notice, PoolMember, PoolObservation, Template};
use super::pods::{self, Member, Track};
use super::reconcile::{Outcome, Pass, Reconciled, whole_seconds};
use super::watch::{Cache, Caches};
use super::workers::NotSet;
use crate::crd::{PulseResource, PulseSubscription, PulseWorkerPool, Status};

impl Reconciled for PulseWorkerPool {
    type Memory = Gathering;

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.pools
    }

    fn revision(&self, options: &Options) -> plan::Revision {
        pods::pool_revision(self, options)
    }

    fn notices(&self, old: &Status, new: &Status) -> Vec<Notice> {
        plan::notices(false, old, new)
    }

    async fn pass(mut pass: Pass<'_, Self>) -> Result<Outcome<Self>, ApiError> {
        let Pass { context, caches, resource: pool, .. } = pass;
        if pool.metadata.deletion_timestamp.is_some() {
            return Ok(Outcome::Done(plan::Next::Later));
        }
        let (name, target) = (pool.name_any(), pool.revision(&context.options));
        let has_to_do_with_it = |it: &PulseSubscription| {
            let is_asked =
                || it.status().is_some_and(|it| it.pools.iter().any(|it| it.pool == name));
            it.metadata.namespace == pool.metadata.namespace
                && (it.spec.workers.pool.as_ref() == Some(&name) || is_asked())
        };
        let mut cached =
            caches.subscriptions.state_filter(|it| it.0.as_ref().is_ok_and(has_to_do_with_it));
        cached.sort_by_key(|it| it.name_any());
        let member = |resource: &'_ PulseSubscription| {
            context.member_readings.lock().get(&resource.uid()?).cloned()
        };
        let members = cached.iter().filter_map(|it| it.0.as_ref().ok());
        let members = members.map(|resource| PoolMember { resource, reading: member(resource) });
        let mut seen = PoolObservation {
            pool,
            now: whole_seconds(),
            target: &target,
            workers: pass.observe_own_workers().await?,
            members: members.collect(),
        };

        let decide = |seen: &PoolObservation| {
            context.upgrades.plan(pool, &seen.candidate(), |upgrade| plan::plan_pool(seen, upgrade))
        };
        let mut plan = decide(&seen);
        let [stable, canary] = match pass.memory.members_to_run(&seen, &plan.status) {
            Some(members) => [(Track::Stable, &plan.stable), (Track::Canary, &plan.canary)].map(
                |(track, planned)| {
                    planned
                        .clone()
                        .map(|which| template(&seen, &plan.status, members, which, track))
                },
            ),
            None => [DeploymentPlan::Untouched, DeploymentPlan::Untouched],
        };
        match pass.set_workers(stable, canary).await {
            Ok(()) => {}
            Err(NotSet::Api(error)) => return Err(error),
            Err(NotSet::Refused(problem)) => {
                seen.workers.refusal = Some(problem);
                plan = decide(&seen);
            }
        }
        Ok(Outcome::Planned(plan.status.into(), plan.next))
    }
}

fn template(
    seen: &PoolObservation,
    status: &Status,
    members: &[Member],
    which: Template,
    track: Track,
) -> Value {
    let (revision, template) = which.of(seen.target, status);
    pods::with_members(template, members, seen.pool, (revision, track))
}
