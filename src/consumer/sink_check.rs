//! Tries whether the sink takes connections, so that a wrong URL shows on a quiet topic too.
//!
//! Only the operator's workers do this: when they start, and whenever the operator changes their control,
//! as it does for a canary. They go on trying until they get a connection.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{Handler, context::Context};
use crate::model::Trouble;

const INTERVAL: Duration = Duration::from_secs(2);

/// Until its first try has ended the worker reports no connection, so that no canary is promoted before.
pub(super) fn start(context: Arc<Context>, handler: Arc<dyn Handler>) -> impl Future<Output = ()> {
    let not_yet = Trouble { since: context.store.now(), cause: "no answer yet".into() };
    *context.stats.unreachable.lock() = Some(not_yet);
    run(context, handler)
}

async fn run(context: Arc<Context>, handler: Arc<dyn Handler>) {
    let (mut document, unreachable) = (context.document.clone(), &context.stats.unreachable);
    loop {
        while let Err(cause) = handler.check_connection().await {
            {
                let mut trouble = unreachable.lock();
                let since = trouble.as_ref().map_or_else(|| context.store.now(), |it| it.since);
                *trouble = Some(Trouble { since, cause });
            }
            sleep(INTERVAL).await;
        }
        *unreachable.lock() = None;
        if document.changed().await.is_err() {
            return;
        }
    }
}
