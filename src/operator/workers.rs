//! Reads and sets the Deployments and the disruption budget that a subscription or a pool owns.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::children::{Child, Synced};
use super::cluster::ApiError;
use super::objects::{Budget, Deployment};
use super::plan::{DeploymentPlan, Notice, Problem, Workers};
use super::pods::{self, Track};
use super::reconcile::{Pass, Reconciled};

/// Set by `kubectl rollout restart`. It is the one edit of a Deployment that is kept.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

#[derive(Default)]
pub struct Children {
    pub stable: Child<Deployment>,
    pub canary: Child<Deployment>,
    pub budget: Child<Budget>,
}

pub enum NotSet {
    /// Kubernetes would not have one of the objects.
    Refused(Problem),
    /// Worth another try, and nothing to report.
    Api(ApiError),
}

impl From<ApiError> for NotSet {
    fn from(error: ApiError) -> Self {
        match error.code() {
            Some(400 | 422) => Self::Refused(Problem::stalled(
                "InvalidWorkers",
                format!(
                    "Kubernetes refused the workers, so check their image, resources and podTemplate: {error}"
                ),
            )),
            Some(403) => Self::Refused(Problem::waiting(
                "WorkersForbidden",
                format!(
                    "Kubernetes refused the workers, so check the namespace's quotas and policies: {error}"
                ),
            )),
            _ => Self::Api(error),
        }
    }
}

impl<R: Reconciled> Pass<'_, R> {
    pub async fn observe_own_workers(&mut self) -> Result<Workers, ApiError> {
        let Self { context, caches, resource, .. } = *self;
        let (cluster, name, children) =
            (&context.cluster, resource.name_any(), &mut *self.children);
        let [stable, canary] = [Track::Stable, Track::Canary].map(|it| it.object_name::<R>(&name));
        children.stable.observe(cluster, &caches.deployments, resource, &stable).await?;
        children.canary.observe(cluster, &caches.deployments, resource, &canary).await?;
        children.budget.observe(cluster, &caches.budgets, resource, &stable).await?;
        let pods = caches.pods_beside(resource, |pod| pod.labels().get(R::LABEL) == Some(&name));
        Ok(Workers {
            stable: children.stable.live.as_ref().map(|deployment| deployment.summary()),
            canary: children.canary.live.as_ref().map(|deployment| deployment.summary()),
            pods: pods.iter().filter_map(|pod| pod.summary()).collect(),
            selector: pods::stable_selector::<R>(&name),
            obstacle: None,
            refusal: None,
        })
    }

    /// The plans hold whole pod templates.
    pub async fn set_workers(
        &mut self,
        stable: DeploymentPlan<Value>,
        canary: DeploymentPlan<Value>,
    ) -> Result<(), NotSet> {
        let budget = stable.clone().map(drop);
        // A fault in one Deployment must neither keep a bad canary alive nor stop a scaling.
        let canary = self.set_deployment(Track::Canary, canary).await;
        canary.and(self.set_deployment(Track::Stable, stable).await)?;
        let (cluster, child) = (&self.context.cluster, &mut self.children.budget);
        match budget {
            DeploymentPlan::Run { .. } => {
                let wanted = pods::disruption_budget(self.resource);
                let synced = child.sync(cluster, self.resource, wanted).await?;
                self.report(synced, "PodDisruptionBudget", Track::Stable).await
            }
            DeploymentPlan::Absent => Ok(child.delete(cluster).await?),
            DeploymentPlan::Untouched | DeploymentPlan::Shrink(_) => Ok(()),
        }
    }

    async fn set_deployment(
        &mut self,
        track: Track,
        planned: DeploymentPlan<Value>,
    ) -> Result<(), NotSet> {
        let (cluster, resource) = (&self.context.cluster, self.resource);
        let Children { stable, canary, .. } = &mut *self.children;
        let child = if track == Track::Stable { stable } else { canary };
        let (mut template, replicas) = match planned {
            DeploymentPlan::Untouched => return Ok(()),
            DeploymentPlan::Absent => return Ok(child.delete(cluster).await?),
            DeploymentPlan::Shrink(replicas)
                if child.live.as_ref().is_none_or(|it| it.summary().wanted <= replicas) =>
            {
                return Ok(());
            }
            DeploymentPlan::Shrink(replicas) => return Ok(child.scale(cluster, replicas).await?),
            DeploymentPlan::Run { template, replicas } => (template, replicas),
        };
        let restarted = child.live.as_ref().and_then(|live| live.pod_annotation(RESTARTED_AT));
        if let Some((time, annotations)) = restarted
            .zip(template.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut))
        {
            annotations.insert(RESTARTED_AT.into(), json!(time));
        }
        let wanted = pods::deployment(resource, track, template, replicas);
        let synced = child.sync(cluster, resource, wanted).await?;
        self.report(synced, "Deployment", track).await
    }

    async fn report(&self, synced: Synced, kind: &str, track: Track) -> Result<(), NotSet> {
        let name = track.object_name::<R>(&self.resource.name_any());
        match synced {
            Synced::AsAsked => {}
            Synced::EditUndone => {
                let message = format!(
                    "The {kind} {name} was edited, and has been put right. Change this resource instead"
                );
                self.context
                    .cluster
                    .announce(self.resource, Notice::warning("DriftCorrected", message))
                    .await;
            }
            Synced::NameTaken => {
                let message = format!(
                    "A {kind} named {name} exists and is not this resource's. Rename one of the two"
                );
                return Err(NotSet::Refused(Problem::stalled("NameTaken", message)));
            }
        }
        Ok(())
    }
}
