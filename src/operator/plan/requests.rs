//! Which annotations are still to be acted on. The status keeps the values that have been.

use super::rollout::Situation;
use crate::crd::{Phase, Requests, Status};

/// The requests that name the recorded revision and have not been acted on.
pub struct Asked {
    pub promote: bool,
    pub abort: bool,
    pub retry: bool,
}

impl Asked {
    pub fn of(seen: &Situation, status: &Status) -> Self {
        let (asked, handled) = (seen.requests.clone(), status.handled.clone().unwrap_or_default());
        let revision = status.rollout.as_ref().map(|rollout| rollout.revision.as_str());
        let current = revision.filter(|revision| *revision == seen.target.id);
        let live = |asked: Option<String>, handled| {
            asked != handled && asked.is_some_and(|value| value.split('/').next() == current)
        };
        Self {
            promote: live(asked.promote, handled.promote),
            abort: live(asked.abort, handled.abort),
            retry: live(asked.retry, handled.retry),
        }
    }
}

/// Marks the requests as acted on, now that the rollout is in `phase`.
pub fn consume_requests(seen: &Situation, phase: Phase, status: &mut Status) {
    let asked = seen.requests.clone();
    // A promotion may be given before the canary is ready.
    let promotion_waits = Asked::of(seen, status).promote
        && matches!(phase, Phase::WaitingForIndexes | Phase::Queued | Phase::Canary);
    update_handled(status, |handled| {
        (handled.abort, handled.retry) = (asked.abort, asked.retry);
        if !promotion_waits {
            handled.promote = asked.promote;
        }
    });
}

/// Each value acts once, or two resources that name each other would trade the document for ever.
pub fn takes_over(asked: &Requests, status: &Status, owner: &str) -> bool {
    let handled = status.handled.as_ref().and_then(|handled| handled.take_over.as_deref());
    asked.take_over.as_deref() == Some(owner) && handled != Some(owner)
}

/// A request that is taken back can be made again.
pub fn forget_withdrawn(asked: &Requests, status: &mut Status) {
    update_handled(status, |handled| {
        handled.promote.take_if(|_| asked.promote.is_none());
        handled.abort.take_if(|_| asked.abort.is_none());
        handled.retry.take_if(|_| asked.retry.is_none());
        handled.take_over.take_if(|_| asked.take_over.is_none());
    });
}

pub fn update_handled(status: &mut Status, change: impl FnOnce(&mut Requests)) {
    let mut handled = status.handled.take().unwrap_or_default();
    change(&mut handled);
    status.handled = Some(handled).filter(|handled| *handled != Requests::default());
}
