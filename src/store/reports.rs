//! `<prefix>.workers`: what each running worker says about itself. Workers see only MongoDB, so
//! this is how the operator and the command line learn of canary results and outages.

use std::time::Duration;

use bson::{DateTime, RawDocumentBuf, doc};
use serde::{Deserialize, Serialize};

use super::{
    Control, Result, Store,
    indexes::{BY_GROUP_AND_TOPIC, BY_ID},
    query::{by_key, collect, merged},
};
use crate::model::{LatestAnswers, SubscriptionKey, Trouble, WorkerId};

/// Three times the longest wait between two reports.
const REPORT_LIFETIME: Duration = Duration::from_secs(60);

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

    pub(crate) async fn remove_report(&self, worker: &WorkerId) -> Result<()> {
        self.workers.delete_many(doc! {"_id": worker}, BY_ID).await.map(drop)
    }

    /// The workers heard from in the last minute. One that stops cleanly is gone at once.
    pub async fn worker_reports(&self, key: &SubscriptionKey) -> Result<Vec<WorkerReport>> {
        let live = merged(by_key(key), doc! {"expiresAt": {"$gt": self.now()}});
        let cursor = self.workers.find(live).hint(BY_GROUP_AND_TOPIC.hint()).await?;
        collect(cursor, |report| bson::deserialize_from_slice(report.as_bytes()).ok()).await
    }
}
