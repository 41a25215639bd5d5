//! The planner for a pool. Its pods are rolled out as a subscription's are, and its canary is judged on
//! what all its members report.

mod gathering;

use std::sync::Arc;

pub use gathering::{Gathering, LONGEST_SECONDS_FOR_CANARIES};
use jiff::Timestamp;
use kube::ResourceExt;

use super::conditions::{self, Finding};
use super::rollout::{self, Readings, Situation};
use super::{
    Candidate, Indexes, Load, Next, Observation, Plan, Problem, Report, Revision, Upgrade, Workers,
    canary, new_sink, passed, requests,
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

/// What a member's last pass has read that bears on its pool's canary.
#[derive(Default)]
pub struct MemberReading {
    reports: Vec<Report>,
    load: Load,
    takes_traffic: bool,
}

impl MemberReading {
    #[cfg(test)]
    pub fn with_traffic(reports: Vec<Report>) -> Self {
        Self { reports, takes_traffic: true, ..Self::default() }
    }

    /// A member whose database or sink is down, or whose Secret is missing, has no say. It would hold up
    /// the others.
    pub fn of(seen: &Observation, status: &Status) -> Self {
        let Ok(database) = &seen.database else { return Self::default() };
        let (mut reports, load) = (database.reports.clone(), database.load);
        reports.retain(|report| seen.workers.pods.iter().any(|pod| pod.name == report.pod));
        let mut stable = reports.iter().filter(|it| !it.canary);
        if stable.any(|it| it.sink_unavailable) || seen.workers.obstacle.is_some() {
            return Self::default();
        }
        let is_untried = new_sink::is_untried(seen, status);
        for report in &mut reports {
            report.member = Some(seen.resource.name_any());
            report.unreachable.take_if(|_| !is_untried);
        }
        let takes_traffic =
            database.document.as_ref().is_some_and(|it| canary::takes_traffic(seen, it));
        Self { reports, load, takes_traffic }
    }
}

impl PoolObservation<'_> {
    fn readings(&self) -> impl Iterator<Item = &MemberReading> {
        self.running_members().filter_map(|member| member.reading.as_deref())
    }

    /// Those that have asked this pool to run them.
    fn running_members(&self) -> impl Iterator<Item = &PoolMember<'_>> {
        let name = self.pool.name_any();
        self.members.iter().filter(move |it| Member::of(it.resource, &name).is_some())
    }

    pub fn candidate(&self) -> Candidate<'_> {
        let has_traffic = self.readings().flat_map(|it| &it.reports).any(|it| it.delivered_lately);
        Candidate { target: self.target, has_traffic, can_proceed: true }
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
    let is_trying = plan.status.rollout.as_ref().is_some_and(|it| it.phase == Phase::Canary);
    // Just after the operator's start, a canary would otherwise look idle.
    if !(is_trying && seen.running_members().any(|it| it.reading.is_none())) {
        let reports: Vec<_> = seen.readings().flat_map(|it| it.reports.iter().cloned()).collect();
        let readings = Readings {
            indexes: &Indexes::Usable,
            pending_version: None,
            reports: &reports,
            load: seen.readings().map(|it| it.load).fold(Load::default(), Load::worse),
            in_flight: false,
            takes_traffic: seen.readings().any(|it| it.takes_traffic),
            needs_connection: true,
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

/// A change of the members replaces the pods with no rollout of the pool, and the old ones stay ready.
fn new_pods_fail(workers: &Workers) -> Option<Problem> {
    let stable = workers.stable.as_ref().filter(|it| it.replicas > it.updated)?;
    let is_one_revision = workers.all_on(&stable.revision);
    let trouble =
        workers.trouble(&stable.revision, false).filter(|it| it.fatal && is_one_revision)?;
    let message = format!("The pods for the changed members do not run. {}", trouble.message);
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
