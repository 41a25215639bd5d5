//! The planner for a pool. Its pods are rolled out as a subscription's are, and its canary is judged on
//! what all its members report.

mod gathering;
mod readings;

use std::sync::Arc;

pub use gathering::{Gathering, LONGEST_SECONDS_FOR_CANARIES};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use readings::Health;
pub use readings::MemberReading;

use super::conditions::{self, Finding};
use super::rollout::{self, Readings, Situation};
use super::{
    Candidate, Deployment, Indexes, Load, Next, Plan, Problem, Revision, Upgrade, Workers, passed,
    requests,
};
use crate::crd::{BacklogStatus, Phase, PulseResource, PulseSubscription, PulseWorkerPool, Status};
use crate::operator::pods::Member;

/// The members' configurations are part of each pod, and Kubernetes stores no object over 1.5 MB.
const MOST_CONFIG_BYTES: usize = 512 << 10;

pub struct PoolObservation<'a> {
    pub pool: &'a PulseWorkerPool,
    pub now: Timestamp,
    pub target: &'a Revision,
    pub workers: Workers,
    /// The subscriptions that name the pool or still run in it, by name.
    pub members: Vec<PoolMember<'a>>,
}

pub struct PoolMember<'a> {
    pub resource: &'a PulseSubscription,
    /// Absent until this operator has made a pass over it.
    pub reading: Option<Arc<MemberReading>>,
}

impl PoolObservation<'_> {
    fn all_readings(&self) -> impl Iterator<Item = &MemberReading> {
        self.running_members().filter_map(|member| member.reading.as_deref())
    }

    fn best_health(&self) -> Option<Health> {
        self.all_readings().map(|it| it.health).max()
    }

    fn readings(&self) -> impl Iterator<Item = &MemberReading> {
        let best = self.best_health();
        self.all_readings().filter(move |it| Some(it.health) == best)
    }

    /// Just after the operator's start, some members have not been read yet.
    fn has_read_all(&self) -> bool {
        self.running_members().all(|it| it.reading.is_some())
    }

    fn no_member_can_run(&self) -> bool {
        self.has_read_all() && self.best_health() == Some(Health::Unreadable)
    }

    /// A member whose own canary is being judged. That stops while its database cannot be read.
    fn member_on_trial(&self) -> Option<String> {
        let is_on_trial = |it: &&PoolMember| {
            it.resource.spec.workers.pool == self.pool.metadata.name
                && it.resource.status().is_some_and(is_being_tried)
                && it.reading.as_ref().is_none_or(|it| it.health != Health::Unreadable)
        };
        self.members.iter().find(is_on_trial).map(|it| it.resource.name_any())
    }

    /// Those that have asked this pool to run them.
    fn running_members(&self) -> impl Iterator<Item = &PoolMember<'_>> {
        let name = self.pool.name_any();
        self.members.iter().filter(move |it| Member::of(it.resource, &name).is_some())
    }

    pub fn candidate(&self) -> Candidate<'_> {
        let has_traffic = self.readings().flat_map(|it| &it.reports).any(|it| it.delivered_lately);
        Candidate { target: self.target, has_traffic, can_proceed: !self.no_member_can_run() }
    }

    /// The members that ask to be run, and the names of the newest ones if there is no room for those.
    fn wanted(&self) -> (Vec<Member>, Vec<String>) {
        let name = self.pool.name_any();
        let mut by_age: Vec<_> = self.members.iter().map(|it| it.resource).collect();
        by_age.sort_by_key(|it| it.creation_timestamp());
        let mut bytes = 0;
        let (mut wanted, left_out): (Vec<_>, Vec<_>) =
            by_age.iter().filter_map(|it| Member::of(it, &name)).partition(|member| {
                bytes += member.membership.config.len();
                bytes <= MOST_CONFIG_BYTES
            });
        wanted.sort_by(|left, right| left.name.cmp(&right.name));
        (wanted, left_out.into_iter().map(|member| member.name).collect())
    }

    /// Those whose spec names this pool.
    fn declared_members(&self) -> impl Iterator<Item = &PulseSubscription> {
        let all = self.members.iter().map(|member| member.resource);
        all.filter(|it| it.spec.workers.pool == self.pool.metadata.name)
    }
}

/// Whether its owner's change is in a canary that will end with no help from a person.
fn is_being_tried(status: &Status) -> bool {
    let rollout = status.rollout.as_ref().filter(|it| it.phase == Phase::Canary && !it.upgrade);
    rollout.is_some_and(|it| it.reason != "AwaitingPromotion") && !status.is("Stalled")
}

pub fn plan_pool(seen: &PoolObservation, upgrade: &Upgrade) -> Plan {
    let mut plan = Plan::keeping(seen.pool.status());
    let situation = Situation {
        now: seen.now,
        spec: seen.pool.spec.rollout.clone(),
        replicas: seen.pool.spec.replicas,
        requests: seen.pool.requests(),
        target: seen.target,
        workers: &seen.workers,
        upgrade,
    };
    requests::forget_withdrawn(&situation.requests, &mut plan.status);
    let rollout = plan.status.rollout.as_ref().filter(|it| it.revision == seen.target.id);
    let is_trying = rollout.is_some_and(|it| it.phase == Phase::Canary);
    // With nothing to judge it by, a canary would look idle.
    if is_trying && seen.no_member_can_run() {
        let message = "The canary cannot be judged until a member's database can be read";
        let problem = Problem::waiting("MembersUnreadable", message);
        rollout::hold(&situation, &problem, &Indexes::Usable, &mut plan);
        if let Some(held) = plan.status.rollout.as_mut().filter(|it| it.phase == Phase::Canary) {
            (held.reason, held.message) = (problem.reason.into(), problem.message);
        }
    } else if !is_trying || seen.has_read_all() {
        // No new pod can become ready meanwhile, and that is no fault of its revision.
        if let Some(rollout) = plan.status.rollout.as_mut().filter(|_| seen.no_member_can_run()) {
            rollout.progressing_since = None;
        }
        let reports: Vec<_> = seen.readings().flat_map(|it| it.reports.iter().cloned()).collect();
        let readings = Readings {
            indexes: &Indexes::Usable,
            pending_version: None,
            reports: &reports,
            load: seen.readings().map(|it| it.load).fold(Load::default(), Load::worse),
            in_flight: false,
            takes_traffic: seen.readings().any(|it| it.takes_traffic),
            needs_connection: true,
            member_on_trial: seen.member_on_trial(),
        };
        rollout::advance(&situation, &readings, &mut plan);
    }
    // A pass costs no call, and only a pass notices that a member's status has changed.
    if plan.next == Next::Later {
        plan.next = Next::Soon;
    }
    describe(seen, &situation, &mut plan.status);
    plan
}

fn describe(seen: &PoolObservation, situation: &Situation, status: &mut Status) {
    let is_ready = |it: &&PulseSubscription| it.status().is_some_and(|it| it.is("Ready"));
    status.members = Some(seen.declared_members().count() as u32);
    status.ready_members = Some(seen.declared_members().filter(is_ready).count() as u32);
    status.backlog = Some(summed_backlog(seen));
    let own = conditions::Own {
        generation: seen.pool.metadata.generation,
        blocker: no_room(seen).or_else(|| new_pods_fail(&seen.workers)),
        ready_message: "The workers run",
        is_upgraded_by_pool: false,
        before_workers: Vec::new(),
        after_workers: vec![("MembersHealthy", Some(members_healthy(seen, status)))],
        unknown: ("", String::new()),
    };
    conditions::complete(situation, own, status);
}

fn summed_backlog(seen: &PoolObservation) -> BacklogStatus {
    let mut sum = BacklogStatus::default();
    // More pods would not help a paused member.
    for member in seen.declared_members().filter(|it| !it.spec.paused) {
        let Some(own) = member.status().and_then(|status| status.backlog.as_ref()) else {
            sum.approximate = true;
            continue;
        };
        let oldest = [sum.oldest_event_time.take(), own.oldest_event_time.clone()];
        sum = BacklogStatus {
            total: sum.total + own.total,
            undiscovered: sum.undiscovered + own.undiscovered,
            pending: sum.pending + own.pending,
            in_flight: sum.in_flight + own.in_flight,
            retrying: sum.retrying + own.retrying,
            dead_letters: sum.dead_letters + own.dead_letters,
            oldest_event_time: oldest.into_iter().flatten().min(),
            approximate: sum.approximate || own.approximate,
            expired: None,
        };
    }
    sum
}

fn no_room(seen: &PoolObservation) -> Option<Problem> {
    let (_, left_out) = seen.wanted();
    let message = format!(
        "The members' configurations take more than {} kB, so these do not run: {}. Move some to another pool",
        MOST_CONFIG_BYTES >> 10,
        left_out.join(", ")
    );
    (!left_out.is_empty()).then(|| Problem::stalled("PoolFull", message))
}

/// The Deployment, while it has pods for an earlier set of members. That is no rollout of the pool.
fn replacing_members(workers: &Workers) -> Option<&Deployment> {
    workers.stable.as_ref().filter(|it| it.replicas > it.updated && workers.all_on(&it.revision))
}

/// The old pods stay ready meanwhile, so nothing else would show this.
fn new_pods_fail(workers: &Workers) -> Option<Problem> {
    let stable = replacing_members(workers)?;
    let cause = match workers.trouble(&stable.revision, false) {
        Some(trouble) if trouble.fatal || stable.is_overdue => trouble.message,
        None if stable.is_overdue => "They do not become ready: read their logs".into(),
        _ => return None,
    };
    let message = format!("The pods for the changed members do not run. {cause}");
    Some(Problem::stalled("WorkersFailing", message))
}

fn members_healthy(seen: &PoolObservation, before: &Status) -> Finding {
    const MOST_NAMED: usize = 5;
    /// By then every member has noticed that the pool's pods are ready.
    const SECONDS_TO_NOTICE: u32 = 15;
    let available = before.condition("WorkersAvailable").filter(|it| it.status == "True");
    let pods_run =
        available.is_some_and(|it| passed(it.last_transition_time.0, seen.now, SECONDS_TO_NOTICE));
    let trouble = |member: &PulseSubscription| {
        let status = member.status()?;
        let not_started =
            status.reason.as_deref().filter(|it| pods_run && *it == "WorkersUnavailable");
        Some(format!("{} ({})", member.name_any(), status.trouble().or(not_started)?))
    };
    let in_trouble: Vec<_> = seen.declared_members().filter_map(trouble).collect();
    let more = match in_trouble.len().saturating_sub(MOST_NAMED) {
        _ if in_trouble.is_empty() => return Ok(("Healthy", "No member reports a problem".into())),
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    let named = in_trouble[..in_trouble.len().min(MOST_NAMED)].join(", ");
    let message =
        format!("These members report a problem: {named}{more}. The others are not held up");
    Err(Problem::waiting("MemberUnhealthy", message))
}
