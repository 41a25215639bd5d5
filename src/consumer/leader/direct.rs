//! Says when the leader may call new events directly, as far as that depends on what is stored.
//!
//! A direct call does not ask whether its event has a delivery already. So it is not made where an
//! earlier leader may have left one. Under ordering, it is not made while any delivery is open.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::Instant;

use super::Term;
use crate::{
    consumer::context::Context,
    model::{Ordering, Position},
    store::{Result, Subscription},
};

/// Covers an insert that Node began just before its lease ended, and a small difference of the clocks.
const AFTER_NODE_LEASE: Duration = Duration::from_secs(2);
/// A Node lease that seems to last longer was written with a clock that is ahead.
const LONGEST_NODE_LEASE: Duration = Duration::from_mins(1);
/// The open deliveries are expected to run out while the earliest of them changes this often.
const ENDING_INTERVAL: Duration = Duration::from_millis(250);

/// The events after the cursor that an earlier leader may have dealt with. They get pending deliveries
/// if they have none. So an event that has crashed its worker uses a retry for each further crash.
pub(super) struct Handover {
    /// A Node leader may go on inserting deliveries until then.
    node_stops: Instant,
    /// Found once Node has stopped.
    end: Option<Position>,
}

impl Handover {
    pub fn new(term: &Term, subscription: &Subscription) -> Self {
        let end =
            subscription.node_lease_end().map(|end| end.saturating_add_duration(AFTER_NODE_LEASE));
        let wait = end.map(|end| end.saturating_duration_since(term.context.store.now()));
        Self {
            node_stops: Instant::now() + wait.unwrap_or_default().min(LONGEST_NODE_LEASE),
            end: None,
        }
    }

    /// Whether the events after `cursor` are still part of it.
    pub async fn covers(&mut self, term: &Term, cursor: &Position) -> Result<bool> {
        if self.end.is_none() && Instant::now() >= self.node_stops {
            let Context { store, key, .. } = &*term.context;
            let called = match term.follows_crash {
                true => last_call_before_crash(term, cursor).await?,
                false => None,
            };
            self.end =
                Some(called.max(store.newest_delivery(key).await?).unwrap_or_else(Position::start));
        }
        Ok(self.end.as_ref().is_none_or(|end| cursor < end))
    }
}

/// The last event that the leader before may have called.
async fn last_call_before_crash(term: &Term, cursor: &Position) -> Result<Option<Position>> {
    let Context { store, key, .. } = &*term.context;
    let Some(newest) = store.newest_position(&key.topic).await? else { return Ok(None) };
    let most = term.dispatch.most_unrecorded_events(&term.context.subscription().settings);
    let last = store.position_after_skipping(&key.topic, cursor, &newest, most as u64).await?;
    Ok(last.or(Some(newest)))
}

/// How new events are taken.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// As far as the dispatcher offers that. The others become pending.
    Direct,
    Pending,
    /// They become pending, unless they have a delivery.
    Handover,
    /// Direct calls will soon be possible, if no further deliveries are opened.
    Wait,
}

/// Watches the open deliveries of a subscription with ordering.
#[derive(Default)]
pub(super) struct OrderedCalls {
    /// The earliest open delivery, and since when it has been that.
    earliest: Option<(Position, Instant)>,
}

impl OrderedCalls {
    pub async fn route(&mut self, term: &Term, ordering: &Ordering) -> Result<Route> {
        let Term { context, dispatch, .. } = term;
        if !term.legacy_queued.is_cancelled() {
            return Ok(Route::Wait);
        }
        if term.has_legacy_events.load(Relaxed) {
            return Ok(Route::Pending);
        }
        if dispatch.keeps_order(ordering) {
            return Ok(Route::Direct);
        }
        if dispatch.has_unrecorded() {
            return Ok(Route::Wait);
        }
        let Some(open) = context.store.find_earliest_open(&context.key, 1).await?.pop() else {
            dispatch.begin_ordered_calls(ordering.clone());
            return Ok(Route::Direct);
        };
        self.earliest.take_if(|(position, _)| *position != open.position);
        let (_, since) = self.earliest.get_or_insert((open.position, Instant::now()));
        let is_ending = open.failing.is_none() && since.elapsed() < ENDING_INTERVAL;
        Ok(if is_ending { Route::Wait } else { Route::Pending })
    }
}
