//! Gathers what the planner needs from MongoDB and from the caches. It changes nothing but the
//! records that guard against the expiry of events.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::time::Instant;

use super::readings::{count, count_quiet, position, report};
use super::{Declared, Pass};
use crate::crd::{Phase, PulseResource, PulseWorkerPool};
use crate::model::{Difference, VersionDecision, decide_version};
use crate::operator::databases::{Database, UNREACHABLE};
use crate::operator::plan::{self, Indexes, Load, Ownership, Problem, Versions};
use crate::operator::reconcile::POLL;
use crate::sink::HttpSink;
use crate::store::{self, Connection, IndexSet, Owner, Quiet, Store, Subscription};

/// How old a database's overview may be. It is shared by all the subscriptions that are settled and quiet.
const OVERVIEW_AGE: Duration = Duration::from_secs(4);

/// What a plan's writes start from.
pub struct Source {
    pub database: Arc<Database>,
    pub stored: Option<Subscription>,
    pub indexes: IndexSet,
}

impl Pass<'_> {
    /// This resource, as MongoDB names it.
    pub fn owner(&self) -> Owner {
        let (namespace, name) =
            (self.resource.namespace().unwrap_or_default(), self.resource.name_any());
        Owner { cluster: self.context.cluster_name.clone(), namespace, name }
    }

    /// What the resource's Secret says.
    pub async fn connection(&self) -> Result<Connection, Problem> {
        let mongodb = self.resource.spec.worker_config(None, false).mongodb;
        let secrets = self
            .context
            .secrets
            .read(&self.context.cluster, self.resource, vec![&mongodb.uri.name])
            .await?;
        secrets.connection(&mongodb).map_err(missing_key)
    }

    /// The database that the subscription is in, if `connection` names another.
    pub fn database_if_changed(&self, connection: &Connection) -> Option<&str> {
        let known = self.resource.status.as_ref()?.database.as_deref()?;
        connection.database_name().is_ok_and(|name| name != known).then_some(known)
    }

    pub async fn connect(&self) -> Result<Arc<Database>, Problem> {
        let connection = self.connection().await?;
        // A position means nothing in another database, so going on there would skip events.
        if let Some(known) = self.database_if_changed(&connection) {
            let message = format!(
                "The subscription is in the database {known}, and the URI now names another. \
                 Name {known} again, or delete this resource and make it anew"
            );
            return Err(Problem::stalled("DatabaseChanged", message));
        }
        Ok(self.context.databases.get(connection))
    }

    pub(super) async fn observe_database(
        &mut self,
        declared: &Declared,
        pool: Option<&PulseWorkerPool>,
    ) -> Result<(Source, plan::Database), Problem> {
        if let Some(invalid) = &declared.invalid {
            return Err(Problem::stalled("InvalidSpec", invalid));
        }
        let (spec, database) = (&self.resource.spec, self.connect().await?);
        let (quiet, store) = (self.find_in_overview(&database).await?, database.store().await?);
        let stored = match &quiet {
            Some(quiet) => Some(quiet.subscription.clone()),
            None => {
                let key = spec.key();
                database.call(|store| async move { store.subscription(&key).await }).await?
            }
        };
        let name = store.database_name().to_owned();
        let unsupported = store.check_support(&spec.declared_settings().resolve(None)).err();
        self.memory.paused = stored.as_ref().is_some_and(|stored| stored.control.paused);
        let mut seen = plan::Database {
            name,
            document: None,
            indexes: Indexes::Building(Vec::new()),
            backlog: Err("It is counted once the indexes are usable".into()),
            reports: Vec::new(),
            load: Load::default(),
            in_flight: false,
        };
        let mut set = IndexSet::Subscriptions;
        if let Some(stored) = &stored {
            let decision = decide_version(&spec.declared_settings(), &stored.settings);
            set = IndexSet::for_settings(&stored.settings);
            if let VersionDecision::Replace(next) = &decision {
                set = set.max(IndexSet::for_settings(next));
            }
            let ownership = self.ownership(stored).await;
            if ownership == Ownership::Ours {
                // A rollout never starts a pod on an old reading of the indexes.
                let max_age = if self.is_settled() { POLL } else { Duration::ZERO };
                seen.indexes = database.indexes(set, max_age).await?;
            }
            if ownership == Ownership::Free || seen.indexes == Indexes::Usable {
                refuse_older_format(&database, stored.clone()).await?;
            }
            if seen.indexes == Indexes::Usable {
                match quiet {
                    Some(quiet) => self.observe_quiet(&database, quiet, &mut seen).await?,
                    None => self.observe_activity(&database, stored, &mut seen).await?,
                }
                let pool_phase =
                    pool.and_then(|it| it.status()?.rollout.as_ref()).map(|it| it.phase);
                if [self.phase(), pool_phase].contains(&Some(Phase::Canary)) {
                    seen.load = database.load().await;
                }
            }
            seen.document = Some(plan::Document {
                version: stored.settings.config_version.max(0) as u64,
                settings: (&stored.settings).into(),
                versions: versions(decision, unsupported),
                position: position(stored),
                control: stored.control.clone(),
                ownership,
            });
        }
        Ok((Source { database, stored, indexes: set }, seen))
    }

    fn phase(&self) -> Option<Phase> {
        Some(self.resource.status.as_ref()?.rollout.as_ref()?.phase)
    }

    fn is_settled(&self) -> bool {
        matches!(self.phase(), Some(Phase::Complete | Phase::Aborted | Phase::Queued))
            && self.resource.is_observed()
    }

    /// `None` if this subscription has to be read by itself.
    async fn find_in_overview(&mut self, database: &Database) -> Result<Option<Quiet>, Problem> {
        if !self.is_settled() {
            self.memory.last_change = Some(Instant::now());
        }
        if self.memory.last_change.is_some_and(|time| time.elapsed() < OVERVIEW_AGE) {
            return Ok(None);
        }
        match database.overview(&self.context.cluster_name, OVERVIEW_AGE).await {
            Ok(overview) => Ok(overview.get(&self.resource.spec.key()).cloned()),
            Err(problem) if problem.reason == UNREACHABLE => Err(problem),
            // A missing index, for example, which the subscription's own reads deal with.
            Err(_) => Ok(None),
        }
    }

    async fn observe_quiet(
        &mut self,
        database: &Database,
        quiet: Quiet,
        seen: &mut plan::Database,
    ) -> Result<(), Problem> {
        let now = database.store().await?.now();
        seen.reports = quiet.reports.iter().map(|it| report(it, now)).collect();
        let counted = database.call(|store| count_quiet(store, quiet)).await;
        seen.backlog = counted.map_err(|problem| problem.message);
        self.memory.backlog = Some((Instant::now(), seen.backlog.clone()));
        Ok(())
    }

    async fn ownership(&self, stored: &Subscription) -> Ownership {
        let Some(owner) = stored.owner() else { return Ownership::Free };
        let Owner { cluster, namespace, name } = &owner;
        if owner == self.owner() {
            return Ownership::Ours;
        }
        if *cluster != self.context.cluster_name {
            return Ownership::Theirs(format!("{cluster}/{namespace}/{name}"));
        }
        let prefix = &self.resource.spec.mongodb.collection_prefix;
        let gone = self.context.is_gone(&owner, &stored.key, prefix).await;
        if gone { Ownership::Free } else { Ownership::Theirs(format!("{namespace}/{name}")) }
    }

    async fn observe_activity(
        &mut self,
        database: &Database,
        stored: &Subscription,
        seen: &mut plan::Database,
    ) -> Result<(), Problem> {
        let (key, phase) = (stored.key.clone(), self.phase());
        let read = |store: Store| async move {
            let in_flight = phase == Some(Phase::Draining) && store.has_live_lock(&key).await?;
            let reports = store.worker_reports(&key).await?;
            Ok((reports.iter().map(|it| report(it, store.now())).collect(), in_flight))
        };
        (seen.reports, seen.in_flight) = database.call(read).await?;

        // A slow count must not delay a new version.
        let urgent = phase == Some(Phase::Committing)
            || (phase == Some(Phase::Complete) && !self.is_settled());
        seen.backlog = match &self.memory.backlog {
            Some((counted, backlog)) if urgent || counted.elapsed() < POLL => backlog.clone(),
            _ => {
                let stored = stored.clone();
                let counted = database
                    .call(|store| count(store, stored))
                    .await
                    .map_err(|problem| problem.message);
                self.memory.backlog.insert((Instant::now(), counted)).1.clone()
            }
        };
        Ok(())
    }

    /// A pod whose Secret is missing or unusable would say so only in its Events or its log.
    pub async fn check_sink_secrets(&mut self) -> Result<(), Problem> {
        let config = self.resource.spec.worker_config(None, false);
        let Some(sink) = &config.sink else { return Ok(()) };
        if sink.headers.is_empty() && sink.signing_secret.is_none() && sink.tls_secret.is_none() {
            return Ok(());
        }
        let names = Vec::from_iter(config.secrets().into_keys());
        let secrets =
            self.context.secrets.read(&self.context.cluster, self.resource, names).await?;
        let options = secrets.sink(sink, config.batch).map_err(missing_key)?;
        // Loading certificates takes a while.
        if self.memory.usable_sink.as_ref() == Some(&options) {
            return Ok(());
        }
        let unusable =
            |invalid| Problem::stalled("InvalidSecret", format!("spec.{invalid}. Mend the Secret"));
        HttpSink::new(&options).map_err(unusable)?;
        self.memory.usable_sink = Some(options);
        Ok(())
    }
}

fn missing_key(invalid: crate::model::Invalid) -> Problem {
    Problem::stalled(
        "SecretKeyMissing",
        format!("spec.{invalid}. Mend the Secret, or name another key"),
    )
}

async fn refuse_older_format(database: &Database, stored: Subscription) -> Result<(), Problem> {
    let check = |store: Store| async move {
        if store.needs_migration(&stored).await? {
            Err(store::Error::MigrationRequired(stored.key))
        } else {
            Ok(())
        }
    };
    database.call(check).await
}

fn versions(decision: VersionDecision, unsupported: Option<store::Error>) -> Versions {
    match decision {
        VersionDecision::InSync => Versions::Synced,
        VersionDecision::Replace(_) => {
            unsupported.map_or(Versions::Pending, |why| Versions::Invalid(why.to_string()))
        }
        VersionDecision::Superseded(differences) if differences.is_empty() => Versions::Synced,
        VersionDecision::Superseded(_) => Versions::Superseded,
        VersionDecision::Conflict(differences) => {
            Versions::Conflict(Difference::describe_all(&differences))
        }
    }
}

#[test]
fn a_lower_version_with_the_stored_settings_is_not_superseded() {
    assert_eq!(versions(VersionDecision::Superseded(Vec::new()), None), Versions::Synced);
}
