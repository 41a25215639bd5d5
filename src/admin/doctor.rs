//! What is wrong with an installation, and the fix for each thing. It changes nothing, and every
//! count stops at a limit.

use std::time::Duration;

use jiff::SignedDuration;
use serde::Serialize;
use serde_json::json;

use self::Severity::{Error as Fault, Note, Warning};
use super::MigrationPlan;
use crate::{
    Error, Result,
    model::{LAST_PART_OF_LIFE, SETTLE_LAG},
    store::{IndexSet, IndexState, Store, Subscription},
};

const COUNT_LIMIT: u64 = 10_000;
/// Events that last less would not outlive an ordinary incident.
const SHORTEST_RETENTION: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Events are not being delivered, or will be lost.
    Error,
    Warning,
    Note,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: &'static str,
    /// A subscription, a topic or a collection.
    pub subject: String,
    pub problem: String,
    pub fix: String,
}

struct Doctor<'a> {
    store: &'a Store,
    findings: Vec<Finding>,
}

/// The most severe first. A group or a topic narrows the checks of subscriptions.
pub async fn diagnose(
    store: &Store,
    group: Option<&str>,
    topic: Option<&str>,
) -> Result<Vec<Finding>> {
    let mut doctor = Doctor { store, findings: Vec::new() };
    doctor.privileges().await?;
    match doctor.installation(group, topic).await {
        Err(error @ Error::Unauthorized(_)) => {
            let fix = "Grant it, then run `pulse doctor` again for the other checks";
            doctor.report(Fault, "MissingPrivilege", store.database_name(), error, fix);
        }
        checked => checked?,
    }
    doctor.findings.sort_by_key(|finding| finding.severity);
    Ok(doctor.findings)
}

fn at_least(count: u64) -> String {
    if count >= COUNT_LIMIT { format!("{count} or more") } else { count.to_string() }
}

fn spoken(duration: Duration) -> String {
    format!("{:#}", SignedDuration::from_secs(duration.as_secs().min(1 << 40) as i64))
}

/// A mongosh statement.
fn drop_index(collection: &str, name: &str) -> String {
    format!("db.getCollection({}).dropIndex({})", json!(collection), json!(name))
}

impl Doctor<'_> {
    fn report(
        &mut self,
        severity: Severity,
        check: &'static str,
        subject: impl ToString,
        problem: impl ToString,
        fix: impl ToString,
    ) {
        let (subject, problem, fix) = (subject.to_string(), problem.to_string(), fix.to_string());
        self.findings.push(Finding { severity, check, subject, problem, fix });
    }

    async fn privileges(&mut self) -> Result<()> {
        let (on_collections, on_cluster) = self.store.missing_privileges().await?;
        for (collection, actions) in on_collections {
            let fix = format!("Grant the role readWrite on {}", self.store.database_name());
            self.report(
                Fault,
                "MissingPrivilege",
                collection,
                format!("This user lacks {}", actions.join(", ")),
                fix,
            );
        }
        if !on_cluster.is_empty() {
            let problem = format!(
                "This user lacks {}, so rollouts cannot see MongoDB's load or an index build's progress",
                on_cluster.join(", ")
            );
            self.report(
                Note,
                "MissingPrivilege",
                "cluster",
                problem,
                "Grant the role clusterMonitor, if you want that",
            );
        }
        Ok(())
    }

    async fn installation(&mut self, group: Option<&str>, topic: Option<&str>) -> Result<()> {
        let (mut subscriptions, mut needed) = (Vec::new(), IndexSet::Unordered);
        for (key, stored) in self.store.find_subscriptions(group, topic).await? {
            match stored {
                Ok(subscription) => {
                    needed = needed.max(IndexSet::for_settings(&subscription.settings));
                    subscriptions.push(subscription);
                }
                Err(error) => self.report(
                    Fault,
                    "UnreadableSubscription",
                    key,
                    error,
                    "Correct that field of the subscription's document",
                ),
            }
        }
        if subscriptions.is_empty() {
            let fix = "If you expected some, check the database, --collection-prefix, --group and --topic";
            self.report(
                Warning,
                "NoSubscriptions",
                self.store.database_name(),
                "No subscription was found",
                fix,
            );
        }
        if !self.indexes(needed).await? {
            let problem = "Subscriptions were not checked, since that would read whole collections";
            self.report(
                Note,
                "ChecksSkipped",
                self.store.database_name(),
                problem,
                "Mend the indexes, and run `pulse doctor` again",
            );
            return Ok(());
        }
        let (mut legacy, mut unmigrated) = (false, false);
        for subscription in &subscriptions {
            unmigrated |= self.format(subscription).await?;
            self.service(subscription).await?;
            self.retention(subscription).await?;
        }
        let topics: std::collections::BTreeSet<_> =
            subscriptions.iter().map(|it| &it.key.topic).collect();
        for topic in topics {
            legacy |= self.legacy_events(topic).await?;
        }
        // What is left over can be judged only with every subscription in view.
        if group.or(topic).is_none() {
            self.leftovers(legacy, unmigrated).await?;
        }
        Ok(())
    }

    /// True if those that the other checks read are usable.
    async fn indexes(&mut self, needed: IndexSet) -> Result<bool> {
        const READ_HERE: [&str; 2] =
            ["pulse_events_topic_sequence_id", "pulse_deliveries_sequence_acquisition"];
        const NOT_IN_NODE: [&str; 4] = ["_workers_", "_topic_pending", "_batches", "_heads_"];
        const BUILT: &str = "Apply a PulseSubscription or start `pulse worker`: either builds it";
        let mut usable = true;
        for index in self.store.inspect_indexes(needed).await? {
            let (collection, name) = (&index.collection, index.name);
            usable &= index.state == IndexState::Ready || !READ_HERE.contains(&name);
            match &index.state {
                IndexState::Ready => {}
                IndexState::Building => self.report(
                    Note,
                    "IndexBuilding",
                    collection,
                    format!("{name} is being built"),
                    "Wait",
                ),
                IndexState::Missing => {
                    let ours = NOT_IN_NODE.iter().any(|part| name.contains(part));
                    self.report(
                        if ours { Note } else { Warning },
                        "MissingIndex",
                        collection,
                        format!("{name} is missing"),
                        BUILT,
                    );
                }
                IndexState::Incompatible { existing, problem } => {
                    let fix = format!(
                        "Drop it, and the right one is built: {}",
                        drop_index(collection, existing)
                    );
                    self.report(
                        Fault,
                        "IncompatibleIndex",
                        collection,
                        format!("{existing}: {problem}"),
                        fix,
                    );
                }
            }
        }
        Ok(usable)
    }

    /// True if it has yet to be migrated.
    async fn format(&mut self, subscription: &Subscription) -> Result<bool> {
        let plan = MigrationPlan::new(self.store, subscription, COUNT_LIMIT).await?;
        let key = &plan.key;
        let fix = match plan.old_worker {
            Some(sign) => {
                format!("Upgrade or stop the old Node worker ({sign}), then run `pulse migrate`")
            }
            None => "Run `pulse migrate`".into(),
        };
        if plan.stranded > 0 {
            let problem = format!(
                "Unfinished deliveries in the old format, which Node 4.5.14 and later never run: {}",
                at_least(plan.stranded)
            );
            self.report(Fault, "StrandedDeliveries", key, problem, &fix);
        }
        if plan.finished > 0 {
            let problem = format!(
                "Finished deliveries in the old format, which cleanup and `pulse dead-letters` do not see: {}",
                at_least(plan.finished)
            );
            self.report(Warning, "OldDeliveries", key, problem, &fix);
        }
        if !plan.obsolete_fields.is_empty() {
            let problem = format!("Its document still has {}", plan.obsolete_fields.join(", "));
            self.report(Warning, "ObsoleteFields", key, problem, &fix);
        }
        Ok(!plan.is_empty())
    }

    async fn service(&mut self, subscription: &Subscription) -> Result<()> {
        let (store, key, now) = (self.store, &subscription.key, self.store.now());
        let backlog = store.backlog(subscription, COUNT_LIMIT).await?;
        if !subscription.lease.is_held(now) && !store.node_consumer_active(subscription).await? {
            let problem = format!(
                "No worker and no Node consumer is running; events owed: {}",
                at_least(backlog.total())
            );
            let fix = "Start its consumer. If it is retired, apply it with deletionPolicy: Delete and delete the resource";
            self.report(Warning, "Unserved", key, problem, fix);
        }
        if let (Some(published), Some(expires)) =
            (backlog.oldest_event_time, backlog.oldest_event_expiry)
        {
            let left = expires.saturating_duration_since(now);
            if left <= expires.saturating_duration_since(published) / LAST_PART_OF_LIFE {
                let problem = format!(
                    "The oldest owed event expires in {}, and will then be lost",
                    spoken(left)
                );
                self.report(Fault, "NearExpiry", key, problem, "Find why it is behind with `pulse status`: mend the sink, unpause it or add workers");
            }
        }
        Ok(())
    }

    async fn retention(&mut self, subscription: &Subscription) -> Result<()> {
        let (key, retry) = (&subscription.key, &subscription.settings.retry);
        let delays = (1..=COUNT_LIMIT as u32).map_while(|attempt| retry.delay_after(attempt));
        let schedule = delays.fold(Duration::ZERO, Duration::saturating_add);
        if let Some(kept) = self.store.observed_event_retention(&key.topic).await?
            && kept < schedule.max(SHORTEST_RETENTION)
        {
            let than = if kept < schedule {
                format!("the {} that its retries take", spoken(schedule))
            } else {
                "an outage may last".into()
            };
            let problem =
                format!("Events are kept for {}, which is less than {than}", spoken(kept));
            self.report(
                Warning,
                "ShortRetention",
                key,
                problem,
                "Raise the publishers' eventRetentionMs or --retention",
            );
        }
        if let Some(kept) = self.store.observed_history_retention(key).await?
            && !kept.is_zero()
            && kept < 2 * SETTLE_LAG
        {
            let problem = format!(
                "Finished deliveries are kept for {}. Dead letters vanish unseen, and a success that Node expires so soon may be delivered again",
                spoken(kept)
            );
            self.report(Warning, "ShortRetention", key, problem, "Raise historyRetentionMs");
        }
        Ok(())
    }

    /// True if the topic has any.
    async fn legacy_events(&mut self, topic: &str) -> Result<bool> {
        let count = self.store.count_legacy_events(topic, COUNT_LIMIT).await?;
        if count > 0 {
            let problem = format!(
                "Events with no sequence, which Node 4.5.15 and later never discover: {}",
                at_least(count)
            );
            let fix = "Run a worker of ours for each group, with or without a sink, and upgrade whatever publishes them";
            self.report(Warning, "EventsWithoutSequence", topic, problem, fix);
        }
        Ok(count > 0)
    }

    async fn leftovers(&mut self, legacy: bool, unmigrated: bool) -> Result<()> {
        for index in self.store.obsolete_indexes().await? {
            if !(legacy && index.serves_legacy_events) {
                let fix = format!(
                    "Once no Node Pulse before 4.5.15 is left: {}",
                    drop_index(&index.collection, &index.name)
                );
                let problem =
                    format!("{} slows every write, and no current version reads it", index.name);
                self.report(Note, "ObsoleteIndex", index.collection, problem, fix);
            }
        }
        if !unmigrated && let Some(history) = self.store.leftover_history().await? {
            let fix =
                format!("Leave it to its TTL, or run db.getCollection({}).drop()", json!(history));
            self.report(Note, "ObsoleteCollection", history, "Nothing reads it any more", fix);
        }
        Ok(())
    }
}
