//! Finds the quiet ones among all the subscriptions that one cluster manages, in a few queries.

use std::collections::{HashMap, HashSet};

use bson::{DateTime, doc};

use super::{
    Backlog, Deliveries, DeliveryStatus, EXPIRY_CHECK_INTERVAL, Result, Store, Subscription,
    WorkerReport, query::collect,
};
use crate::model::SubscriptionKey;

/// The subscriptions that are owed nothing, and need no upkeep.
pub(crate) type Overview = HashMap<SubscriptionKey, Quiet>;

#[derive(Clone)]
pub(crate) struct Quiet {
    pub subscription: Subscription,
    pub reports: Vec<WorkerReport>,
    has_successes: bool,
    has_dead_letters: bool,
}

impl Store {
    /// It scans the subscriptions collection, which has one document for each.
    pub(crate) async fn overview(&self, cluster: &str) -> Result<Overview> {
        let managed = self.subscriptions.find(doc! {"owner.cluster": cluster}).await?;
        let mut quiet = collect(managed, |it| Subscription::decode(it.to_owned()).ok()).await?;
        let now = self.now();
        quiet.retain(|it| !it.needs_expiry_check(now, EXPIRY_CHECK_INTERVAL, None));
        let with_events = self.clone().with_events(quiet.iter().map(Subscription::place).collect());
        let with_events = with_events.await?;
        quiet.retain(|it| !with_events.contains(&it.place()));
        for kind in [Deliveries::Open, Deliveries::Uncopied] {
            let with_work = self.those_with(&quiet, kind).await?;
            quiet.retain(|it| !with_work.contains(&it.key));
        }
        // A leader renews its check sooner, so these have none.
        let soon_due = |it: &&_| {
            Subscription::needs_expiry_check(it, now, EXPIRY_CHECK_INTERVAL * 3 / 4, None)
        };
        self.renew_expiry_checks_of(quiet.iter().filter(soon_due), now).await?;

        let with_successes = self.those_with(&quiet, Deliveries::Successes).await?;
        let with_dead_letters = self.those_with(&quiet, Deliveries::DeadLetters).await?;
        let mut reports = self.reports_of(quiet.iter().map(|it| &it.key)).await?;
        let entry = |subscription: Subscription| {
            let key = subscription.key.clone();
            let quiet = Quiet {
                reports: reports.remove(&key).unwrap_or_default(),
                has_successes: with_successes.contains(&key),
                has_dead_letters: with_dead_letters.contains(&key),
                subscription,
            };
            (key, quiet)
        };
        Ok(quiet.into_iter().map(entry).collect())
    }

    async fn those_with(
        &self,
        subscriptions: &[Subscription],
        kind: Deliveries,
    ) -> Result<HashSet<SubscriptionKey>> {
        let keys = subscriptions.iter().map(|it| it.key.clone()).collect();
        self.clone().with_deliveries(keys, kind).await
    }

    /// As [`Store::backlog`] and [`Store::node_last_seen`], with no query for what is known to be absent.
    pub(crate) async fn backlog_of_quiet(
        &self,
        quiet: &Quiet,
        limit: u64,
    ) -> Result<(Backlog, Option<DateTime>)> {
        let (subscription, mut backlog) = (&quiet.subscription, Backlog::default());
        if quiet.has_dead_letters {
            let dead = self.tally(&subscription.key, DeliveryStatus::DeadLetter, limit).await?;
            (backlog.dead_letters, backlog.approximate) = (dead.events, dead.documents >= limit);
        }
        let node_last_seen = match quiet.has_successes {
            true => self.node_last_seen(subscription).await?,
            false => subscription.node_last_led(self.now()),
        };
        Ok((backlog, node_last_seen))
    }
}
