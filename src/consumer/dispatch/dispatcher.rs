//! The one owner of the question "may we take work, and which?".
//!
//! Like the policy, which it holds, it does no I/O and reads no clock. A source of deliveries asks for
//! an [`Offer`], has each delivery admitted, and claims them in MongoDB. The dispatcher then says when
//! each is called, and what is to be stored for it. `J` is whatever else the caller keeps with a
//! delivery, such as its events.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use super::prefetch::Prefetch;
use crate::{
    consumer::policy::{Allowance, Attempt, CallNumber, Now, Policy, canary},
    model::{Among, LatestAnswers, OpenDelivery, Outcome, Selection, Settings, Verdict},
};

/// A claimed delivery is handed back if its call has not begun by then.
pub const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// While new events keep this worker busy, pending deliveries get a turn this often.
const PENDING_TURN: Duration = Duration::from_millis(500);
/// Under a rate limit, this much work is claimed in one write.
const PACED_CLAIM: Duration = Duration::from_millis(50);

/// Nothing is prefetched while this many bytes of events are held.
const PREFETCH_BYTES: usize = 16 << 20;

/// Bytes of events: those that this subscription holds, and those that it may still read.
#[derive(Debug, Clone, Copy)]
pub struct MemoryUse {
    pub held: usize,
    pub free: usize,
}

/// When this changes, every source should ask for an offer again.
#[derive(PartialEq)]
pub struct Mode {
    is_permitted: bool,
    is_probing: bool,
    discovery_has_more: bool,
    has_finished: bool,
}

/// What the leader needs to know, to decide how many deliveries to leave pending.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// This worker is so fast that it takes new events ahead of pending deliveries.
    pub is_fast: bool,
    /// How many writes have claimed pending deliveries here.
    pub pending_claims: u64,
    /// How often to double the usual number, so that probes reach past a long run of bad events.
    pub doublings: u32,
}

/// What does not change while a worker runs.
#[derive(Debug, Clone, Copy)]
pub struct Role {
    pub max_concurrency: usize,
    pub is_canary: bool,
}

/// Where deliveries come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    /// The leader inserts them already claimed, which saves a write. `overtaking` says that pending
    /// deliveries are due, which these would get ahead of.
    NewEvents { overtaking: bool },
    /// The leader claims the next delivery of each ordering key as it becomes the head.
    NewHeads,
    /// Any worker claims them: retries, probes, and what the leader had no room for.
    Pending,
}

/// How many deliveries a source may claim now.
#[derive(Debug, Clone, Default)]
pub struct Offer {
    /// Those whose calls could begin at once.
    pub calls: usize,
    /// Those, and the ones that may be claimed ahead.
    pub total: usize,
    /// What to look for among pending deliveries. The first that finds any is taken.
    pub selections: Vec<Selection>,
    pub is_probe: bool,
    /// When to ask again, if time alone will make the offer better.
    pub better_at: Option<Instant>,
}

/// The room for one delivery, from its admission until its call has ended.
#[derive(Debug)]
#[must_use]
pub struct Admission {
    /// Its call may have to wait, for a free call or for the rate limit.
    pub may_wait: bool,
    is_probe: bool,
    settings: Arc<Settings>,
}

pub enum Action<J> {
    /// Call the handler, and give the attempt back through [`Dispatcher::answered`].
    Call(Attempt, J),
    /// Store the outcome, and then call [`Dispatcher::stored`].
    Store(OpenDelivery, Outcome, J),
}

struct Queued<J> {
    admission: Admission,
    delivery: OpenDelivery,
    job: J,
    until: Instant,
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
    /// Claimed, in the order in which their calls will begin.
    queue: VecDeque<Queued<J>>,
    /// Called, with an outcome that the policy has not yet decided.
    answered: HashMap<CallNumber, J>,
    /// Set while discovery alone keeps this worker busy: when pending deliveries get their next turn.
    pending_turn: Option<Instant>,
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
            queue: VecDeque::new(),
            answered: HashMap::new(),
            pending_turn: None,
            pending_needs_call: false,
        }
    }

    /// Gives the settings to claim by, or with `None` stops claiming and hands back what waits.
    pub fn permit(&mut self, settings: Option<Arc<Settings>>) {
        let suits = |it: &Arc<Settings>| !self.role.is_canary || canary::may_take_deliveries(it);
        self.settings = settings.filter(suits).filter(|_| !self.stopping);
    }

    /// Nothing is permitted from now on.
    pub fn stop(&mut self) {
        (self.stopping, self.settings) = (true, None);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping
    }

    /// Whether a prefetched call that has had to wait should still be made.
    pub fn may_call(&self) -> bool {
        self.settings.is_some() && !self.is_probing()
    }

    pub fn set_memory(&mut self, memory: MemoryUse) {
        self.memory = memory;
    }

    pub fn mode(&self) -> Mode {
        Mode {
            is_permitted: self.settings.is_some(),
            is_probing: self.is_probing(),
            discovery_has_more: self.pending_turn.is_some(),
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
        Demand { is_fast: self.is_fast(), pending_claims: self.pending_claims, doublings }
    }

    pub fn count_pending_claim(&mut self) {
        self.pending_claims += 1;
    }

    fn held(&self) -> usize {
        self.claiming + self.queue.len() + self.policy.in_flight()
    }

    /// Every delivery that was admitted has its outcome stored.
    pub fn is_idle(&self) -> bool {
        self.held() + self.answered.len() + self.prefetch.unstored() == 0
    }

    /// A crash costs an attempt of every claimed delivery, called or not. So only one that can spare
    /// an attempt is claimed before a call is free for it.
    fn may_prefetch(&self, delivery: &OpenDelivery) -> bool {
        delivery.attempt == 0 && self.may_prefetch_any()
    }

    fn may_prefetch_any(&self) -> bool {
        let suits = |it: &Arc<Settings>| it.retry.max_retries > 0 && it.ordering().is_none();
        !self.role.is_canary && self.settings.as_ref().is_some_and(suits)
    }

    fn limit_for_probes(&self) -> usize {
        self.policy.limit_for_probes().min(self.role.max_concurrency)
    }

    /// How many deliveries may be held: for calls, and in addition by prefetch.
    fn capacity(&self) -> (usize, usize) {
        let Allowance::Calls { limit, per_second } = self.policy.allowance() else {
            return (self.limit_for_probes(), 0);
        };
        let paced = per_second.map(|rate| (rate * PACED_CLAIM.as_secs_f64()).ceil() as usize);
        let calls = paced.map_or(limit, |paced| limit.min(self.policy.in_flight() + paced));
        let ahead = self.may_prefetch_any()
            && !self.pending_needs_call
            && self.memory.held < PREFETCH_BYTES;
        (calls, if ahead { self.prefetch.count(limit, per_second) } else { 0 })
    }

    /// Whether this worker goes through deliveries so quickly that their order no longer shows.
    fn is_fast(&self) -> bool {
        let Allowance::Calls { limit, per_second } = self.policy.allowance() else { return false };
        self.may_prefetch_any() && self.prefetch.is_fast(limit, per_second)
    }

    /// Whether there is room for enough deliveries to be worth a write.
    pub fn has_room(&self) -> bool {
        let (calls, ahead) = self.capacity();
        self.memory.free > 0
            && self.prefetch.outcomes_keep_up()
            && (calls + ahead).saturating_sub(self.held()) > ahead / 2
    }

    /// Whether this source is used at all, whatever room there is.
    fn takes_from(&self, source: Source) -> bool {
        let Some(settings) = &self.settings else { return false };
        match source {
            Source::Pending => true,
            _ if self.is_probing() => false,
            Source::NewHeads => true,
            Source::NewEvents { overtaking } => {
                settings.ordering().is_none()
                    && !self.pending_needs_call
                    && (!overtaking || self.is_fast())
            }
        }
    }

    pub fn offer(&self, source: Source, now: Now) -> Offer {
        let may_take = self.takes_from(source) && self.has_room();
        let Some(settings) = self.settings.as_ref().filter(|_| may_take) else {
            return Offer::default();
        };
        let selection = |among| {
            let heads = settings.ordering().is_some();
            let stable = Selection { due_by: now.date, heads, among, canary: false };
            if self.role.is_canary { canary::selection(stable) } else { stable }
        };
        if let Allowance::Probe(probes) = self.policy.allowance() {
            let due = probes.iter().filter(|(_, at)| *at <= now.instant);
            let mut selections: Vec<_> = due.map(|(among, _)| selection(*among)).collect();
            selections.dedup_by_key(|it| it.among);
            let better_at = probes.iter().map(|(_, at)| *at).filter(|at| *at > now.instant).min();
            let calls = selections.len().min(1);
            return Offer { calls, total: calls, selections, is_probe: true, better_at };
        }
        let turn = self.pending_turn.filter(|turn| now.instant < *turn && !self.pending_needs_call);
        if source == Source::Pending && turn.is_some() {
            return Offer { better_at: turn, ..Offer::default() };
        }
        let ((calls, ahead), held) = (self.capacity(), self.held());
        let (calls, total) = (calls.saturating_sub(held), (calls + ahead).saturating_sub(held));
        Offer { calls, total, selections: vec![selection(Among::All)], ..Offer::default() }
    }

    /// Discovery says whether it has more events than this worker can take.
    pub fn discovery_has_more(&mut self, more: bool, now: Now) {
        let turn = self.pending_turn.unwrap_or(now.instant + PENDING_TURN);
        self.pending_turn = (more && self.is_fast()).then_some(turn);
    }

    /// Keeps the pending deliveries for which there is room now. Returns true if some were left out that
    /// may not be prefetched.
    pub fn choose(&self, candidates: &mut Vec<OpenDelivery>) -> bool {
        let ((calls, ahead), held) = (self.capacity(), self.held());
        let (mut free, mut left_waiting) = (calls.saturating_sub(held), false);
        candidates.retain(|delivery| {
            let fits = free > 0 || self.may_prefetch(delivery);
            free = free.saturating_sub(1);
            left_waiting |= !fits;
            fits
        });
        candidates.truncate((calls + ahead).saturating_sub(held));
        left_waiting
    }

    /// Ends a turn of the pending deliveries. `left_waiting` says that some found no free call and may
    /// not be prefetched. Nothing else is prefetched then, until they have had one.
    pub fn pending_looked_at(&mut self, left_waiting: bool, now: Now) {
        self.pending_needs_call = left_waiting;
        self.pending_turn = self.pending_turn.map(|_| now.instant + PENDING_TURN);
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
        let ((calls, ahead), held) = (self.capacity(), self.held());
        let is_prefetch = held >= calls || !call_is_free;
        if is_prefetch && !(ahead > 0 && held < calls + ahead && self.may_prefetch(delivery)) {
            return None;
        }
        self.claiming += 1;
        let is_paced =
            matches!(self.policy.allowance(), Allowance::Calls { per_second: Some(_), .. });
        Some(Admission { may_wait: is_prefetch || is_paced, is_probe: offer.is_probe, settings })
    }

    /// The claim failed, or another worker was first.
    pub fn release(&mut self, _: Admission) {
        self.claiming -= 1;
    }

    /// MongoDB has confirmed the claim. The call must begin by `safe_until`, since the lock may be
    /// another worker's after that.
    pub fn claimed(
        &mut self,
        admission: Admission,
        delivery: OpenDelivery,
        job: J,
        safe_until: Instant,
        now: Now,
    ) {
        self.claiming -= 1;
        let paced = self.policy.next_start().map_or(now.instant, |start| start.max(now.instant));
        let until = safe_until.min(paced + LONGEST_WAIT);
        self.queue.push_back(Queued { admission, delivery, job, until });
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

    /// Counts an outcome that the caller stores without having been told to.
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
                self.prefetch.outcome_waits();
                actions.push(Action::Store(attempt.delivery, outcome, job));
            }
        }
        while let Some(front) = self.queue.front() {
            let (limit, probing) = match self.policy.allowance() {
                Allowance::Calls { limit, .. } => (limit, false),
                Allowance::Probe(_) => (self.limit_for_probes(), true),
            };
            let late = now.instant >= front.until;
            let hand_back = late || self.settings.is_none() || probing && !front.admission.is_probe;
            let paced = self.policy.next_start().is_some_and(|start| now.instant < start);
            if !hand_back && (paced || self.policy.in_flight() >= limit) {
                break;
            }
            let Some(Queued { admission, delivery, job, .. }) = self.queue.pop_front() else {
                break;
            };
            if hand_back {
                self.prefetch.took_too_many();
                self.prefetch.outcome_waits();
                actions.push(Action::Store(delivery, Outcome::HandBack, job));
            } else {
                actions
                    .push(Action::Call(self.policy.begin(delivery, admission.settings, now), job));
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
