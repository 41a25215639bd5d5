//! What a rollout waits for: index builds, the server's load, and deliveries in flight.
//!
//! The first two need the role `clusterMonitor`. Without it they are simply not known.

use std::collections::HashMap;

use bson::{Bson, Document, doc};

use super::collection::Cursor;
use super::indexes::DELIVERIES_BY_STATUS;
use super::query::{admin, by_key, count_in, merged};
use super::{CALL_DEADLINE, DeliveryStatus, Result, Store};
use crate::model::SubscriptionKey;

impl Store {
    /// How far each running build is through its current stage, in percent, by index name.
    pub async fn index_build_progress(&self) -> Result<HashMap<String, u32>> {
        let collections = [&self.events, &self.deliveries]
            .map(|it| format!("{}.{}", self.database_name(), it.name()));
        let pipeline = [
            doc! {"$currentOp": {"allUsers": true}},
            doc! {"$match": {"ns": {"$in": collections.as_slice()}, "progress.total": {"$gt": 0}}},
            doc! {"$unwind": "$command.indexes"},
            doc! {"$project": {
                "name": "$command.indexes.name",
                "percent": {"$toInt": {"$divide": [{"$multiply": ["$progress.done", 100]}, "$progress.total"]}},
            }},
        ];
        let list = |it| async move { admin(&it).aggregate(pipeline).batch().await };
        let builds =
            Cursor::open(self.link.clone(), CALL_DEADLINE, list).await?.documents().await?;
        let read = |build: &Document| {
            Some((
                build.get_str("name").ok()?.into(),
                build.get_i32("percent").ok()?.clamp(0, 100) as u32,
            ))
        };
        Ok(builds.iter().filter_map(read).collect())
    }

    /// Operations that wait for a lock or for a turn in the storage engine.
    pub async fn queued_operations(&self) -> Result<u64> {
        let command = doc! {"serverStatus": 1, "metrics": 0, "wiredTiger": 0, "locks": 0};
        let status = self.admin_command(command).await?;
        Ok(count_in(status.get_document("globalLock")?.get_document("currentQueue")?, "total"))
    }

    /// How far the slowest secondary is behind. `hello` lists no hidden or delayed member, and those
    /// are left out: they may be behind on purpose.
    pub async fn replication_lag_seconds(&self) -> Result<u64> {
        let hello = self.command(doc! {"hello": 1}).await?;
        let visible: Vec<_> = ["hosts", "passives"]
            .iter()
            .filter_map(|list| hello.get_array(list).ok())
            .flatten()
            .collect();
        let status = Document::try_from(self.admin_command(doc! {"replSetGetStatus": 1}).await?)?;
        let members = status.get_array("members")?.iter().filter_map(Bson::as_document);
        let applied: Vec<_> = members
            .filter(|member| matches!(member.get_str("stateStr"), Ok("PRIMARY" | "SECONDARY")))
            .filter(|member| member.get("name").is_some_and(|name| visible.contains(&name)))
            .filter_map(|member| member.get_datetime("optimeDate").ok())
            .collect();
        let span = applied.iter().max().zip(applied.iter().min());
        Ok(span.map_or(0, |(newest, oldest)| newest.saturating_duration_since(**oldest).as_secs()))
    }

    /// Whether any worker holds a lock that has not expired. Uses the status index.
    pub async fn has_live_lock(&self, key: &SubscriptionKey) -> Result<bool> {
        let live = merged(
            by_key(key),
            doc! {"status": DeliveryStatus::Processing, "lockedUntil": {"$gt": self.now()}},
        );
        Ok(self.count(&self.deliveries, live, DELIVERIES_BY_STATUS, 1).await? > 0)
    }
}
