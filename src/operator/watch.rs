//! The caches of one watched namespace, or of the whole cluster, and the wake-ups that they give.

use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use kube::core::DeserializeGuard;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::utils::Backoff;
use kube::runtime::{Predicate, WatchStreamExt, predicates, watcher};
use kube::{Api, Client, ResourceExt};

use super::api_client::API_DEADLINE;
use super::cluster::Kind;
use super::objects::{Budget, Deployment, Pod};
use super::pods::SUBSCRIPTION;
use crate::crd::PulseSubscription;

/// A quiet watch looks like one whose connection has stalled. So the server is asked to end each
/// watch before the client's deadline, and the next goes on from the same resource version.
const WATCH_SECONDS: u32 = API_DEADLINE.as_secs() as u32 - 5;
/// kube's own pause between tries grows to a minute, which would delay recovery.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// One resource that cannot be read must not end the watch of the others.
pub type Guarded = DeserializeGuard<PulseSubscription>;
/// They carry only a name: every pass reads the world afresh.
pub type WakeUps = BoxStream<'static, Result<ObjectRef<Guarded>, watcher::Error>>;

#[derive(Clone)]
pub struct Caches {
    pub subscriptions: Store<Guarded>,
    pub deployments: Store<Deployment>,
    pub budgets: Store<Budget>,
    pub pods: Store<Pod>,
}

impl Caches {
    /// The caches fill as the wake-ups are polled.
    pub fn watch(client: &Client, namespace: Option<&str>) -> (Self, WakeUps) {
        let (subscriptions, changes) =
            cache::<Guarded>(client, namespace, watcher::Config::default());
        // The operator's own writes of status wake nothing.
        let meaningful =
            predicates::generation.combine(predicates::annotations).combine(predicates::finalizers);
        let changes = changes.applied_objects().predicate_filter(meaningful, Default::default());
        let changes = changes.map_ok(|resource| ObjectRef::from_obj(&resource)).boxed();
        let (deployments, deployment_changes) = children(client, namespace);
        let (budgets, budget_changes) = children(client, namespace);
        let (pods, pod_changes) = children(client, namespace);
        let wake_ups =
            stream::select_all([changes, deployment_changes, budget_changes, pod_changes]);
        (Self { subscriptions, deployments, budgets, pods }, wake_ups.boxed())
    }

    /// Before this, an empty cache would read as "no old pod is left".
    pub async fn filled(&self) {
        let _ = tokio::join!(
            self.subscriptions.wait_until_ready(),
            self.deployments.wait_until_ready(),
            self.budgets.wait_until_ready(),
            self.pods.wait_until_ready(),
        );
    }
}

type Changes<K> = BoxStream<'static, Result<watcher::Event<K>, watcher::Error>>;

fn cache<K: Kind>(
    client: &Client,
    namespace: Option<&str>,
    config: watcher::Config,
) -> (Store<K>, Changes<K>) {
    let api = namespace
        .map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
    let (store, writer) = reflector::store();
    // Small pages keep the peak of memory low.
    let config = config.page_size(100).timeout(WATCH_SECONDS);
    let changes = watcher(api, config).backoff(ShortBackoff::default()).modify(|object: &mut K| {
        object.meta_mut().managed_fields = None;
        object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    });
    (store, changes.reflect(writer).boxed())
}

fn children<K: Kind>(client: &Client, namespace: Option<&str>) -> (Store<K>, WakeUps) {
    let (store, changes) =
        cache::<K>(client, namespace, watcher::Config::default().labels(SUBSCRIPTION));
    let owner = |child: K| {
        Some(ObjectRef::new(child.labels().get(SUBSCRIPTION)?).within(&child.namespace()?))
    };
    (
        store,
        changes
            .touched_objects()
            .try_filter_map(move |child| std::future::ready(Ok(owner(child))))
            .boxed(),
    )
}

#[derive(Default)]
struct ShortBackoff(watcher::DefaultBackoff);

impl Iterator for ShortBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        self.0.next().map(|pause| pause.min(LONGEST_PAUSE))
    }
}

impl Backoff for ShortBackoff {
    fn reset(&mut self) {
        self.0.reset();
    }
}
