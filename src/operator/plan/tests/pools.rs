//! What is particular to pools: asking them, gathering their members, and judging their canaries.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::world::World;
use crate::crd::tests::pool;
use crate::crd::{Phase, PulseSubscription, PulseWorkerPool, Status, Tally};
use crate::operator::plan::*;
use crate::operator::{Options, pods};

fn in_pool(name: &str) -> Value {
    json!({"workers": {"pool": name}, "rollout": {"strategy": "Rolling"}})
}

/// One pass in which the place that the subscription is heading for shows `stable`. Returns the pools
/// that are asked to run it, and what becomes of its own Deployment.
fn place(world: &mut World, stable: Option<Deployment>) -> (Vec<String>, DeploymentPlan) {
    world.workers.stable = stable;
    let seen = Observation {
        resource: &world.resource,
        pool: None,
        now: world.now,
        target: &world.target,
        workers: world.workers.clone(),
        database: Ok(world.database.clone()),
    };
    let plan = plan(&seen, &Upgrade::default());
    world.resource.status = Some(plan.status.clone());
    (plan.status.pools.into_iter().map(|it| it.pool).collect(), plan.stable)
}

#[test]
fn a_subscription_stays_where_it_was_until_it_runs_in_its_new_place() {
    use DeploymentPlan::{Absent, Run, Untouched};
    let mut world = World::running(json!({}));
    let own = Run { template: Template::Target, replicas: 1 };
    let moves = [
        (in_pool("a"), (vec!["a"], Untouched), (vec!["a"], Absent)),
        (in_pool("b"), (vec!["a", "b"], Untouched), (vec!["b"], Absent)),
        (
            json!({"maxConcurrency": 2, "rollout": {"strategy": "Rolling"}}),
            (vec!["b"], own.clone()),
            (vec![], own),
        ),
    ];
    for (spec, meanwhile, afterwards) in moves {
        world.apply(spec);
        let revision = world.target.id.clone();
        let starting = Deployment { revision, wanted: 1, observed: true, ..Deployment::default() };
        place(&mut world, None);
        let running = Deployment { updated: 1, ready: 1, ..starting.clone() };
        for (stable, (pools, own)) in [(starting, meanwhile), (running, afterwards)] {
            let planned = place(&mut world, Some(stable));
            assert_eq!(planned, (pools.into_iter().map(Into::into).collect(), own));
        }
    }
}

/// A pool whose pods are ready, with twenty members.
struct PoolWorld {
    pool: PulseWorkerPool,
    members: Vec<PulseSubscription>,
    reports: Vec<Vec<Report>>,
    workers: Workers,
    gathering: Gathering,
    now: Timestamp,
    /// The second of each change of the pods' members.
    rolls: Vec<i64>,
    running: Vec<pods::Member>,
}

impl PoolWorld {
    fn new() -> Self {
        let mut world = World::running(json!({}));
        world.apply(in_pool("billing"));
        for _ in 0..2 {
            place(&mut world, None);
        }
        let member = |number| {
            let mut member = world.resource.clone();
            member.metadata.name = Some(format!("member-{number:02}"));
            member
        };
        let mut this = Self {
            pool: pool(json!({})),
            members: (0..20).map(member).collect(),
            reports: vec![Vec::new(); 20],
            workers: Workers::default(),
            gathering: Gathering::default(),
            now: Timestamp::UNIX_EPOCH,
            rolls: Vec::new(),
            running: Vec::new(),
        };
        this.run(10);
        assert!(this.status().is("Ready") && this.running.len() == 20, "{:#?}", this.status());
        assert_eq!(std::mem::take(&mut this.rolls), [4], "a new pool starts with all its members");
        this
    }

    fn status(&self) -> Status {
        self.pool.status.clone().unwrap_or_default()
    }

    fn status_of(&mut self, member: usize) -> &mut Status {
        self.members[member].status.as_mut().unwrap()
    }

    fn run(&mut self, seconds: u32) {
        let target = pods::pool_revision(&self.pool, &Options::default());
        for _ in 0..seconds {
            let member = |(resource, reports): (_, &Vec<Report>)| PoolMember {
                resource,
                reading: Some(MemberReading::with_traffic(reports.clone()).into()),
            };
            let seen = PoolObservation {
                pool: &self.pool,
                now: self.now,
                target: &target,
                workers: self.workers.clone(),
                members: self.members.iter().zip(&self.reports).map(member).collect(),
            };
            let plan = plan_pool(&seen, &Upgrade::default());
            if let Some(members) = self.gathering.members_to_run(&seen, &plan.status) {
                if self.running != members {
                    self.running = members.to_vec();
                    self.rolls.push(self.now.as_second());
                }
                self.start_at_once(&plan, &target);
            }
            self.pool.status = Some(plan.status);
            self.now += SignedDuration::from_secs(1);
        }
    }

    fn start_at_once(&mut self, plan: &Plan, target: &Revision) {
        let Workers { stable, canary, pods, .. } = &mut self.workers;
        for (is_canary, planned, slot) in
            [(false, &plan.stable, stable), (true, &plan.canary, canary)]
        {
            if *planned != DeploymentPlan::Untouched {
                pods.retain(|pod| pod.canary != is_canary);
                *slot = None;
            }
            let DeploymentPlan::Run { template, .. } = planned else { continue };
            let revision = template.of(target, &plan.status).0.to_owned();
            let name = pod_name(is_canary);
            pods.push(Pod {
                name,
                revision: revision.clone(),
                canary: is_canary,
                ready: true,
                ..Pod::default()
            });
            let (wanted, replicas, updated, ready) = (1, 1, 1, 1);
            *slot = Some(Deployment {
                revision,
                wanted,
                observed: true,
                replicas,
                updated,
                ready,
                failure: None,
            });
        }
    }

    fn report(&mut self, member: usize, canary: bool, (successes, failures): (u64, u64)) {
        self.reports[member].push(Report {
            pod: pod_name(canary),
            member: self.members[member].metadata.name.clone(),
            canary,
            tally: Tally { successes, failures },
            ..Report::default()
        });
    }

    fn begin_canary_of(&mut self, member: usize) {
        let rollout = self.status_of(member).rollout.as_mut().unwrap();
        (rollout.phase, rollout.reason) = (Phase::Canary, "Analysing".into());
    }

    fn promote(&mut self, member: usize) {
        let status = self.status_of(member);
        status.pools[0].revision = "new".into();
        let rollout = status.rollout.as_mut().unwrap();
        rollout.phase = Phase::Rolling;
        rollout.canary.get_or_insert_default().promotion = Some("it was idle".into());
    }
}

fn pod_name(canary: bool) -> String {
    if canary { "canary" } else { "stable" }.into()
}

#[test]
fn twenty_canaries_that_are_promoted_one_by_one_roll_the_pool_once() {
    let mut world = PoolWorld::new();
    (0..20).for_each(|member| world.begin_canary_of(member));
    for member in 0..20 {
        world.promote(member);
        world.run(6);
    }
    assert_eq!(world.rolls.len(), 1);
    assert!(world.running.iter().all(|member| member.membership.revision == "new"));
}

#[test]
fn a_canary_that_never_ends_delays_a_promotion_for_a_bounded_time_and_a_leave_not_at_all() {
    let mut world = PoolWorld::new();
    world.begin_canary_of(0);
    world.status_of(1).pools.clear();
    world.run(10);
    world.promote(2);
    world.run(200);
    assert_eq!(world.rolls, [14, 170]);
}

#[test]
fn members_that_keep_changing_are_taken_up_all_the_same() {
    let mut world = PoolWorld::new();
    for second in 0..30 {
        world.status_of(0).pools[0].revision = second.to_string();
        world.run(1);
    }
    assert_eq!(world.rolls, [30]);
}

#[test]
fn a_pools_canary_fails_if_one_member_does_or_does_not_start() {
    for (in_canary, reason) in
        [(Some((5, 0)), "Complete"), (Some((0, 5)), "CanaryErrors"), (None, "CanaryStarting")]
    {
        let mut world = PoolWorld::new();
        world.pool.spec.image = Some("handler:2".into());
        world.run(3);
        for member in 0..20 {
            world.report(member, false, (1000, 0));
            let tally = if member == 7 { in_canary } else { Some((100, 0)) };
            tally.into_iter().for_each(|tally| world.report(member, true, tally));
        }
        world.run(60);
        let rollout = world.status().rollout.unwrap();
        assert_eq!(rollout.reason, reason);
        assert!(reason == "Complete" || rollout.message.contains("for member-07"), "{rollout:#?}");
    }
}

#[test]
fn a_pool_sums_its_members_and_names_those_in_trouble_without_ceasing_to_be_ready() {
    let mut world = PoolWorld::new();
    for member in 0..20 {
        world.status_of(member).backlog.as_mut().unwrap().total = 10;
    }
    world.members[0].spec.paused = true;
    let unread = world.status_of(1);
    (unread.backlog, unread.reason) = (None, Some("SecretMissing".into()));
    world.run(1);
    let status = world.status();
    assert_eq!(status.backlog.as_ref().map(|it| (it.total, it.approximate)), Some((180, true)));
    assert_eq!((status.is("Ready"), status.trouble()), (true, Some("MemberUnhealthy")));
    assert!(status.message.unwrap().contains("member-01 (SecretMissing)"));
}

#[test]
fn a_pool_with_no_room_runs_those_that_fit_and_names_the_rest() {
    let mut world = PoolWorld::new();
    for member in 0..20 {
        world.status_of(member).pools[0].config = "x".repeat(28 << 10);
    }
    world.run(10);
    assert_eq!((world.running.len(), world.status().trouble()), (18, Some("PoolFull")));
    assert!(world.status().message.unwrap().contains("do not run: member-18, member-19."));
}

#[test]
fn a_member_that_the_ready_pods_do_not_start_is_named_too() {
    let mut world = PoolWorld::new();
    world.status_of(3).reason = Some("WorkersUnavailable".into());
    let reasons = [1, 20].map(|seconds| {
        world.run(seconds);
        world.status().reason.unwrap()
    });
    assert_eq!(reasons, ["Ready", "MemberUnhealthy"]);
}

#[test]
fn a_subscription_whose_pool_is_missing_keeps_all_its_own_pods() {
    let mut world = World::running(json!({"workers": {"replicas": 3}}));
    world.apply(in_pool("absent"));
    world.workers.obstacle = Some(Problem::waiting("PoolMissing", ""));
    world.run(10);
    assert_eq!((world.status().ready_replicas, world.status().pools), (3, Vec::new()));
}
