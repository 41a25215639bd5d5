//! The one owner of the question "may we take work, and which?".
//!
//! Like the policy, which it holds, it does no I/O and reads no clock. A source of deliveries asks for
//! an [`Offer`], has each delivery admitted, and queues it: a new event at once, and a pending delivery
//! when it has claimed that in MongoDB. The dispatcher then says when each is called, and what its
//! outcome is. `J` is whatever else the caller keeps with a delivery, such as its events.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    offer::{Admission, Demand, MemoryUse, Offer, Role, Source, Stock},
    prefetch::Prefetch,
    queue::{Queue, Queued},
};
use crate::{
    consumer::policy::{Allowance, Attempt, CallNumber, Now, Policy, canary},
    model::{
        Among, HeadKey, LatestAnswers, OpenDelivery, Ordering, Outcome, Selection, Settings,
        Verdict,
    },
};

/// A queued delivery is handed back if its call has not begun by then.
pub const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// While new events keep the leader busy, it leaves a pending delivery to other replicas for this long.
const LEFT_TO_OTHERS: Duration = Duration::from_millis(300);
/// Only the leader makes direct calls. Under `orderingKey`, one that can make fewer a second is no
/// faster than several replicas that claim the heads.
const KEYED_DIRECT_RATE: f64 = 4000.0;
/// A leader that can make this many calls a second leaves none to other replicas. They would add few,
/// and each of theirs costs MongoDB some twenty times as much.
const SUFFICIENT_RATE: f64 = 20_000.0;
/// Under a rate limit, this much work is claimed in one write.
const PACED_CLAIM: Duration = Duration::from_millis(50);

/// Nothing is prefetched while this many bytes of events are held.
const PREFETCH_BYTES: usize = 16 << 20;

/// When this changes, every source should ask for an offer again.
#[derive(PartialEq)]
pub struct Mode {
    is_permitted: bool,
    is_probing: bool,
    discovery_has_more: bool,
    has_finished: bool,
}

pub enum Action<J> {
    /// Call the handler, and give the attempt back through [`Dispatcher::answered`].
    Call(Attempt, J),
    /// Store the outcome.
    Store(OpenDelivery, Outcome, J),
}

pub struct Dispatcher<J> {
    role: Role,
    policy: Policy,
    prefetch: Prefetch,
    /// `None` while this worker may not claim: it is paused or stopping, for example.
    settings: Option<Arc<Settings>>,
    stopping: bool,
    memory: MemoryUse,
    pending_claims: u64,
    /// Admitted, with a claim that MongoDB has not yet confirmed.
    claiming: usize,
    queue: Queue<J>,
    /// Until when this worker is certain to hold the lease, which is the claim of a direct call.
    leads_until: Option<Instant>,
    /// The leader's deliveries that lie past the stored cursor.
    unrecorded: usize,
    /// Called, with an outcome that the policy has not yet decided.
    answered: HashMap<CallNumber, J>,
    /// Discovery alone keeps this worker busy.
    discovery_has_more: bool,
    /// Pending deliveries that may not be prefetched are waiting for a free call.
    pending_needs_call: bool,
}

impl<J> Dispatcher<J> {
    pub fn new(role: Role, seed: u64) -> Self {
        Self {
            role,
            policy: Policy::new(role.max_concurrency, role.is_canary, seed),
            prefetch: Prefetch::default(),
            settings: None,
            stopping: false,
            memory: MemoryUse { held: 0, free: usize::MAX },
            pending_claims: 0,
            claiming: 0,
            queue: Queue::default(),
            leads_until: None,
            unrecorded: 0,
            answered: HashMap::new(),
            discovery_has_more: false,
            pending_needs_call: false,
        }
    }

    /// Gives the settings to claim by, or with `None` stops claiming and hands back what waits.
    pub fn permit(&mut self, settings: Option<Arc<Settings>>) {
        let suits = |it: &Arc<Settings>| !self.role.is_canary || canary::may_take_deliveries(it);
        self.settings = settings.filter(suits).filter(|_| !self.stopping);
    }

    /// See [`Policy::distrust_sink`].
    pub fn distrust_sink(&mut self, is_untried: bool) {
        self.policy.distrust_sink(is_untried);
    }

    /// Nothing is permitted from now on.
    pub fn stop(&mut self) {
        (self.stopping, self.settings) = (true, None);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    /// Whether a prefetched call that has had to wait should still be made.
    pub fn may_call(&self, is_direct: bool, now: Now) -> bool {
        self.settings.is_some() && !self.is_probing() && (!is_direct || self.leads(now))
    }

    pub fn set_memory(&mut self, memory: MemoryUse) {
        self.memory = memory;
    }

    pub fn lead_until(&mut self, time: Option<Instant>) {
        self.leads_until = time;
    }

    pub fn leads(&self, now: Now) -> bool {
        self.leads_until.is_some_and(|until| now.instant < until)
    }

    pub fn set_unrecorded(&mut self, count: usize) {
        self.unrecorded = count;
    }

    pub fn mode(&self) -> Mode {
        Mode {
            is_permitted: self.settings.is_some(),
            is_probing: self.is_probing(),
            discovery_has_more: self.discovery_has_more,
            has_finished: self.stopping && self.is_idle(),
        }
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Tells the policy what the other replicas' sinks have answered.
    pub fn hear_from_others(&mut self, answers: LatestAnswers, now: Now) {
        self.policy.hear_from_others(answers, now);
    }

    pub fn is_probing(&self) -> bool {
        matches!(self.policy.allowance(), Allowance::Probe(_))
    }

    pub fn demand(&self) -> Demand {
        let doublings = self.policy.look_ahead_doublings();
        let is_ordered = self.settings.as_ref().is_some_and(|it| it.ordering().is_some());
        let stock = match self.rate() {
            _ if !self.takes_from(Source::NewEvents { overtaking: false }) => Stock::AllReplicas,
            _ if is_ordered => Stock::Nobody,
            Some(_) if !self.is_fast() => Stock::AllReplicas,
            Some(rate) if rate >= SUFFICIENT_RATE => Stock::Nobody,
            _ => Stock::OtherReplicas,
        };
        Demand { stock, pending_claims: self.pending_claims, doublings }
    }

    pub fn count_pending_claim(&mut self) {
        self.pending_claims += 1;
    }

    /// Claimed deliveries are called first, so the queued direct calls take no room from them.
    fn held(&self, is_direct: bool) -> usize {
        let queued = if is_direct { self.queue.len() } else { self.queue.claimed() };
        self.claiming + queued + self.policy.in_flight()
    }

    /// Every delivery that was admitted has its outcome stored.
    pub fn is_idle(&self) -> bool {
        self.held(true) + self.answered.len() + self.prefetch.unstored() + self.unrecorded == 0
    }

    /// A crash can repeat a direct call, and costs an attempt of a delivery that was claimed ahead.
    /// Neither is allowed where an event has only one attempt.
    fn may_work_ahead(&self) -> bool {
        !self.role.is_canary && self.settings.as_ref().is_some_and(|it| it.retry.max_retries > 0)
    }

    fn limit_for_probes(&self) -> usize {
        self.policy.limit_for_probes().min(self.role.max_concurrency)
    }

    fn rate(&self) -> Option<f64> {
        let Allowance::Calls { limit, per_second } = self.policy.allowance() else { return None };
        let is_one_queue = self.settings.as_ref().is_some_and(|it| it.ordered);
        self.prefetch.rate(if is_one_queue { limit.min(1) } else { limit }, per_second)
    }

    /// How many deliveries may be held: for calls, and in addition by prefetch.
    fn capacity(&self, is_direct: bool) -> (usize, usize) {
        let Allowance::Calls { limit, per_second } = self.policy.allowance() else {
            return (self.limit_for_probes(), 0);
        };
        let paced = per_second.map(|rate| (rate * PACED_CLAIM.as_secs_f64()).ceil() as usize);
        let calls = paced.map_or(limit, |paced| limit.min(self.policy.in_flight() + paced));
        let may_prefetch =
            self.may_work_ahead() && !self.pending_needs_call && self.memory.held < PREFETCH_BYTES;
        let most = match &self.settings {
            _ if !may_prefetch => 0,
            // The rest is for calls that have ended, and wait for their checkpoint.
            Some(settings) if is_direct => self.role.most_unrecorded(settings) * 2 / 5,
            // One more round of claims lets them take their turn among direct calls.
            Some(settings) if settings.ordering().is_none() => limit,
            _ => 0,
        };
        (calls, Prefetch::count(self.rate()).min(most))
    }

    /// How many more deliveries may be taken: for free calls, and in all.
    fn room(&self, is_direct: bool) -> (usize, usize) {
        let ((calls, ahead), held) = (self.capacity(is_direct), self.held(is_direct));
        let most = match self.settings.as_ref().filter(|_| is_direct) {
            Some(settings) => self.role.most_unrecorded(settings).saturating_sub(self.unrecorded),
            None => usize::MAX,
        };
        (calls.saturating_sub(held).min(most), (calls + ahead).saturating_sub(held).min(most))
    }

    /// Whether calls end so quickly that a whole round of them may be taken ahead.
    fn is_fast(&self) -> bool {
        let Allowance::Calls { limit, .. } = self.policy.allowance() else { return false };
        self.may_work_ahead() && Prefetch::count(self.rate()) >= limit.min(Prefetch::MOST)
    }

    /// Whether there is room for enough deliveries to be worth a query.
    pub fn has_room(&self, source: Source) -> bool {
        let is_direct = source.is_direct();
        self.memory.free > 0
            && self.prefetch.outcomes_keep_up()
            && self.room(is_direct).1 > self.capacity(is_direct).1 / 2
    }

    /// Whether this source is used at all, whatever room there is.
    fn takes_from(&self, source: Source) -> bool {
        let Some(settings) = &self.settings else { return false };
        match source {
            Source::Pending => true,
            _ if self.is_probing() => false,
            Source::NewHeads => true,
            Source::NewEvents { overtaking } => {
                let is_keyed = matches!(settings.ordering(), Some(Ordering::ByKey(_)));
                !self.role.is_canary
                    && allows_direct_calls(settings)
                    && !(is_keyed && self.rate().is_some_and(|rate| rate < KEYED_DIRECT_RATE))
                    && (!overtaking || self.is_fast())
            }
        }
    }

    pub fn offer(&self, source: Source, now: Now) -> Offer {
        let is_direct = source.is_direct();
        let gives_way = is_direct && (self.pending_needs_call || !self.leads(now));
        let may_take = self.takes_from(source) && self.has_room(source) && !gives_way;
        let Some(settings) = self.settings.as_ref().filter(|_| may_take) else {
            return Offer::default();
        };
        let selection = |among| {
            let heads = settings.ordering().is_some();
            let left_to_others =
                if self.discovery_has_more { LEFT_TO_OTHERS } else { Duration::ZERO };
            let due_by = now.date.saturating_add_millis(-(left_to_others.as_millis() as i64));
            let stable = Selection { due_by, heads, among, canary: false };
            if self.role.is_canary { canary::selection(stable) } else { stable }
        };
        if let Allowance::Probe(probes) = self.policy.allowance() {
            let due = probes.iter().filter(|(_, at)| *at <= now.instant);
            let mut selections: Vec<_> = due.map(|(among, _)| selection(*among)).collect();
            selections.dedup_by_key(|it| it.among);
            let better_at = probes.iter().map(|(_, at)| *at).filter(|at| *at > now.instant).min();
            let calls = selections.len().min(1);
            return Offer { calls, total: calls, selections, is_probe: true, is_direct, better_at };
        }
        let ((calls, total), selections) = (self.room(is_direct), vec![selection(Among::All)]);
        let better_at = self.discovery_has_more.then(|| now.instant + LEFT_TO_OTHERS / 3);
        Offer { calls, total, selections, is_probe: false, is_direct, better_at }
    }

    /// Discovery says whether it has more events than this worker can take.
    pub fn discovery_has_more(&mut self, more: bool) {
        let is_unordered = self.settings.as_ref().is_some_and(|it| it.ordering().is_none());
        self.discovery_has_more = more && is_unordered && self.is_fast();
    }

    /// A crash costs an attempt of every claimed delivery, called or not. So only one that can spare
    /// an attempt is claimed before a call is free for it.
    fn can_spare_attempt(&self, delivery: &OpenDelivery) -> bool {
        let retry = self.settings.as_ref().map(|it| &it.retry);
        retry.is_some_and(|it| it.delay_after(delivery.next_attempt()).is_some())
    }

    /// Keeps the pending deliveries for which there is room now. Returns true if some were left out that
    /// may not be prefetched.
    pub fn choose(&self, candidates: &mut Vec<OpenDelivery>) -> bool {
        let ((mut free, total), mut left_waiting) = (self.room(false), false);
        candidates.retain(|delivery| {
            let fits = free > 0 || total > 0 && self.can_spare_attempt(delivery);
            free = free.saturating_sub(1);
            left_waiting |= !fits;
            fits
        });
        candidates.truncate(total);
        left_waiting
    }

    /// `left_waiting` says that some pending deliveries found no free call and may not be prefetched.
    /// Nothing else is taken ahead then, until they have had one.
    pub fn pending_looked_at(&mut self, left_waiting: bool) {
        self.pending_needs_call = left_waiting;
    }

    /// No delivery of this subscription is open, at any worker.
    pub fn nothing_is_open(&mut self, now: Now) {
        self.policy.nothing_is_open(now);
    }

    /// Takes the room for a delivery, if there still is any. `call_is_free` is false where the other
    /// subscriptions of the process have taken all of its calls.
    pub fn admit(
        &mut self,
        offer: &Offer,
        delivery: &OpenDelivery,
        call_is_free: bool,
    ) -> Option<Admission> {
        let settings = self.settings.clone().filter(|_| offer.is_probe == self.is_probing())?;
        let Offer { is_probe, is_direct, .. } = *offer;
        if is_direct && !allows_direct_calls(&settings) {
            return None;
        }
        let (calls, total) = self.room(is_direct);
        let is_prefetch = calls == 0 || !call_is_free;
        let may_prefetch = || self.capacity(is_direct).1 > 0 && self.can_spare_attempt(delivery);
        let waits_for_key = is_direct && delivery.head_key.is_some();
        // The offer for direct calls stands, since it would cost more to store the events as pending.
        if total == 0 && !is_direct || is_prefetch && !waits_for_key && !may_prefetch() {
            return None;
        }
        self.claiming += 1;
        let is_paced =
            matches!(self.policy.allowance(), Allowance::Calls { per_second: Some(_), .. });
        let may_wait = is_prefetch || is_paced || waits_for_key;
        Some(Admission { may_wait, is_probe, is_direct, settings })
    }

    /// The claim failed, or another worker was first.
    pub fn release(&mut self, _: Admission) {
        self.claiming -= 1;
    }

    /// The call of a claimed delivery must begin by `safe_until`, since its lock may be another worker's
    /// after that.
    pub fn enqueue(
        &mut self,
        admission: Admission,
        delivery: OpenDelivery,
        job: J,
        safe_until: Option<Instant>,
        now: Now,
    ) {
        self.claiming -= 1;
        let latest = self.latest_start(now);
        let until = safe_until.map_or(latest, |safe| safe.min(latest));
        self.queue.push(Queued { admission, delivery, job, until });
    }

    fn latest_start(&self, now: Now) -> Instant {
        self.policy.next_start().map_or(now.instant, |start| start.max(now.instant)) + LONGEST_WAIT
    }

    /// The success of this key's direct call is stored, so its next event may be called.
    pub fn key_is_free(&mut self, key: &HeadKey, now: Now) {
        self.queue.free_key(key, self.latest_start(now));
    }

    /// Gives up the direct calls that have not begun. The caller stores those that have as claimed.
    pub fn end_direct_calls(&mut self) -> Vec<(OpenDelivery, J)> {
        let queued = self.queue.take_direct().map(|it| (it.delivery, it.job)).collect();
        self.queue.free_all_keys();
        queued
    }

    pub fn answered(&mut self, attempt: Attempt, job: J, verdict: Verdict, now: Now) {
        if !matches!(verdict, Verdict::NotSent(_)) {
            self.prefetch.call_took(now.instant - attempt.began.instant);
        }
        self.answered.insert(attempt.number, job);
        self.policy.answered(attempt, verdict, now);
    }

    /// Ends an attempt for which the handler was not called.
    pub fn withdraw(&mut self, attempt: Attempt, job: J, outcome: Outcome) {
        if outcome == Outcome::HandBack {
            self.prefetch.took_too_many();
        }
        self.answered.insert(attempt.number, job);
        self.policy.withdraw(attempt, outcome);
    }

    /// Counts an outcome of a claimed delivery, until it is [`Self::stored`].
    pub fn will_store(&mut self) {
        self.prefetch.outcome_waits();
    }

    pub fn stored(&mut self, outcomes: usize, slowly: bool) {
        self.prefetch.outcomes_stored(outcomes, slowly);
    }

    /// Adds all that is to be done now. Call it after every other change, and at [`Self::next_wake`].
    pub fn poll(&mut self, now: Now, actions: &mut Vec<Action<J>>) {
        for (attempt, outcome) in self.policy.decisions(now) {
            if let Some(job) = self.answered.remove(&attempt.number) {
                actions.push(Action::Store(attempt.delivery, outcome, job));
            }
        }
        let (limit, probing) = match self.policy.allowance() {
            Allowance::Calls { limit, .. } => (limit, false),
            Allowance::Probe(_) => (self.limit_for_probes(), true),
        };
        if !self.may_call(true, now) {
            actions.extend(self.queue.take_direct().map(hand_back));
        }
        while let Some(front) = self.queue.front() {
            let late = now.instant >= front.until;
            let refused = late || self.settings.is_none() || probing && !front.admission.is_probe;
            let paced = self.policy.next_start().is_some_and(|start| now.instant < start);
            if !refused && (paced || self.policy.in_flight() >= limit) {
                break;
            }
            let Some(queued) = self.queue.pop() else { break };
            if refused {
                self.prefetch.took_too_many();
                actions.push(hand_back(queued));
            } else {
                let attempt = self.policy.begin(queued.delivery, queued.admission.settings, now);
                actions.push(Action::Call(attempt, queued.job));
            }
        }
    }

    pub fn next_wake(&self, now: Now) -> Option<Instant> {
        let waiting = self.queue.front().map(|front| {
            let paced = self.policy.next_start().filter(|start| *start > now.instant);
            paced.map_or(front.until, |start| start.min(front.until))
        });
        waiting.into_iter().chain(self.policy.next_decision()).min()
    }
}

fn allows_direct_calls(settings: &Settings) -> bool {
    // The success of an ordered call is stored ahead of the cursor, where a batch may not be.
    let is_ordered_batch = settings.ordered && settings.batch_size.is_some();
    settings.retry.max_retries > 0 && !settings.at_most_once() && !is_ordered_batch
}

fn hand_back<J>(queued: Queued<J>) -> Action<J> {
    Action::Store(queued.delivery, Outcome::HandBack, queued.job)
}

#[test]
fn a_leader_makes_no_direct_call_far_past_its_cursor_or_past_its_lease() {
    let now = Now { instant: Instant::now(), date: bson::DateTime::MIN };
    let mut leader = Dispatcher::<()>::new(Role { max_concurrency: 64, is_canary: false }, 0);
    leader.permit(Some(Arc::new(crate::model::DeclaredSettings::default().resolve(None))));
    let mut offered = |unrecorded, lease| {
        leader.set_unrecorded(unrecorded);
        leader.lead_until(Some(now.instant + Duration::from_secs(lease)));
        leader.offer(Source::NewEvents { overtaking: false }, now).total
    };
    assert_eq!([offered(0, 1), offered(4990, 1), offered(5000, 1), offered(0, 0)], [64, 10, 0, 0]);
}
