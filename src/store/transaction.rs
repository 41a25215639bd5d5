//! The leader's transactions, and how its successor ends one that it left open.
//!
//! A transaction locks the subscription document, and MongoDB waits 60 to 90 s before it ends one
//! whose client has died. So the leader notes its session in that document first. A successor that
//! finds the document locked ends that session, which any user may do to its own. A leader whose
//! connection stalls in a transaction ends its own session.

use std::{sync::Arc, time::Duration};

use bson::{Document, RawDocumentBuf, doc};
use futures::FutureExt;
use mongodb::{
    ClientSession,
    options::{ReadConcern, ReadPreference},
};

use super::{
    Error, Result, Store, Subscription,
    connection::majority,
    lease::held_by,
    link::{CALL_DEADLINE, Pool},
    query::{by_key, merged},
};
use crate::model::{LockToken, SubscriptionKey};

pub(super) const SESSION_FIELD: &str = "leaderSession";
/// A write of the subscription document that takes this long probably waits for a transaction.
pub(super) const BLOCKED_AFTER: Duration = Duration::from_secs(1);

/// The session of one leader's transactions. It is started at the first, and again after an error.
#[derive(Default)]
pub(crate) struct LeaderSession(Option<(ClientSession, Arc<Pool>)>);

impl Store {
    /// Updates the subscription and inserts the deliveries in one transaction. If `token` no longer
    /// holds the lease, it does nothing and returns false.
    pub(super) async fn insert_while_leading(
        &self,
        (key, token): (&SubscriptionKey, &LockToken),
        leader: &mut LeaderSession,
        update: Document,
        deliveries: Vec<RawDocumentBuf>,
    ) -> Result<bool> {
        let current = leader.0.take().filter(|(_, pool)| Arc::ptr_eq(pool, &self.link.pool()));
        let (mut session, pool) = match current {
            Some(current) => current,
            None => {
                let pool = self.link.pool();
                let client = pool.database.client().clone();
                let start = async move { client.start_session().await };
                let session = self.link.call_on(pool.clone(), CALL_DEADLINE, start).await?;
                let note = doc! {"$set": {SESSION_FIELD: session.id()}};
                if self.update_subscription(key, held_by(token), note).await?.is_none() {
                    return Ok(false);
                }
                (session, pool)
            }
        };
        let context = (
            pool.database.collection::<Document>(self.subscriptions.name()),
            pool.database.collection::<RawDocumentBuf>(self.deliveries.name()),
            (merged(by_key(key), held_by(token)), update, deliveries),
        );
        let session_id = session.id().clone();
        let transact = async move {
            let transaction = session
                .start_transaction()
                .write_concern(majority())
                .read_concern(ReadConcern::local())
                .selection_criteria(ReadPreference::Primary.into());
            let committed = transaction.and_run(context, |session, context| {
                async move {
                    let (subscriptions, deliveries, (leading, update, documents)) = &*context;
                    let updated = subscriptions.update_one(leading.clone(), update.clone());
                    if updated.session(&mut *session).await?.matched_count == 0 {
                        return Ok(false);
                    }
                    deliveries.insert_many(documents).session(session).await?;
                    Ok(true)
                }
                .boxed()
            });
            Ok((committed.await?, session))
        };
        let answer = self.link.call_on(pool.clone(), CALL_DEADLINE, transact).await;
        if let Err(Error::NoAnswer(_)) = answer {
            // The transaction may still be open, and then it blocks the lease's renewal too.
            self.end_session(key, session_id).await;
        }
        let (committed, session) = answer?;
        leader.0 = Some((session, pool));
        Ok(committed)
    }

    /// Waits for a write that takes the lease from the leader in `seen`. If the write is blocked, it
    /// ends that leader's session.
    pub(super) async fn unblocking<T>(
        &self,
        seen: &Subscription,
        write: impl Future<Output = T>,
    ) -> T {
        let end_session = async {
            tokio::time::sleep(BLOCKED_AFTER).await;
            let session = seen.document.get_document(SESSION_FIELD).ok();
            if let Some(session) = session.and_then(|it| Document::try_from(it).ok()) {
                self.end_session(&seen.key, session).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            written = write => written,
            never = end_session => never,
        }
    }

    async fn end_session(&self, subscription: &SubscriptionKey, id: Document) {
        if let Err(error) = self.admin_command(doc! {"killSessions": [id]}).await {
            tracing::warn!(%subscription, %error, "cannot end a transaction that a leader left open");
        }
    }
}
