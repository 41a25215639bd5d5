//! Reads and builds a database's indexes, once for all of its subscriptions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::Database;
use crate::crd::IndexProgress;
use crate::operator::cached::Cached;
use crate::operator::plan::{Indexes, Problem};
use crate::store::{Error, IndexReport, IndexSet, IndexState};

#[derive(Default)]
pub(super) struct IndexWork {
    reading: Cached<Result<Indexes, Problem>>,
    builder: Mutex<Option<JoinHandle<()>>>,
    failure: Arc<Mutex<Option<Problem>>>,
}

impl Database {
    fn index_work(&self, set: IndexSet) -> &IndexWork {
        &self.indexes[usize::from(set == IndexSet::Ordered)]
    }

    pub async fn indexes(&self, set: IndexSet, max_age: Duration) -> Result<Indexes, Problem> {
        let work = self.index_work(set);
        let read = async {
            let mut reports =
                self.call(|store| async move { store.inspect_indexes(set).await }).await?;
            reports.retain(|report| report.state != IndexState::Ready);
            if reports.is_empty() {
                return Ok(Indexes::Usable);
            }
            if let Err(incompatible) = reports.iter().try_for_each(IndexReport::check) {
                return Ok(Indexes::Failed(incompatible.into()));
            }
            let mut percents = HashMap::new();
            if reports.iter().any(|report| report.state == IndexState::Building) {
                percents = self
                    .call(|store| async move { store.index_build_progress().await })
                    .await
                    .unwrap_or_default();
            } else if let Some(failure) = work.failure.lock().clone() {
                return Ok(Indexes::Failed(failure));
            }
            let progress = |name: &str| IndexProgress {
                name: name.into(),
                percent: percents.get(name).copied(),
            };
            Ok(Indexes::Building(reports.iter().map(|report| progress(report.name)).collect()))
        };
        work.reading.get(max_age, read).await
    }

    /// Starts building what is missing, unless that is under way. A build may take hours.
    pub fn build_indexes(&self, set: IndexSet) {
        let work = self.index_work(set);
        let mut builder = work.builder.lock();
        let Some(store) = self
            .store
            .get()
            .cloned()
            .filter(|_| builder.as_ref().is_none_or(JoinHandle::is_finished))
        else {
            return;
        };
        let failure = work.failure.clone();
        *builder = Some(tokio::spawn(async move {
            let began = Instant::now();
            // An incompatible index shows in every reading, for just as long as it is there.
            let error = store
                .create_indexes(set)
                .await
                .err()
                .filter(|it| !matches!(it, Error::IncompatibleIndex { .. }));
            let failed = error.is_some();
            *failure.lock() = error.map(build_failure);
            if failed {
                // A build that keeps failing may take only a small part of the server's time.
                tokio::time::sleep(began.elapsed() * 5).await;
            }
        }));
    }
}

fn build_failure(error: Error) -> Problem {
    if error.is_duplicate_key() {
        return Problem::stalled(
            "IndexBuildFailed",
            format!("Remove the duplicates that a unique index refuses. {error}"),
        );
    }
    error.into()
}
