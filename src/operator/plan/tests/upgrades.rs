//! Rollouts that come from an upgrade of the operator.

use k8s_openapi::jiff::SignedDuration;
use serde_json::{Value, json};

use super::rollouts::{trying, two_workers};
use super::world::{World, release, with};
use crate::crd::Phase::{self, *};
use crate::crd::{ABORT, RETRY};
use crate::operator::plan::*;
use crate::operator::upgrades::Upgrades;

/// Runs the world, and checks at every second that a deploy that waits for the resource would pass.
fn run_undisturbed(world: &mut World, seconds: u32) {
    for _ in 0..seconds {
        world.run(1);
        let conditions = ["Ready", "Reconciling", "Stalled"].map(|kind| world.condition(kind));
        assert_eq!(conditions, ["True/Ready", "", ""], "{:#?}", world.rollout());
    }
}

#[test]
fn an_upgrade_waits_its_turn_but_a_change_of_spec_does_not() {
    let mut world = two_workers();
    world.upgrade();
    for (permit, reason) in [
        (UpgradePermit::Queued, "Queued"),
        (UpgradePermit::Held("shop/orders".into()), "UpgradeHeld"),
    ] {
        world.upgrade.permit = permit;
        run_undisturbed(&mut world, 700);
        assert_eq!(world.rollout().reason, reason);
    }
    world.apply(release());
    world.run(160);
    assert_eq!(world.phases, [Queued, Canary, Rolling, Committing, Complete]);
}

#[test]
fn an_upgrade_leaves_ready_alone_with_every_strategy() {
    for strategy in ["Canary", "Rolling", "Drain"] {
        let mut world = World::running(json!({"rollout": {"strategy": strategy}}));
        world.upgrade();
        run_undisturbed(&mut world, 160);
        assert_eq!(world.rollout().stable_revision, Some(world.target.id.clone()));
    }
}

#[test]
fn a_failed_upgrade_is_taken_back_and_shows_in_the_reason_and_an_event_and_not_in_ready() {
    for strategy in ["Canary", "Rolling", "Drain"] {
        let mut world = World::running(json!({"rollout": {"strategy": strategy}}));
        let before = world.target.id.clone();
        world.upgrade();
        world.crashing.push(world.target.id.clone());
        run_undisturbed(&mut world, 25);
        assert_eq!(world.status().reason.unwrap(), "UpgradeFailed");
        assert!(world.workers.all_on(&before), "{strategy}: {:#?}", world.workers);
        assert_eq!(super::statuses::warnings(&world), ["RolloutAborted"]);
    }
}

#[test]
fn a_rollback_of_the_operator_in_the_middle_of_an_upgrade_leaves_ready_alone() {
    for (strategy, seconds) in [("Canary", 10), ("Rolling", 2), ("Drain", 7)] {
        let spec = json!({"rollout": {"strategy": strategy}, "workers": {"replicas": 3}});
        let mut world = World::running(spec);
        let before = world.target.clone();
        world.upgrade();
        run_undisturbed(&mut world, seconds);
        assert!(world.workers.pods.iter().any(|pod| pod.revision != before.id), "{strategy}");
        world.target = before;
        run_undisturbed(&mut world, 30);
        assert_eq!((world.rollout().phase, world.rollout().upgrade), (Complete, false));
    }
}

#[test]
fn the_reason_tells_of_workers_that_an_upgrade_has_stopped() {
    let mut world = World::running(json!({"rollout": {"strategy": "Drain"}}));
    world.upgrade();
    run_undisturbed(&mut world, 3);
    assert_eq!(world.status().reason.unwrap(), "WorkersUnavailable");
}

#[test]
fn an_upgrade_does_not_try_again_what_the_owner_has_aborted() {
    let mut world = trying(release());
    world.request(ABORT);
    world.run(2);
    world.upgrade();
    world.run(200);
    assert_eq!((world.document().version, world.rollout().phase), (0, Aborted));
    world.request(RETRY);
    world.run(200);
    assert_eq!((world.document().version, world.rollout().phase), (1, Complete));
}

#[test]
fn under_drain_a_new_version_is_stored_without_the_image_of_a_failed_upgrade() {
    let drain = json!({"rollout": {"strategy": "Drain"}});
    let mut world = World::running(drain.clone());
    let before = world.target.id.clone();
    world.upgrade();
    world.crashing.push(world.target.id.clone());
    world.run(25);
    world.apply(with(drain, "configVersion", json!(1)));
    world.run(20);
    assert_eq!(world.document().version, 1);
    assert!(world.workers.all_on(&before) && !world.workers.all_stopped());
    assert_eq!(world.status().reason.unwrap(), "UpgradeFailed");
}

#[test]
fn a_revert_ends_an_abort_from_before_the_upgrade() {
    let drain = json!({"rollout": {"strategy": "Drain"}});
    let mut world = World::running(drain.clone());
    world.apply(with(drain.clone(), "configVersion", json!(1)));
    world.run(1);
    world.request(ABORT);
    world.run(5);
    world.upgrade();
    world.run(5);
    assert_eq!(world.rollout().phase, Aborted);
    world.apply(drain);
    world.run(30);
    assert_eq!((world.rollout().phase, world.condition("Ready")), (Complete, "True/Ready".into()));
}

#[test]
fn an_upgrade_does_not_make_crashing_workers_ready() {
    let mut world = World::running(json!({}));
    world.crashing.push(world.target.id.clone());
    world.run(10);
    world.upgrade();
    world.crashing.push(world.target.id.clone());
    for _ in 0..30 {
        world.run(1);
        assert_eq!(world.condition("Ready"), "False/WorkersFailing");
    }
    assert_eq!(world.rollout().phase, Aborted);
}

#[test]
fn a_new_version_is_stored_at_once_wherever_the_upgrade_stands() {
    type Arrange = fn(&mut World);
    let cases: [(Phase, Arrange); 3] = [
        (Queued, |world| world.upgrade.permit = UpgradePermit::Queued),
        (Canary, |_| {}),
        (Aborted, |world| world.crashing.push(world.target.id.clone())),
    ];
    for (phase, arrange) in cases {
        let mut world = World::running(json!({}));
        world.upgrade();
        arrange(&mut world);
        world.run(10);
        world.apply(json!({"configVersion": 1, "maxRetries": 9}));
        run_undisturbed(&mut world, 1);
        assert_eq!((world.document().version, world.rollout().phase), (1, phase));
    }
}

#[test]
fn a_proven_image_shortens_the_wait_of_an_upgrade_and_of_nothing_else() {
    let seconds_until_promoted = |change: Option<Value>, has_traffic| {
        let mut world = World::running(json!({}));
        world.report(false, 9, 0).delivered_lately = has_traffic;
        world.upgrade();
        world.upgrade.is_proven = true;
        change.into_iter().for_each(|spec| world.apply(spec));
        let began = world.now;
        while !world.phases.contains(&Rolling) {
            world.run(1);
        }
        world.now.duration_since(began).as_secs() / 10 * 10
    };
    let cases = [(None, false), (None, true), (Some(json!({"maxConcurrency": 2})), false)];
    assert_eq!(
        cases.map(|(change, traffic)| seconds_until_promoted(change, traffic)),
        [0, 30, 120]
    );
}

/// The quiet ones ask for their turns first.
#[test]
fn thirty_one_subscriptions_are_upgraded_in_four_minutes_with_or_without_traffic() {
    for with_traffic in [12, 1, 0] {
        let upgrades = Upgrades::new(5);
        let mut worlds: Vec<_> = (0..31).map(|_| World::running(json!({}))).collect();
        for (number, world) in worlds.iter_mut().enumerate() {
            world.resource.metadata.uid = Some(number.to_string());
            world.report(false, 9, 0).delivered_lately = number >= 31 - with_traffic;
            world.upgrade();
        }
        let began = worlds[0].now;
        while worlds.iter().any(|it| it.phases.last() != Some(&Complete)) {
            for world in &mut worlds {
                let has_traffic = world.database.reports.iter().any(|it| it.delivered_lately);
                if has_traffic && world.workers.pods.iter().any(|it| it.canary && !it.terminating) {
                    world.report(true, 20, 0);
                }
                let (resource, target) = (world.resource.clone(), world.target.clone());
                let candidate = Candidate { target: &target, has_traffic, can_proceed: true };
                upgrades.plan(&resource, &candidate, |upgrade| {
                    world.upgrade = upgrade.clone();
                    world.pass(true)
                });
                world.tick();
            }
            let moving = worlds.iter().filter(|it| matches!(it.rollout().phase, Canary | Rolling));
            assert!(moving.count() <= 5);
            let took = worlds[0].now.duration_since(began);
            assert!(took < SignedDuration::from_mins(4), "{with_traffic} with traffic");
        }
    }
}
