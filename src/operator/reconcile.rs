//! One resource's reconcile: passes, until one has nothing to follow it at once.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use serde_json::json;
use tokio::time::Instant;

use super::apply::Failure;
use super::children::Child;
use super::cluster::ApiError;
use super::objects::{Budget, Deployment};
use super::plan::{self, DeploymentPlan, Indexes, Next, Observation, UpgradePermit, Workers};
use super::watch::{Caches, Guarded};
use super::{Context, deletion, pods, qualified_name};
use crate::crd::{PulseSubscription, Status};

/// The longest chain is a first install. The limit only stops a fault from spinning.
const MAX_PASSES: usize = 8;
/// No watch tells of MongoDB, so each resource is looked at this often.
pub const POLL: Duration = Duration::from_secs(5);
/// With many resources the interval grows, so that idle resources cost about 30 passes a second at most.
const POLL_PER_RESOURCE: Duration = Duration::from_millis(30);
/// Well within the time after which an unused database client is closed.
const LONGEST_POLL: Duration = Duration::from_secs(60);

/// What is kept between passes only to save calls. A new leader starts without it.
#[derive(Default)]
pub struct Memory {
    status: Option<Status>,
    pub stable: Child<Deployment>,
    pub canary: Child<Deployment>,
    pub budget: Child<Budget>,
    pub backlog: Option<(Instant, Result<plan::Backlog, String>)>,
    /// The generation that was last validated, with the verdict and its revision.
    pub declared: Option<Arc<Declared>>,
    pub usable_sink: Option<crate::sink::SinkOptions>,
    /// Whether the document was paused when it was last read or written.
    pub paused: bool,
    pub deletion_failing_since: Option<Instant>,
}

/// What follows from the spec alone.
pub struct Declared {
    generation: Option<i64>,
    pub invalid: Option<String>,
    pub target: plan::Revision,
}

/// One pass over one resource.
pub struct Pass<'a> {
    pub context: &'a Context,
    pub caches: &'a Caches,
    pub resource: &'a PulseSubscription,
    pub memory: &'a mut Memory,
}

pub async fn reconcile(
    guarded: Arc<Guarded>,
    context: Arc<Context>,
    caches: Caches,
) -> Result<Action, ApiError> {
    context.wait_until_started().await;
    caches.filled().await;
    let cached = match &guarded.0 {
        Ok(resource) => resource,
        Err(error) => {
            tracing::error!(resource = qualified_name(&*guarded), %error, "cannot read this resource");
            return Ok(Action::requeue(POLL * 12));
        }
    };
    let began = Instant::now();
    let memory =
        context.memories.lock().entry(cached.uid().unwrap_or_default()).or_default().clone();
    let next = passes(&context, &caches, cached, &mut *memory.lock().await).await;
    context.metrics.reconciled(next.as_ref().err().is_none_or(ApiError::is_stale), began.elapsed());

    let resources: usize = context.caches.iter().map(|caches| caches.subscriptions.len()).sum();
    // Spread, so that resources that were created together are not polled together for ever.
    let later = (POLL_PER_RESOURCE * resources as u32)
        .clamp(POLL, LONGEST_POLL)
        .mul_f64(1.0 + fastrand::f64() / 5.0);
    Ok(Action::requeue(if next? == Next::Later { later } else { later / 5 }))
}

async fn passes(
    context: &Context,
    caches: &Caches,
    cached: &PulseSubscription,
    memory: &mut Memory,
) -> Result<Next, ApiError> {
    let mut resource = cached.clone();
    // The status is the rollout's state, so it is never taken from a cache that is behind.
    if memory.status.is_some() && memory.status != cached.status {
        let (namespace, name) = (cached.namespace().unwrap_or_default(), cached.name_any());
        let fresh = context.cluster.get::<PulseSubscription>(&namespace, &name);
        let Some(fresh) = fresh.await?.filter(|fresh| fresh.uid() == cached.uid()) else {
            return Ok(Next::Later);
        };
        memory.status = fresh.status.clone();
        resource = fresh;
    }
    for _ in 0..MAX_PASSES {
        if resource.metadata.deletion_timestamp.is_some() {
            return Pass { context, caches, resource: &resource, memory }.finalize().await;
        }
        if let Some(updated) =
            deletion::match_finalizer_to_policy(&context.cluster, &resource).await?
        {
            resource = updated;
            continue;
        }
        let (status, next) =
            Box::pin(Pass { context, caches, resource: &resource, memory }.run()).await?;
        let before = resource.status.clone().unwrap_or_default();
        if status != before {
            // Noted first: a write that times out may still land.
            memory.status = Some(status.clone());
            let written =
                context.cluster.replace_field(&resource, "/status", json!(status)).await?;
            for notice in plan::notices(&resource.spec, &before, &status) {
                context.cluster.announce(&resource, notice).await;
            }
            resource = written;
        }
        if next != Next::Now {
            return Ok(next);
        }
    }
    Ok(Next::Soon)
}

impl Pass<'_> {
    async fn run(mut self) -> Result<(Status, Next), ApiError> {
        let Self { context, resource, .. } = self;
        let declared = self.declared();
        let (source, database) = match Box::pin(self.observe_database(&declared)).await {
            Ok((source, database)) => (Some(source), Ok(database)),
            Err(problem) => {
                Box::pin(self.store_paused_despite(&problem)).await;
                (None, Err(problem))
            }
        };
        let obstacle = self.check_sink_secrets().await.err();
        // Last, since a slow database would otherwise leave the picture of the pods stale.
        let workers = Workers { obstacle, ..self.observe_workers().await? };
        let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
        let mut seen = Observation {
            resource,
            now,
            target: &declared.target,
            workers,
            database,
            upgrade_permit: UpgradePermit::Granted,
        };

        let name = qualified_name(resource);
        let mut plan = context.upgrades.plan(&name, &mut seen);
        // What could not be done is one more thing that was seen, and the planner says what it means.
        let mut applied = Box::pin(self.apply(&plan, &declared.target, source.as_ref())).await;
        if let Err(Failure::Database(problem)) = applied {
            // A database that refuses writes must not hold up an abort or a scaling.
            let usable = seen.database.is_ok_and(|it| it.indexes == Indexes::Usable);
            seen.database = Err(problem);
            plan = context.upgrades.plan(&name, &mut seen);
            if !usable && matches!(plan.stable, DeploymentPlan::Run { .. }) {
                plan.stable = DeploymentPlan::Untouched;
            }
            applied = Box::pin(self.set_deployments(&plan, &declared.target)).await;
        }
        match applied {
            Ok(()) | Err(Failure::Database(_)) => {}
            Err(Failure::Api(error)) => return Err(error),
            Err(Failure::Refused(problem)) => {
                seen.workers.refusal = Some(problem);
                plan = context.upgrades.plan(&name, &mut seen);
            }
        }
        Ok((plan.status, plan.next))
    }

    fn declared(&mut self) -> Arc<Declared> {
        let generation = self.resource.metadata.generation;
        self.memory.declared.take_if(|declared| declared.generation != generation);
        let derive = || {
            let invalid = self.resource.spec.validate().err().map(|error| error.to_string());
            Arc::new(Declared {
                generation,
                invalid,
                target: pods::revision(self.resource, &self.context.options),
            })
        };
        self.memory.declared.get_or_insert_with(derive).clone()
    }
}
