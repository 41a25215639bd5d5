//! The controller. Each pass over a resource is observe → [`plan`] (pure) → apply → one status write.
//!
//! Passes over different resources run side by side, each held back only by its own database.

mod api_client;
mod apply;
mod cached;
mod children;
mod cluster;
mod databases;
mod deletion;
mod leader;
mod liveness;
mod metrics;
mod objects;
mod observe;
mod orphans;
mod pausing;
mod plan;
mod pods;
mod readings;
mod reconcile;
mod secrets;
mod upgrades;
mod watch;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{join_all, select_all};
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::controller::{self, Action};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use crate::worker::{Listen, ListenError, serve_probes};
pub use api_client::api_client;
use cluster::{ApiError, Cluster};
use leader::Election;
use metrics::Metrics;
use reconcile::Memory;
use watch::{Caches, WakeUps};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The workers' default image.
    pub worker_image: String,
    pub worker_image_pull_policy: Option<String>,
    /// Empty for all.
    pub namespaces: Vec<String>,
    /// The UID of `kube-system` if absent.
    pub cluster_name: Option<String>,
    pub max_concurrent_rollouts: usize,
    /// Lets a URI name the operator's own files and cloud identity.
    pub allow_ambient_credentials: bool,
    /// Unique among the operator's replicas.
    pub identity: String,
    /// Where the leader's Lease is; the client's default namespace if absent.
    pub lease_namespace: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("cannot use the Kubernetes API: {0}")]
    Client(#[from] kube::Error),
    #[error(
        "cannot read the namespace kube-system, whose UID names this cluster ({0}); set PULSE_CLUSTER_NAME"
    )]
    ClusterName(String),
    #[error("lost the leader's Lease; stopping, so that another replica can act")]
    Deposed,
    #[error("the controller has crashed")]
    Crashed,
}

/// What all reconciles share.
struct Context {
    options: Options,
    cluster_name: String,
    cluster: Cluster,
    /// One for each of `options.namespaces`, or one for the whole cluster.
    caches: Vec<Caches>,
    secrets: secrets::Secrets,
    databases: databases::Databases,
    upgrades: upgrades::Upgrades,
    /// By the resource's UID.
    memories: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Memory>>>>,
    metrics: Arc<Metrics>,
    started: OnceCell<()>,
}

/// Serves health and metrics on `listen`, and reconciles whenever this process leads, until `shutdown`.
pub async fn run(
    config: kube::Config,
    options: Options,
    listen: Listen,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let metrics = Arc::new(Metrics::new());
    let _probes = serve_probes(listen, metrics.clone()).await?;
    let client = api_client(config.clone())?;
    let cluster_name = cluster_name(&client, &options).await?;
    let namespace = options.lease_namespace.as_deref().unwrap_or(client.default_namespace());
    // With a pool of its own, a renewal cannot meet one stalled connection after another.
    let mut election = Election::new(api_client(config)?, namespace, options.identity.clone());

    let lead = async {
        election.win(|| metrics.ready.store(true, Ordering::Relaxed)).await;
        tracing::info!(cluster = cluster_name, "leading");
        // In a task of its own, so that a burst of reconciles cannot make a renewal late.
        let control =
            AbortOnDropHandle::new(tokio::spawn(control(client, options, cluster_name, metrics)));
        tokio::select! {
            () = election.lose() => Error::Deposed,
            _ = control => Error::Crashed,
        }
    };
    // Any pass may be cut short, so stopping needs no grace.
    tokio::select! {
        error = lead => return Err(error),
        () = shutdown => {}
    }
    if let Err(error) = election.resign().await {
        tracing::warn!(%error, "cannot release the leader's Lease");
    }
    Ok(())
}

async fn cluster_name(client: &Client, options: &Options) -> Result<String, Error> {
    if let Some(name) = &options.cluster_name {
        return Ok(name.clone());
    }
    let namespaces = Api::<Namespace>::all(client.clone());
    let system = namespaces.get_metadata("kube-system").await.map_err(ApiError::from);
    Ok(system.map_err(|error| Error::ClusterName(error.to_string()))?.uid().unwrap_or_default())
}

async fn control(client: Client, options: Options, cluster_name: String, metrics: Arc<Metrics>) {
    let (caches, wake_ups): (Vec<_>, Vec<_>) = match options.namespaces.as_slice() {
        [] => [Caches::watch(&client, None)].into_iter().unzip(),
        namespaces => {
            namespaces.iter().map(|namespace| Caches::watch(&client, Some(namespace))).unzip()
        }
    };
    metrics.liveness.note_progress();
    metrics.caches.get_or_init(|| caches.clone());
    let context = Arc::new(Context {
        cluster: Cluster::new(client, options.identity.clone()),
        secrets: secrets::Secrets::default(),
        databases: databases::Databases::new(options.allow_ambient_credentials),
        upgrades: upgrades::Upgrades::new(options.max_concurrent_rollouts),
        memories: Mutex::default(),
        started: OnceCell::new(),
        options,
        cluster_name,
        caches,
        metrics,
    });
    let controllers = context
        .caches
        .iter()
        .zip(wake_ups)
        .map(|(caches, wake_ups)| Box::pin(serve(&context, caches, wake_ups)));
    // None of these ends by itself. If one does, the process exits and is restarted.
    tokio::select! {
        _ = select_all(controllers) => {}
        () = tidy(&context) => {}
        () = orphans::end_orphaned_canaries(&context) => {}
    }
}

async fn serve(context: &Arc<Context>, caches: &Caches, wake_ups: WakeUps) {
    let reconcile =
        |resource, context| Box::pin(reconcile::reconcile(resource, context, caches.clone()));
    let retry = |_, error: &ApiError, _| {
        Action::requeue(Duration::from_millis(if error.is_stale() { 200 } else { 5000 }))
    };
    let (store, config) = (caches.subscriptions.clone(), controller::Config::default());
    let mut outcomes =
        controller::applier(reconcile, retry, context.clone(), store, wake_ups, config).boxed();
    while let Some(outcome) = outcomes.next().await {
        if matches!(outcome, Ok(_) | Err(controller::Error::ReconcilerFailed(..))) {
            context.metrics.liveness.note_progress();
        }
        match outcome {
            Ok(_) | Err(controller::Error::ObjectNotFound(_)) => {}
            Err(controller::Error::ReconcilerFailed(error, _)) if error.is_stale() => {}
            Err(error) => tracing::warn!("{error}"),
        }
    }
}

/// Drops what was kept for resources, Secrets and databases that are gone.
async fn tidy(context: &Context) {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        let resources = context.caches.iter().flat_map(|caches| caches.subscriptions.state());
        let (uids, names): (HashSet<_>, HashSet<_>) = resources
            .map(|resource| (resource.uid().unwrap_or_default(), qualified_name(&*resource)))
            .unzip();
        let deleted = context.memories.lock().extract_if(|uid, _| !uids.contains(uid)).count();
        if deleted > 0 {
            orphans::resource_was_deleted(context);
        }
        if context.memories.lock().is_empty() {
            context.metrics.liveness.note_progress();
        }
        context.upgrades.retain(|name| names.contains(name));
        context.secrets.forget_unused();
        context.databases.close_unused();
    }
}

impl Context {
    /// Waits until the upgrades that an earlier leader began have been counted.
    async fn wait_until_started(&self) {
        let recall = async || {
            // A namespace that cannot be watched must not keep the others waiting.
            let filled = join_all(self.caches.iter().map(Caches::filled));
            let _ = tokio::time::timeout(Duration::from_secs(10), filled).await;
            for guarded in self.caches.iter().flat_map(|caches| caches.subscriptions.state()) {
                let Ok(resource) = &guarded.0 else { continue };
                let Some(status) = &resource.status else { continue };
                self.upgrades.recall(
                    qualified_name(resource),
                    status,
                    &pods::revision(resource, &self.options).id,
                );
            }
        };
        self.started.get_or_init(recall).await;
    }
}

fn qualified_name(resource: &impl kube::Resource) -> String {
    format!("{}/{}", resource.namespace().unwrap_or_default(), resource.name_any())
}
