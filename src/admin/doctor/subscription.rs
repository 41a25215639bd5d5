//! The checks of one subscription and its topic.

use std::time::Duration;

use jiff::SignedDuration;

use super::{Doctor, Fault, Note, Warning};
use crate::{
    Result,
    admin::{MigrationPlan, restore::arguments_for},
    model::{ExpiredEvents, SETTLE_LAG, is_near_expiry},
    store::Subscription,
};

const COUNT_LIMIT: u64 = 10_000;
/// Events that last less would not outlive an ordinary incident.
const SHORTEST_RETENTION: Duration = Duration::from_hours(1);

fn at_least(count: u64) -> String {
    if count >= COUNT_LIMIT { format!("{count} or more") } else { count.to_string() }
}

fn spoken(duration: Duration) -> String {
    format!("{:#}", SignedDuration::from_secs(duration.as_secs().min(1 << 40) as i64))
}

impl Doctor<'_> {
    /// True if it has yet to be migrated.
    pub(super) async fn format(&mut self, subscription: &Subscription) -> Result<bool> {
        let plan = MigrationPlan::new(self.store, subscription, COUNT_LIMIT).await?;
        let key = &plan.key;
        let fix = match plan.old_worker {
            Some(sign) => {
                format!("Upgrade or stop the old Node worker ({sign}), then run `pulse migrate`")
            }
            None => "Run `pulse migrate`".into(),
        };
        if plan.stranded > 0 {
            let problem = format!(
                "Unfinished deliveries in the old format, which Node 4.5.14 and later never run: {}",
                at_least(plan.stranded)
            );
            self.report(Fault, "StrandedDeliveries", key, problem, &fix);
        }
        if plan.finished > 0 {
            let problem = format!(
                "Finished deliveries in the old format, which cleanup and `pulse dead-letters` do not see: {}",
                at_least(plan.finished)
            );
            self.report(Warning, "OldDeliveries", key, problem, &fix);
        }
        if !plan.obsolete_fields.is_empty() {
            let problem = format!("Its document still has {}", plan.obsolete_fields.join(", "));
            self.report(Warning, "ObsoleteFields", key, problem, &fix);
        }
        Ok(!plan.is_empty())
    }

    pub(super) async fn service(&mut self, subscription: &Subscription) -> Result<()> {
        let (store, key, now) = (self.store, &subscription.key, self.store.now());
        let backlog = store.backlog(subscription, COUNT_LIMIT).await?;
        if !subscription.lease.is_held(now) && !store.node_consumer_active(subscription).await? {
            let problem = format!(
                "No worker and no Node consumer is running; events owed: {}",
                at_least(backlog.total())
            );
            let fix = "Start its consumer. If it is retired, apply it with deletionPolicy: Delete and delete the resource";
            self.report(Warning, "Unserved", key, problem, fix);
        }
        if let (Some(published), Some(expires)) =
            (backlog.oldest_event_time, backlog.oldest_event_expiry)
            && is_near_expiry(published, expires, now)
        {
            let problem = format!(
                "The oldest owed event expires in {}, and will then be lost",
                spoken(expires.saturating_duration_since(now))
            );
            self.report(Fault, "NearExpiry", key, problem, "Find why it is behind with `pulse status`: mend the sink, unpause it or add workers");
        }
        Ok(())
    }

    pub(super) async fn losses(&mut self, subscription: &Subscription) -> Result<()> {
        let (store, key) = (self.store, &subscription.key);
        if let Some(problem) = store.restore_problem(subscription).await? {
            self.report(
                Fault,
                "ClockBehind",
                key,
                problem.cause(),
                problem.fix(&arguments_for(key)),
            );
        }
        if let Some(expired) = store.expired_events(subscription).await? {
            let severity = if expired.is_recent(store.now()) { Fault } else { Note };
            self.report(severity, "EventsExpired", key, expired, ExpiredEvents::ADVICE);
        }
        Ok(())
    }

    pub(super) async fn retention(&mut self, subscription: &Subscription) -> Result<()> {
        let (key, retry) = (&subscription.key, &subscription.settings.retry);
        let delays = (1..=COUNT_LIMIT as u32).map_while(|attempt| retry.delay_after(attempt));
        let schedule = delays.fold(Duration::ZERO, Duration::saturating_add);
        if let Some(kept) = self.store.observed_event_retention(&key.topic).await?
            && kept < schedule.max(SHORTEST_RETENTION)
        {
            let than = if kept < schedule {
                format!("the {} that its retries take", spoken(schedule))
            } else {
                "an outage may last".into()
            };
            let problem =
                format!("Events are kept for {}, which is less than {than}", spoken(kept));
            self.report(
                Warning,
                "ShortRetention",
                key,
                problem,
                "Raise the publishers' eventRetentionMs or --retention",
            );
        }
        if let Some(kept) = self.store.observed_history_retention(key).await?
            && !kept.is_zero()
            && kept < 2 * SETTLE_LAG
        {
            let problem = format!(
                "Finished deliveries are kept for {}. Dead letters vanish unseen, and a success that Node expires so soon may be delivered again",
                spoken(kept)
            );
            self.report(Warning, "ShortRetention", key, problem, "Raise historyRetentionMs");
        }
        Ok(())
    }

    /// True if the topic has any.
    pub(super) async fn legacy_events(&mut self, topic: &str) -> Result<bool> {
        let count = self.store.count_legacy_events(topic, COUNT_LIMIT).await?;
        if count > 0 {
            let problem = format!(
                "Events with no sequence, which Node 4.5.15 and later never discover: {}",
                at_least(count)
            );
            let fix = "Run a worker of ours for each group, with or without a sink, and upgrade whatever publishes them";
            self.report(Warning, "EventsWithoutSequence", topic, problem, fix);
        }
        Ok(count > 0)
    }
}
