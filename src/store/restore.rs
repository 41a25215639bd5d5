//! A database that was restored into a server whose clock is behind the old one's.
//!
//! New events then get lower stamps than restored ones, and land behind the cursor. They are
//! delivered as late commits: the settled mark is moved back to before the first of them, the
//! restored events above it are recorded as done, and the leader keeps the mark behind the clock.
//!
//! Stamps cannot tell a new event from a restored one, but the order of storage can. An event with a
//! stamp in the future was restored, and so was every event that MongoDB stored before it.

use std::time::Duration;

use bson::{Bson, DateTime, Document, Timestamp, doc};
use mongodb::options::Hint;
use serde::{Deserialize, Serialize};

use super::{
    DeliveryStatus::{Pending, Processing},
    Error, Result, Seek, Store, Subscription,
    events::EVENT_POSITION,
    indexes::DELIVERIES_BY_STATUS,
    query::{by_key, collect, merged, statement},
    subscriptions::{INHERITED, SETTLED},
    take_over::PAGE_EVENTS,
};
use crate::model::{Position, SubscriptionKey};

/// The clocks of healthy servers differ by less than this.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);
/// The search for the last restored event gives up after this many events, of all topics.
const MOST_SEARCHED: i64 = 1_000_000;

/// Why a restored subscription delivers no new events.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RestoreProblem {
    /// No leader has dealt with the restore yet.
    NotHandled,
    Ordering,
    AtMostOnce,
    /// The order of storage does not show where the new events begin.
    UnknownStart,
}

impl RestoreProblem {
    pub fn cause(self) -> String {
        let consequence = match self {
            Self::NotHandled => "no worker has dealt with that yet",
            Self::Ordering => "new events could overtake restored ones",
            Self::AtMostOnce => "an event from just before the backup could get a second call",
            Self::UnknownStart => "new events cannot be told from restored ones",
        };
        format!(
            "New events are not delivered. Stored events are stamped later than MongoDB's clock, \
             as after a restore, and {consequence}"
        )
    }

    /// `target` is the arguments that name the subscription to a command.
    pub fn fix(self, target: &str) -> String {
        let command = format!("pulse resume-after-restore {target}");
        match self {
            Self::NotHandled => "Start or restart its workers now".into(),
            Self::Ordering | Self::AtMostOnce => format!("To accept that, run `{command}`"),
            Self::UnknownStart => {
                format!("Run `{command} --since TIME`, with the time when the restore began")
            }
        }
    }
}

/// The subscription's field `restore`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Restore {
    /// The highest restored stamp.
    through: Timestamp,
    /// Set until a person lets discovery go on.
    stopped: Option<RestoreProblem>,
    /// A seek has dropped what was published before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped_at: Option<DateTime>,
}

impl Subscription {
    fn restore(&self) -> Option<Restore> {
        self.part("restore")
    }

    /// Set while discovery waits for `pulse resume-after-restore`.
    pub fn stopped_after_restore(&self) -> Option<RestoreProblem> {
        self.restore()?.stopped
    }

    /// Until the clock has passed this stamp, new events can land behind the cursor.
    pub(crate) fn restored_through(&self) -> Option<Timestamp> {
        self.restore().map(|it| it.through).filter(|through| *through > self.settled.sequence)
    }

    /// Whether `stamp` or the mark is ahead of the clock in a way that no leader has dealt with.
    fn is_ahead(&self, stamp: Timestamp, clock: DateTime) -> bool {
        let limit = Position::before(clock.saturating_add_duration(CLOCK_TOLERANCE)).sequence;
        let known = self.restore().is_some_and(|restore| restore.through >= stamp);
        self.settled.sequence > limit || stamp > limit && !known
    }

    /// When a seek moved the mark into the future, after a restore that had been dealt with.
    fn skipped_at(&self, furthest: Timestamp, clock: DateTime) -> Option<DateTime> {
        let skipped_at = self.restore().filter(|restore| restore.through >= furthest)?.skipped_at;
        skipped_at.filter(|time| *time <= clock.saturating_add_duration(CLOCK_TOLERANCE))
    }

    /// The fields that a forward seek sets when it ends, for [`Self::skipped_at`].
    pub(super) fn note_of_skip(&self, seek: &Seek, now: DateTime) -> Document {
        let Some(restore) = self.restore() else { return doc! {} };
        // While an earlier seek has left the mark in the future, no leader has delivered anything.
        let earlier = restore.skipped_at.filter(|_| self.settled.time() > now);
        doc! {"restore.skippedAt": earlier.map_or(now, |earlier| earlier.max(seek.time))}
    }
}

/// The clock that stamps events. It never goes back, so it can be ahead of the server's time of day.
struct StampClock {
    /// No event that this deployment has stamped so far lies in a later second.
    now: DateTime,
    /// Record ids can be compared only while this stays the same.
    election: Option<Bson>,
    sharded: bool,
}

impl StampClock {
    fn is_before(&self, event: &Position) -> bool {
        event.time() > self.now
    }
}

/// Where the restored events end, in the order of storage.
struct LastRestored {
    record_id: i64,
    election: Option<Bson>,
    /// The lowest position among the topic's events that were stored later.
    first_new: Option<Position>,
}

impl Store {
    /// Costs no query unless the cursor is in the future.
    pub async fn restore_problem(
        &self,
        subscription: &Subscription,
    ) -> Result<Option<RestoreProblem>> {
        let is_ahead = |clock| subscription.is_ahead(subscription.cursor.sequence, clock);
        Ok(match subscription.stopped_after_restore() {
            None if is_ahead(self.now()) && is_ahead(self.stamp_clock().await?.now) => {
                Some(RestoreProblem::NotHandled)
            }
            stopped => stopped,
        })
    }

    /// Lets a stopped subscription go on. Every event that is stamped from `since` on, and is not
    /// recorded as done, will be delivered. False if it had not stopped.
    pub(crate) async fn resume_after_restore(
        &self,
        seen: &Subscription,
        since: Option<DateTime>,
    ) -> Result<bool> {
        let mut fields = doc! {"restore.stopped": Bson::Null};
        if let Some(mark) = since.map(Position::before).filter(|mark| *mark < seen.settled) {
            fields.extend(SETTLED.write(&mark));
        }
        let stopped = doc! {"restore.stopped": {"$ne": null}};
        Ok(self.update_subscription(&seen.key, stopped, doc! {"$set": fields}).await?.is_some())
    }

    /// For the holder of the lease, before it discovers: deals with a restore, if there was one.
    /// `None` if the lease is lost, or `go_on` said to stop.
    pub(super) async fn record_restore(
        &self,
        leading: Subscription,
        lag: Duration,
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Subscription>> {
        let Subscription { key, cursor, .. } = &leading;
        let newest = self.newest_position(&key.topic).await?;
        let furthest = newest.map_or(cursor.sequence, |it| it.sequence.max(cursor.sequence));
        if !leading.is_ahead(furthest, self.now()) {
            return Ok(Some(leading));
        }
        let clock = self.stamp_clock().await?;
        if !leading.is_ahead(furthest, clock.now) {
            return Ok(Some(leading));
        }
        tracing::warn!(subscription = %key, "events are stamped later than MongoDB's clock");
        let last = if clock.sharded { None } else { self.find_last_restored(&key.topic).await? };
        let skipped_at = leading.skipped_at(furthest, clock.now);
        let mark = match (skipped_at, &last) {
            (Some(time), _) => Position::before(time),
            (None, Some(last)) => {
                let lag_ago = clock.now.saturating_add_millis(-(lag.as_millis() as i64));
                last.first_new.iter().cloned().fold(Position::before(lag_ago), |mark, first| {
                    mark.min(Position::before(first.time()))
                })
            }
            (None, None) => Position::before(clock.now),
        };
        let mark = mark.min(leading.settled.clone());
        if !self.record_restored_as_done(&leading, &mark, last.as_ref(), go_on).await? {
            return Ok(None);
        }
        self.end_waits_from_the_future(key).await?;
        let stopped = match skipped_at {
            Some(_) => leading.stopped_after_restore(),
            None => self.reason_to_stop(&leading, last.as_ref()).await?,
        };
        let restore =
            bson::serialize_to_bson(&Restore { through: furthest, stopped, skipped_at: None })?;
        let mut fields = doc! {"restore": restore};
        if mark < leading.settled {
            fields.extend(SETTLED.write(&mark));
        }
        let update = doc! {"$set": fields, "$unset": INHERITED.ascending()};
        self.update_subscription(key, leading.same_leader(), update).await
    }

    async fn stamp_clock(&self) -> Result<StampClock> {
        let hello = self.command(doc! {"hello": 1}).await?;
        let cluster =
            hello.get_document("$clusterTime").and_then(|it| it.get_timestamp("clusterTime"));
        // A standalone server does not tell its clock, which stays ahead if the time of day steps back.
        let cluster = match cluster {
            Ok(stamp) => Some(stamp),
            Err(_) => match self.try_a_stamp().await {
                // A user who may only read must still be able to see the status.
                Err(Error::Unauthorized(_)) => None,
                stamp => stamp?,
            },
        };
        let stamps = [cluster, hello.get_timestamp("operationTime").ok()].into_iter().flatten();
        let times = stamps.map(|stamp| DateTime::from_millis(i64::from(stamp.time) * 1000));
        Ok(StampClock {
            now: times.fold(*hello.get_datetime("localTime")?, DateTime::max),
            election: hello.get("electionId").cloned(),
            sharded: hello.get_str("msg").is_ok_and(|role| role == "isdbgrid"),
        })
    }

    /// Reads the events of all topics, the last stored first, up to one with a stamp in the future.
    async fn find_last_restored(&self, topic: &str) -> Result<Option<LastRestored>> {
        let find = self.events.find(doc! {}).hint(Hint::Keys(doc! {"$natural": -1}));
        let find = find.projection(doc! {"topic": 1, "sequence": 1}).show_record_id(true);
        let mut events = find.limit(MOST_SEARCHED).batch_size(PAGE_EVENTS as u32).await?;
        // Read after the query has begun, so that no new event that it meets is in the future.
        let (clock, mut first_new) = (self.stamp_clock().await?, None);
        while events.advance().await? {
            let event = events.current();
            let Some(position) = EVENT_POSITION.read(event) else { continue };
            if clock.is_before(&position) {
                let (record_id, election) = (event.get_i64("$recordId").ok(), clock.election);
                return Ok(record_id.map(|record_id| LastRestored {
                    record_id,
                    election,
                    first_new,
                }));
            }
            if event.get_str("topic").ok() == Some(topic) {
                first_new = first_new.into_iter().chain([position]).min();
            }
        }
        Ok(None)
    }

    async fn record_restored_as_done(
        &self,
        leading: &Subscription,
        mark: &Position,
        last: Option<&LastRestored>,
        go_on: impl Fn() -> bool,
    ) -> Result<bool> {
        let (mut after, through) = (mark.clone(), leading.done_through());
        while after < *through {
            let find = self.find_positions(&leading.key.topic, &after, through, PAGE_EVENTS);
            let page = collect(find.show_record_id(last.is_some()).await?, |event| {
                Some((EVENT_POSITION.read(event)?, event.get_i64("$recordId").ok()))
            });
            let (page, clock) = (page.await?, self.stamp_clock().await?);
            if last.is_some_and(|last| last.election != clock.election) {
                return Err(Error::Unconfirmed("the primary has changed".into()));
            }
            after = page.last().map_or(through, |(position, _)| position).clone();
            let restored = page.into_iter().filter(|(position, record_id)| {
                let stored_before = last.zip(*record_id).is_some_and(|(it, id)| id <= it.record_id);
                stored_before || clock.is_before(position)
            });
            let restored: Vec<_> = restored.map(|(position, _)| position).collect();
            if !go_on() || !self.record_as_done(leading, &restored).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// An event that seems new may have been restored out of order. If it lies where deliveries have
    /// been cleaned up, it is then delivered again, which only at-least-once allows.
    async fn reason_to_stop(
        &self,
        leading: &Subscription,
        last: Option<&LastRestored>,
    ) -> Result<Option<RestoreProblem>> {
        let Subscription { key, settings, .. } = leading;
        let done = leading.done_through();
        if last.is_none() {
            let soon = self.stamp_clock().await?.now.saturating_add_duration(CLOCK_TOLERANCE);
            let past = Position::before(soon).min(done.clone());
            if !self.read_positions(&key.topic, &Position::start(), &past, 1).await?.is_empty() {
                return Ok(Some(RestoreProblem::UnknownStart));
            }
        }
        let may_repeat = last.and_then(|it| it.first_new.as_ref()).is_some_and(|it| it <= done);
        Ok(match settings.ordering() {
            Some(_) => Some(RestoreProblem::Ordering),
            None => (may_repeat && settings.at_most_once()).then_some(RestoreProblem::AtMostOnce),
        })
    }

    /// Due times and locks that were written by the old clock would last until the new one gets there.
    async fn end_waits_from_the_future(&self, key: &SubscriptionKey) -> Result<()> {
        let now = self.now();
        let future = doc! {"$gt": now.saturating_add_duration(CLOCK_TOLERANCE)};
        let statements =
            [(Pending, "nextAttemptAt"), (Processing, "lockedUntil")].map(|(status, wait)| {
                let filter = merged(by_key(key), doc! {"status": status, "updatedAt": &future});
                statement(
                    filter,
                    doc! {"$set": {wait: now, "updatedAt": now}},
                    DELIVERIES_BY_STATUS,
                )
            });
        self.update_deliveries(statements.into()).await.map(drop)
    }
}
