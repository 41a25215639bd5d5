//! `<prefix>.workers`: what each running worker says about itself. Workers see only MongoDB, so
//! this is how the operator and the command line learn of canary results and outages.

use std::{collections::HashMap, time::Duration};

use bson::{DateTime, RawDocumentBuf, doc};
use serde::{Deserialize, Serialize};

use super::{
    Control, Result, Store,
    indexes::{BY_GROUP_AND_TOPIC, BY_ID},
    query::{by_key, by_keys, collect, key_of, merged},
    shared_query::SharedQuery,
};
use crate::model::{LatestAnswers, SubscriptionKey, Trouble, WorkerId};

/// Three times the longest wait between two reports.
const REPORT_LIFETIME: Duration = Duration::from_mins(1);

/// Its answer is whether all of the reports were there.
pub(super) type Renewals = SharedQuery<WorkerId, bool>;

/// Counts run from the worker's start, in calls.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkerReport {
    #[serde(rename = "_id")]
    pub id: WorkerId,
    /// The pod's or the host's.
    pub name: String,
    pub revision: Option<String>,
    pub canary: bool,
    pub leader: bool,
    /// The version of the settings in use.
    pub config_version: i64,
    /// It has stopped claiming.
    pub paused: bool,
    pub successes: i64,
    /// Every call that did not succeed, refunded or not.
    pub failures: i64,
    pub dead_letters: i64,
    /// Events that became visible after the cursor had passed them.
    pub late_events: i64,
    /// Deliveries that it has claimed and not yet ended.
    pub in_flight: i64,
    /// Set while the sink fails for everything.
    pub outage: Option<Trouble>,
    /// Set while the worker's own tries find no connection to the sink. Only the operator's workers try.
    #[serde(default)]
    pub unreachable: Option<Trouble>,
    /// Set while, under `ordered`, the sink rejects one event after another.
    pub rejecting: Option<Trouble>,
    /// It makes fewer calls than it may, because the sink said it was busy or timed out.
    #[serde(default)]
    pub throttled: bool,
    #[serde(default)]
    pub latest_answers: LatestAnswers,
    pub last_error: Option<String>,
    /// Deliveries behind a failing ordering key fill the look-ahead.
    pub key_blocked: bool,
    pub started_at: DateTime,
    pub updated_at: DateTime,
}

impl WorkerReport {
    /// Why no event can be delivered, if that is so. A sidecar may take a moment to listen.
    pub fn sink_trouble(&self, now: DateTime) -> Option<&Trouble> {
        const TIME_TO_START: Duration = Duration::from_secs(10);
        let lasts = |it: &&Trouble| now.saturating_duration_since(it.since) > TIME_TO_START;
        self.outage.as_ref().or(self.unreachable.as_ref().filter(lasts))
    }
}

impl Control {
    /// Whether these reports show a canary of the revision that is named.
    pub fn canary_runs(&self, reports: &[WorkerReport]) -> bool {
        let named = |it: &WorkerReport| it.canary && it.revision == self.canary_revision;
        self.canary_revision.is_some() && reports.iter().any(named)
    }
}

impl Store {
    pub async fn save_report(&self, key: &SubscriptionKey, report: &WorkerReport) -> Result<()> {
        let expiry = doc! {"expiresAt": report.updated_at.saturating_add_duration(REPORT_LIFETIME)};
        let document = merged(merged(bson::serialize_to_document(report)?, by_key(key)), expiry);
        let (own, document) = (doc! {"_id": &report.id}, RawDocumentBuf::try_from(&document)?);
        self.workers
            .call(|it| async move { it.replace_one(own, document).upsert(true).await })
            .await?;
        Ok(())
    }

    /// Shows that the worker lives, within this time and together with the other workers on this store.
    /// False if its report may be gone.
    pub(crate) async fn renew_report_within(
        &self,
        worker: &WorkerId,
        time: Duration,
    ) -> Result<bool> {
        let renew = |workers| self.clone().renew_reports(workers);
        Ok(*self.routines.report_renewals.ask(worker.clone(), time, renew).await?)
    }

    async fn renew_reports(self, workers: Vec<WorkerId>) -> Result<bool> {
        let (now, count) = (self.now(), workers.len() as u64);
        let times =
            doc! {"updatedAt": now, "expiresAt": now.saturating_add_duration(REPORT_LIFETIME)};
        let these = doc! {"_id": {"$in": workers}};
        Ok(self.workers.update_many(these, doc! {"$set": times}, BY_ID).await? == count)
    }

    pub(crate) async fn remove_report(&self, worker: &WorkerId) -> Result<()> {
        self.workers.delete_many(doc! {"_id": worker}, BY_ID).await.map(drop)
    }

    /// The workers heard from in the last minute. One that stops cleanly is gone at once.
    pub async fn worker_reports(&self, key: &SubscriptionKey) -> Result<Vec<WorkerReport>> {
        Ok(self.reports_of([key]).await?.remove(key).unwrap_or_default())
    }

    pub(super) async fn reports_of(
        &self,
        keys: impl IntoIterator<Item = &SubscriptionKey>,
    ) -> Result<HashMap<SubscriptionKey, Vec<WorkerReport>>> {
        let live = merged(by_keys(keys), doc! {"expiresAt": {"$gt": self.now()}});
        let cursor = self.workers.find(live).hint(BY_GROUP_AND_TOPIC.hint()).await?;
        let mut reports = HashMap::<_, Vec<_>>::new();
        collect(cursor, |document| {
            let report = bson::deserialize_from_slice(document.as_bytes()).ok()?;
            reports.entry(key_of(document)?).or_default().push(report);
            Some(())
        })
        .await?;
        Ok(reports)
    }
}
