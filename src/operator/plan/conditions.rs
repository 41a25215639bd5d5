//! Turns what was seen and planned into the status's conditions and counts.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{
    Database, Document, Indexes, Observation, Ownership, Problem, Versions, backlog, rollout,
};
use crate::crd::{Phase, Status};
use crate::model::truncate;

/// Kubernetes allows a condition's message 32,768 bytes, and a character may take three.
const LONGEST_MESSAGE: usize = 10_000;

/// The message of good news, or the problem.
type Finding = Result<(&'static str, String), Problem>;

/// Completes `status`. `blocker` is what kept the rollout from taking a step, if anything did.
pub fn describe(seen: &Observation, blocker: Option<Problem>, status: &mut Status) {
    let owned = seen.database.as_ref().ok().and_then(|database| {
        let document =
            database.document.as_ref().filter(|document| document.ownership == Ownership::Ours)?;
        Some((database, document))
    });
    let counted = owned.and_then(|(database, _)| database.backlog.as_ref().ok());
    let stable = seen.workers.stable.clone().unwrap_or_default();
    status.observed_generation = seen.resource.metadata.generation.unwrap_or_default();
    status.replicas = stable.replicas;
    status.ready_replicas = stable.ready;
    status.selector = Some(seen.workers.selector.clone());
    status.backlog = counted.map(|backlog| backlog.counts.clone());
    status.node_consumer_active =
        counted.and_then(|backlog| backlog.node_consumer_active.then_some(true));

    let indexes = owned.map(|(database, _)| indexes_ready(database));
    let config = owned.map(|(_, document)| config_synced(seen, document));
    let workers = workers_available(seen, status);
    let health = owned.zip(counted).map(|((database, _), counted)| {
        let problem = backlog::problem(seen, counted, &database.reports);
        problem.map_or(Ok(("WithinThreshold", "The backlog is within its threshold".into())), Err)
    });
    let unknown = match (&blocker, owned.map(|(database, _)| &database.backlog)) {
        (_, Some(Err(why))) => ("NotCounted", why.clone()),
        (Some(blocker), _) => (blocker.reason, "Not known: see the Ready condition".into()),
        (None, _) => ("NotCounted", String::new()),
    };

    let problems = [
        blocker,
        indexes.clone().and_then(Result::err),
        // An abort already says why Kubernetes refused its canary.
        seen.workers
            .refusal
            .clone()
            .filter(|_| status.rollout.as_ref().is_none_or(|it| it.phase != Phase::Aborted)),
        rollout_problem(status),
        workers.clone().err(),
    ];
    let problem = problems.into_iter().flatten().next();
    let ready = problem
        .clone()
        .map_or(Ok(("Ready", "The subscription is stored and its workers run".into())), Err);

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
    let findings = [
        ("Ready", Some(ready)),
        ("IndexesReady", indexes),
        ("ConfigSynced", config),
        ("WorkersAvailable", Some(workers)),
        ("BacklogHealthy", health),
    ];
    for (kind, finding) in findings {
        match finding {
            Some(Ok(news)) => set(kind, "True", news),
            Some(Err(problem)) => set(kind, "False", (problem.reason, problem.message)),
            None => set(kind, "Unknown", unknown.clone()),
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

fn workers_available(seen: &Observation, status: &Status) -> Finding {
    let declared = seen.resource.spec.workers.replicas;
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

fn rollout_problem(status: &Status) -> Option<Problem> {
    let rollout = status.rollout.as_ref()?;
    let message = &rollout.message;
    match rollout.phase {
        // A queued upgrade changes nothing that the resource declares.
        Phase::Complete | Phase::Queued => None,
        Phase::Aborted => Some(Problem::stalled("RolloutAborted", message)),
        Phase::Rolling if rollout.reason == rollout::FAILED => {
            Some(Problem::stalled(rollout::FAILED, message))
        }
        Phase::WaitingForIndexes => Some(Problem::waiting("BuildingIndexes", message)),
        Phase::Canary => Some(Problem::waiting("Canary", message)),
        Phase::Draining => Some(Problem::waiting("Draining", message)),
        Phase::Rolling => Some(Problem::waiting("Rolling", message)),
        Phase::Committing => Some(Problem::waiting("Committing", message)),
    }
}
