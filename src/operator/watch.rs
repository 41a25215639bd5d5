//! The caches of one watched namespace, or of the whole cluster, and the wake-ups that they give.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::{BoxFuture, FutureExt};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use kube::core::DeserializeGuard;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::utils::Backoff;
use kube::runtime::{Predicate, WatchStreamExt, predicates, watcher};
use kube::{Api, Client, Resource, ResourceExt};

use super::api_client::API_DEADLINE;
use super::cluster::Kind;
use super::objects::{Budget, Deployment, Pod};
use super::pods::{TRACK, members_in};
use crate::crd::{PulseResource, PulseSubscription, PulseWorkerPool};

/// A quiet watch looks like one whose connection has stalled. So the server is asked to end each
/// watch before the client's deadline, and the next goes on from the same resource version.
const WATCH_SECONDS: u32 = API_DEADLINE.as_secs() as u32 - 5;
/// kube's own pause between tries grows to a minute, which would delay recovery.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// One resource that cannot be read must not end the watch of the others.
pub type Cache<R> = Store<DeserializeGuard<R>>;
/// They carry only a name: every pass reads the world afresh.
pub type WakeUps<R> = mpsc::UnboundedReceiver<ObjectRef<DeserializeGuard<R>>>;

#[derive(Clone)]
pub struct Caches {
    pub subscriptions: Cache<PulseSubscription>,
    pub pools: Cache<PulseWorkerPool>,
    pub deployments: Store<Deployment>,
    pub budgets: Store<Budget>,
    pub pods: Store<Pod>,
}

pub struct Watches {
    /// Fills the caches and sends the wake-ups. It never ends.
    pub work: BoxFuture<'static, ()>,
    pub subscriptions: WakeUps<PulseSubscription>,
    pub pools: WakeUps<PulseWorkerPool>,
}

struct Waker<R: Kind>(mpsc::UnboundedSender<ObjectRef<DeserializeGuard<R>>>);

impl<R: Kind + PulseResource> Waker<R> {
    fn wake(&self, name: &str, beside: &impl Resource) {
        let reference = ObjectRef::new(name).within(&beside.namespace().unwrap_or_default());
        self.0.unbounded_send(reference).ok();
    }

    fn wake_owner(&self, child: &impl Resource) {
        child.labels().get(R::LABEL).inspect(|owner| self.wake(owner, child));
    }
}

/// Whom a change wakes.
struct Wakers {
    subscriptions: Waker<PulseSubscription>,
    pools: Waker<PulseWorkerPool>,
    cache: Cache<PulseSubscription>,
}

impl Wakers {
    fn child_changed(&self, child: &impl Resource) {
        self.subscriptions.wake_owner(child);
        self.pools.wake_owner(child);
        members_in(child.meta()).for_each(|(member, _)| self.subscriptions.wake(member, child));
    }

    fn pool_changed(&self, pool: &DeserializeGuard<PulseWorkerPool>) {
        self.pools.wake(&pool.name_any(), pool);
        let names_it = |it: &PulseSubscription| {
            it.spec.workers.pool == pool.meta().name
                && it.metadata.namespace == pool.meta().namespace
        };
        for member in self.cache.state_filter(|it| it.0.as_ref().is_ok_and(names_it)) {
            self.subscriptions.wake(&member.name_any(), pool);
        }
    }
}

impl Caches {
    pub fn watch(client: &Client, namespace: Option<&str>) -> (Self, Watches) {
        let (subscriptions, subscription_changes) = resources(client, namespace);
        let (pools, pool_changes) = resources(client, namespace);
        let (deployments, deployment_changes) = children(client, namespace);
        let (budgets, budget_changes) = children(client, namespace);
        let (pods, pod_changes) = children(client, namespace);

        let (wake_subscription, subscription_wake_ups) = mpsc::unbounded();
        let (wake_pool, pool_wake_ups) = mpsc::unbounded();
        let wakers = Arc::new(Wakers {
            subscriptions: Waker(wake_subscription),
            pools: Waker(wake_pool),
            cache: subscriptions.clone(),
        });
        let work = stream::select_all([
            waking(subscription_changes, &wakers, |wakers, it| {
                wakers.subscriptions.wake(&it.name_any(), it)
            }),
            waking(pool_changes, &wakers, Wakers::pool_changed),
            waking(deployment_changes, &wakers, Wakers::child_changed),
            waking(budget_changes, &wakers, Wakers::child_changed),
            waking(pod_changes, &wakers, Wakers::child_changed),
        ]);
        let watches = Watches {
            work: work.collect().boxed(),
            subscriptions: subscription_wake_ups,
            pools: pool_wake_ups,
        };
        (Self { subscriptions, pools, deployments, budgets, pods }, watches)
    }

    /// The pods in the namespace of `resource` that match. They come in a fixed order, so that a message
    /// names the same pod on every pass.
    pub fn pods_beside(
        &self,
        resource: &impl Resource,
        matches: impl Fn(&Pod) -> bool,
    ) -> Vec<Arc<Pod>> {
        let namespace = &resource.meta().namespace;
        let mut pods =
            self.pods.state_filter(|pod| pod.meta().namespace == *namespace && matches(pod));
        pods.sort_by_key(|pod| pod.name_any());
        pods
    }

    /// Before this, an empty cache would read as "no old pod is left". It does not wait for the pools,
    /// whose definition may not be installed. Their members then wait for them, and nobody else does.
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

type Changed<K> = BoxStream<'static, Result<K, watcher::Error>>;

/// The operator's own writes of status are no change.
fn resources<R: Kind>(
    client: &Client,
    namespace: Option<&str>,
) -> (Cache<R>, Changed<DeserializeGuard<R>>) {
    let (store, changes) = cache(client, namespace, watcher::Config::default());
    let meaningful =
        predicates::generation.combine(predicates::annotations).combine(predicates::finalizers);
    (store, changes.applied_objects().predicate_filter(meaningful, Default::default()).boxed())
}

fn children<K: Kind>(client: &Client, namespace: Option<&str>) -> (Store<K>, Changed<K>) {
    let (store, changes) = cache(client, namespace, watcher::Config::default().labels(TRACK));
    (store, changes.touched_objects().boxed())
}

fn waking<K: Kind>(
    changes: Changed<K>,
    wakers: &Arc<Wakers>,
    wake: fn(&Wakers, &K),
) -> BoxStream<'static, ()> {
    let wakers = wakers.clone();
    let warn = |error| tracing::warn!(kind = &*K::kind(&()), %error, "a watch has failed");
    changes.map_ok(move |it| wake(&wakers, &it)).map(move |it| it.unwrap_or_else(warn)).boxed()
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
