//! `deletionPolicy: Delete`. `Retain` has nothing to do, so it has no finalizer.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::Instant;

use super::Pass;
use crate::crd::{DeletionPolicy, PulseSubscription};
use crate::operator::cluster::{ApiError, Cluster};
use crate::operator::plan::{Next, Notice, Problem};
use crate::operator::pods::{self, Track};
use crate::store::Store;

const FINALIZER: &str = "pulse-operator.dev/delete-subscription";
/// Outlasts an election in MongoDB. Longer, and a dead database would hold up a namespace's deletion.
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
/// Beyond their grace period, pods are stuck on a node that is gone.
const STUCK_POD_SECONDS: i64 = 30;
/// A pool has to replace all its pods to let a member go.
const POOL_ROLL_SECONDS: i64 = 600;

fn has_finalizer(resource: &PulseSubscription) -> bool {
    resource.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

async fn set_finalizer(
    cluster: &Cluster,
    resource: &PulseSubscription,
    wanted: bool,
) -> Result<PulseSubscription, ApiError> {
    let others = resource
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|finalizer| *finalizer != FINALIZER);
    let finalizers: Vec<_> = others.chain(wanted.then_some(FINALIZER)).collect();
    cluster.replace_field(resource, "/metadata/finalizers", json!(finalizers)).await
}

/// Returns the resource if it had to be changed.
pub async fn match_finalizer_to_policy(
    cluster: &Cluster,
    resource: &PulseSubscription,
) -> Result<Option<PulseSubscription>, ApiError> {
    let wanted = resource.spec.deletion_policy == DeletionPolicy::Delete;
    if wanted == has_finalizer(resource) {
        return Ok(None);
    }
    set_finalizer(cluster, resource, wanted).await.map(Some)
}

enum Progress {
    Deleted,
    NotOurs,
    More,
}

impl Pass<'_> {
    pub async fn finalize(mut self) -> Result<Next, ApiError> {
        let Self { context, resource, .. } = self;
        if !has_finalizer(resource) {
            return Ok(Next::Later);
        }
        if resource.spec.deletion_policy == DeletionPolicy::Delete {
            // A worker that is still running would make new deliveries.
            if !self.stop_workers().await? {
                return Ok(Next::Soon);
            }
            let began = Instant::now();
            let notice = match Box::pin(self.delete_some()).await {
                Ok(Progress::Deleted) => Notice::normal(
                    "Deleted",
                    "The subscription document and its deliveries are deleted",
                ),
                Ok(Progress::NotOurs) => {
                    Notice::normal("NothingDeleted", "This resource owns no subscription document")
                }
                Ok(Progress::More) => {
                    self.memory.deletion_failing_since = None;
                    return Ok(Next::Soon);
                }
                Err(_)
                    if self.memory.deletion_failing_since.get_or_insert(began).elapsed()
                        < GIVE_UP_AFTER =>
                {
                    return Ok(Next::Soon);
                }
                Err(problem) => Notice::warning(
                    "DeletionAbandoned",
                    format!(
                        "The document and deliveries of {} may be left in MongoDB; to remove them, create and delete \
                         this resource again. {}",
                        resource.spec.key(),
                        problem.message
                    ),
                ),
            };
            context.cluster.announce(resource, notice).await;
        }
        set_finalizer(&context.cluster, resource, false).await?;
        Ok(Next::Later)
    }

    /// True once they have stopped.
    async fn stop_workers(&mut self) -> Result<bool, ApiError> {
        let pods = self.observe_workers(None).await?.pods;
        let had_deployment = self.children.stable.live.is_some();
        self.children.canary.delete(&self.context.cluster).await?;
        self.children.stable.delete(&self.context.cluster).await?;
        let since =
            self.resource.metadata.deletion_timestamp.as_ref().map_or(0, |time| time.0.as_second());
        let pod = pods::template(self.resource, &self.context.options, "", Track::Stable);
        let grace = pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or_default();
        let is_in_pool = self.resource.status.as_ref().is_some_and(|it| !it.pools.is_empty());
        let margin = if is_in_pool { POOL_ROLL_SECONDS } else { STUCK_POD_SECONDS };
        let stuck = Timestamp::now().as_second() - since > grace.saturating_add(margin);
        Ok(!had_deployment && (pods.is_empty() || stuck))
    }

    async fn delete_some(&self) -> Result<Progress, Problem> {
        /// Well within the time that one call may take.
        const SLICE: Duration = Duration::from_secs(5);
        let (key, owner) = (self.resource.spec.key(), self.owner());
        let delete = |store: Store| async move {
            let began = Instant::now();
            while began.elapsed() < SLICE {
                if store.subscription(&key).await?.and_then(|stored| stored.owner()).as_ref()
                    != Some(&owner)
                {
                    return Ok(Progress::NotOurs);
                }
                if store.delete_subscription(&key, &owner).await? {
                    return Ok(Progress::Deleted);
                }
            }
            Ok(Progress::More)
        };
        self.connect().await?.call(delete).await
    }
}
