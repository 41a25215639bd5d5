use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::SignedDuration;
use kube::ResourceExt;
use serde_json::json;

use super::world::{World, release};
use crate::crd::{IndexProgress, PositionStatus, TAKE_OVER};
use crate::operator::plan::*;

pub(super) fn warnings(world: &World) -> Vec<&str> {
    world
        .notices
        .iter()
        .filter(|notice| notice.warning)
        .map(|notice| notice.reason.as_str())
        .collect()
}

#[test]
fn a_lower_version_is_superseded_stays_ready_and_still_rolls_its_pods() {
    let mut world = World::running(release());
    world.apply(json!({}));
    world.run(160);
    assert_eq!(
        [world.condition("ConfigSynced"), world.condition("Ready")],
        ["False/Superseded", "True/Ready"]
    );
    assert_eq!(world.status().reason.unwrap(), "Superseded");
    assert_eq!(
        (world.document().version, world.rollout().stable_revision),
        (1, Some(world.target.id.clone()))
    );
    assert_eq!(warnings(&world), ["Superseded"]);
    assert!(
        world
            .status()
            .condition("ConfigSynced")
            .unwrap()
            .message
            .ends_with("set spec.configVersion to 2")
    );
}

#[test]
fn a_version_conflict_stalls_the_rollout_but_not_scaling_or_pausing() {
    let mut world = World::running(json!({}));
    let stable = world.target.id.clone();
    world.apply(
        json!({"maxRetries": 1, "maxConcurrency": 2, "paused": true, "workers": {"replicas": 3}}),
    );
    world.run(200);
    assert_eq!(world.condition("Stalled"), "True/VersionConflict");
    assert!(world.workers.pods.iter().all(|pod| pod.revision == stable));
    assert_eq!((world.status().ready_replicas, world.document().control.paused), (3, true));
    assert_eq!(warnings(&world), ["VersionConflict"]);
}

#[test]
fn a_deleted_document_comes_back_as_it_was_stored_and_not_as_it_is_declared() {
    let mut world = World::running(json!({}));
    let position = PositionStatus { seconds: 5, increment: 1, event_id: "e".into() };
    world.database.backlog = Ok(Backlog { position: position.clone(), ..Backlog::default() });
    world.apply(release());
    world.run(3);
    world.database.document = None;
    world.run(3);
    let document = world.document();
    assert_eq!(
        (document.version, document.settings.max_retries, &document.position),
        (0, 3, &position)
    );
}

#[test]
fn a_resource_that_loses_its_document_stops_its_workers_and_takes_over_once_per_request() {
    let mut world = World::running(json!({}));
    world.resource.annotations_mut().insert(TAKE_OVER.into(), "shop/other".into());
    for takes_over in [true, false] {
        world.document().ownership = Ownership::Theirs("shop/other".into());
        world.run(10);
        assert_eq!(world.document().ownership == Ownership::Ours, takes_over);
    }
    assert_eq!(
        (world.condition("Stalled").as_str(), world.workers.pods.len()),
        ("True/Conflict", 0)
    );
    assert_eq!(world.pass(true).writes, []);
}

#[test]
fn backlog_trouble_has_its_reason_and_never_changes_ready() {
    type Arrange = fn(&mut World, &mut Backlog);
    fn aged(world: &World, backlog: &mut Backlog, seconds: i64, left: i64) {
        backlog.counts.oldest_event_time =
            Some(Time(world.now - SignedDuration::from_secs(seconds)));
        backlog.oldest_expires = Some(world.now + SignedDuration::from_secs(left));
    }
    let table: [(Arrange, &str); 10] = [
        (|world, backlog| aged(world, backlog, 290, 9000), "True/WithinThreshold"),
        (|world, backlog| aged(world, backlog, 310, 9000), "False/Lagging"),
        (|world, backlog| aged(world, backlog, 9500, 500), "False/NearExpiry"),
        (|_, backlog| backlog.counts.total = 100, "True/WithinThreshold"),
        (|_, backlog| backlog.counts.total = 101, "False/Lagging"),
        (|world, _| world.report(false, 0, 9).sink_unavailable = true, "False/SinkUnavailable"),
        (|world, _| world.report(false, 0, 9).rejecting = true, "False/Rejecting"),
        (|world, _| world.report(false, 9, 9).throttled = true, "True/WithinThreshold"),
        (|world, _| world.report(false, 0, 9).key_blocked = true, "False/KeyBlocked"),
        (
            |world, _| {
                world.database.reports.push(Report { sink_unavailable: true, ..Report::default() })
            },
            "True/WithinThreshold",
        ),
    ];
    for (arrange, expected) in table {
        let mut world = World::running(json!({"backlogThreshold": {"maxEvents": 100}}));
        let mut backlog = Backlog::default();
        arrange(&mut world, &mut backlog);
        world.database.backlog = Ok(backlog);
        world.run(1);
        assert_eq!(
            [world.condition("BacklogHealthy"), world.condition("Ready")],
            [expected, "True/Ready"]
        );
        let status = world.status();
        assert_eq!(status.reason.as_deref(), expected.strip_prefix("False/").or(Some("Ready")));
        world.run(5);
        assert_eq!(world.status(), status, "time alone changed the status");
    }
}

#[test]
fn a_run_of_rejections_is_told_once_with_its_cause() {
    let mut world = World::running(json!({}));
    let report = world.report(false, 0, 9);
    (report.rejecting, report.last_error) = (true, Some("HTTP 422".into()));
    world.run(5);
    assert_eq!(warnings(&world), ["Rejecting"]);
    let message = world.status().condition("BacklogHealthy").unwrap().message.clone();
    assert!(message.contains("a dead letter: HTTP 422"), "{message}");
}

#[test]
fn a_lagging_subscription_asks_for_more_workers_only_while_they_are_not_throttled() {
    for throttled in [false, true] {
        let mut world = World::running(json!({"backlogThreshold": {"maxEvents": 100}}));
        let mut backlog = Backlog::default();
        backlog.counts.total = 101;
        world.database.backlog = Ok(backlog);
        world.report(false, 9, 9).throttled = throttled;
        world.run(1);
        assert_eq!(world.condition("BacklogHealthy"), "False/Lagging");
        let message = world.status().condition("BacklogHealthy").unwrap().message.clone();
        let says = ["throttled", "spec.workers.replicas"].map(|text| message.contains(text));
        assert_eq!(says, [throttled, !throttled], "{message}");
    }
}

#[test]
fn a_backlog_that_cannot_be_counted_is_unknown_and_not_zero() {
    let mut world = World::running(json!({}));
    world.database.backlog = Err("timed out".into());
    world.run(1);
    assert_eq!(
        [world.condition("BacklogHealthy"), world.condition("Ready")],
        ["Unknown/NotCounted", "True/Ready"]
    );
    assert_eq!(world.status().backlog, None);
}

#[test]
fn only_what_a_person_must_mend_stalls_a_resource() {
    use crate::store::Error;
    for (error, expected) in [
        (Error::Undecodable("maxRetries".into()), ("DocumentUnreadable", true)),
        (Error::NoDatabase, ("InvalidConnection", true)),
        (Error::BatchesNeedTransactions, ("InvalidSpec", true)),
        (Error::Unauthorized("find".into()), ("Unauthorized", false)),
        (Error::LoginRefused("no".into()), ("AuthenticationFailed", false)),
        (Error::Unconfirmed("late".into()), ("DatabaseError", false)),
    ] {
        let problem = Problem::from(error);
        assert_eq!((problem.reason, problem.stalled), expected);
    }
    let mut world = World::running(json!({}));
    world.crashing.push(world.target.id.clone());
    world.run(3);
    assert_eq!(world.condition("Stalled"), "True/WorkersFailing");
}

#[test]
fn a_dropped_index_is_built_again_and_told_of_once() {
    let mut world = World::running(json!({}));
    let dropped = IndexProgress { name: "an_index".into(), percent: None };
    world.database.indexes = Indexes::Building(vec![dropped]);
    world.run(5);
    assert_eq!(warnings(&world), ["IndexMissing"]);
    assert_eq!(world.pass(true).writes, [Write::BuildIndexes]);
}

#[test]
fn a_message_stays_within_the_limit_of_a_condition() {
    let mut world = World::running(json!({}));
    world.outage = Some(Problem::waiting("DatabaseError", "€".repeat(100_000)));
    world.run(1);
    assert!((1..=32_768).contains(&world.status().condition("Ready").unwrap().message.len()));
}

#[test]
fn the_reason_shows_a_failing_sink_during_a_rollout_too() {
    let mut world = World::running(json!({}));
    world.apply(release());
    world.run(6);
    assert_eq!(world.status().reason.unwrap(), "Canary");
    world.report(false, 0, 9).sink_unavailable = true;
    world.run(1);
    assert_eq!(world.status().reason.unwrap(), "SinkUnavailable");
}

#[test]
fn node_is_never_reported_as_gone() {
    let mut world = World::running(json!({}));
    let seen = Some(world.now);
    let active = Backlog { node_consumer_active: true, node_last_seen: seen, ..Backlog::default() };
    for (backlog, is_active) in [(active, Some(true)), (Backlog::default(), None)] {
        world.database.backlog = Ok(backlog);
        world.run(1);
        let status = world.status();
        assert_eq!(
            (status.node_consumer_active, status.node_last_seen),
            (is_active, seen.map(Time))
        );
    }
}
