//! Takes each delivery from its admission to its stored outcome.
//!
//! The [`Dispatcher`] makes the decisions. [`Dispatch`] gives it the time, carries out what it says,
//! and wakes the tasks that wait for it.

mod call;
mod claim;
pub(super) mod claimer;
pub(super) mod completer;
mod direct;
mod dispatcher;
pub(super) mod locks;
mod offer;
mod pool;
mod prefetch;
mod queue;
#[cfg(test)]
mod simulation;
mod state;
mod unrecorded;

use std::{
    any::Any,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Instant,
};

pub(crate) use call::in_handler;
pub(super) use claim::{EventSize, claim_pending};
pub(super) use direct::NewWork;
use futures::FutureExt;
pub(super) use offer::{Demand, Offer, Source, Stock};
use parking_lot::Mutex;
pub use pool::Pool;
use tokio::sync::Notify;
pub(super) use unrecorded::Plan;

use self::{
    call::Job, completer::Outcomes, dispatcher::Dispatcher, locks::Locks, offer::Role,
    pool::Memory, state::State,
};
use super::{
    Handler,
    context::Context,
    pacer::Alarm,
    policy::{Attempt, Now},
};
use crate::{
    model::{LatestAnswers, SinkTrouble},
    store::Subscription,
};

pub(super) struct Dispatch {
    context: Arc<Context>,
    /// Without one, the consumer only leads.
    handler: Option<Arc<dyn Handler>>,
    state: Mutex<State>,
    memory: Arc<Memory>,
    locks: Locks,
    /// An offer may have become better.
    changed: Notify,
    timer_moved: Notify,
    checkpoint_moved: Notify,
    /// Notified while a failure waits for evidence.
    pub evidence_wanted: Notify,
    /// The panic of a call's task. A handler's own panic is only a failed attempt, and is not put here.
    crash: Mutex<Option<Box<dyn Any + Send>>>,
    crashed: Notify,
    /// Rings when a pending delivery may have become due.
    pub pending_due: Alarm,
    /// Rings when an ordering key may have a new head.
    pub heads_changed: Alarm,
}

impl Dispatch {
    /// Also returns the queues of outcomes, for the [`completer`].
    pub fn new(context: Arc<Context>, handler: Option<Arc<dyn Handler>>) -> (Arc<Self>, Outcomes) {
        let options = &context.options;
        let dispatcher = Dispatcher::new(role(&context), fastrand::u64(..));
        let (state, outcomes) = State::new(dispatcher, context.clone());
        let dispatch = Self {
            state: state.into(),
            memory: options.pool.memory(),
            locks: Locks::default(),
            changed: Notify::new(),
            timer_moved: Notify::new(),
            checkpoint_moved: Notify::new(),
            evidence_wanted: Notify::new(),
            crash: Mutex::default(),
            crashed: Notify::new(),
            pending_due: Alarm::default(),
            heads_changed: Alarm::default(),
            context,
            handler,
        };
        (Arc::new(dispatch), outcomes)
    }

    fn now(&self) -> Now {
        Now { instant: Instant::now(), date: self.context.store.now() }
    }

    /// Asks the dispatcher something, or tells it something, and then does what it says.
    fn with<T>(self: &Arc<Self>, change: impl FnOnce(&mut Dispatcher<Box<Job>>, Now) -> T) -> T {
        self.with_state(|state, now| change(&mut state.dispatcher, now))
    }

    fn with_state<T>(self: &Arc<Self>, change: impl FnOnce(&mut State, Now) -> T) -> T {
        let (mut guard, mut calls) = (self.state.lock(), Vec::new());
        let (state, now) = (&mut *guard, self.now());
        let (mode, checkpoint) = (state.dispatcher.mode(), state.unrecorded.checkpoint_due());
        state.dispatcher.set_memory(self.memory.usage());
        let result = change(state, now);
        state.advance(now, &mut calls);

        let dispatcher = &state.dispatcher;
        if state.unrecorded.checkpoint_due() != checkpoint {
            self.checkpoint_moved.notify_one();
        }
        if let Some(wake) = dispatcher.next_wake(now)
            && state.timer.is_none_or(|timer| wake < timer)
        {
            state.timer = Some(wake);
            self.timer_moved.notify_one();
        }
        if dispatcher.policy().awaits_evidence() {
            self.evidence_wanted.notify_one();
        }
        let mode_changed = dispatcher.mode() != mode;
        if mode_changed || state.wanting_room.iter().any(|source| dispatcher.has_room(*source)) {
            state.wanting_room.clear();
            self.changed.notify_waiters();
        }
        if mode_changed {
            self.pending_due.ring();
            self.heads_changed.ring();
            self.log_outage(state);
        }
        drop(guard);
        calls.into_iter().for_each(|(attempt, job)| self.spawn_call(attempt, job));
        result
    }

    fn spawn_call(self: &Arc<Self>, attempt: Attempt, job: Box<Job>) {
        let this = self.clone();
        tokio::spawn(async move {
            let call = AssertUnwindSafe(call::run(&this, attempt, job));
            if let Err(panic) = call.catch_unwind().await {
                *this.crash.lock() = Some(panic);
                this.crashed.notify_one();
            }
        });
    }

    /// Crashes when a call's task does, so that the supervisor learns of it. That call's delivery
    /// would otherwise stay locked for good.
    pub async fn pass_on_crash(self: Arc<Self>) {
        self.crashed.notified().await;
        if let Some(panic) = self.crash.lock().take() {
            resume_unwind(panic);
        }
    }

    fn log_outage(&self, state: &mut State) {
        let (subscription, outage) =
            (&self.context.key, state.dispatcher.policy().trouble().outage);
        match (std::mem::replace(&mut state.in_outage, outage.is_some()), outage) {
            (false, Some(outage)) => {
                tracing::warn!(%subscription, cause = ?outage.cause, "every call fails; making one at a time");
            }
            (true, None) => tracing::info!(%subscription, "the outage is over"),
            _ => {}
        }
    }

    /// Gives the dispatcher the time whenever it has asked for that. It never returns.
    pub async fn keep_time(self: Arc<Self>) {
        loop {
            let timer = self.state.lock().timer;
            tokio::select! {
                () = self.timer_moved.notified() => {}
                () = until(timer) => {
                    self.state.lock().timer = None;
                    self.with(|_, _| ());
                }
            }
        }
    }

    /// Claims by this document from now on. With `None` nothing more is claimed.
    pub fn follow(self: &Arc<Self>, subscription: Option<&Subscription>) {
        let options = &self.context.options;
        let permitted = subscription.filter(|it| {
            self.handler.is_some()
                && !options.is_paused(it)
                && (!options.canary || it.control.canary_revision == options.revision)
        });
        let is_untried = subscription.is_some_and(|it| it.control.sink_is_untried);
        self.with(|dispatcher, _| {
            dispatcher.distrust_sink(is_untried && options.is_the_operators());
            dispatcher.permit(permitted.map(|it| it.settings.clone().into()))
        });
    }

    /// Stops claiming for good, and hands back what has not been called.
    pub fn stop(self: &Arc<Self>) {
        self.with(|dispatcher, _| dispatcher.stop());
    }

    /// After a stop, returns when all that was claimed has its outcome stored.
    pub async fn idle(self: &Arc<Self>) {
        loop {
            let changed = self.changed.notified();
            if self.with(|dispatcher, _| dispatcher.is_idle()) {
                return;
            }
            changed.await;
        }
    }

    pub fn offer(self: &Arc<Self>, source: Source) -> Offer {
        self.with(|dispatcher, now| dispatcher.offer(source, now))
    }

    /// Waits until the source may claim something.
    pub async fn next_offer(self: &Arc<Self>, source: Source) -> Offer {
        loop {
            let (changed, freed) = (self.changed.notified(), self.memory.freed());
            let usage = self.memory.usage();
            let offer = {
                let mut state = self.state.lock();
                state.dispatcher.set_memory(usage);
                if !state.dispatcher.has_room(source) && !state.wanting_room.contains(&source) {
                    state.wanting_room.push(source);
                }
                state.dispatcher.offer(source, self.now())
            };
            if offer.total > 0 {
                return offer;
            }
            tokio::select! {
                () = changed => {}
                () = freed, if usage.free == 0 => {}
                () = until(offer.better_at) => {}
            }
        }
    }

    /// Discovery says whether it has more events than this worker can take.
    pub fn discovery_has_more(self: &Arc<Self>, more: bool) {
        self.with(|dispatcher, _| dispatcher.discovery_has_more(more));
    }

    /// What the leader needs to know, to decide how many deliveries to leave pending.
    pub fn demand(&self) -> Demand {
        self.state.lock().dispatcher.demand()
    }

    pub fn trouble(&self) -> SinkTrouble {
        self.state.lock().dispatcher.policy().trouble()
    }

    pub fn latest_answers(&self) -> LatestAnswers {
        self.state.lock().dispatcher.policy().latest_answers().clone()
    }

    /// Whether the other replicas' answers could change a decision or the status.
    pub fn wants_others_answers(&self) -> bool {
        let dispatcher = &self.state.lock().dispatcher;
        dispatcher.policy().awaits_evidence() || dispatcher.is_probing()
    }

    pub fn hear_from_others(self: &Arc<Self>, answers: LatestAnswers) {
        self.with(|dispatcher, now| dispatcher.hear_from_others(answers, now));
    }

    /// The deliveries that this worker has taken and not yet ended.
    pub fn claimed(&self) -> usize {
        self.locks.count() + self.state.lock().unrecorded.open_calls()
    }
}

fn role(context: &Context) -> Role {
    Role { max_concurrency: context.tuning().max_concurrency, is_canary: context.options.canary }
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}
