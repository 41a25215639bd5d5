//! Carries out a plan: first its writes to MongoDB, then the Deployments.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::children::Synced;
use super::cluster::ApiError;
use super::observe::Source;
use super::plan::{DeploymentPlan, Notice, Plan, Problem, Revision, Template, Write};
use super::pods::{self, Track};
use super::reconcile::Pass;
use crate::model::Position;
use crate::store::{IndexSet, Store};

/// Set by `kubectl rollout restart`. It is the one edit of a Deployment that is kept.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

pub enum Failure {
    Database(Problem),
    /// Kubernetes would not have one of the objects.
    Refused(Problem),
    /// Worth another try, and nothing to report.
    Api(ApiError),
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        match error.code() {
            Some(400 | 422) => Self::Refused(Problem::stalled(
                "InvalidWorkers",
                format!("Kubernetes refused the workers, so check spec.workers: {error}"),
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

impl Pass<'_> {
    pub async fn apply(
        &mut self,
        plan: &Plan,
        target: &Revision,
        source: Option<&Source>,
    ) -> Result<(), Failure> {
        if let Some(source) = source {
            for write in &plan.writes {
                self.write(write.clone(), source).await.map_err(Failure::Database)?;
            }
        }
        self.set_deployments(plan, target).await
    }

    pub async fn set_deployments(&mut self, plan: &Plan, target: &Revision) -> Result<(), Failure> {
        // A fault in one Deployment must neither keep a bad canary alive nor stop a scaling.
        let canary = self.set_deployment(Track::Canary, &plan.canary, plan, target).await;
        canary.and(self.set_deployment(Track::Stable, &plan.stable, plan, target).await)?;
        let (cluster, budget) = (&self.context.cluster, &mut self.memory.budget);
        match plan.stable {
            DeploymentPlan::Run { .. } => {
                let synced = budget
                    .sync(cluster, self.resource, pods::disruption_budget(self.resource))
                    .await?;
                self.report(synced, "PodDisruptionBudget", Track::Stable).await
            }
            DeploymentPlan::Absent => Ok(budget.delete(cluster).await?),
            DeploymentPlan::Untouched | DeploymentPlan::Shrink(_) => Ok(()),
        }
    }

    async fn write(&mut self, write: Write, source: &Source) -> Result<(), Problem> {
        let Source { database, stored, indexes } = source;
        let (key, owner) = (self.resource.spec.key(), self.owner());
        let previous = stored.as_ref().and_then(|stored| stored.owner());
        let stored = stored.as_ref().map(|stored| &stored.settings);
        let declared = self.resource.spec.declared_settings().resolve(stored);
        let mut notice = None;
        let create = match write {
            Write::BuildIndexes => {
                database.build_indexes(*indexes);
                return Ok(());
            }
            Write::Control(control) => {
                let paused = control.paused;
                database
                    .call(|store| async move { store.set_control(&key, &control).await })
                    .await?;
                self.memory.paused = paused;
                return Ok(());
            }
            Write::Commit => {
                let expected = stored.map_or(0, |stored| stored.config_version);
                let commit = |store: Store| async move {
                    store.replace_settings(&key, expected, &declared).await
                };
                return database.call(commit).await.map(drop);
            }
            Write::Claim => None,
            Write::Create => Some((declared, None)),
            Write::Restore { version, settings, position } => {
                let position = Position::from(&position);
                let time = position.time().try_to_rfc3339_string().unwrap_or_default();
                let message = format!(
                    "The subscription document was deleted, and is made again at its last known position, {time}"
                );
                notice = Some(Notice::warning("DocumentRestored", message));
                Some((settings.at_version(version), Some(position)))
            }
        };
        let acquire = |store: Store| async move {
            store.create_indexes(IndexSet::Subscriptions).await?;
            // Node may have created it meanwhile, perhaps in a format that must be left alone.
            if let Some((settings, position)) = create
                && !store.create_subscription(&key, &settings, position.as_ref()).await?.lease.ours
            {
                return Ok(());
            }
            store.claim_subscription(&key, previous.as_ref(), &owner).await
        };
        database.call(acquire).await?;
        self.memory.backlog = None;
        if let Some(notice) = notice {
            self.context.cluster.announce(self.resource, notice).await;
        }
        Ok(())
    }

    async fn set_deployment(
        &mut self,
        track: Track,
        planned: &DeploymentPlan,
        plan: &Plan,
        target: &Revision,
    ) -> Result<(), Failure> {
        let Self { context, resource, .. } = *self;
        let child =
            if track == Track::Stable { &mut self.memory.stable } else { &mut self.memory.canary };
        let (template, replicas) = match *planned {
            DeploymentPlan::Untouched => return Ok(()),
            DeploymentPlan::Absent => return Ok(child.delete(&context.cluster).await?),
            DeploymentPlan::Shrink(replicas)
                if child.live.as_ref().is_none_or(|it| it.summary().wanted <= replicas) =>
            {
                return Ok(());
            }
            DeploymentPlan::Shrink(replicas) => {
                return Ok(child.scale(&context.cluster, replicas).await?);
            }
            DeploymentPlan::Run { template, replicas } => (template, replicas),
        };
        let mut template: Value = match template {
            Template::Target => pods::template(resource, &context.options, &target.id, track),
            Template::Stable => {
                let recorded = plan
                    .status
                    .rollout
                    .as_ref()
                    .and_then(|rollout| rollout.stable_template.as_deref());
                serde_json::from_str(recorded.unwrap_or_default()).unwrap_or_default()
            }
        };
        let restarted = child.live.as_ref().and_then(|live| live.pod_annotation(RESTARTED_AT));
        if let Some((time, annotations)) = restarted
            .zip(template.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut))
        {
            annotations.insert(RESTARTED_AT.into(), json!(time));
        }
        let synced = child
            .sync(&context.cluster, resource, pods::deployment(resource, track, template, replicas))
            .await?;
        self.report(synced, "Deployment", track).await
    }

    async fn report(&self, synced: Synced, kind: &str, track: Track) -> Result<(), Failure> {
        let name = track.object_name(&self.resource.name_any());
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
                return Err(Failure::Refused(Problem::stalled("NameTaken", message)));
            }
        }
        Ok(())
    }
}
