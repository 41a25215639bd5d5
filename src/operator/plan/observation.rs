//! The planner's input: everything that one pass saw, as plain data.

use k8s_openapi::jiff::Timestamp;

use crate::crd::{
    BacklogStatus, IndexProgress, PositionStatus, PulseSubscription, PulseWorkerPool,
    StoredSettings, Strategy, Tally,
};
pub use crate::store::{Control, RestoreProblem};

#[derive(Clone, Debug)]
pub struct Observation<'a> {
    pub resource: &'a PulseSubscription,
    /// The one that the spec names, if it exists.
    pub pool: Option<&'a PulseWorkerPool>,
    /// In whole seconds, as a status keeps them.
    pub now: Timestamp,
    /// The revision that the spec asks for.
    pub target: &'a Revision,
    pub workers: Workers,
    pub database: Result<Database, Problem>,
}

/// What the pacing of an upgrade needs to know of a resource.
pub struct Candidate<'a> {
    pub target: &'a Revision,
    pub has_traffic: bool,
    pub can_proceed: bool,
}

/// How the operator's upgrade stands.
#[derive(Clone, Debug, Default)]
pub struct Upgrade {
    /// Whether a rollout that only upgrades the operator's image may start.
    pub permit: UpgradePermit,
    /// The new image has passed a canary elsewhere.
    pub is_proven: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    pub id: String,
    /// Covers the spec alone, so it stays the same when only the operator has changed.
    pub spec_hash: String,
    pub has_default_image: bool,
    /// As JSON: the stable pods' template, or for a member of a pool its [`crate::crd::Membership`].
    pub template: String,
}

/// Something that keeps the resource from being ready.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub reason: &'static str,
    /// Names the cause and the next step.
    pub message: String,
    /// Only a person can mend it.
    pub stalled: bool,
}

impl Problem {
    pub fn waiting(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), stalled: false }
    }

    pub fn stalled(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), stalled: true }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum UpgradePermit {
    #[default]
    Granted,
    Queued,
    /// The upgrade failed on this resource.
    Held(String),
}

#[derive(Clone, Debug, Default)]
pub struct Workers {
    pub stable: Option<Deployment>,
    pub canary: Option<Deployment>,
    /// Every pod that may still run a process, terminating ones included.
    pub pods: Vec<Pod>,
    /// Selects the stable pods by label.
    pub selector: String,
    /// Why the declared workers cannot be started.
    pub obstacle: Option<Problem>,
    /// Why Kubernetes refused a Deployment on this pass.
    pub refusal: Option<Problem>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deployment {
    pub revision: String,
    pub wanted: u32,
    /// Its controller has seen its spec, so the counts below belong to it.
    pub observed: bool,
    pub replicas: u32,
    pub updated: u32,
    pub ready: u32,
    /// By its own progress deadline, its new pods should be ready by now.
    pub is_overdue: bool,
    /// Why it cannot create pods.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: String,
    pub revision: String,
    /// It is a pool's, and not of the revision that the pool declares.
    pub pool_is_outdated: bool,
    pub canary: bool,
    pub ready: bool,
    pub terminating: bool,
    pub trouble: Option<Trouble>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub message: String,
    /// Waiting will not help: a crash loop, or an image that can never be pulled.
    pub fatal: bool,
}

#[derive(Clone, Debug)]
pub struct Database {
    pub name: String,
    pub document: Option<Document>,
    pub indexes: Indexes,
    /// The error says why it could not be counted.
    pub backlog: Result<Backlog, String>,
    pub reports: Vec<Report>,
    /// Read only during a canary, and only where the account may.
    pub load: Load,
    /// Read only during a drain: a worker of any kind holds a live lock.
    pub in_flight: bool,
}

#[derive(Clone, Debug)]
pub struct Document {
    pub version: u64,
    pub settings: StoredSettings,
    pub versions: Versions,
    pub position: PositionStatus,
    pub control: Control,
    pub ownership: Ownership,
}

/// How the declared settings stand to the stored ones.
#[derive(Clone, Debug, PartialEq)]
pub enum Versions {
    Synced,
    /// The declared version is higher.
    Pending,
    /// It is lower, and the settings differ.
    Superseded,
    /// It is the same, and the settings differ as this says.
    Conflict(String),
    /// It is higher, but cannot be stored, for this reason.
    Invalid(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ownership {
    Ours,
    /// Nobody has claimed it, or its owner is gone.
    Free,
    /// The owner, as the take-over annotation must name it.
    Theirs(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Indexes {
    Usable,
    /// Missing or being built.
    Building(Vec<IndexProgress>),
    Failed(Problem),
}

#[derive(Clone, Debug, Default)]
pub struct Backlog {
    pub counts: BacklogStatus,
    /// When the oldest owed event reaches its time to live.
    pub oldest_expires: Option<Timestamp>,
    /// Read with the counts, so that it changes the status no more often than they do.
    pub position: PositionStatus,
    pub node_consumer_active: bool,
    pub node_last_seen: Option<Timestamp>,
    pub restore_problem: Option<RestoreProblem>,
}

/// What one worker process says of itself.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub pod: String,
    /// Set for a pool, whose pods report for each member.
    pub member: Option<String>,
    pub canary: bool,
    pub tally: Tally,
    pub delivered_lately: bool,
    pub sink_unavailable: bool,
    /// Why its own tries find no connection to the sink.
    pub unreachable: Option<String>,
    /// Under `ordered`, the sink rejects one event after another.
    pub rejecting: bool,
    /// Calls are held back, because the sink said it was busy or timed out.
    pub throttled: bool,
    pub last_error: Option<String>,
    pub key_blocked: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub queued_operations: Option<u64>,
    pub replication_lag_seconds: Option<u64>,
}

impl Load {
    pub fn worse(self, other: Self) -> Self {
        Self {
            queued_operations: self.queued_operations.max(other.queued_operations),
            replication_lag_seconds: self
                .replication_lag_seconds
                .max(other.replication_lag_seconds),
        }
    }
}

impl Workers {
    /// The pods of this revision and track that are meant to run.
    pub fn running<'a>(&'a self, revision: &'a str, canary: bool) -> impl Iterator<Item = &'a Pod> {
        self.pods
            .iter()
            .filter(move |pod| pod.revision == revision && pod.canary == canary && !pod.terminating)
    }

    /// The worst reason why those pods do not run.
    pub fn trouble(&self, revision: &str, canary: bool) -> Option<Trouble> {
        let troubles = self.running(revision, canary).filter_map(|pod| pod.trouble.clone());
        let deployment = if canary { &self.canary } else { &self.stable };
        let failure = deployment.as_ref().and_then(|deployment| deployment.failure.clone());
        troubles
            .chain(failure.map(|message| Trouble { message, fatal: false }))
            .max_by_key(|trouble| trouble.fatal)
    }

    /// No pod of another revision runs, or can be started.
    pub fn all_on(&self, revision: &str) -> bool {
        self.stable.as_ref().is_some_and(|stable| stable.revision == revision)
            && self.canary.as_ref().is_none_or(|canary| canary.revision == revision)
            && self.pods.iter().all(|pod| pod.revision == revision)
    }

    /// No pod runs, or can be started.
    pub fn all_stopped(&self) -> bool {
        let stopped =
            |stable: &Deployment| stable.wanted == 0 && stable.observed && stable.replicas == 0;
        self.pods.is_empty() && self.canary.is_none() && self.stable.as_ref().is_none_or(stopped)
    }
}

impl Observation<'_> {
    pub fn candidate(&self) -> Candidate<'_> {
        let mut reports = self.database.iter().flat_map(|database| &database.reports);
        let has_traffic = reports.any(|report| report.delivered_lately);
        Candidate { target: self.target, has_traffic, can_proceed: self.database.is_ok() }
    }

    /// How many pods are to run it. One that is about to join a pool keeps its own pods until then.
    pub fn replicas(&self) -> u32 {
        let workers = &self.resource.spec.workers;
        let is_in_pool = super::current_pool(self.resource.status.as_ref(), self.target).is_some();
        match (self.pool, &self.workers.stable) {
            (Some(pool), _) if is_in_pool => pool.spec.replicas,
            // A drain has forgotten how many there were, and may yet be aborted.
            (_, Some(own)) if workers.pool.is_some() => {
                own.wanted.max((self.resource.spec.rollout.strategy == Strategy::Drain).into())
            }
            _ => workers.replicas,
        }
    }
}

/// Whether more than `seconds` lie between the two times.
pub fn passed(start: Timestamp, now: Timestamp, seconds: u32) -> bool {
    now.as_second() - start.as_second() > i64::from(seconds)
}
