//! Turns what was seen and planned into the status's conditions and counts.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use super::rollout::Situation;
use super::{Database, Document, Indexes, Observation, Ownership, Problem, Versions, backlog};
use crate::crd::{Phase, PulseResource, RolloutStatus, Status, is_trouble};
use crate::model::truncate;

/// Kubernetes allows a condition's message 32,768 bytes, and a character may take three.
const LONGEST_MESSAGE: usize = 10_000;

/// The message of good news, or the problem.
pub type Finding = Result<(&'static str, String), Problem>;

/// What a subscription or a pool has found, beyond its workers and its rollout.
pub struct Own {
    pub generation: Option<i64>,
    /// It keeps the resource from being ready.
    pub blocker: Option<Problem>,
    pub ready_message: &'static str,
    /// Its pool is replacing its pods for an upgrade of the operator.
    pub is_upgraded_by_pool: bool,
    /// The conditions that are listed before and after `WorkersAvailable`, each with its finding if that
    /// is known.
    pub before_workers: Vec<(&'static str, Option<Finding>)>,
    pub after_workers: Vec<(&'static str, Option<Finding>)>,
    /// The reason and the message of those that are not known.
    pub unknown: (&'static str, String),
}

/// Completes a subscription's `status`. `blocker` is what kept the rollout from taking a step, if anything did.
pub fn describe(
    seen: &Observation,
    situation: &Situation,
    blocker: Option<Problem>,
    status: &mut Status,
) {
    let owned = seen.database.as_ref().ok().and_then(|database| {
        let document =
            database.document.as_ref().filter(|document| document.ownership == Ownership::Ours)?;
        Some((database, document))
    });
    let counted = owned.and_then(|(database, _)| database.backlog.as_ref().ok());
    status.backlog = counted.map(|backlog| backlog.counts.clone());
    status.node_consumer_active =
        counted.and_then(|backlog| backlog.node_consumer_active.then_some(true));
    status.node_last_seen =
        status.node_last_seen.take().max(counted.and_then(|it| it.node_last_seen).map(Time));

    let indexes = owned.map(|(database, _)| indexes_ready(database));
    let config = owned.map(|(_, document)| config_synced(seen, document));
    let health = owned.zip(counted).map(|((database, _), counted)| {
        let problem = backlog::problem(seen, counted, &database.reports);
        problem.map_or(Ok(("WithinThreshold", "The backlog is within its threshold".into())), Err)
    });
    let unknown = match (&blocker, owned.map(|(database, _)| &database.backlog)) {
        (_, Some(Err(why))) => ("NotCounted", why.clone()),
        (Some(blocker), _) => (blocker.reason, "Not known: see the Ready condition".into()),
        (None, _) => ("NotCounted", String::new()),
    };
    let own = Own {
        generation: seen.resource.metadata.generation,
        blocker: blocker.or_else(|| indexes.clone()?.err()),
        ready_message: "The subscription is stored and its workers run",
        is_upgraded_by_pool: seen
            .pool
            .and_then(|it| it.status())
            .is_some_and(|it| upgrade_replaces_pods(it, situation.now)),
        before_workers: vec![("IndexesReady", indexes), ("ConfigSynced", config)],
        after_workers: vec![("BacklogHealthy", health)],
        unknown,
    };
    complete(situation, own, status);
}

/// Also while the pods of an aborted upgrade give way to those from before it.
fn upgrade_replaces_pods(status: &Status, now: Timestamp) -> bool {
    const TIME_TO_GO_BACK: SignedDuration = SignedDuration::from_mins(2);
    status.rollout.as_ref().filter(|it| it.upgrade).is_some_and(|it| match it.phase {
        Phase::Aborted => now.duration_since(it.since.0) < TIME_TO_GO_BACK,
        Phase::Draining | Phase::Rolling => !it.has_failed(),
        _ => false,
    })
}

/// Sets the counts of workers, the conditions and the reason.
pub fn complete(seen: &Situation, own: Own, status: &mut Status) {
    let stable = seen.workers.stable.clone().unwrap_or_default();
    status.observed_generation = own.generation.unwrap_or_default();
    status.replicas = stable.replicas;
    status.ready_replicas = stable.ready;
    status.selector = Some(seen.workers.selector.clone());

    // Nobody who owns the resource has asked for an upgrade, so that must fail none of their deploys.
    let (workers, rollout) = (workers_available(seen, status), status.rollout.as_ref());
    let is_upgrade = rollout.is_some_and(|it| it.upgrade);
    let is_replacing_pods =
        status.is("Ready") && (own.is_upgraded_by_pool || upgrade_replaces_pods(status, seen.now));
    // An abort already says why Kubernetes refused its canary.
    let is_aborted = rollout.is_some_and(|it| it.phase == Phase::Aborted);
    let problem = (own.blocker)
        .or_else(|| seen.workers.refusal.clone().filter(|_| !is_aborted && !is_upgrade))
        .or_else(|| rollout.filter(|_| !is_upgrade).and_then(rollout_problem))
        .or_else(|| workers.clone().err().filter(|_| !is_replacing_pods));
    let ready = problem.clone().map_or(Ok(("Ready", own.ready_message.into())), Err);

    let before = std::mem::take(&mut status.conditions);
    let mut set = |kind: &str, value: &str, (reason, message): (&str, String)| {
        let unchanged = before.iter().find(|old| old.type_ == kind && old.status == value);
        status.conditions.push(Condition {
            type_: kind.into(),
            status: value.into(),
            reason: reason.into(),
            message: truncate(&message, LONGEST_MESSAGE),
            observed_generation: Some(status.observed_generation),
            last_transition_time: unchanged
                .map_or(Time(seen.now), |old| old.last_transition_time.clone()),
        });
    };
    let findings = [("Ready", Some(ready))].into_iter().chain(own.before_workers);
    let findings = findings.chain([("WorkersAvailable", Some(workers))]).chain(own.after_workers);
    for (kind, finding) in findings {
        match finding {
            Some(Ok(news)) => set(kind, "True", news),
            Some(Err(problem)) => set(kind, "False", (problem.reason, problem.message)),
            None => set(kind, "Unknown", own.unknown.clone()),
        }
    }
    // By kstatus's convention these two are present only while they are true.
    if let Some(problem) = problem {
        set(
            if problem.stalled { "Stalled" } else { "Reconciling" },
            "True",
            (problem.reason, problem.message),
        );
    }
    (status.reason, status.message) = worst(status).unzip();
}

/// The reason and the message of the worst thing that is true.
fn worst(status: &Status) -> Option<(String, String)> {
    let says = |it: &Condition| (it.reason.clone(), it.message.clone());
    let worst_first = ["Ready", "BacklogHealthy", "ConfigSynced", "MembersHealthy"];
    let not_true = worst_first.iter().filter_map(|kind| status.condition(kind));
    let mut not_true = not_true.filter(|it| it.status != "True");
    // A backlog that is not counted while indexes are built is as routine as that is.
    let is_ready = status.is("Ready");
    let trouble = not_true.find(|it| is_trouble(&it.reason) && (it.status == "False" || is_ready));
    let upgrade = status.rollout.as_ref().filter(|it| it.upgrade && it.has_failed());
    let upgrade =
        upgrade.map(|it| ("UpgradeFailed".into(), truncate(&it.message, LONGEST_MESSAGE)));
    // `Ready` stays true while an upgrade replaces the pods.
    let workers =
        status.condition("WorkersAvailable").filter(|it| is_ready && it.status == "False");
    trouble.map(says).or(upgrade).or(workers.or(status.condition("Ready")).map(says))
}

fn indexes_ready(database: &Database) -> Finding {
    match &database.indexes {
        Indexes::Usable => Ok(("Usable", "Every index is in place".into())),
        Indexes::Failed(problem) => Err(problem.clone()),
        Indexes::Building(builds) => {
            let names =
                builds.iter().map(|build| build.name.as_str()).collect::<Vec<_>>().join(", ");
            let message = format!(
                "Building {names}. No new worker starts meanwhile; see status.rollout.indexes"
            );
            Err(Problem::waiting("BuildingIndexes", message))
        }
    }
}

/// What keeps the declared settings from ever being stored.
pub fn version_problem(seen: &Observation, document: &Document) -> Option<Problem> {
    let declared = seen.resource.spec.config_version;
    match &document.versions {
        Versions::Conflict(differences) => Some(Problem::stalled(
            "VersionConflict",
            format!(
                "configVersion {declared} is stored with other settings: {differences}. \
                 Declare the stored ones, or set spec.configVersion to {}",
                declared + 1
            ),
        )),
        Versions::Invalid(why) => Some(Problem::stalled("InvalidSpec", why)),
        Versions::Synced | Versions::Pending | Versions::Superseded => None,
    }
}

fn config_synced(seen: &Observation, document: &Document) -> Finding {
    let (declared, stored) = (seen.resource.spec.config_version, document.version);
    if let Some(problem) = version_problem(seen, document) {
        return Err(problem);
    }
    match document.versions {
        Versions::Pending => Err(Problem::waiting(
            "AwaitingRollout",
            format!(
                "configVersion {stored} is stored; {declared} will be once the rollout gets there"
            ),
        )),
        Versions::Superseded => Err(Problem::waiting(
            "Superseded",
            format!(
                "The workers go on with the stored configVersion {stored}, whose settings differ from those of \
                 the declared {declared}. To apply the declared ones, set spec.configVersion to {}",
                stored + 1
            ),
        )),
        _ => Ok(("Stored", format!("configVersion {stored} is stored"))),
    }
}

fn workers_available(seen: &Situation, status: &Status) -> Finding {
    let declared = seen.replicas;
    let Some(stable) = &seen.workers.stable else {
        return Err(Problem::waiting(
            "NotStarted",
            "The workers have not been started; see the Ready condition",
        ));
    };
    let counts = format!("{} of {declared} workers are ready", status.ready_replicas);
    if stable.ready >= declared {
        return Ok(("Available", counts));
    }
    Err(match seen.workers.trouble(&stable.revision, false) {
        Some(trouble) if trouble.fatal => {
            Problem::stalled("WorkersFailing", format!("{counts}. {}", trouble.message))
        }
        Some(trouble) => {
            Problem::waiting("WorkersUnavailable", format!("{counts}. {}", trouble.message))
        }
        None => Problem::waiting(
            "WorkersUnavailable",
            format!("{counts}. If this lasts, read their logs"),
        ),
    })
}

fn rollout_problem(rollout: &RolloutStatus) -> Option<Problem> {
    let message = &rollout.message;
    match rollout.phase {
        Phase::Complete | Phase::Queued => None,
        Phase::Aborted => Some(Problem::stalled("RolloutAborted", message)),
        Phase::Rolling if rollout.reason == RolloutStatus::FAILED => {
            Some(Problem::stalled(RolloutStatus::FAILED, message))
        }
        Phase::WaitingForIndexes => Some(Problem::waiting("BuildingIndexes", message)),
        Phase::Canary => Some(Problem::waiting("Canary", message)),
        Phase::Draining => Some(Problem::waiting("Draining", message)),
        Phase::Rolling => Some(Problem::waiting("Rolling", message)),
        Phase::Committing => Some(Problem::waiting("Committing", message)),
    }
}
