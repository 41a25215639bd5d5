//! Decides when a change stream wakes discovery. That is only a hint: slow polls go on beside it.
//!
//! With the setting `changeStream`, it always does. Otherwise it does while that is worth its cost. On
//! a busy topic it is not, since each poll finds several events. A stream for one quiet topic alone would
//! slow the deployment's writes for little gain, but one that many quiet topics share does not.

use std::{ops::Range, sync::Arc, sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::{Instant, sleep};

use super::Term;
use crate::consumer::context::Context;

/// Events a second. The second range is wider and measured for longer, so that a stream is not opened
/// again and again.
const STARTS_AT: (Range<f64>, Duration) = (10.0..100.0, Duration::from_secs(1));
const GOES_ON_AT: (Range<f64>, Duration) = (2.0..150.0, Duration::from_secs(5));

pub(super) async fn run(term: Arc<Term>) {
    let context @ Context { store, key, .. } = &*term.context;
    let follow = async {
        if context.tuning().change_stream {
            let _listening = store.listen(&key.topic, &term.listener);
            std::future::pending::<()>().await;
        }
        // Through `mongos` a notice waits for every shard, which can take seconds.
        while store.is_replica_set() {
            if is_worth_it(&term, STARTS_AT).await {
                let _listening = store.listen(&key.topic, &term.listener);
                while is_worth_it(&term, GOES_ON_AT).await {}
            }
        }
    };
    term.ended.run_until_cancelled(follow).await;
}

/// Measures the events that discovery reads in the coming time.
async fn is_worth_it(term: &Term, (rates, time): (Range<f64>, Duration)) -> bool {
    let (before, began) = (term.events_read.load(Relaxed), Instant::now());
    sleep(time).await;
    let rate = (term.events_read.load(Relaxed) - before) as f64 / began.elapsed().as_secs_f64();
    // Discovery then reads nothing, however busy the topic is, and has no use for notices.
    let is_held_up = term.look_ahead_is_full.load(Relaxed);
    !is_held_up
        && rate < rates.end
        && (rate >= rates.start || term.context.store.has_several_consumers())
}
