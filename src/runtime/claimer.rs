//! Polls for pending deliveries: the leader's look-ahead, retries, and probes in an outage.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    breaker::Probe,
    claim::{EventSize, Request, claim_pending, may_wait},
    leader::{CANARY_RESERVATION, LOOK_AHEAD},
    pacer::Pacer,
    shared::{ERROR_PAUSE, Shared},
};
use crate::store::{OpenDelivery, Pick, Result, Subscription};

/// While discovery keeps this worker busy, pending deliveries get a turn this often.
const WAIT_WHILE_FED: Duration = Duration::from_millis(500);
/// Short enough that a canary reaches what is reserved for it.
const CANARY_POLL: Duration = Duration::from_millis(200);
/// After a collision, workers choose among up to this many times more candidates.
const WIDEST_SPREAD: usize = 8;

/// The leader hears of nearly all work from its own tasks, so it polls less.
pub(super) fn leaders_poll(poll: Duration) -> Duration {
    (poll * 10).min(Duration::from_secs(5)).max(poll)
}

enum Next {
    Now,
    /// At the next poll, or when woken.
    Poll,
    After(Duration),
}

struct Claimer {
    shared: Arc<Shared>,
    pacer: Pacer,
    event_size: EventSize,
    spread: usize,
}

pub(super) async fn run(shared: Arc<Shared>) {
    let (pacer, event_size) = (Pacer::new(), EventSize::new());
    let mut claimer = Claimer { shared: shared.clone(), pacer, event_size, spread: 1 };
    let mut next = Next::Now;
    while shared.stopping.run_until_cancelled(claimer.wait(next)).await.is_some() {
        next = claimer.round().await.unwrap_or_else(|error| {
            shared.log_failure("claiming", &error);
            Next::After(ERROR_PAUSE)
        });
    }
}

impl Claimer {
    async fn wait(&self, next: Next) {
        let shared = &self.shared;
        let poll = shared.tuning().poll_interval;
        if !matches!(next, Next::Now) {
            shared.slots.set_draining(false);
            if shared.flags.discovery_feeds.get() {
                let fed = || shared.flags.discovery_feeds.get();
                let deadline = tokio::time::Instant::now() + WAIT_WHILE_FED;
                while fed() && deadline.elapsed().is_zero() {
                    shared.claimer.wait(deadline - tokio::time::Instant::now()).await;
                }
                // Discovery would otherwise take all the room as it appears.
                return shared.slots.ample_room().await;
            }
        }
        match next {
            Next::Now => {}
            Next::After(wait) => shared.claimer.wait(wait).await,
            Next::Poll if shared.options.canary => {
                sleep(self.pacer.wait(poll.min(CANARY_POLL))).await
            }
            Next::Poll if shared.flags.leading.get() => {
                shared.claimer.wait(leaders_poll(poll)).await;
            }
            Next::Poll => shared.claimer.wait(self.pacer.wait(poll)).await,
        }
        shared.slots.ample_room().await;
    }

    async fn round(&mut self) -> Result<Next> {
        let shared = self.shared.clone();
        let probe = shared.breaker.lock().next_probe(shared.store.now());
        match probe {
            _ if !shared.may_claim() => return Ok(Next::Poll),
            Some((_, wait)) if !wait.is_zero() => return Ok(Next::After(wait)),
            _ => {}
        }
        let (probe, subscription) = (probe.map(|(probe, _)| probe), shared.subscription());
        let per_delivery = subscription.settings.batch_size.unwrap_or(1) as usize;
        let wanted =
            shared.slots.room().total.min(self.event_size.events_per_read() / per_delivery).max(1);
        let (pick, mut candidates) = self.find(&subscription, probe, wanted).await?;
        let idle = probe.is_some()
            && candidates.is_empty()
            && shared.store.find_earliest_open(&shared.key, 1).await?.is_empty();
        shared.flags.nothing_to_probe.set(idle);
        if candidates.is_empty() {
            return Ok(Next::Poll);
        }
        let Some(turn) = shared.stopping.run_until_cancelled(shared.slots.turn()).await else {
            return Ok(Next::Poll);
        };

        let (room, found) = (shared.slots.room(), candidates.len());
        let (mut free, mut left_waiting) = (room.now, false);
        candidates.retain(|delivery| {
            let fits = free > 0 || may_wait(&shared, &subscription.settings, delivery);
            free = free.saturating_sub(1);
            left_waiting |= !fits;
            fits
        });
        candidates.truncate(room.total);
        let request = Request { subscription, pick, probe, turn };
        let round = claim_pending(&shared, &candidates, request, &mut self.event_size).await?;

        shared.slots.set_draining(left_waiting);
        self.pacer.found(round.started.len());
        self.spread = if round.contended {
            (self.spread * 2).min(WIDEST_SPREAD)
        } else {
            self.spread.div_ceil(2)
        };
        let more = round.started.len() < found || found >= wanted;
        Ok(if left_waiting || more && !shared.flags.discovery_feeds.get() {
            Next::Now
        } else {
            Next::Poll
        })
    }

    async fn find(
        &self,
        subscription: &Subscription,
        probe: Option<Probe>,
        wanted: usize,
    ) -> Result<(Pick, Vec<OpenDelivery>)> {
        let Shared { store, key, options, .. } = &*self.shared;
        let early = if options.canary { CANARY_RESERVATION } else { Duration::ZERO };
        let mut pick = Pick {
            due_by: store.now().saturating_add_duration(early),
            heads: subscription.settings.ordering().is_some(),
            untried: options.canary || probe.is_some_and(|probe| probe != Probe::Charged),
            canary: options.canary,
            newest_first: probe == Some(Probe::NewestUntried),
        };
        // Heads come in no useful order, so all are read and sorted here.
        let limit = if pick.heads { LOOK_AHEAD } else { wanted * self.spread };
        let mut found = store.find_claimable(key, pick, limit).await?;
        if found.is_empty() && probe.is_some() {
            pick = Pick { untried: false, newest_first: false, ..pick };
            found = store.find_claimable(key, pick, limit).await?;
        }
        if pick.heads {
            found.sort_by_key(|delivery| (delivery.next_attempt_at, delivery.position.sequence));
            if pick.newest_first {
                found.reverse();
            }
            found.truncate(wanted * self.spread);
        }
        if found.len() > wanted && probe.is_none() {
            let window = fastrand::usize(..found.len().div_ceil(wanted));
            found.rotate_left(window * wanted);
        }
        Ok((pick, found))
    }
}
