//! The controller. Each pass over a resource is observe → [`plan`] (pure) → apply → one status write.
//!
//! Passes over different resources run side by side, each held back only by its own database.

mod api_client;
mod cached;
mod children;
mod cluster;
mod databases;
mod leader;
mod liveness;
mod metrics;
mod objects;
mod orphans;
mod plan;
mod pods;
mod pool;
mod reconcile;
mod secrets;
mod subscription;
mod upgrades;
mod watch;
mod workers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{join_all, select_all};
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::DeserializeGuard;
use kube::runtime::controller::{self, Action};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use crate::crd::{PulseSubscription, PulseWorkerPool};
use crate::worker::{Listen, ListenError, serve_probes};
pub use api_client::api_client;
use cluster::{ApiError, Cluster};
use leader::Election;
use metrics::Metrics;
use reconcile::{Memories, Reconciled};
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
    subscriptions: Arc<Memories<subscription::Memory>>,
    pools: Arc<Memories<plan::Gathering>>,
    /// Left by each member's pass for its pool's, by the member's UID.
    member_readings: Mutex<HashMap<String, Arc<plan::MemberReading>>>,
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
    let (caches, watches): (Vec<_>, Vec<_>) = match options.namespaces.as_slice() {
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
        subscriptions: Arc::default(),
        pools: Arc::default(),
        member_readings: Mutex::default(),
        started: OnceCell::new(),
        options,
        cluster_name,
        caches,
        metrics,
    });
    let controllers = context.caches.iter().zip(watches).flat_map(|(caches, watches)| {
        let subscriptions = serve(&context, caches, watches.subscriptions, &context.subscriptions);
        let pools = serve(&context, caches, watches.pools, &context.pools);
        [watches.work, subscriptions.boxed(), pools.boxed()]
    });
    // None of these ends by itself. If one does, the process exits and is restarted.
    tokio::select! {
        _ = select_all(controllers) => {}
        () = tidy(&context) => {}
        () = orphans::end_orphaned_canaries(&context) => {}
    }
}

async fn serve<R: Reconciled>(
    context: &Arc<Context>,
    caches: &Caches,
    wake_ups: WakeUps<R>,
    memories: &Arc<Memories<R::Memory>>,
) {
    let reconcile = |resource, context| {
        reconcile::reconcile(resource, context, caches.clone(), memories.clone()).boxed()
    };
    let wake_ups = wake_ups.map(Ok::<_, std::convert::Infallible>);
    let retry = |_, error: &ApiError, _| {
        Action::requeue(Duration::from_millis(if error.is_stale() { 200 } else { 5000 }))
    };
    let (store, config) = (R::cache(caches).clone(), controller::Config::default());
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
        let subscriptions = context.all::<PulseSubscription>().map(|it| it.uid());
        let uids: HashSet<_> = subscriptions
            .chain(context.all::<PulseWorkerPool>().map(|it| it.uid()))
            .flatten()
            .collect();
        let exists = |uid: &str| uids.contains(uid);
        if context.subscriptions.forget_unless(exists) > 0 {
            orphans::resource_was_deleted(context);
        }
        if uids.is_empty() {
            context.metrics.liveness.note_progress();
        }
        context.pools.forget_unless(exists);
        context.member_readings.lock().retain(|uid, _| exists(uid));
        context.upgrades.retain(exists);
        context.secrets.forget_unused();
        context.databases.close_unused();
    }
}

impl Context {
    fn all<R: Reconciled>(&self) -> impl Iterator<Item = Arc<DeserializeGuard<R>>> {
        self.caches.iter().flat_map(|caches| R::cache(caches).state())
    }

    /// Waits until the upgrades that an earlier leader began have been counted.
    async fn wait_until_started(&self) {
        let recall = async || {
            let fill = async |caches: &Caches| {
                caches.filled().await;
                caches.pools.wait_until_ready().await
            };
            // A namespace that cannot be watched must not keep the others waiting.
            let filled = join_all(self.caches.iter().map(fill));
            let _ = tokio::time::timeout(Duration::from_secs(10), filled).await;
            self.recall_upgrades::<PulseSubscription>();
            self.recall_upgrades::<PulseWorkerPool>();
        };
        self.started.get_or_init(recall).await;
    }

    fn recall_upgrades<R: Reconciled>(&self) {
        for guarded in self.all::<R>() {
            if let Ok(resource) = &guarded.0 {
                self.upgrades.recall(resource, &resource.revision(&self.options).id);
            }
        }
    }
}

fn qualified_name(resource: &impl kube::Resource) -> String {
    format!("{}/{}", resource.namespace().unwrap_or_default(), resource.name_any())
}
