//! What every task of a consumer is given. No task decides anything through it.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Notify, watch};

use super::{Pool, Stats, Tuning};
use crate::{
    model::{DeclaredSettings, SubscriptionKey, WorkerId},
    store::{Error, Store, Subscription},
};

/// How long a task waits after a failed query.
pub(super) const ERROR_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct ConsumerOptions {
    pub tuning: Tuning,
    /// Settings to apply by the version rules. With none, the document must exist.
    pub declared: Option<DeclaredSettings>,
    /// Discover and maintain, but claim nothing.
    pub paused: bool,
    pub pool: Pool,
    /// Shown in reports: the pod's or the host's name.
    pub name: String,
    pub revision: Option<String>,
    /// Try a new revision on a share of the deliveries, at no cost to them.
    pub canary: bool,
}

impl ConsumerOptions {
    pub fn named_after_host() -> Self {
        let name = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME"));
        Self {
            name: name.unwrap_or_else(|_| format!("process-{}", std::process::id())),
            ..Self::default()
        }
    }

    /// The stored control outlives its resource, so only the operator's own workers heed it.
    pub(super) fn is_the_operators(&self) -> bool {
        self.declared.is_none()
    }

    pub(super) fn is_paused(&self, subscription: &Subscription) -> bool {
        self.paused || self.is_the_operators() && subscription.control.paused
    }
}

pub(super) struct Context {
    pub store: Store,
    pub key: SubscriptionKey,
    pub id: WorkerId,
    pub options: ConsumerOptions,
    pub stats: Stats,
    /// The document as the supervisor last read it. A change of its settings or its control is
    /// announced, and other changes are not.
    pub document: watch::Receiver<Arc<Subscription>>,
    /// Tells the leader to check the indexes, since a query that names a dropped one fails.
    pub query_failed: Notify,
}

impl Context {
    pub fn tuning(&self) -> &Tuning {
        &self.options.tuning
    }

    pub fn subscription(&self) -> Arc<Subscription> {
        self.document.borrow().clone()
    }

    pub fn log_failure(&self, task: &str, error: &Error) {
        self.query_failed.notify_one();
        tracing::warn!(subscription = %self.key, %error, "{task} failed and will be tried again");
    }
}
