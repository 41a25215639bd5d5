//! `paused` is needed most when something is wrong, so it is stored even by a pass that cannot
//! observe the subscription, and therefore plans no write.

use super::Pass;
use crate::operator::databases::UNREACHABLE;
use crate::operator::plan::Problem;
use crate::store::Store;

impl Pass<'_> {
    /// A failure is only logged, since the status already reports `problem`.
    pub async fn store_paused_despite(&mut self, problem: &Problem) {
        let paused = self.resource.spec.paused;
        // A second wait for a database that does not answer is worth it only for a change.
        if problem.reason == UNREACHABLE && paused == self.memory.paused {
            return;
        }
        match self.store_paused(paused).await {
            Ok(()) => self.memory.paused = paused,
            Err(failure) => tracing::debug!(error = failure.message, "cannot store paused"),
        }
    }

    async fn store_paused(&self, paused: bool) -> Result<(), Problem> {
        let mut connection = self.connection().await?;
        // The document is where it was last seen, even if the URI now names another database.
        if let Some(known) = self.database_if_changed(&connection) {
            connection.database = Some(known.into());
        }
        let (key, owner) = (self.resource.spec.key(), self.owner());
        let write = |store: Store| async move { store.set_paused(&key, &owner, paused).await };
        self.context.databases.get(connection).call(write).await
    }
}
