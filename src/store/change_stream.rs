//! One change stream that wakes all the subscriptions of a store that listen to it.
//!
//! Each open stream slows every write in the deployment a little, so a store has one at most. It is
//! opened again whenever a listener comes or goes, since it asks only for their topics.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bson::{Document, doc};
use mongodb::options::ReadConcern;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use super::{CALL_DEADLINE, Error, Result, Store};

/// Lets the listeners that come together share one opening.
const BEFORE_OPENING: Duration = Duration::from_millis(50);
const BETWEEN_OPENINGS: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Polling serves an account that may not open a stream, so that is no fault.
const AFTER_REFUSAL: Duration = Duration::from_mins(10);

/// What one subscription hears of its topic.
#[derive(Default)]
pub(crate) struct TopicListener {
    /// Notified when an event is stored.
    pub new_events: Notify,
    /// Notified when a stream has opened or failed. Events of that moment may have had no notice.
    pub stream_changed: Notify,
    stream_opened: Mutex<Option<Instant>>,
}

impl TopicListener {
    /// The age of the stream that will tell it of the next event, if there is one.
    pub fn stream_age(&self) -> Option<Duration> {
        self.stream_opened.lock().map(|time| time.elapsed())
    }

    fn set_stream(&self, opened: Option<Instant>) {
        if std::mem::replace(&mut *self.stream_opened.lock(), opened) != opened {
            self.stream_changed.notify_one();
        }
    }
}

#[derive(Default)]
pub(super) struct ChangeStream(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each consumer that runs on the store holds a clone.
    consumers: Arc<()>,
    listeners: HashMap<String, Vec<Arc<TopicListener>>>,
    /// A listener has come or gone since the stream was opened.
    is_outdated: bool,
    /// Runs while there is a listener.
    task: Option<AbortOnDropHandle<()>>,
}

/// The listener is served until this is dropped.
pub(crate) struct Listening<'a> {
    stream: &'a ChangeStream,
    topic: &'a str,
    listener: &'a Arc<TopicListener>,
}

impl Drop for Listening<'_> {
    fn drop(&mut self) {
        let state = &mut *self.stream.0.lock();
        if let Some(others) = state.listeners.get_mut(self.topic) {
            others.retain(|other| !Arc::ptr_eq(other, self.listener));
        }
        state.listeners.retain(|_, listeners| !listeners.is_empty());
        state.task.take_if(|_| state.listeners.is_empty());
        state.is_outdated = true;
        self.listener.set_stream(None);
    }
}

impl Store {
    /// A consumer counts as one that could share the stream for as long as it holds this.
    pub(crate) fn count_consumer(&self) -> Arc<()> {
        self.change_stream.0.lock().consumers.clone()
    }

    pub(crate) fn has_several_consumers(&self) -> bool {
        let clones = Arc::strong_count(&self.change_stream.0.lock().consumers) - 1;
        clones > 1
    }

    pub(crate) fn listen<'a>(
        &'a self,
        topic: &'a str,
        listener: &'a Arc<TopicListener>,
    ) -> Listening<'a> {
        let state = &mut *self.change_stream.0.lock();
        state.listeners.entry(topic.into()).or_default().push(listener.clone());
        state.is_outdated = true;
        let start = || AbortOnDropHandle::new(tokio::spawn(self.clone().keep_stream_open()));
        state.task.get_or_insert_with(start);
        Listening { stream: &self.change_stream, topic, listener }
    }

    async fn keep_stream_open(self) {
        loop {
            sleep(BEFORE_OPENING).await;
            let next_opening = Instant::now() + BETWEEN_OPENINGS;
            let Err(error) = self.stream_until_outdated(next_opening).await else {
                sleep_until(next_opening).await;
                continue;
            };
            let listeners = self.change_stream.0.lock().listeners.clone();
            listeners.values().flatten().for_each(|listener| listener.set_stream(None));
            if let Error::Unauthorized(_) = error {
                tracing::info!("the account may not open a change stream; polling alone");
                sleep(AFTER_REFUSAL).await;
            } else {
                tracing::warn!(%error, "no change stream; polling alone");
                sleep(AFTER_FAILURE).await;
            }
        }
    }

    /// It also returns when the server ends the stream, as it does when the collection is dropped.
    async fn stream_until_outdated(&self, not_before: Instant) -> Result<()> {
        let topics: Vec<_> = {
            let state = &mut *self.change_stream.0.lock();
            state.is_outdated = false;
            state.listeners.keys().cloned().collect()
        };
        let pipeline = [
            doc! {"$match": {"operationType": "insert", "fullDocument.topic": {"$in": &topics}}},
            doc! {"$project": {"topic": "$fullDocument.topic"}},
        ];
        let pool = self.link.pool();
        let events = pool.database.collection::<Document>(self.events.name());
        // MongoDB refuses a change stream with any other read concern.
        let open = async move {
            events.watch().pipeline(pipeline).read_concern(ReadConcern::majority()).await
        };
        let mut stream =
            self.link.call_on(pool.clone(), CALL_DEADLINE, open).await?.with_type::<Document>();
        let (shared, opened) = (&self.change_stream, Some(Instant::now()));
        topics.iter().for_each(|topic| shared.for_listeners(topic, |it| it.set_stream(opened)));
        while stream.is_alive() && !(shared.0.lock().is_outdated && Instant::now() >= not_before) {
            // The server answers after a second at most, also if it has no notice.
            let next = async move { Ok((stream.next_if_any().await?, stream)) };
            let notice;
            (notice, stream) = self.link.call_on(pool.clone(), CALL_DEADLINE, next).await?;
            if let Some(topic) = notice.as_ref().and_then(|it| it.get_str("topic").ok()) {
                shared.for_listeners(topic, |it| it.new_events.notify_one());
            }
        }
        Ok(())
    }
}

impl ChangeStream {
    fn for_listeners(&self, topic: &str, tell: impl Fn(&Arc<TopicListener>)) {
        self.0.lock().listeners.get(topic).into_iter().flatten().for_each(tell);
    }
}
