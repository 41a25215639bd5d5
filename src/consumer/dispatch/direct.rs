//! The leader's side of [`Dispatch`]: new events go in, and the plans of checkpoints come out.

use std::{collections::HashSet, sync::Arc, time::Instant};

use super::{
    Dispatch, Offer, Plan, State,
    call::{Job, Ticket},
    role, until,
};
use crate::{
    model::{EventId, LockToken, NewDelivery, Ordering, Position, Settings},
    store::StoredEvent,
};

/// The next delivery of the topic.
pub(in crate::consumer) struct NewWork {
    pub delivery: NewDelivery,
    /// It is left pending whatever room there is.
    pub is_reserved: bool,
}

impl Dispatch {
    /// Direct calls may begin until then.
    pub fn lead_until(self: &Arc<Self>, time: Option<Instant>) {
        self.with(|dispatcher, _| dispatcher.lead_until(time));
    }

    /// How many events a leader with this worker's settings may have called past the stored cursor.
    pub fn most_unrecorded_events(&self, settings: &Settings) -> usize {
        role(&self.context).most_unrecorded(settings) * settings.batch_size.unwrap_or(1) as usize
    }

    /// Takes the deliveries of a page that ends at `through`. As many as were offered are called
    /// directly, and the rest are left pending. Returns true if any was left pending. `events` are those
    /// of the deliveries, in the same order.
    pub fn add_page(
        self: &Arc<Self>,
        offer: &Offer,
        ordering: Option<&Ordering>,
        (work, events): (Vec<NewWork>, Vec<StoredEvent>),
        through: Position,
    ) -> bool {
        let ends_early = work.last().is_none_or(|last| last.delivery.last != through);
        let mut events = events.into_iter();
        self.with_state(|State { dispatcher, unrecorded, .. }, now| {
            let (mut room, mut left_pending) = (offer.total, false);
            for NewWork { delivery, is_reserved } in work {
                let count = delivery.event_count();
                let bytes = events.as_slice()[..count].iter().map(|event| event.size).sum();
                let members = events.by_ref().take(count);
                let is_in_order = ordering.is_none_or(|it| unrecorded.keeps_order(it));
                if room > 0 && is_in_order && !is_reserved {
                    let (untried, permit) =
                        (delivery.untried(), self.context.options.pool.free_call_permit());
                    if let Some(admission) = dispatcher.admit(offer, &untried, permit.is_some()) {
                        let ticket = Ticket::Unrecorded(unrecorded.add_call(delivery, now.instant));
                        let permit = permit.filter(|_| !admission.may_wait);
                        let job =
                            Job::new(ticket, members.map(Some), self.memory.hold(bytes), permit);
                        dispatcher.enqueue(admission, untried, job, None, now);
                        room -= 1;
                        continue;
                    }
                    room = 0;
                }
                members.for_each(drop);
                unrecorded.add_pending(delivery, ordering.is_some(), now.instant);
                left_pending = true;
            }
            if ends_early {
                unrecorded.add_passed(through, now.instant);
            }
            left_pending
        })
    }

    pub fn add_late(self: &Arc<Self>, work: Vec<NewWork>, is_ordered: bool) {
        self.with_state(|state, now| {
            for NewWork { delivery, .. } in work {
                state.unrecorded.add_late(delivery, is_ordered, now.instant);
            }
        });
    }

    pub fn has_unrecorded(&self) -> bool {
        self.state.lock().unrecorded.count() > 0
    }

    /// It leaves out the events of a plan that is being stored.
    pub fn unrecorded_ids(&self) -> HashSet<EventId> {
        self.state.lock().unrecorded.event_ids()
    }

    /// Whether direct calls would keep this order.
    pub fn keeps_order(&self, ordering: &Ordering) -> bool {
        self.state.lock().unrecorded.keeps_order(ordering)
    }

    /// The caller has seen that nothing is unrecorded, and then that no delivery is open.
    pub fn begin_ordered_calls(&self, ordering: Ordering) {
        self.state.lock().unrecorded.nothing_is_open(ordering);
    }

    pub fn want_checkpoint(self: &Arc<Self>) {
        self.with_state(|state, now| state.unrecorded.want_checkpoint(now.instant));
    }

    pub async fn checkpoint_is_due(&self) {
        loop {
            let due = self.state.lock().unrecorded.checkpoint_due();
            if due.is_some_and(|due| due <= Instant::now()) {
                return;
            }
            tokio::select! {
                () = self.checkpoint_moved.notified() => {}
                () = until(due) => {}
            }
        }
    }

    /// What to store now. Its claims get this token, and are renewed from now on.
    pub fn plan_checkpoint(self: &Arc<Self>, token: &LockToken) -> Plan {
        self.with_state(|state, now| {
            if state.unrecorded.must_store_all(now.instant) {
                state.end_direct_calls(now);
                state.unrecorded.store_all();
            }
            let plan = state.unrecorded.plan(now.instant);
            self.locks.hold(token, now.instant, plan.claimed_ids());
            plan
        })
    }

    /// The plan is stored, or may be.
    pub fn checkpoint_ended(self: &Arc<Self>, plan: &Plan, token: &LockToken) {
        self.with_state(|state, _| {
            let completions = state.unrecorded.stored(plan, token);
            completions.into_iter().for_each(|completion| state.complete(completion));
        });
    }

    /// No direct call begins any more, and the next checkpoint stores all that have begun.
    pub fn stop_leading(self: &Arc<Self>) {
        self.with_state(|state, now| {
            state.dispatcher.lead_until(None);
            state.dispatcher.discovery_has_more(false);
            state.end_direct_calls(now);
            state.unrecorded.forget_uncalled();
            state.unrecorded.store_all();
        });
    }

    /// Gives up what no checkpoint has stored.
    pub fn abandon_unrecorded(self: &Arc<Self>) {
        self.with_state(|state, _| state.unrecorded.abandon());
    }
}
