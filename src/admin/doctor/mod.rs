//! What is wrong with an installation, and the fix for each thing. It changes nothing, and every
//! count stops at a limit.

mod subscription;

use serde::Serialize;
use serde_json::json;

use self::Severity::{Error as Fault, Note, Warning};
use crate::{
    Error, Result,
    store::{IndexSet, IndexState, Store},
};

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
            self.losses(subscription).await?;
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
        const BUILT: &str = "Apply a PulseSubscription or start `pulse worker`: either builds it";
        let mut usable = true;
        for index in self.store.inspect_indexes(needed).await? {
            let (collection, name) = (&index.collection, index.name);
            usable &= index.state == IndexState::Ready || !index.counts_backlog;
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
                    self.report(
                        if index.in_node { Warning } else { Note },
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
