//! Letting a subscription go on that has stopped after a restore.

use bson::DateTime;

use crate::{
    Result,
    model::{Invalid, SubscriptionKey},
    store::{RestoreProblem, Store, Subscription},
};

/// The arguments that name a subscription to a command.
pub(super) fn arguments_for(key: &SubscriptionKey) -> String {
    format!("--group {} --topic {}", key.consumer_group, key.topic)
}

/// A resume that has been checked, and is not yet carried out.
pub struct Resume<'a> {
    store: &'a Store,
    subscription: &'a Subscription,
    since: Option<DateTime>,
    /// Why the subscription has stopped.
    pub problem: RestoreProblem,
}

impl<'a> Resume<'a> {
    /// `since` is when the restore began. It is needed where the leader could not find that out.
    pub fn new(
        store: &'a Store,
        subscription: &'a Subscription,
        since: Option<DateTime>,
    ) -> Result<Self> {
        let problem = subscription.stopped_after_restore().ok_or_else(|| running(subscription))?;
        let needed =
            "new events cannot be told from restored ones; give the time when the restore began";
        Invalid::unless(
            since.is_some() || problem != RestoreProblem::UnknownStart,
            "--since",
            needed,
        )?;
        let past = since.is_none_or(|since| since <= store.now());
        Invalid::unless(past, "--since", "is later than MongoDB's clock; give an age, such as 2h")?;
        Ok(Self { store, subscription, since, problem })
    }

    pub async fn carry_out(self) -> Result<()> {
        let resumed = self.store.resume_after_restore(self.subscription, self.since).await?;
        if resumed { Ok(()) } else { Err(running(self.subscription).into()) }
    }
}

fn running(subscription: &Subscription) -> Invalid {
    let problem = "it has not stopped after a restore; if no worker runs, start one first";
    Invalid::new(subscription.key.to_string(), problem)
}
