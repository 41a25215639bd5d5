//! One pass over a subscription.

mod apply;
mod deletion;
mod in_pools;
mod observe;
mod pausing;
mod readings;

use std::sync::Arc;

use kube::ResourceExt;
use tokio::time::Instant;

use self::apply::Failure;
use super::cluster::ApiError;
use super::plan::{self, DeploymentPlan, Indexes, Notice, Observation, Workers};
use super::reconcile::{Outcome, Reconciled, whole_seconds};
use super::watch::{Cache, Caches};
use super::workers::NotSet;
use super::{Options, pods};
use crate::crd::{PulseSubscription, PulseWorkerPool, Status};

type Pass<'a> = super::reconcile::Pass<'a, PulseSubscription>;

#[derive(Default)]
pub struct Memory {
    backlog: Option<(Instant, Result<plan::Backlog, String>)>,
    /// The generation that was last validated, with the verdict and its revision.
    declared: Option<Arc<Declared>>,
    usable_sink: Option<crate::sink::SinkOptions>,
    /// Whether the document was paused when it was last read or written.
    paused: bool,
    /// When it last wrote its document, or was in a rollout. An older overview is of no use.
    last_change: Option<Instant>,
    deletion_failing_since: Option<Instant>,
}

/// What follows from the spec alone.
struct Declared {
    generation: Option<i64>,
    invalid: Option<String>,
    target: plan::Revision,
}

impl Reconciled for PulseSubscription {
    type Memory = Memory;

    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.subscriptions
    }

    fn revision(&self, options: &Options) -> plan::Revision {
        pods::revision(self, options)
    }

    fn notices(&self, old: &Status, new: &Status) -> Vec<Notice> {
        plan::notices(self.spec.paused, old, new)
    }

    async fn pass(pass: Pass<'_>) -> Result<Outcome<Self>, ApiError> {
        if pass.resource.metadata.deletion_timestamp.is_some() {
            return pass.finalize().await.map(Outcome::Done);
        }
        match deletion::match_finalizer_to_policy(&pass.context.cluster, pass.resource).await? {
            Some(updated) => Ok(Outcome::Changed(updated.into())),
            None => Box::pin(pass.run()).await,
        }
    }
}

impl Pass<'_> {
    async fn run(mut self) -> Result<Outcome<PulseSubscription>, ApiError> {
        let Self { context, resource, .. } = self;
        let (declared, cached_pool) = (self.declared(), self.declared_pool());
        let pool: Option<&PulseWorkerPool> = cached_pool.as_ref().and_then(|it| it.0.as_ref().ok());
        let (source, database) = match Box::pin(self.observe_database(&declared, pool)).await {
            Ok((source, database)) => (Some(source), Ok(database)),
            Err(problem) => {
                Box::pin(self.store_paused_despite(&problem)).await;
                (None, Err(problem))
            }
        };
        let obstacle = self.missing_pool(pool).or(self.check_sink_secrets().await.err());
        // Last, since a slow database would otherwise leave the picture of the pods stale.
        let reports = database.as_ref().ok().filter(|it| it.indexes == Indexes::Usable);
        let workers = self.observe_workers(reports.map(|it| &it.reports[..])).await?;
        let mut seen = Observation {
            resource,
            pool,
            now: whole_seconds(),
            target: &declared.target,
            workers: Workers { obstacle, ..workers },
            database,
        };

        let decide = |seen: &Observation| {
            context.upgrades.plan(resource, &seen.candidate(), |upgrade| plan::plan(seen, upgrade))
        };
        let mut plan = decide(&seen);
        // What could not be done is one more thing that was seen, and the planner says what it means.
        let mut applied = Box::pin(self.apply(&plan, &seen, source.as_ref())).await;
        if let Err(Failure::Database(problem)) = applied {
            // A database that refuses writes must not hold up an abort or a scaling.
            let usable = seen.database.is_ok_and(|it| it.indexes == Indexes::Usable);
            seen.database = Err(problem);
            plan = decide(&seen);
            if !usable && matches!(plan.stable, DeploymentPlan::Run { .. }) {
                plan.stable = DeploymentPlan::Untouched;
            }
            applied = Box::pin(self.apply(&plan, &seen, None)).await;
        }
        match applied {
            Ok(()) | Err(Failure::Database(_)) => {}
            Err(Failure::Workers(NotSet::Api(error))) => return Err(error),
            Err(Failure::Workers(NotSet::Refused(problem))) => {
                seen.workers.refusal = Some(problem);
                plan = decide(&seen);
            }
        }
        if !plan.status.pools.is_empty() {
            let (uid, mut all) =
                (resource.uid().unwrap_or_default(), context.member_readings.lock());
            let earlier = all.get(&uid).map(Arc::as_ref);
            let reading = plan::MemberReading::of(&seen, &plan.status, earlier);
            all.insert(uid, reading.into());
        }
        Ok(Outcome::Planned(plan.status.into(), plan.next))
    }

    fn declared(&mut self) -> Arc<Declared> {
        let generation = self.resource.metadata.generation;
        self.memory.declared.take_if(|declared| declared.generation != generation);
        let derive = || {
            let invalid = self.resource.spec.validate().err().map(|error| error.to_string());
            let target = self.resource.revision(&self.context.options);
            Arc::new(Declared { generation, invalid, target })
        };
        self.memory.declared.get_or_insert_with(derive).clone()
    }
}
