//! Calls the handler with the events of one delivery.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Instant};

use bson::DateTime;
use futures::FutureExt;
use opentelemetry::context::FutureExt as _;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{Dispatch, dispatcher::LONGEST_WAIT, pool::HeldBytes, unrecorded::EntryNumber};
use crate::{
    consumer::{
        Call, Handler,
        policy::{Attempt, canary},
        trace,
    },
    model::{Event, EventId, Failure, LockToken, Outcome, Verdict},
    store::{Completion, StoredEvent},
};

tokio::task_local! {
    static IN_HANDLER: ();
}

/// A handler that closes its own client must not wait for itself.
pub(crate) fn in_handler() -> bool {
    IN_HANDLER.try_with(|()| ()).is_ok()
}

/// What gives this worker the right to a delivery.
pub(super) enum Ticket {
    Locked(LockToken),
    /// It is a direct call, under the lease.
    Unrecorded(EntryNumber),
}

/// What is kept with a delivery from its admission until its outcome is decided.
pub(super) struct Job {
    pub ticket: Ticket,
    expired_events: u32,
    /// When the last of its events expires, if that is known and happens at all.
    events_expire_at: Option<DateTime>,
    /// Given up as soon as the call has ended.
    payload: Option<Payload>,
}

/// A delivery's events, as far as they could be read.
struct Payload {
    events: Vec<Arc<Event>>,
    undecodable: Option<Failure>,
    /// A delivery that waits for its call has none yet.
    call_permit: Option<OwnedSemaphorePermit>,
    _memory: HeldBytes,
}

impl Job {
    /// A member is `None` if its event is gone. A job is moved many times, so it is boxed.
    pub fn new(
        ticket: Ticket,
        members: impl IntoIterator<Item = Option<StoredEvent>>,
        memory: HeldBytes,
        call_permit: Option<OwnedSemaphorePermit>,
    ) -> Box<Self> {
        let members = members.into_iter();
        let mut events = Vec::with_capacity(members.size_hint().0);
        let (mut undecodable, mut expired_events) = (None, 0);
        for member in members {
            match member.map(|stored| (stored.event, stored.position.event_id)) {
                Some((Ok(event), _)) => events.push(Arc::new(event)),
                Some((Err(cause), id)) => {
                    let message = format!("event {id} cannot be read: {cause}");
                    undecodable = Some(Failure::new("UndecodableEvent", message));
                }
                None => expired_events += 1,
            }
        }
        let last = events.iter().try_fold(DateTime::MIN, |last, it| Some(last.max(it.expires_at?)));
        let events_expire_at = last.filter(|_| undecodable.is_none());
        let payload = Some(Payload { events, undecodable, call_permit, _memory: memory });
        Box::new(Self { ticket, expired_events, events_expire_at, payload })
    }

    pub fn completion(&self, id: EventId, token: LockToken, outcome: Outcome) -> Completion {
        let Self { expired_events, events_expire_at, .. } = *self;
        Completion { expired_events, events_expire_at, ..Completion::new(id, token, outcome) }
    }
}

pub(super) async fn run(dispatch: &Arc<Dispatch>, attempt: Attempt, mut job: Box<Job>) {
    let is_direct = matches!(job.ticket, Ticket::Unrecorded(_));
    let answer = match (&mut job.payload, &dispatch.handler) {
        (Some(payload), Some(handler)) => {
            payload.deliver(dispatch, handler.as_ref(), &attempt, is_direct).await
        }
        _ => Err(Outcome::HandBack),
    };
    job.payload = None;
    dispatch.with(|dispatcher, now| match answer {
        Ok(verdict) => dispatcher.answered(attempt, job, verdict, now),
        Err(outcome) => dispatcher.withdraw(attempt, job, outcome),
    });
}

impl Payload {
    /// The error is the outcome of a delivery for which the handler was not called.
    async fn deliver(
        &mut self,
        dispatch: &Dispatch,
        handler: &dyn Handler,
        attempt: &Attempt,
        is_direct: bool,
    ) -> Result<Verdict, Outcome> {
        let context = &dispatch.context;
        if self.events.is_empty() {
            return Err(Outcome::DeadLetter(
                self.undecodable.take().unwrap_or_else(Failure::event_expired),
            ));
        }
        let pool = &context.options.pool;
        let _permit = match self.call_permit.take().or_else(|| pool.free_call_permit()) {
            Some(permit) => permit,
            None => {
                // Rare waits are boxed, which keeps the task of every other call small.
                let permit =
                    Box::pin(timeout(LONGEST_WAIT, pool.call_permit())).await.ok().flatten();
                permit
                    .filter(|_| {
                        dispatch.state.lock().dispatcher.may_call(is_direct, dispatch.now())
                    })
                    .ok_or(Outcome::HandBack)?
            }
        };
        let began = Instant::now();
        let verdict = match call_each(handler, &context.key.consumer_group, attempt, &self.events)
            .await
        {
            Verdict::Success => self.undecodable.take().map_or(Verdict::Success, Verdict::Partial),
            other => other,
        };
        let verdict = if context.options.canary { canary::verdict(verdict) } else { verdict };
        context.stats.observe(&verdict, began.elapsed(), &self.events, context.store.now());
        Ok(verdict)
    }
}

/// A handler of single events gets the events of a stored batch one by one.
async fn call_each(
    handler: &dyn Handler,
    consumer_group: &str,
    attempt: &Attempt,
    events: &[Arc<Event>],
) -> Verdict {
    let (settings, number) = (&attempt.settings, attempt.delivery.next_attempt());
    let per_call = if handler.takes_batches() { events.len() } else { 1 };
    let mut worst = Verdict::Success;
    for (index, events) in events.chunks(per_call).enumerate() {
        let call =
            Call { consumer_group, attempt: number, at_most_once: settings.at_most_once(), events };
        match answer(handler, call).await {
            Verdict::Success => {}
            // Part of the batch has been sent, so this was an attempt.
            Verdict::NotSent(failure) if index > 0 => return Verdict::retry(failure),
            // The batch will be a dead letter, but its other events still get their call.
            verdict @ Verdict::Reject(_) => worst = verdict,
            verdict @ Verdict::Retry { .. } if settings.retry.delay_after(number).is_none() => {
                worst = verdict
            }
            verdict => return verdict,
        }
    }
    worst
}

async fn answer(handler: &dyn Handler, call: Call<'_>) -> Verdict {
    let guarded = AssertUnwindSafe(async { handler.call(call).await }).catch_unwind();
    let answer = IN_HANDLER.scope((), guarded).map(|answer| answer.unwrap_or_else(panicked));
    let Some(span) = trace::begin(call) else { return answer.await };
    let verdict = Box::pin(answer.with_context(span.clone())).await;
    trace::end(&span, &verdict);
    verdict
}

fn panicked(panic: Box<dyn std::any::Any + Send>) -> Verdict {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let message = text.or(panic.downcast_ref::<&str>().copied());
    Verdict::retry(Failure::new("Panic", message.unwrap_or("the handler panicked")))
}
