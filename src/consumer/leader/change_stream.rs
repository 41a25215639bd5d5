//! Wakes discovery as soon as an event is stored. That is only a hint: polling goes on beside it, at its
//! slowest.
//!
//! With the setting `changeStream`, a stream is always open. Otherwise one is open while it is cheaper
//! than polling. On a quiet topic polls are rare, and on a busy one each finds several events.

use std::{ops::Range, sync::Arc, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{Instant, sleep};

use super::Term;
use crate::store::Result;

/// Events a second. The second range is wider and measured for longer, so that a stream is not opened
/// again and again.
const OPENS_AT: (Range<f64>, Duration) = (10.0..100.0, Duration::from_secs(1));
const STAYS_OPEN_AT: (Range<f64>, Duration) = (2.0..150.0, Duration::from_secs(5));
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Nobody has asked for the stream, and the account may lack the privilege.
const AFTER_OWN_FAILURE: Duration = Duration::from_secs(600);

pub(super) async fn run(term: Arc<Term>) {
    let context = &term.context;
    let follow = async {
        if context.tuning().change_stream {
            always(&term).await;
        } else if context.store.is_replica_set() {
            // Through `mongos` a notice waits for every shard, which can take seconds.
            while_cheaper(&term).await;
        }
    };
    term.ended.run_until_cancelled(follow).await;
}

async fn always(term: &Term) {
    loop {
        if let Err(error) = watch_until(term, std::future::pending()).await {
            tracing::warn!(subscription = %term.context.key, %error, "no change stream; polling alone");
        }
        sleep(AFTER_FAILURE).await;
    }
}

async fn while_cheaper(term: &Term) {
    let context = &term.context;
    loop {
        // Under ordering, polling keeps its pace beside a stream.
        if !rate_is_in(term, OPENS_AT).await || context.subscription().settings.ordering().is_some()
        {
            continue;
        }
        let Some(permit) = context.options.pool.free_stream_permit() else { continue };
        let rate_changes = async { while rate_is_in(term, STAYS_OPEN_AT).await {} };
        if let Err(error) = watch_until(term, rate_changes).await {
            tracing::info!(subscription = %context.key, %error, "no change stream; polling alone");
            drop(permit);
            sleep(AFTER_OWN_FAILURE).await;
        }
    }
}

/// Measures the events that discovery reads in the coming time.
async fn rate_is_in(term: &Term, (rates, time): (Range<f64>, Duration)) -> bool {
    let (before, began) = (term.events_read.load(Relaxed), Instant::now());
    sleep(time).await;
    let events = term.events_read.load(Relaxed) - before;
    rates.contains(&(events as f64 / began.elapsed().as_secs_f64()))
}

async fn watch_until(term: &Term, end: impl Future<Output = ()>) -> Result<()> {
    let ring = |inserted| {
        term.is_streaming.store(true, Relaxed);
        if inserted {
            term.new_events.notify_one();
        }
    };
    let result = tokio::select! {
        result = term.context.store.watch_topic(&term.context.key.topic, ring) => result,
        () = end => Ok(()),
    };
    if term.is_streaming.swap(false, Relaxed) {
        term.new_events.notify_one();
    }
    result
}
