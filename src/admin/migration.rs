//! Converting a subscription of Node Pulse 4.5.9 to 4.5.13 to the one execution model.

use serde::Serialize;

use crate::{
    Error, Result,
    model::SubscriptionKey,
    store::{Converted, OLD_FINISHED, OLD_PENDING, OLD_STATUSES, Store, Subscription},
};

/// What one subscription still has in the old format.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MigrationPlan {
    #[serde(flatten)]
    pub key: SubscriptionKey,
    /// Unfinished deliveries, which Node 4.5.14 and later never run.
    pub stranded: u64,
    pub finished: u64,
    pub obsolete_fields: Vec<&'static str>,
    pub ordered: bool,
    /// What shows that an old worker is still running.
    pub old_worker: Option<&'static str>,
}

impl MigrationPlan {
    /// Each count stops at `limit`.
    pub async fn new(store: &Store, subscription: &Subscription, limit: u64) -> Result<Self> {
        let key = &subscription.key;
        Ok(Self {
            key: key.clone(),
            stranded: store.count_old_deliveries(key, &[OLD_PENDING], limit).await?,
            finished: store.count_old_deliveries(key, &OLD_FINISHED, limit).await?,
            obsolete_fields: subscription.obsolete_fields(),
            ordered: subscription.settings.ordered,
            old_worker: store.sign_of_old_worker(subscription).await?,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.stranded + self.finished == 0 && self.obsolete_fields.is_empty()
    }

    /// Fails while an old worker runs.
    pub fn check(&self) -> Result<()> {
        self.old_worker.map_or(Ok(()), |sign| Err(Error::OldWorker { key: self.key.clone(), sign }))
    }

    /// May be stopped at any point and run again: workers keep away until nothing old is left.
    /// `progress` is told how many more deliveries are converted.
    pub async fn carry_out(
        &self,
        store: &Store,
        mut progress: impl FnMut(u64),
    ) -> Result<Converted> {
        let (key, mut converted) = (&self.key, Converted::default());
        let old_worker = |sign| Error::OldWorker { key: key.clone(), sign };
        for status in OLD_STATUSES {
            loop {
                // Read again for each batch, since an old worker may come back.
                let subscription = store
                    .subscription(key)
                    .await?
                    .ok_or_else(|| Error::NoSubscription(key.clone()))?;
                if let Some(sign) = store.sign_of_old_worker(&subscription).await? {
                    return Err(old_worker(sign));
                }
                match store.convert_old_deliveries(&subscription, status, &mut converted).await? {
                    0 => break,
                    count => progress(count),
                }
            }
        }
        if !store.unset_obsolete_fields(key).await? {
            return Err(old_worker("it has just taken the ordered lock"));
        }
        Ok(converted)
    }
}
