//! Follows the subscription document, and holds or waits for its discovery lease.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Supervisor;
use crate::{
    consumer::{
        context::{Context, ERROR_PAUSE},
        dispatch::Dispatch,
        leader::{EndedTerm, Leadership},
    },
    model::LockToken,
    store::{Result, Subscription},
};

/// Under a third of the lease, and within the 5 s in which new settings must take effect.
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
/// Bounds the pause in discovery when a leader stops cleanly.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(1500);
/// A leader that has given up waits this long, so that another replica gets the lease if there is one.
const STAND_BACK: Duration = FOLLOW_INTERVAL.saturating_mul(3);

struct LeaseKeeper<'a> {
    supervisor: &'a Supervisor,
    dispatch: &'a Arc<Dispatch>,
    stopping: &'a CancellationToken,
    leadership: Option<Leadership>,
    may_lead_from: Instant,
    document_is_gone: bool,
}

/// Returns after `stopping`, once the lease is released.
pub(super) async fn keep(
    supervisor: &Supervisor,
    dispatch: &Arc<Dispatch>,
    stopping: &CancellationToken,
) {
    let may_lead_from = Instant::now();
    let mut keeper = LeaseKeeper {
        supervisor,
        dispatch,
        stopping,
        leadership: None,
        may_lead_from,
        document_is_gone: false,
    };
    let mut wait = Duration::ZERO;
    while !stopping.is_cancelled() {
        supervisor.health.round_began();
        wait = match keeper.round(wait).await {
            Ok(()) if keeper.leadership.is_some() => RENEW_INTERVAL,
            Ok(()) => FOLLOW_INTERVAL,
            Err(error) => {
                supervisor.context.log_failure("reading the subscription", &error);
                ERROR_PAUSE
            }
        };
    }
    keeper.resign().await;
}

impl LeaseKeeper<'_> {
    /// Renews the lease or reads the document, within the time of `wait`.
    async fn round(&mut self, mut wait: Duration) -> Result<()> {
        let context = &self.supervisor.context;
        let (store, key) = (&context.store, &context.key);
        if let Some(fault) = self.leadership.as_mut().and_then(Leadership::fault) {
            tracing::error!(subscription = %key, "giving up the discovery lease, because {fault}");
            if fault.is_crash() {
                self.supervisor.health.task_crashed();
            }
            self.resign().await;
            self.may_lead_from = Instant::now() + STAND_BACK;
        }
        if let Some(held) = &self.leadership {
            let renewal = store.renew_lease_within(key, held.token(), wait);
            let Some(renewed) = self.stopping.run_until_cancelled(renewal).await else {
                return Ok(());
            };
            if let Some((asked, subscription)) = renewed? {
                held.renewed(asked);
                let is_seeking = subscription.seek().is_some();
                self.adopt(subscription);
                return match is_seeking {
                    true => self.finish_seek(None).await,
                    false => Ok(()),
                };
            }
            tracing::info!(subscription = %key, "the discovery lease went to another");
            self.stop_leading().await;
            wait = Duration::ZERO;
        }
        let read = store.subscription_within(key, wait);
        let Some(read) = self.stopping.run_until_cancelled(read).await else { return Ok(()) };
        let Some(seen) = read? else {
            if !std::mem::replace(&mut self.document_is_gone, true) {
                tracing::warn!(subscription = %key, "the subscription document is gone; waiting for it");
                self.dispatch.follow(None);
            }
            return Ok(());
        };
        self.adopt(seen.clone());
        // A Node leader skips events, so its lease is taken from it.
        let available = !seen.lease.ours || !seen.lease.is_held(store.now());
        let asked = Instant::now();
        if available
            && !context.options.canary
            && asked >= self.may_lead_from
            && let Some(taken) =
                store.take_lease(&seen, &context.id, context.tuning().settle_lag).await?
        {
            tracing::info!(subscription = %key, "leading discovery");
            self.adopt(taken.clone());
            if taken.seek().is_some() {
                return self.finish_seek(taken.lease.token).await;
            }
            self.leadership =
                Leadership::begin(context, self.dispatch, (&seen, &taken), asked, self.stopping);
            self.supervisor.show_leadership(self.leadership.as_ref());
        }
        Ok(())
    }

    async fn stop_leading(&mut self) -> Option<EndedTerm> {
        let ended = self.leadership.take()?.end().await;
        self.supervisor.show_leadership(None);
        self.dispatch.pending_due.ring();
        Some(ended)
    }

    async fn resign(&mut self) {
        let Context { store, key, .. } = &*self.supervisor.context;
        let Some(EndedTerm { token, recorded_all }) = self.stop_leading().await else { return };
        let freed = match recorded_all {
            true => store.release_lease(key, &token).await,
            false => store.expire_lease(key, &token).await,
        };
        if let Err(error) = freed {
            tracing::warn!(subscription = %key, %error, "the lease is left to expire");
        }
    }

    /// Carries out a recorded seek, in place of leading. It frees the lease when it is over.
    async fn finish_seek(&mut self, just_taken: Option<LockToken>) -> Result<()> {
        let held = self.stop_leading().await.map(|ended| ended.token);
        let Some(token) = held.or(just_taken) else { return Ok(()) };
        let Supervisor { context, health, .. } = self.supervisor;
        tracing::info!(subscription = %context.key, "seeking");
        let go_on = |_| {
            health.round_began();
            !self.stopping.is_cancelled()
        };
        context.store.finish_seek(&context.key, &token, go_on).await
    }

    fn adopt(&mut self, subscription: Subscription) {
        let (new, was_gone) = (Arc::new(subscription), std::mem::take(&mut self.document_is_gone));
        let changed = self.supervisor.document.send_if_modified(|current| {
            let old = std::mem::replace(current, new.clone());
            if old.settings != new.settings {
                let version = new.settings.config_version;
                tracing::info!(subscription = %new.key, version, "using new settings");
            }
            was_gone || old.settings != new.settings || old.control != new.control
        });
        if changed {
            self.dispatch.follow(Some(&new));
            self.dispatch.pending_due.ring();
            self.dispatch.heads_changed.ring();
        }
    }
}
