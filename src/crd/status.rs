//! What the operator reports, of a subscription or a pool. Each kind's definition leaves out the fields
//! that belong to the other. It is also the operator's only memory: see [`RolloutStatus`].

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Requests, StoredSettings};

/// What the operator last saw and did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The generation that this status describes; -1 until the operator has seen the resource.
    #[serde(default = "unobserved")]
    pub observed_generation: i64,
    /// The worst thing that is true, as the reason of a condition or `UpgradeFailed`; or else `Ready`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The same, in a sentence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// `Ready`, `Reconciling`, `Stalled` and `WorkersAvailable`. A subscription also has `IndexesReady`, `ConfigSynced` and `BacklogHealthy`, and a pool `MembersHealthy`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// The database that holds the subscription.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub database: Option<String>,
    /// The version stored in MongoDB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_version: Option<u64>,
    /// The settings stored in MongoDB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<StoredSettings>,
    /// Worker pods, not counting a canary.
    #[serde(default)]
    pub replicas: u32,
    /// Those of them that are ready.
    #[serde(default)]
    pub ready_replicas: u32,
    /// The label selector of those pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
    /// How many subscriptions name this pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub members: Option<u32>,
    /// Those of them that are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_members: Option<u32>,
    /// The pools that are to run this subscription. During a move there are two.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<Membership>,
    /// The events that are still owed. For a pool, the sum over its members that are not paused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backlog: Option<BacklogStatus>,
    /// The current or last rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<RolloutStatus>,
    /// True if a Node service was seen consuming in the last five minutes. It is never false, because an idle Node consumer leaves no trace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_consumer_active: Option<bool>,
    /// When a Node service was last seen, to the minute. It may have been running ever since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_last_seen: Option<Time>,
    /// A hash of the sink and the handler that the subscription began with, or that last took an event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proven_sink: Option<String>,
    /// The last known position in the topic, from which a deleted subscription document is made again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<PositionStatus>,
    /// The annotations that have been acted on. Each value acts once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handled: Option<Requests>,
}

fn unobserved() -> i64 {
    -1
}

/// Whether a reason says that something is wrong. The others are part of any rollout.
pub(crate) fn is_trouble(reason: &str) -> bool {
    const ROUTINE: [&str; 9] = [
        "Ready",
        "BuildingIndexes",
        "AwaitingRollout",
        "Canary",
        "Draining",
        "Rolling",
        "Committing",
        "NotStarted",
        "WorkersUnavailable",
    ];
    !ROUTINE.contains(&reason)
}

impl Status {
    /// The reason, if it says that something is wrong.
    pub fn trouble(&self) -> Option<&str> {
        self.reason.as_deref().filter(|reason| is_trouble(reason))
    }

    /// The condition of this type, if it has been reported.
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    /// Whether the condition of this type is reported as true.
    pub fn is(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(|condition| condition.status == "True")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Membership {
    /// The pool's name.
    pub pool: String,
    /// The subscription's revision that the pool is to run.
    pub revision: String,
    /// What the pool's pods are told of it, as JSON.
    pub config: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BacklogStatus {
    /// `undiscovered` + `pending` + `inFlight`.
    pub total: u64,
    /// Events that have no delivery yet. That includes the calls of about the last 250 ms.
    pub undiscovered: u64,
    /// Events that wait for a worker or for their next attempt.
    pub pending: u64,
    /// Events that a worker has claimed. Most calls end before they are counted here.
    pub in_flight: u64,
    /// Pending events that have failed before.
    pub retrying: u64,
    /// Events that were given up on.
    pub dead_letters: u64,
    /// When the oldest owed event was published.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub oldest_event_time: Option<Time>,
    /// Counting stopped at a limit, so the figures are lower bounds.
    pub approximate: bool,
    /// Events that expired while they were owed. Present for 24 hours after the last such loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expired: Option<ExpiredStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExpiredStatus {
    /// How many are known to be lost.
    pub events: u64,
    /// Others may have expired without being counted.
    pub maybe_more: bool,
    /// The start of the period in which they were published.
    pub from: Time,
    /// Its end.
    pub until: Time,
    /// The same, in a sentence.
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PositionStatus {
    /// The seconds of the event's `sequence`; 0 at the start of the topic.
    pub seconds: u32,
    /// Its increment.
    pub increment: u32,
    /// The event's id.
    pub event_id: String,
}

/// Everything that a restarted operator needs in order to go on with a rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStatus {
    /// `WaitingForIndexes`, `Queued`, `Canary`, `Draining`, `Rolling`, `Committing`, `Complete` or `Aborted`.
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    /// When the progress deadline began to run. Absent while it does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progressing_since: Option<Time>,
    /// The revision that is being rolled out, or was aborted: a hash of the pod template.
    pub revision: String,
    /// The revision that last rolled out in full.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_revision: Option<String>,
    /// What the rollout waits for, or how it ended, in one word.
    pub reason: String,
    /// The same, in a sentence.
    pub message: String,
    /// The rollout comes from an upgrade of the operator alone. It takes its turn, and leaves `Ready` as it is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub upgrade: bool,
    /// No worker runs until the settings are stored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drained: bool,
    /// The index builds that are waited for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub indexes: Vec<IndexProgress>,
    /// The canary's figures.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<CanaryStatus>,
    /// A hash of the fields of `spec` that made `revision`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec_hash: Option<String>,
    /// A hash of the fields of `spec` that made `stableRevision`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_spec_hash: Option<String>,
    /// The stable revision's pod template, or its entry of `pools`, as JSON. The workers are put right from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stable_template: Option<String>,
}

impl RolloutStatus {
    /// The reason of a `Rolling` phase that has stopped making progress.
    pub const FAILED: &str = "RolloutFailed";

    /// It gets no further without a person.
    pub fn has_failed(&self) -> bool {
        self.phase == Phase::Aborted || self.phase == Phase::Rolling && self.reason == Self::FAILED
    }

    /// Its canary has passed, and the workers are being moved.
    pub fn is_promoted(&self) -> bool {
        self.phase == Phase::Rolling
            && self.canary.as_ref().is_some_and(|it| it.promotion.is_some())
    }

    /// A first install has nothing to go back to, and a commit cannot be taken back. After a drain's
    /// commit, an abort brings back the pods alone, as a revert would.
    pub fn can_abort(&self) -> bool {
        self.stable_revision.is_some()
            && !matches!(self.phase, Phase::Committing | Phase::Complete | Phase::Aborted)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    WaitingForIndexes,
    Queued,
    Canary,
    Draining,
    Rolling,
    Committing,
    Complete,
    Aborted,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct IndexProgress {
    /// The index's name.
    pub name: String,
    /// How much of the build's current stage is done, if MongoDB says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub percent: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CanaryStatus {
    /// Since when the canary has been ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_since: Option<Time>,
    /// Why it was promoted, once it has been.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub promotion: Option<String>,
    /// What the canary has delivered.
    #[serde(flatten)]
    pub tally: Tally,
    /// What the stable pods have delivered meanwhile.
    pub stable: Tally,
    /// What they had delivered before the canary.
    pub baseline: Tally,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tally {
    /// Calls that succeeded.
    pub successes: u64,
    /// Calls that failed.
    pub failures: u64,
}
