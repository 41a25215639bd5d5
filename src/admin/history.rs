//! What happened to events.

use super::{HistoryPage, HistoryQuery};
use crate::{Result, store::Store};

/// The last ten attempts of each delivery that is still stored. Successes are cleaned up within
/// minutes, and dead letters stay for the history retention.
#[derive(Clone)]
pub struct History {
    store: Store,
}

impl History {
    pub fn new(store: Store) -> Self {
        Self { store }
    }

    /// One page of attempts, newest first. The future may be dropped at any point.
    pub async fn find(&self, query: HistoryQuery) -> Result<HistoryPage> {
        let store = self.store.clone();
        let search = tokio::spawn(async move { store.history(&query).await });
        search.await.unwrap_or(Err(crate::Error::Closed))
    }
}
