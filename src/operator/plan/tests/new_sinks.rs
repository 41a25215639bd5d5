//! A changed sink on a topic with no events to try it with.

use serde_json::json;

use super::rollouts::{trying, two_workers};
use super::world::{World, release};

#[test]
fn a_canary_that_cannot_connect_is_aborted_only_if_the_sink_or_the_handler_has_changed() {
    let sidecar = json!({"spec": {"containers": [{"name": "handler", "image": "handler:2"}]}});
    for (spec, reason) in [
        (release(), "SinkUnreachable"),
        (json!({"workers": {"podTemplate": sidecar}}), "SinkUnreachable"),
        (json!({"maxConcurrency": 2}), "Complete"),
    ] {
        let mut world = trying(spec.clone());
        world.report(true, 0, 0).unreachable = Some("connection refused".into());
        world.run(160);
        assert_eq!(world.rollout().reason, reason, "{spec}");
    }
}

#[test]
fn a_canary_that_gets_no_events_waits_for_a_sink_that_starts_late() {
    let mut world = World::running(json!({"delivery": "at-most-once"}));
    world.apply(json!({"delivery": "at-most-once", "sink": {"url": "http://new/"}}));
    world.run(2);
    world.report(true, 0, 0).unreachable = Some("connection refused".into());
    world.run(100);
    assert!(world.rollout().message.contains("cannot connect to the sink: connection refused"));
    world.report(true, 0, 0);
    world.run(10);
    assert_eq!(world.rollout().reason, "Complete");
}

#[test]
fn a_canary_that_never_reports_is_not_taken_for_idle() {
    let mut world = trying(release());
    for _ in 0..800 {
        world.database.reports.retain(|report| !report.canary);
        world.run(1);
    }
    assert_eq!(world.rollout().reason, "ProgressDeadlineExceeded");
}

#[test]
fn a_sink_is_untried_until_one_of_its_own_pods_has_a_success() {
    let mut world = two_workers();
    assert!(!world.document().control.sink_is_untried);
    world.report(false, 100, 0);
    world.apply(release());
    world.run(160);
    assert!(world.rollout().reason == "Complete" && world.document().control.sink_is_untried);
    world.report(false, 0, 1);
    world.run(1);
    assert!(world.document().control.sink_is_untried);
    world.report(false, 1, 1);
    world.run(1);
    assert!(!world.document().control.sink_is_untried);
}
