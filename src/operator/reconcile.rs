//! One resource's reconcile: passes, until one has nothing to follow it at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::core::DeserializeGuard;
use kube::runtime::controller::Action;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::cluster::{ApiError, Kind};
use super::plan::{Next, Notice, Revision};
use super::watch::{Cache, Caches};
use super::workers::Children;
use super::{Context, Options, qualified_name};
use crate::crd::{PulseResource, Status};

/// The longest chain is a first install. The limit only stops a fault from spinning.
const MAX_PASSES: usize = 8;
/// No watch tells of MongoDB, so each resource is looked at this often.
pub const POLL: Duration = Duration::from_secs(5);
/// With many resources the interval grows by this much for each.
const POLL_PER_RESOURCE: Duration = Duration::from_millis(30);
/// With the age of a shared reading, this keeps each backlog under 15 s old.
const LONGEST_POLL: Duration = Duration::from_secs(8);
/// A status whose position alone has moved is written at the uncapped interval, up to this one. That
/// spares the API server when there are many resources.
const LONGEST_POSITION_WAIT: Duration = Duration::from_mins(1);

/// A kind of resource that the operator reconciles.
pub trait Reconciled: Kind + PulseResource {
    /// What is kept between passes. A new leader starts without it.
    type Memory: Default + Send;

    fn cache(caches: &Caches) -> &Cache<Self>;

    /// The revision that the spec asks for, under this operator's options.
    fn revision(&self, options: &Options) -> Revision;

    fn notices(&self, old: &Status, new: &Status) -> Vec<Notice>;

    fn pass(pass: Pass<'_, Self>) -> impl Future<Output = Result<Outcome<Self>, ApiError>> + Send;
}

/// One pass over one resource.
pub struct Pass<'a, R: Reconciled> {
    pub context: &'a Context,
    pub caches: &'a Caches,
    pub resource: &'a R,
    pub children: &'a mut Children,
    pub memory: &'a mut R::Memory,
}

pub enum Outcome<R> {
    /// The status to write.
    Planned(Box<Status>, Next),
    /// The pass has changed the resource, and the next begins with this.
    Changed(Box<R>),
    /// There is no status to write.
    Done(Next),
}

#[derive(Default)]
struct Kept<Memory> {
    /// As last written, and when that was.
    status: Option<(Option<Status>, Instant)>,
    children: Children,
    memory: Memory,
}

/// What is kept of each resource of a kind, by its UID.
#[derive(Default)]
pub struct Memories<Memory>(Mutex<HashMap<String, Arc<tokio::sync::Mutex<Kept<Memory>>>>>);

impl<Memory> Memories<Memory> {
    /// Returns how many it has forgotten.
    pub fn forget_unless(&self, exists: impl Fn(&str) -> bool) -> usize {
        self.0.lock().extract_if(|uid, _| !exists(uid)).count()
    }
}

/// The time, as a status keeps it.
pub fn whole_seconds() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}

pub async fn reconcile<R: Reconciled>(
    guarded: Arc<DeserializeGuard<R>>,
    context: Arc<Context>,
    caches: Caches,
    memories: Arc<Memories<R::Memory>>,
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
    let resources: usize = context.caches.iter().map(|caches| R::cache(caches).len()).sum();
    let (began, interval) = (Instant::now(), POLL_PER_RESOURCE * resources as u32);
    let kept = memories.0.lock().entry(cached.uid().unwrap_or_default()).or_default().clone();
    let position_wait = interval.min(LONGEST_POSITION_WAIT);
    let next = passes(&context, &caches, cached, &mut *kept.lock().await, position_wait).await;
    context.metrics.reconciled(next.as_ref().err().is_none_or(ApiError::is_stale), began.elapsed());

    // Spread, so that resources that were created together are not polled together for ever.
    let later = interval.clamp(POLL, LONGEST_POLL).mul_f64(1.0 + fastrand::f64() / 5.0);
    Ok(Action::requeue(if next? == Next::Later { later } else { later / 5 }))
}

async fn passes<R: Reconciled>(
    context: &Context,
    caches: &Caches,
    cached: &R,
    Kept { status: written, children, memory }: &mut Kept<R::Memory>,
    position_wait: Duration,
) -> Result<Next, ApiError> {
    let mut resource = cached.clone();
    // The status is the rollout's state, so it is never taken from a cache that is behind.
    if let Some((known, _)) = written
        && known.as_ref() != cached.status()
    {
        let (namespace, name) = (cached.namespace().unwrap_or_default(), cached.name_any());
        let fresh = context.cluster.get::<R>(&namespace, &name);
        let Some(fresh) = fresh.await?.filter(|fresh| fresh.uid() == cached.uid()) else {
            return Ok(Next::Later);
        };
        *known = fresh.status().cloned();
        resource = fresh;
    }
    for _ in 0..MAX_PASSES {
        let pass = Pass { context, caches, resource: &resource, children, memory };
        let (status, next) = match R::pass(pass).await? {
            Outcome::Planned(status, next) => (*status, next),
            Outcome::Changed(changed) => {
                resource = *changed;
                continue;
            }
            Outcome::Done(next) => return Ok(next),
        };
        let before = resource.status().cloned().unwrap_or_default();
        let position_may_wait =
            written.as_ref().is_some_and(|(_, at)| at.elapsed() < position_wait);
        let position = if position_may_wait { &status.position } else { &before.position };
        if status != (Status { position: position.clone(), ..before.clone() }) {
            // Noted first: a write that times out may still land.
            *written = Some((Some(status.clone()), Instant::now()));
            let updated =
                context.cluster.replace_field(&resource, "/status", json!(status)).await?;
            for notice in resource.notices(&before, &status) {
                context.cluster.announce(&resource, notice).await;
            }
            resource = updated;
        }
        if next != Next::Now {
            return Ok(next);
        }
    }
    Ok(Next::Soon)
}
