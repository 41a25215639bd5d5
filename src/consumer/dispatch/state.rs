//! What the tasks of [`super::Dispatch`] share under one lock, and where each outcome goes.

use std::{sync::Arc, time::Instant};

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{
    call::{Job, Ticket},
    completer::Outcomes,
    dispatcher::{Action, Dispatcher},
    offer::Source,
    unrecorded::{EntryNumber, Next, Unrecorded},
};
use crate::{
    consumer::{
        context::Context,
        policy::{Attempt, Now},
    },
    model::{NewDelivery, OpenDelivery, Outcome},
    store::Completion,
};

pub(super) struct State {
    pub dispatcher: Dispatcher<Box<Job>>,
    pub unrecorded: Unrecorded,
    /// The sources whose tasks wait for room, and want to hear when there is some.
    pub wanting_room: Vec<Source>,
    pub timer: Option<Instant>,
    /// What the log last said of the sink.
    pub in_outage: bool,
    context: Arc<Context>,
    /// Sending fails only once the consumer has stopped. Then the lock or the lease expires.
    completions: UnboundedSender<Completion>,
    ordered_successes: UnboundedSender<(EntryNumber, NewDelivery)>,
    /// Kept for its capacity.
    actions: Vec<Action<Box<Job>>>,
}

impl State {
    pub fn new(dispatcher: Dispatcher<Box<Job>>, context: Arc<Context>) -> (Self, Outcomes) {
        let (completions, of_claims) = unbounded_channel();
        let (ordered_successes, successes) = unbounded_channel();
        let state = Self {
            dispatcher,
            unrecorded: Unrecorded::default(),
            wanting_room: Vec::new(),
            timer: None,
            in_outage: false,
            context,
            completions,
            ordered_successes,
            actions: Vec::new(),
        };
        (state, Outcomes { of_claims, ordered_successes: successes })
    }

    /// Passes on the outcomes that the dispatcher has decided, and adds the calls that are to begin.
    pub fn advance(&mut self, now: Now, calls: &mut Vec<(Attempt, Box<Job>)>) {
        let mut actions = std::mem::take(&mut self.actions);
        self.dispatcher.poll(now, &mut actions);
        for action in actions.drain(..) {
            match action {
                Action::Call(attempt, job) => {
                    if let Ticket::Unrecorded(number) = job.ticket {
                        self.unrecorded.call_began(number, now);
                    }
                    calls.push((attempt, job));
                }
                Action::Store(delivery, outcome, job) => self.store(delivery, outcome, &job, now),
            }
        }
        self.actions = actions;
        self.dispatcher.set_unrecorded(self.unrecorded.count());
    }

    /// Hands back the direct calls that have not begun.
    pub fn end_direct_calls(&mut self, now: Now) {
        for (delivery, job) in self.dispatcher.end_direct_calls() {
            self.store(delivery, Outcome::HandBack, &job, now);
        }
    }

    fn store(&mut self, delivery: OpenDelivery, outcome: Outcome, job: &Job, now: Now) {
        if let Outcome::DeadLetter(failure) = &outcome {
            self.context.stats.dead_letters.inc();
            let (subscription, event) = (&self.context.key, delivery.id().as_str());
            tracing::warn!(%subscription, ?event, error = ?failure.to_string(), "dead letter");
        }
        match job.ticket {
            Ticket::Locked(ref token) => {
                self.complete(job.completion(delivery.position.event_id, token.clone(), outcome));
            }
            Ticket::Unrecorded(number) => match self.unrecorded.call_ended(number, outcome, now) {
                Next::Nothing => {}
                Next::Complete(completion) => self.complete(completion),
                Next::Insert(success) => drop(self.ordered_successes.send((number, success))),
            },
        }
    }

    pub fn complete(&mut self, completion: Completion) {
        self.dispatcher.will_store();
        self.completions.send(completion).ok();
    }
}
