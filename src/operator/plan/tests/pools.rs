//! What is particular to pools: asking them, gathering their members, and judging their canaries.

use std::sync::Arc;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::rollouts::trying;
use super::world::{World, release, with};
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
    /// All members share it but for their reports.
    database: Result<Database, Problem>,
    /// The one member that cannot read it.
    unreadable: Option<usize>,
    reports: Vec<Vec<Report>>,
    readings: Vec<Option<Arc<MemberReading>>>,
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
            database: Ok(world.database.clone()),
            unreadable: None,
            reports: vec![Vec::new(); 20],
            readings: vec![None; 20],
            workers: Workers::default(),
            gathering: Gathering::default(),
            now: Timestamp::UNIX_EPOCH,
            rolls: Vec::new(),
            running: Vec::new(),
        };
        for member in 0..20 {
            this.status_of(member).rollout.as_mut().unwrap().phase = Phase::Complete;
        }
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
            self.read_members(&target);
            let member = |(resource, reading): (_, &Option<_>)| PoolMember {
                resource,
                reading: reading.clone(),
            };
            let seen = PoolObservation {
                pool: &self.pool,
                now: self.now,
                target: &target,
                workers: self.workers.clone(),
                members: self.members.iter().zip(&self.readings).map(member).collect(),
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

    fn read_members(&mut self, target: &Revision) {
        for (number, resource) in self.members.iter().enumerate() {
            let reports = self.reports[number].clone();
            let seen = Observation {
                resource,
                pool: Some(&self.pool),
                now: self.now,
                target,
                workers: self.workers.clone(),
                database: match self.unreadable == Some(number) {
                    true => Err(Problem::waiting("Down", "")),
                    false => self.database.clone().map(|it| Database { reports, ..it }),
                },
            };
            let (status, earlier) = (resource.status.as_ref().unwrap(), &self.readings[number]);
            self.readings[number] =
                Some(MemberReading::of(&seen, status, earlier.as_deref()).into());
        }
    }

    fn begin_canary(&mut self) {
        self.pool.spec.image = Some("handler:2".into());
        self.run(3);
    }

    fn rollout_reason(&self) -> String {
        self.status().rollout.unwrap().reason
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
            let DeploymentPlan::Run { template, replicas } = planned else { continue };
            let revision = template.of(target, &plan.status).0.to_owned();
            let name = pod_name(is_canary);
            pods.push(Pod {
                name,
                revision: revision.clone(),
                canary: is_canary,
                ready: true,
                ..Pod::default()
            });
            *slot = Some(Deployment {
                revision,
                wanted: *replicas,
                observed: true,
                replicas: 1,
                updated: 1,
                ready: 1,
                ..Deployment::default()
            });
        }
    }

    fn report(&mut self, member: usize, canary: bool, tally: (u64, u64)) -> &mut Report {
        let (reports, (successes, failures)) = (&mut self.reports[member], tally);
        let (pod, tally) = (pod_name(canary), Tally { successes, failures });
        reports.retain(|it| it.pod != pod);
        reports.push(Report { pod, canary, tally, ..Report::default() });
        reports.last_mut().unwrap()
    }

    fn begin_canary_of(&mut self, member: usize) {
        let rollout = self.status_of(member).rollout.as_mut().unwrap();
        (rollout.phase, rollout.reason) = (Phase::Canary, "Analysing".into());
    }

    /// The pass that promotes a canary stores that alone. The next one asks the pool for the revision.
    fn promote(&mut self, member: usize) {
        let rollout = self.status_of(member).rollout.as_mut().unwrap();
        (rollout.phase, rollout.revision) = (Phase::Rolling, "new".into());
        rollout.canary.get_or_insert_default().promotion = Some("it was idle".into());
        self.run(1);
        self.status_of(member).pools[0].revision = "new".into();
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
    assert_eq!(world.rolls, [14, 171]);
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
        world.begin_canary();
        for member in 0..20 {
            world.report(member, false, (1000, 0));
            let tally = if member == 7 { in_canary } else { Some((100, 0)) };
            if let Some(tally) = tally {
                world.report(member, true, tally);
            }
        }
        world.run(60);
        let rollout = world.status().rollout.unwrap();
        assert_eq!(rollout.reason, reason);
        assert!(reason == "Complete" || rollout.message.contains("for member-07"), "{rollout:#?}");
    }
}

#[test]
fn a_members_failures_before_the_pools_canary_do_not_excuse_the_canarys() {
    let mut world = PoolWorld::new();
    world.report(7, false, (0, 1000));
    world.begin_canary();
    for member in 0..20 {
        world.report(member, false, (100, if member == 7 { 1000 } else { 0 }));
        world.report(member, true, if member == 7 { (5, 5) } else { (100, 0) });
    }
    world.run(60);
    assert_eq!(world.rollout_reason(), "CanaryErrors");
}

#[test]
fn a_member_whose_sink_is_down_is_heard_only_if_no_other_is_well() {
    for (down, reason) in [(1, "Complete"), (20, "CanaryUnproven")] {
        let mut world = PoolWorld::new();
        for member in 0..20 {
            world.report(member, false, (0, 0));
        }
        world.begin_canary();
        for member in 0..20 {
            let tally = if member < down { (0, 20) } else { (20, 0) };
            world.report(member, false, tally).sink_unavailable = member < down;
            world.report(member, true, tally);
        }
        world.run(60);
        assert_eq!(world.rollout_reason(), reason);
    }
}

#[test]
fn a_pools_canary_waits_while_no_members_database_can_be_read() {
    let mut world = PoolWorld::new();
    let database = std::mem::replace(&mut world.database, Err(Problem::waiting("Down", "")));
    world.begin_canary();
    world.run(1000);
    assert_eq!(world.rollout_reason(), "MembersUnreadable");
    world.database = database;
    world.run(130);
    assert_eq!(world.rollout_reason(), "Complete");
}

#[test]
fn a_new_handler_and_the_new_sinks_that_it_needs_are_rolled_out_together() {
    let mut world = PoolWorld::new();
    world.begin_canary_of(0);
    world.begin_canary();
    for member in 0..20 {
        world.report(member, false, (0, 0));
        // The pool's canary has the first member's old URL, which the new handler does not serve.
        world.report(member, true, if member == 0 { (0, 20) } else { (20, 0) });
    }
    world.run(100);
    assert_eq!((world.rollout_reason(), world.rolls.len()), ("Analysing".into(), 0));
    world.promote(0);
    world.run(10);
    assert_eq!((world.rollout_reason(), world.rolls.len()), ("Complete".into(), 1));
}

#[test]
fn a_canary_proves_a_members_sink_only_if_the_pool_stays_as_it_is() {
    for pool_changes in [false, true] {
        let (mut pool, mut member) = (PoolWorld::new(), trying(release()));
        if pool_changes {
            pool.begin_canary();
        }
        member.report(true, 20, 0);
        pool.pool.metadata.generation = Some(pool.status().observed_generation);
        let seen = Observation {
            resource: &member.resource,
            pool: Some(&pool.pool),
            now: member.now,
            target: &member.target,
            workers: member.workers.clone(),
            database: Ok(member.database.clone()),
        };
        let proven = plan(&seen, &Upgrade::default()).status.proven_sink;
        assert_eq!(proven == member.status().proven_sink, pool_changes);
    }
}

#[test]
fn pods_go_on_while_the_operator_can_read_no_members_database() {
    let mut world = PoolWorld::new();
    world.database = Err(Problem::waiting("Down", ""));
    world.workers.stable.as_mut().unwrap().replicas = 2;
    world.run(1);
    assert_eq!(world.workers.stable.unwrap().wanted, 1);
}

#[test]
fn an_outage_of_every_database_stops_the_clock_of_a_pools_rollout() {
    let mut world = PoolWorld::new();
    world.pool.spec.rollout.strategy = crate::crd::Strategy::Rolling;
    world.database = Err(Problem::waiting("Down", ""));
    world.pool.spec.image = Some("handler:2".into());
    for _ in 0..1000 {
        world.workers.stable.as_mut().unwrap().ready = 0;
        world.run(1);
    }
    assert_eq!(world.rollout_reason(), "Rolling");
}

#[test]
fn a_pools_canary_does_not_wait_for_that_of_a_member_in_trouble() {
    let mut world = PoolWorld::new();
    world.begin_canary_of(0);
    world.unreadable = Some(0);
    world.begin_canary();
    world.run(130);
    assert_eq!(world.rollout_reason(), "Complete");
}

#[test]
fn a_member_that_was_promoted_before_the_pool_changed_is_heard() {
    let mut world = PoolWorld::new();
    world.begin_canary_of(0);
    world.run(1);
    world.promote(0);
    world.begin_canary();
    world.report(0, true, (0, 20));
    world.run(60);
    assert_eq!(world.rollout_reason(), "CanaryErrors");
}

#[test]
fn one_failed_read_does_not_forget_what_the_stable_pods_have_failed() {
    let mut world = PoolWorld::new();
    world.report(0, false, (0, 0));
    world.begin_canary();
    for canary in [false, true] {
        world.report(0, canary, (80, 20));
    }
    for unreadable in [None, Some(0), None] {
        world.unreadable = unreadable;
        world.run(1);
    }
    world.run(60);
    assert_eq!(world.rollout_reason(), "Complete");
}

#[test]
fn pods_for_changed_members_that_never_become_ready_stall_the_pool() {
    let mut world = PoolWorld::new();
    let reasons = [false, true].map(|is_overdue| {
        let stable = world.workers.stable.as_mut().unwrap();
        (stable.replicas, stable.is_overdue) = (2, is_overdue);
        world.run(1);
        world.status().reason.unwrap()
    });
    assert_eq!(reasons, ["Ready", "WorkersFailing"]);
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

#[test]
fn a_subscription_gets_a_pod_back_if_its_drained_move_into_a_pool_is_aborted() {
    let mut world = World::running(json!({}));
    world.apply(with(in_pool("billing"), "rollout", json!({"strategy": "Drain"})));
    world.database.in_flight = true;
    world.run(700);
    assert_eq!((world.rollout().phase, world.status().ready_replicas), (Phase::Aborted, 1));
}
