//! Shows a subscription the pods of pools that run it, as if they were its own. That is how one planner
//! rolls out members and lone subscriptions alike.

use std::sync::Arc;

use kube::ResourceExt;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::ObjectRef;

use super::Pass;
use crate::crd::{PulseResource, PulseWorkerPool};
use crate::operator::cluster::ApiError;
use crate::operator::objects::Pod;
use crate::operator::plan::{self, Problem, Report, Trouble, Workers};
use crate::operator::pods::{self, Track};
use crate::operator::reconcile::whole_seconds;

/// A ready pod counts as running the subscription for this long, before the operator has read its report.
const REPORT_DELAY_SECONDS: i64 = 45;

impl Pass<'_> {
    pub(super) fn declared_pool(&self) -> Option<Arc<DeserializeGuard<PulseWorkerPool>>> {
        self.pool(self.resource.spec.workers.pool.as_ref()?)
    }

    fn pool(&self, name: &str) -> Option<Arc<DeserializeGuard<PulseWorkerPool>>> {
        self.caches.pools.get(&ObjectRef::new(name).within(&self.resource.namespace()?))
    }

    /// It is not stalled, since the pool may be the next thing to be applied.
    pub(super) fn missing_pool(&self, found: Option<&PulseWorkerPool>) -> Option<Problem> {
        let name = self.resource.spec.workers.pool.as_ref().filter(|_| found.is_none())?;
        let namespace = self.resource.namespace().unwrap_or_default();
        let message = format!(
            "There is no PulseWorkerPool {name} in {namespace}. Create it, or change spec.workers.pool"
        );
        Some(Problem::waiting("PoolMissing", message))
    }

    /// `reports` is absent if they could not be read.
    pub(super) async fn observe_workers(
        &mut self,
        reports: Option<&[Report]>,
    ) -> Result<Workers, ApiError> {
        let mut workers = self.observe_own_workers().await?;
        let (target, name) = (&self.declared().target, self.resource.name_any());
        let in_pools = self.caches.pods_beside(self.resource, |pod| {
            pod.labels().contains_key(PulseWorkerPool::LABEL) && pod.revision_of(&name).is_some()
        });
        let has_reported =
            |pod: &plan::Pod| reports.is_none_or(|all| all.iter().any(|it| it.pod == pod.name));
        workers.pods.extend(in_pools.iter().filter_map(|pod| self.as_own(pod, has_reported)));

        if let Some(pool) = plan::current_pool(self.resource.status.as_ref(), target) {
            workers.stable = self.as_own_deployment(&pool, &workers.pods, has_reported);
            workers.selector = pods::stable_selector::<PulseWorkerPool>(&pool);
        }
        Ok(workers)
    }

    /// A pool's pod is ready even if some members cannot start. Only its report shows that this one has.
    fn as_own(&self, pod: &Pod, has_reported: impl Fn(&plan::Pod) -> bool) -> Option<plan::Pod> {
        let mut own = pod.summary()?;
        let pool = self.pool(pod.labels().get(PulseWorkerPool::LABEL)?);
        let pool = pool.as_ref().and_then(|it| it.0.as_ref().ok()).filter(|it| it.is_observed());
        let declared = pool.and_then(|it| it.status()?.rollout.as_ref());
        own.pool_is_outdated = declared.is_none_or(|rollout| rollout.revision != own.revision);
        own.revision = pod.revision_of(&self.resource.name_any())?.into();
        let ready_for = pod.ready_since().map(|it| whole_seconds().as_second() - it.as_second());
        if ready_for > Some(REPORT_DELAY_SECONDS) && !has_reported(&own) {
            let message = format!(
                "Pod {} runs, but has not started this subscription: read its log",
                own.name
            );
            (own.ready, own.trouble) = (false, Some(Trouble { message, fatal: false }));
        }
        Some(own)
    }

    /// `None` if the pool neither runs this subscription nor has been asked to.
    fn as_own_deployment(
        &self,
        pool_name: &str,
        pods: &[plan::Pod],
        has_reported: impl Fn(&plan::Pod) -> bool,
    ) -> Option<plan::Deployment> {
        let (name, pool) = (self.resource.name_any(), self.pool(pool_name)?);
        let pool = pool.0.as_ref().ok()?;
        let reference = ObjectRef::new(&Track::Stable.object_name::<PulseWorkerPool>(pool_name));
        let deployment = self.caches.deployments.get(&reference.within(&pool.namespace()?));
        let revision = deployment.as_ref().and_then(|it| it.revision_of(&name));
        let is_asked = self.resource.status()?.pools.iter().any(|it| it.pool == pool_name);
        if revision.is_none() && !is_asked {
            return None;
        }
        let summary = deployment.as_ref().map(|it| it.summary()).unwrap_or_default();
        let wanted = pool.spec.replicas;
        // A pool that is rolling for another reason has more pods for a while.
        let count = |counts: &dyn Fn(&plan::Pod) -> bool| {
            let stable = pods.iter().filter(|pod| !pod.canary && !pod.terminating);
            wanted.min(stable.filter(|pod| counts(pod)).count() as u32)
        };
        let stalled = pool.status().and_then(|status| status.condition("Stalled"));
        let stalled = stalled.map(|it| format!("Its pool {pool_name} is stalled: {}", it.message));
        Some(plan::Deployment {
            revision: revision.unwrap_or_default().into(),
            wanted,
            observed: summary.observed,
            replicas: count(&|_| true),
            updated: count(&|pod| {
                Some(&*pod.revision) == revision && pod.ready && has_reported(pod)
            }),
            ready: count(&|pod| pod.ready),
            is_overdue: summary.is_overdue,
            failure: summary.failure.or(stalled),
        })
    }
}
