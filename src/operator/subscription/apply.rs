//! Carries out a plan: first its writes to MongoDB, then the Deployments.

use kube::ResourceExt;
use serde_json::Value;
use tokio::time::Instant;

use super::Pass;
use super::observe::Source;
use crate::crd::{Phase, PulseWorkerPool};
use crate::model::Position;
use crate::operator::plan::{self, Notice, Observation, Plan, Problem, Template, Write};
use crate::operator::pods::{self, Member, Track};
use crate::operator::reconcile::Reconciled;
use crate::operator::workers::NotSet;
use crate::store::{IndexSet, Store};

pub enum Failure {
    Database(Problem),
    Workers(NotSet),
}

impl Pass<'_> {
    /// With no `source`, it makes no write to MongoDB.
    pub(super) async fn apply(
        &mut self,
        plan: &Plan,
        seen: &Observation<'_>,
        source: Option<&Source>,
    ) -> Result<(), Failure> {
        if let Some(source) = source {
            for write in &plan.writes {
                let written = self.write(write.clone(), source).await;
                self.memory.last_change = Some(Instant::now());
                written.map_err(Failure::Database)?;
            }
        }
        let recorded = |which: Template| which.of(seen.target, &plan.status).1;
        let stable =
            plan.stable.clone().map(|it| serde_json::from_str(recorded(it)).unwrap_or_default());
        let canary = plan.canary.clone().map(|_| self.canary_template(seen));
        self.set_workers(stable, canary).await.map_err(Failure::Workers)
    }

    fn canary_template(&self, Observation { resource, pool, target, .. }: &Observation) -> Value {
        let Some((pool, membership)) = pool.zip(plan::membership_in(&target.template)) else {
            return pods::template(resource, &self.context.options, &target.id, Track::Canary);
        };
        let member = Member { name: resource.name_any(), membership };
        let template = self.template_of(pool);
        pods::with_members(&template, &[member], *resource, (&target.id, Track::Canary))
    }

    /// The one that the pool is heading for, since a member's new sink may need the pool's new sidecar.
    /// It is the stable one if the pool's rollout was aborted, or is only an upgrade of the operator.
    fn template_of(&self, pool: &PulseWorkerPool) -> String {
        let target = pool.revision(&self.context.options);
        let rollout = pool.status.as_ref().and_then(|status| status.rollout.as_ref());
        let stays = rollout
            .filter(|it| it.revision == target.id && (it.phase == Phase::Aborted || it.upgrade));
        stays.and_then(|it| it.stable_template.clone()).unwrap_or(target.template)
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
}
