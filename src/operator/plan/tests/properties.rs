//! Random histories. `World` checks the invariants on every pass; this adds that each history can end well.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;

use super::world::World;
use crate::crd::{ABORT, PROMOTE, Phase, RETRY};
use crate::operator::plan::*;

#[derive(Clone, Debug)]
enum Happening {
    Apply {
        sink: u8,
        version: u64,
        replicas: u32,
        strategy: &'static str,
    },
    Run(u32),
    /// The operator acts and dies before it writes the status.
    Crash,
    /// Kubernetes does nothing between two passes.
    Pass,
    Request(&'static str),
    Outage(bool),
    IndexesDropped(bool),
    TargetCrashes(bool),
    Upgrade,
    DeploymentDeleted,
    DocumentDeleted,
}

fn happening() -> impl Strategy<Value = Happening> {
    let strategy = prop::sample::select(&["Canary", "Rolling", "Drain"][..]);
    let apply = (0..3u8, 0..6u64, 0..4u32, strategy);
    let rarely = || prop::bool::weighted(0.3);
    prop_oneof![
        5 => apply.prop_map(|(sink, version, replicas, strategy)| Happening::Apply { sink, version, replicas, strategy }),
        10 => (1..8u32).prop_map(Happening::Run),
        3 => Just(Happening::Crash),
        3 => Just(Happening::Pass),
        2 => prop::sample::select(&[PROMOTE, ABORT, RETRY][..]).prop_map(Happening::Request),
        1 => rarely().prop_map(Happening::Outage),
        1 => rarely().prop_map(Happening::IndexesDropped),
        1 => any::<bool>().prop_map(Happening::TargetCrashes),
        1 => prop_oneof![Just(Happening::Upgrade), Just(Happening::DeploymentDeleted), Just(Happening::DocumentDeleted)],
    ]
}

fn happen(world: &mut World, happening: Happening) {
    match happening {
        Happening::Apply { sink, version, replicas, strategy } => world.apply(json!({
            "sink": {"url": format!("http://sink-{sink}/")},
            "configVersion": version,
            "maxRetries": 3 + version,
            "workers": {"replicas": replicas},
            "rollout": {"strategy": strategy, "canary": {"durationSeconds": 1, "idleSeconds": 2}},
        })),
        Happening::Run(seconds) => world.run(seconds),
        Happening::Crash => drop(world.pass(false)),
        Happening::Pass => drop(world.pass(true)),
        Happening::Request(annotation) => world.request(annotation),
        Happening::Outage(down) => {
            world.outage = down.then(|| Problem::waiting("DatabaseUnreachable", "down"))
        }
        Happening::IndexesDropped(true) => world.database.indexes = Indexes::Building(Vec::new()),
        Happening::IndexesDropped(false) => world.database.indexes = Indexes::Usable,
        Happening::TargetCrashes(crashes) => {
            world.crashing = Vec::from_iter(crashes.then(|| world.target.id.clone()))
        }
        Happening::Upgrade => world.upgrade(),
        Happening::DeploymentDeleted => world.workers.stable = None,
        Happening::DocumentDeleted => world.database.document = None,
    }
}

proptest! {
    #![proptest_config(Config { cases: 150, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_history_keeps_the_invariants_and_settles_once_its_faults_are_mended(
        history in prop::collection::vec(happening(), 0..40),
    ) {
        let mut world = World::new(json!({"rollout": {"canary": {"durationSeconds": 1, "idleSeconds": 2}}}));
        let mend = [Happening::Outage(false), Happening::IndexesDropped(false), Happening::TargetCrashes(false)];
        let retry = [Happening::Run(5), Happening::Request(RETRY), Happening::Run(35)];
        for happening in history.into_iter().chain(mend).chain(retry) {
            happen(&mut world, happening);
        }

        let spec = world.resource.spec.clone();
        prop_assert_eq!((world.rollout().phase, world.condition("Ready")), (Phase::Complete, "True/Ready".into()));
        prop_assert!(world.document().version >= spec.config_version);
        prop_assert_eq!(world.workers.pods.len() as u32, spec.workers.replicas);
        prop_assert!(world.workers.pods.iter().all(|pod| pod.revision == world.target.id && !pod.canary));
        let settled = world.status();
        world.tick();
        let plan = world.pass(true);
        prop_assert_eq!((plan.status, plan.writes, plan.next), (settled, Vec::new(), Next::Later));
    }
}
