//! Follows the subscription document, and holds or waits for its discovery lease.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    leader::Leadership,
    shared::{ERROR_PAUSE, Shared},
};
use crate::{
    model::LockToken,
    store::{Result, Subscription},
};

/// Under a third of the lease, and within the 5 s in which new settings must take effect.
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
/// Bounds the pause in discovery when a leader stops cleanly.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(1500);

pub(super) async fn run(shared: &Arc<Shared>) {
    let mut leadership = None;
    loop {
        let wait = match step(shared, &mut leadership).await {
            Ok(()) if leadership.is_some() => RENEW_INTERVAL,
            Ok(()) => FOLLOW_INTERVAL,
            Err(error) => {
                shared.log_failure("reading the subscription", &error);
                ERROR_PAUSE
            }
        };
        if shared.stopping.run_until_cancelled(tokio::time::sleep(wait)).await.is_none() {
            break;
        }
    }
    if let Some(leadership) = leadership {
        let token = leadership.end().await;
        if let Err(error) = shared.store.release_lease(&shared.key, &token).await {
            tracing::warn!(subscription = %shared.key, %error, "the lease is left to expire");
        }
    }
}

async fn step(shared: &Arc<Shared>, leadership: &mut Option<Leadership>) -> Result<()> {
    let Shared { store, key, .. } = &**shared;
    if let Some(held) = leadership {
        let asked = Instant::now();
        if let Some(subscription) = store.renew_lease(key, held.token()).await? {
            adopt(shared, subscription);
            held.renewed(asked);
            if let Some(held) = leadership.take_if(|_| shared.subscription().seek().is_some()) {
                finish_seek(shared, &held.end().await).await?;
            }
            return Ok(());
        }
    }
    if let Some(lost) = leadership.take() {
        tracing::info!(subscription = %key, "the discovery lease went to another");
        lost.end().await;
    }
    let Some(seen) = store.subscription(key).await? else {
        if !shared.flags.orphaned.set(true) {
            tracing::warn!(subscription = %key, "the subscription document is gone; waiting for it");
        }
        return Ok(());
    };
    // A Node leader skips events, so its lease is taken from it.
    let available = !seen.lease.ours || !seen.lease.is_held(store.now());
    adopt(shared, seen.clone());
    if available && !shared.options.canary {
        let asked = Instant::now();
        if let Some(taken) = store.take_lease(&seen, &shared.id, shared.tuning().settle_lag).await?
        {
            tracing::info!(subscription = %key, "leading discovery");
            adopt(shared, taken.clone());
            match taken.seek().and(taken.lease.token.as_ref()) {
                Some(token) => finish_seek(shared, token).await?,
                None => *leadership = Leadership::begin(shared, taken, asked),
            }
        }
    }
    Ok(())
}

/// Carries out a recorded seek, in place of leading. It frees the lease when it is over.
async fn finish_seek(shared: &Shared, token: &LockToken) -> Result<()> {
    tracing::info!(subscription = %shared.key, "seeking");
    shared.store.finish_seek(&shared.key, token, |_| !shared.stopping.is_cancelled()).await
}

fn adopt(shared: &Shared, subscription: Subscription) {
    let new = Arc::new(subscription);
    let old = std::mem::replace(&mut *shared.subscription.lock(), new.clone());
    if old.settings != new.settings {
        let version = new.settings.config_version;
        tracing::info!(subscription = %shared.key, version, "using new settings");
    }
    if shared.flags.orphaned.set(false)
        || old.settings != new.settings
        || old.control != new.control
    {
        shared.wake_all();
    }
}
