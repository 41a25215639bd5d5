//! One claimed delivery: wait for the slot, call the handler, decide the outcome.

use std::{
    collections::VecDeque,
    panic::AssertUnwindSafe,
    sync::Arc,
    time::{Duration, Instant},
};

use bson::DateTime;
use futures::FutureExt;
use opentelemetry::context::FutureExt as _;
use tokio::time::timeout;

use super::{
    Call, Handler,
    breaker::{Judgement, LONGEST_HOLD, Probe, Trial},
    shared::Shared,
    slots::Slot,
    trace,
};
use crate::{
    model::{Event, Failure, LockToken, Verdict},
    store::{Completion, OpenDelivery, Outcome, StoredEvent, Subscription},
};

/// A claim made ahead goes back if its call has not started by then.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

tokio::task_local! {
    static IN_HANDLER: ();
}

/// A handler that closes its own client must not wait for itself.
pub(super) fn in_handler() -> bool {
    IN_HANDLER.try_with(|()| ()).is_ok()
}

/// A delivery's events, as far as they could be read.
#[derive(Default)]
pub(super) struct Payload {
    events: Vec<Arc<Event>>,
    expired: u32,
    undecodable: Option<Failure>,
}

impl FromIterator<Option<StoredEvent>> for Payload {
    fn from_iter<I: IntoIterator<Item = Option<StoredEvent>>>(members: I) -> Self {
        let mut payload = Self::default();
        for member in members {
            match member.map(|stored| (stored.event, stored.position.event_id)) {
                Some((Ok(event), _)) => payload.events.push(Arc::new(event)),
                Some((Err(cause), id)) => {
                    let message = format!("event {id} cannot be read: {cause}");
                    payload.undecodable = Some(Failure::new("UndecodableEvent", message));
                }
                None => payload.expired += 1,
            }
        }
        payload
    }
}

impl Payload {
    fn expires_at(&self) -> Option<DateTime> {
        let mut times = self.events.iter().map(|event| event.expires_at);
        let last = times.try_fold(DateTime::MIN, |last, time| Some(last.max(time?)));
        last.filter(|_| self.undecodable.is_none())
    }
}

pub(super) struct Job {
    pub shared: Arc<Shared>,
    /// As it was at the claim: claimed work finishes under the settings it began with.
    pub subscription: Arc<Subscription>,
    /// As it was before the claim.
    pub delivery: OpenDelivery,
    pub payload: Payload,
    pub token: LockToken,
    pub claimed: Instant,
    pub probe: Option<Probe>,
}

/// Starts the jobs of one claim. Those claimed ahead wait in line, so calls begin in the order of
/// their claims, which outage detection relies on.
pub(super) fn dispatch(shared: &Arc<Shared>, jobs: impl Iterator<Item = (Job, Slot)>) {
    let (free, waiting): (Vec<_>, Vec<_>) = jobs.partition(|(_, slot)| slot.is_free());
    free.into_iter().for_each(|(job, slot)| job.start(slot));
    if waiting.is_empty() {
        return;
    }
    let (shared, tracker) = (shared.clone(), &shared.jobs);
    tracker.spawn(async move {
        let mut waiting = VecDeque::from(waiting);
        let in_turn = async {
            let _line = shared.line.lock().await;
            while let Some((_, slot)) = waiting.front_mut() {
                slot.free().await;
                waiting.pop_front().into_iter().for_each(|(job, slot)| job.start(slot));
            }
        };
        if let Some(Err(_late)) =
            shared.stopping.run_until_cancelled(timeout(LONGEST_WAIT, in_turn)).await
        {
            shared.slots.forget_call_time();
        }
        waiting.into_iter().for_each(|(job, _)| job.hand_back());
    });
}

impl Job {
    fn start(self, slot: Slot) {
        let shared = &self.shared;
        // After a long pause of this process, the lock may be somebody else's by now.
        let fresh = self.claimed.elapsed() < shared.tuning().lock_timeout * 2 / 3;
        let OpenDelivery { position, suspect_since, .. } = &self.delivery;
        let trial =
            shared.breaker.lock().begin(position, *suspect_since, self.probe, shared.store.now());
        match trial.filter(|_| fresh && shared.may_claim()) {
            Some(trial) => drop(shared.jobs.clone().spawn(self.run(slot, trial))),
            None => self.hand_back(),
        }
    }

    fn hand_back(self) {
        self.shared.complete(Completion::new(
            self.delivery.id().clone(),
            self.token,
            Outcome::HandBack,
        ));
    }

    async fn run(mut self, slot: Slot, trial: Trial) {
        let events_expire_at = self.payload.expires_at();
        let outcome = self.attempt(slot, trial).await;
        if let Outcome::DeadLetter(failure) = &outcome {
            self.shared.stats.dead_letters.inc();
            let (subscription, event) = (&self.shared.key, self.delivery.id().as_str());
            tracing::warn!(%subscription, ?event, error = ?failure.to_string(), "dead letter");
        }
        let completion = Completion::new(self.delivery.id().clone(), self.token, outcome);
        let expired_events = self.payload.expired;
        self.shared.complete(Completion { expired_events, events_expire_at, ..completion });
    }

    fn number(&self) -> u32 {
        self.delivery.attempt.saturating_add(1)
    }

    fn is_last_chance(&self) -> bool {
        self.subscription.settings.retry.delay_after(self.number()).is_none()
    }

    async fn attempt(&mut self, slot: Slot, trial: Trial) -> Outcome {
        let undecodable = self.payload.undecodable.take();
        if self.payload.events.is_empty() {
            return Outcome::DeadLetter(undecodable.unwrap_or_else(Failure::event_expired));
        }
        let shared = self.shared.clone();
        let Some(handler) = &shared.handler else { return Outcome::HandBack };
        let started = Instant::now();
        let verdict = self.call(handler.as_ref()).await;
        shared.stats.observe(&verdict, started.elapsed(), &self.payload.events, shared.store.now());
        self.payload.events = Vec::new();

        // The breaker learns first, so that the freed slot is not used against a dead sink.
        let judgement = self.tell_breaker(&trial, &verdict);
        slot.finish(started.elapsed());
        match (verdict, judgement) {
            (Verdict::Success, _) => undecodable.map_or(Outcome::Success, Outcome::DeadLetter),
            (Verdict::Partial(failure), _) => Outcome::DeadLetter(failure),
            (Verdict::NotSent(_), _) => Outcome::HandBack,
            (Verdict::Retry { failure, after, .. }, judged) => {
                self.failed(failure, after, false, judged).await
            }
            (Verdict::Reject(failure), judged) => self.failed(failure, None, true, judged).await,
        }
    }

    async fn call(&self, handler: &dyn Handler) -> Verdict {
        let events = &self.payload.events;
        let per_call = if handler.takes_batches() { events.len() } else { 1 };
        let mut worst = Verdict::Success;
        for (index, events) in events.chunks(per_call).enumerate() {
            let consumer_group = &self.shared.key.consumer_group;
            let at_most_once = self.subscription.settings.at_most_once();
            let call = Call { consumer_group, attempt: self.number(), at_most_once, events };
            match answer(handler, call).await {
                Verdict::Success => {}
                // Part of the batch has been sent, so this was an attempt.
                Verdict::NotSent(failure) if index > 0 => return Verdict::retry(failure),
                // A canary's types may be what is wrong.
                Verdict::Partial(failure) if self.shared.options.canary => {
                    return Verdict::Reject(failure);
                }
                // The batch will be a dead letter, but its other events still get their call.
                verdict @ Verdict::Reject(_) => worst = verdict,
                verdict @ Verdict::Retry { .. } if self.is_last_chance() => worst = verdict,
                verdict => return verdict,
            }
        }
        worst
    }

    fn tell_breaker(&self, trial: &Trial, verdict: &Verdict) -> (Judgement, DateTime) {
        let shared = &self.shared;
        let now = shared.store.now();
        let mut judged = (Judgement::Outage, now);
        if shared.options.canary {
            return judged; // every failure is refunded, and the operator wants to see them all
        }
        let mut breaker = shared.breaker.lock();
        let was_open = breaker.outage().is_some();
        match verdict {
            Verdict::Success | Verdict::Partial(_) => breaker.succeeded(trial, now),
            Verdict::NotSent(failure) => breaker.not_sent(trial, &failure.to_string(), now),
            Verdict::Retry { failure, .. } | Verdict::Reject(failure) => {
                // On a quiet topic no other event comes to show that this is an outage.
                let enough = matches!(verdict, Verdict::Retry { unavailable: true, .. })
                    && self.number() > 1
                    && self.is_last_chance();
                judged = breaker.failed(trial, &failure.to_string(), enough, now);
            }
        }
        shared.slots.set_limit(breaker.limit());
        let subscription = &shared.key;
        match (was_open, breaker.outage()) {
            (false, Some(outage)) => {
                tracing::warn!(%subscription, cause = ?outage.cause, "every call fails; probing");
            }
            (true, None) => tracing::info!(%subscription, "a call succeeded; resuming"),
            _ => return judged,
        }
        shared.wake_all();
        judged
    }

    async fn failed(
        &self,
        failure: Failure,
        retry_after: Option<Duration>,
        mut rejected: bool,
        (judgement, suspect_since): (Judgement, DateTime),
    ) -> Outcome {
        let settings = &self.subscription.settings;
        if settings.at_most_once() {
            return Outcome::DeadLetter(failure);
        }
        let (failed_at, least) = (self.shared.store.now(), retry_after.unwrap_or_default());
        let scheduled = settings.retry.delay_after(self.number());
        let refund = match judgement {
            Judgement::Outage => true,
            Judgement::Poison => false,
            Judgement::Toll => {
                rejected = false;
                false
            }
            Judgement::Unclear(outage) => {
                let hold =
                    scheduled.filter(|_| !rejected).map_or(LONGEST_HOLD, |it| it.min(LONGEST_HOLD));
                timeout(hold, outage).await == Ok(Ok(true))
            }
        };
        let (delay, suspect_since) = match scheduled {
            // A canary's failure says nothing about the event.
            _ if self.shared.options.canary => (least, None),
            _ if refund => (least, Some(self.shared.store.now())),
            Some(delay) if !rejected => (delay.max(least), Some(suspect_since)),
            _ => return Outcome::DeadLetter(failure),
        };
        let at = failed_at.saturating_add_duration(delay);
        Outcome::Retry { failure, at, refund, suspect_since }
    }
}

async fn answer(handler: &dyn Handler, call: Call<'_>) -> Verdict {
    let guarded = AssertUnwindSafe(async { handler.call(call).await }).catch_unwind();
    let answer = IN_HANDLER.scope((), guarded).map(|answer| answer.unwrap_or_else(panicked));
    let Some(span) = trace::begin(call) else { return answer.await };
    let verdict = answer.with_context(span.clone()).await;
    trace::end(&span, &verdict);
    verdict
}

fn panicked(panic: Box<dyn std::any::Any + Send>) -> Verdict {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let message = text.or(panic.downcast_ref::<&str>().copied());
    Verdict::retry(Failure::new("Panic", message.unwrap_or("the handler panicked")))
}
