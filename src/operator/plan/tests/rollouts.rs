use serde_json::{Value, json};

use super::world::{World, release, with};
use crate::crd::Phase::*;
use crate::crd::{ABORT, IndexProgress, PROMOTE, RETRY};
use crate::operator::plan::*;

pub(super) fn two_workers() -> World {
    World::running(json!({"workers": {"replicas": 2}}))
}

fn strategy(name: &str) -> Value {
    with(release(), "rollout", json!({"strategy": name}))
}

/// With its canary ready and on trial.
pub(super) fn trying(spec: Value) -> World {
    let mut world = two_workers();
    world.apply(spec);
    world.run(6);
    assert_eq!(world.rollout().reason, "Analysing");
    world
}

fn building() -> Indexes {
    Indexes::Building(vec![IndexProgress { name: "an_index".into(), percent: Some(40) }])
}

#[test]
fn each_kind_of_change_takes_its_own_path() {
    let table = [
        (release(), vec![Canary, Rolling, Committing, Complete]),
        (json!({"maxConcurrency": 2}), vec![Canary, Rolling, Complete]),
        (json!({"configVersion": 1, "maxRetries": 9}), vec![Committing, Complete]),
        (strategy("Rolling"), vec![Rolling, Committing, Complete]),
        (strategy("Drain"), vec![Draining, Committing, Rolling, Complete]),
        (
            json!({"configVersion": 1, "rollout": {"strategy": "Drain"}}),
            vec![Draining, Committing, Rolling, Complete],
        ),
        (with(release(), "workers", json!({"replicas": 0})), vec![Rolling, Committing, Complete]),
        (json!({"workers": {"replicas": 5}, "paused": true}), vec![]),
    ];
    for (spec, phases) in table {
        let mut world = two_workers();
        world.apply(spec.clone());
        world.run(160);
        assert_eq!(world.phases, phases, "{spec}");
        assert_eq!(world.condition("Ready"), "True/Ready", "{spec}");
        assert_eq!(world.document().version, spec["configVersion"].as_u64().unwrap_or(0), "{spec}");
        assert_eq!(
            world.document().control,
            Control {
                paused: spec["paused"] == true,
                canary_revision: None,
                sink_is_untried: spec["sink"].is_object()
            }
        );
        assert!(world.notices.iter().all(|notice| !notice.warning), "{spec}: {:?}", world.notices);
    }
}

#[test]
fn a_first_install_stores_the_document_before_the_indexes_and_tries_one_pod_first() {
    let mut world = World::new(json!({"workers": {"replicas": 3}}));
    world.database.indexes = building();
    world.run(700);
    assert!(world.database.document.is_some() && world.workers.stable.is_none());
    assert_eq!(world.rollout().indexes[0].percent, Some(40));

    world.database.indexes = Indexes::Usable;
    world.crashing.push(world.target.id.clone());
    world.run(10);
    assert_eq!(
        (world.workers.pods.len(), world.condition("Stalled").as_str()),
        (1, "True/RolloutFailed")
    );
    world.crashing.clear();
    world.run(10);
    assert_eq!(
        (world.status().ready_replicas, &*world.phases),
        (3, &[WaitingForIndexes, Rolling, Complete][..])
    );
}

#[test]
fn a_canary_is_judged_against_the_stable_pods() {
    // The canary's successes and failures, the stable pods', the seconds that pass, and the reason then.
    let table = [
        ((20, 0), (100, 0), 10, "Analysing"),
        ((20, 0), (100, 0), 45, "Complete"),
        ((19, 1), (100, 0), 45, "Complete"),
        ((18, 2), (100, 0), 2, "CanaryErrors"),
        ((14, 6), (70, 30), 45, "Complete"),
        ((10, 10), (70, 30), 2, "CanaryErrors"),
        ((0, 5), (100, 0), 10, "Analysing"),
        ((0, 5), (100, 0), 35, "CanaryErrors"),
        ((3, 0), (9, 0), 100, "Analysing"),
        ((3, 0), (9, 0), 135, "Complete"),
        ((0, 1), (9, 0), 135, "CanaryErrors"),
        ((0, 20), (0, 3), 45, "CanaryUnproven"),
        ((0, 20), (0, 3), 700, "ProgressDeadlineExceeded"),
        ((20, 0), (0, 3), 45, "Complete"),
    ];
    for (canary, stable, seconds, reason) in table {
        let mut world = trying(release());
        world.report(true, canary.0, canary.1);
        world.report(false, stable.0, stable.1);
        world.run(seconds);
        assert_eq!(
            world.rollout().reason,
            reason,
            "{canary:?} against {stable:?} after {seconds} s"
        );
    }
}

#[test]
fn zero_replicas_are_no_way_around_a_manual_canary() {
    let manual = with(release(), "rollout", json!({"canary": {"manual": true}}));
    for mut world in [trying(manual.clone()), two_workers()] {
        world.apply(with(manual.clone(), "workers", json!({"replicas": 0})));
        world.run(700);
        assert_eq!(
            (world.rollout().reason.as_str(), world.document().version),
            ("AwaitingPromotion", 0)
        );
    }
}

#[test]
fn a_long_analysis_does_not_use_up_the_progress_deadline() {
    let mut world = trying(with(release(), "rollout", json!({"canary": {"durationSeconds": 900}})));
    world.database.load.queued_operations = Some(1000);
    world.run(1000);
    assert_eq!(world.rollout().reason, "DatabaseBusy");
}

#[test]
fn old_failures_of_the_stable_pods_excuse_no_canary() {
    let mut world = two_workers();
    world.report(false, 0, 1000);
    world.apply(release());
    world.run(6);
    world.report(false, 50, 1000);
    world.report(true, 10, 10);
    world.run(2);
    assert_eq!(world.rollout().reason, "CanaryErrors");
}

#[test]
fn every_extreme_number_is_refused_by_name_or_rolls_out() {
    let specs = crate::crd::tests::accepted_extremes();
    assert!(specs.len() > 30);
    for spec in specs.into_iter().filter(|spec| spec["workers"]["replicas"] != 1000) {
        let mut world = World::running(spec.clone());
        world.apply(with(spec, "changeStream", json!(true)));
        world.run(15);
        assert!(!world.phases.is_empty());
    }
}

#[test]
fn an_at_most_once_canary_gets_no_events_and_only_has_to_become_ready() {
    let mut world = World::running(json!({"delivery": "at-most-once"}));
    world.apply(json!({"delivery": "at-most-once", "maxConcurrency": 2}));
    for _ in 0..12 {
        world.run(1);
        assert_eq!(world.document().control.canary_revision, None);
    }
    assert_eq!(world.phases, [Canary, Rolling, Complete]);
}

#[test]
fn an_aborted_revision_stays_aborted_until_a_retry_and_each_retry_acts_once() {
    let mut world = two_workers();
    let stable = world.workers.pods.clone();
    world.apply(release());
    world.crashing.push(world.target.id.clone());
    world.run(700);
    assert_eq!(
        (world.condition("Stalled").as_str(), world.document().version),
        ("True/RolloutAborted", 0)
    );
    assert_eq!(world.workers.pods, stable);

    world.request(RETRY);
    world.run(50);
    assert_eq!(world.phases, [Canary, Aborted, Canary, Aborted]);
    world.apply(json!({"workers": {"replicas": 2}}));
    world.run(5);
    assert_eq!((world.condition("Ready").as_str(), &world.workers.pods), ("True/Ready", &stable));
}

#[test]
fn a_manual_wait_has_no_deadline_but_errors_still_abort_it() {
    let mut world = two_workers();
    world.apply(with(release(), "rollout", json!({"canary": {"manual": true}})));
    world.run(2000);
    assert_eq!(world.rollout().reason, "AwaitingPromotion");
    world.report(true, 0, 30);
    world.run(3);
    assert_eq!(world.rollout().reason, "CanaryErrors");

    world.request(RETRY);
    world.request(PROMOTE);
    world.run(5);
    world.request(PROMOTE);
    world.run(20);
    assert_eq!(world.phases, [Canary, Aborted, Canary, Rolling, Committing, Complete]);
}

#[test]
fn a_busy_database_holds_promotion_up_to_the_deadline() {
    let queue = Load { queued_operations: Some(51), ..Load::default() };
    for (load, recovers) in
        [(queue, true), (Load { replication_lag_seconds: Some(11), ..Load::default() }, false)]
    {
        let mut world = trying(release());
        world.database.load = load;
        world.run(300);
        assert_eq!(world.rollout().reason, "DatabaseBusy");
        if recovers {
            world.database.load = Load::default();
        }
        world.run(430);
        assert_eq!(
            world.rollout().reason,
            if recovers { "Complete" } else { "ProgressDeadlineExceeded" }
        );
    }
}

#[test]
fn an_outage_stops_the_clocks_and_an_abort_needs_no_database() {
    let mut world = trying(release());
    world.outage = Some(Problem::waiting("DatabaseUnreachable", "down"));
    world.run(2000);
    assert_eq!(world.condition("Reconciling"), "True/DatabaseUnreachable");
    let outage = world.outage.take();
    world.run(10);
    assert_eq!(world.rollout().reason, "Analysing");

    world.outage = outage;
    world.request(ABORT);
    world.run(4);
    assert!(world.rollout().phase == Aborted && world.workers.pods.iter().all(|pod| !pod.canary));
}

#[test]
fn a_failed_rolling_step_commits_nothing_and_an_abort_takes_it_back() {
    let mut world = two_workers();
    let stable = world.workers.pods.clone();
    world.apply(strategy("Rolling"));
    world.crashing.push(world.target.id.clone());
    world.run(20);
    assert_eq!(
        (world.condition("Stalled").as_str(), world.document().version),
        ("True/RolloutFailed", 0)
    );
    world.request(ABORT);
    world.run(5);
    assert_eq!(world.workers.pods, stable);
}

#[test]
fn a_drain_waits_for_what_is_in_flight_and_gives_the_workers_back_at_the_deadline() {
    let mut world = two_workers();
    world.database.in_flight = true;
    world.apply(strategy("Drain"));
    world.run(500);
    assert_eq!((world.rollout().phase, world.workers.pods.len()), (Draining, 0));
    world.run(120);
    assert_eq!(
        (world.rollout().phase, world.status().ready_replicas, world.document().version),
        (Aborted, 2, 0)
    );
}

#[test]
fn pods_that_never_become_ready_fail_the_rollout_at_its_deadline() {
    for (name, reason) in [("Canary", "ProgressDeadlineExceeded"), ("Rolling", "RolloutFailed")] {
        let mut world = two_workers();
        let rollout = json!({"strategy": name, "progressDeadlineSeconds": 5});
        world.apply(with(release(), "rollout", rollout));
        // With no tick, Kubernetes starts no pod.
        for (seconds, failed) in [(0, false), (0, false), (5, false), (1, true)] {
            world.now += k8s_openapi::jiff::SignedDuration::from_secs(seconds);
            world.pass(true);
            assert_eq!(world.rollout().reason == reason, failed, "{name}");
        }
        assert_eq!(world.document().version, 0);
    }
}
