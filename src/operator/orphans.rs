//! Subscription documents whose resource has been deleted.
//!
//! Under `deletionPolicy: Retain` there is no finalizer, so a resource gets no last pass in which
//! to end its canary. The canary's pod does that as it stops. For a pod that could not, each
//! database is searched when it is first opened, and again after any resource has been deleted.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::join_all;
use kube::runtime::reflector::ObjectRef;

use super::Context;
use super::databases::Database;
use super::plan::Problem;
use crate::crd::PulseSubscription;
use crate::model::SubscriptionKey;
use crate::store::{Owner, Store};

const INTERVAL: Duration = Duration::from_secs(5);

impl Context {
    /// Whether `owner`, in this cluster, no longer declares the subscription. Only the API server
    /// can say so: an owner that the operator may not ask about is not gone.
    pub async fn is_gone(&self, owner: &Owner, key: &SubscriptionKey, prefix: &str) -> bool {
        // A resource of the owner's name may since have been made for another subscription.
        let declares = |resource: &PulseSubscription| {
            resource.spec.key() == *key && resource.spec.mongodb.collection_prefix == prefix
        };
        let reference = ObjectRef::new(&owner.name).within(&owner.namespace);
        let cached = self.caches.iter().find_map(|caches| caches.subscriptions.get(&reference));
        if cached.is_some_and(|resource| resource.0.as_ref().is_ok_and(declares)) {
            return false;
        }
        let current = self.cluster.get(&owner.namespace, &owner.name).await;
        current.is_ok_and(|resource| !resource.as_ref().is_some_and(declares))
    }
}

pub async fn end_orphaned_canaries(context: &Context) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let search = async |database: Arc<Database>| {
            if !database.searched_for_orphans.swap(true, Relaxed)
                && let Err(problem) = end_those_in(&database, context).await
            {
                tracing::debug!(error = problem.message, "cannot end orphaned canaries");
                database.searched_for_orphans.store(false, Relaxed);
            }
        };
        join_all(context.databases.connected().into_iter().map(search)).await;
    }
}

/// Asks for another search of every database.
pub fn resource_was_deleted(context: &Context) {
    for database in context.databases.connected() {
        database.searched_for_orphans.store(false, Relaxed);
    }
}

async fn end_those_in(database: &Database, context: &Context) -> Result<(), Problem> {
    let read = |store: Store| async move { store.find_subscriptions(None, None).await };
    for (key, stored) in database.call(read).await? {
        if let Ok(stored) = stored
            && let Some(owner) = stored.owner()
            && let Some(revision) = stored.control.canary_revision
            && owner.cluster == context.cluster_name
            && context.is_gone(&owner, &key, database.collection_prefix()).await
        {
            database.call(|store| async move { store.end_canary(&key, &revision).await }).await?;
        }
    }
    Ok(())
}
