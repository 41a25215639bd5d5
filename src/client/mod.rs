//! The library's API: typed events and closures over [`Publisher`] and [`Consumer`].

mod options;
mod publisher;
mod typed;

use std::{collections::HashMap, sync::Arc};

use futures::future::join_all;
use mongodb::ClientSession;
pub use options::{Listener, Options};
use parking_lot::Mutex;
pub use publisher::Publisher;
use serde::{Serialize, de::DeserializeOwned};
pub use typed::{HandlerError, Received, batch_handler, handler};

use crate::{
    consumer::{Consumer, ConsumerOptions, Handler, Pool, in_handler},
    model::{EventId, Invalid, NewEvent, Settings, SubscriptionKey, check_name},
    store::{Error, EventDocument, IndexSet, Result, Store},
};

/// A connection to Pulse as one consumer group. Clones share everything. When the last is
/// dropped its subscriptions stop, but only [`close`](Self::close) waits for them.
#[derive(Clone)]
pub struct Pulse(Arc<Inner>);

struct Inner {
    store: Store,
    options: Options,
    publisher: Publisher,
    pool: Pool,
    consumers: Mutex<Consumers>,
}

#[derive(Default)]
struct Consumers {
    /// `None` while it starts.
    by_topic: HashMap<String, Option<Arc<Consumer>>>,
    closed: bool,
}

impl Pulse {
    /// Connects, and creates or validates the indexes.
    pub async fn connect(options: Options) -> Result<Self> {
        check_name("consumerGroup", &options.consumer_group)?;
        detached(async move {
            let store = Store::connect(&options.connection).await?;
            store.create_indexes(IndexSet::Unordered).await?;
            Ok(Self(Arc::new(Inner {
                publisher: Publisher::new(store.clone()),
                pool: Pool::new(options.worker_count),
                consumers: Mutex::default(),
                store,
                options,
            })))
        })
        .await
    }

    /// The driver's client, to start the sessions that [`publish_in`](Self::publish_in) takes.
    pub fn client(&self) -> &mongodb::Client {
        self.0.store.client()
    }

    pub fn store(&self) -> &Store {
        &self.0.store
    }

    /// The attempts of every group, as far as their deliveries are still stored.
    pub fn history(&self) -> crate::admin::History {
        crate::admin::History::new(self.0.store.clone())
    }

    /// Stores an event, and returns once a majority has it. Concurrent calls share writes.
    pub async fn publish(&self, topic: &str, data: &impl Serialize) -> Result<EventId> {
        self.publish_event(NewEvent::new(topic, data)?).await
    }

    /// As [`publish`](Self::publish), with headers, an envelope or an id of your own. After an
    /// error the event may have been stored; publishing it again with the same id is safe. The
    /// same id with other data is [`Error::EventIdReused`].
    pub async fn publish_event(&self, event: NewEvent) -> Result<EventId> {
        let id = event.id.clone();
        self.publish_many([event]).await.map(|_| id)
    }

    /// Stores events in this order. If one is invalid, none is stored; one whose id is another's fails the
    /// call, and the rest are stored.
    pub async fn publish_many(
        &self,
        events: impl IntoIterator<Item = NewEvent>,
    ) -> Result<Vec<EventId>> {
        let (ids, documents) = self.encode(events)?;
        self.0.publisher.publish(documents).await?.into_iter().try_for_each(|it| it.map(drop))?;
        Ok(ids)
    }

    /// Stores events as part of the session's transaction: they are delivered if it commits
    /// within 120 s of this call. A driver error is [`Error::Mongo`], with its labels. Like every
    /// driver call, this must not be cancelled.
    ///
    /// ```no_run
    /// # async fn run(pulse: pulse::Pulse) -> Result<(), Box<dyn std::error::Error>> {
    /// use pulse::{NewEvent, mongodb::bson::doc};
    ///
    /// let orders = pulse.client().database("shop").collection("orders");
    /// let order = doc! {"_id": 7, "total": 120};
    /// let mut session = pulse.client().start_session().await?;
    /// session.start_transaction().await?;
    /// pulse.publish_in(&mut session, [NewEvent::new("order.created", &order)?]).await?;
    /// orders.insert_one(order).session(&mut session).await?;
    /// session.commit_transaction().await?;
    /// # Ok(()) }
    /// ```
    pub async fn publish_in(
        &self,
        session: &mut ClientSession,
        events: impl IntoIterator<Item = NewEvent>,
    ) -> Result<Vec<EventId>> {
        let (ids, documents) = self.encode(events)?;
        self.0.store.insert_events_in(session, &documents).await?;
        Ok(ids)
    }

    fn encode(
        &self,
        events: impl IntoIterator<Item = NewEvent>,
    ) -> Result<(Vec<EventId>, Vec<EventDocument>), Invalid> {
        let Options { consumer_group, event_retention, .. } = &self.0.options;
        let encode = |event: NewEvent| {
            let document =
                self.0.store.encode_event(&event, Some(consumer_group), *event_retention)?;
            Ok((event.id, document))
        };
        events.into_iter().map(encode).collect()
    }

    /// Calls `on_event` for each event of a topic. An error or a panic is a failed attempt, and a
    /// payload that is no `T` is rejected. Other settings at the stored version are
    /// [`Error::VersionConflict`].
    pub async fn subscribe<T, F, Done>(
        &self,
        listener: impl Into<Listener>,
        on_event: F,
    ) -> Result<Subscription>
    where
        T: DeserializeOwned + 'static,
        F: Fn(Received<T>) -> Done + Send + Sync + 'static,
        Done: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let listener = listener.into();
        self.subscribe_handler(handler(listener.envelope, on_event), listener).await
    }

    /// Calls `on_batch` with up to `batch_size` events at a time. A batch never waits to fill,
    /// and is retried whole. Needs a replica set or a sharded cluster.
    pub async fn subscribe_batch<T, F, Done>(
        &self,
        listener: impl Into<Listener>,
        batch_size: u32,
        on_batch: F,
    ) -> Result<Subscription>
    where
        T: DeserializeOwned + 'static,
        F: Fn(Vec<Received<T>>) -> Done + Send + Sync + 'static,
        Done: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let mut listener = listener.into();
        listener.settings.batch_size = Some(batch_size);
        self.subscribe_handler(batch_handler(listener.envelope, on_batch), listener).await
    }

    /// Subscribes any [`Handler`], such as an [`HttpSink`](crate::sink::HttpSink).
    pub async fn subscribe_handler(
        &self,
        handler: Arc<dyn Handler>,
        listener: Listener,
    ) -> Result<Subscription> {
        let Listener { topic, settings, tuning, paused, .. } = listener;
        let key = SubscriptionKey::new(&self.0.options.consumer_group, &topic);
        self.0.consumers.lock().reserve(&key)?;
        let options = ConsumerOptions {
            tuning,
            paused,
            declared: Some(settings),
            pool: self.0.pool.clone(),
            ..ConsumerOptions::named_after_host()
        };
        let inner = self.0.clone();
        detached(async move {
            let started = Consumer::start(inner.store.clone(), key, options, Some(handler)).await;
            let mut consumers = inner.consumers.lock();
            consumers.by_topic.remove(&topic);
            let consumer = Arc::new(started?);
            if consumers.closed {
                return Err(Error::Closed);
            }
            consumers.by_topic.insert(topic, Some(consumer.clone()));
            Ok(Subscription(consumer))
        })
        .await
    }

    /// Stops every subscription gracefully, then writes the events already accepted. Handlers
    /// can publish until they end. Called from a handler, it returns at once and finishes behind it.
    pub async fn close(&self) {
        let consumers: Vec<_> = {
            let mut consumers = self.0.consumers.lock();
            consumers.closed = true;
            consumers.by_topic.values().flatten().cloned().collect()
        };
        consumers.iter().for_each(|consumer| consumer.begin_stop());
        let publisher = self.0.publisher.clone();
        let closing = tokio::spawn(async move {
            join_all(consumers.iter().map(|consumer| consumer.stop())).await;
            publisher.close().await;
        });
        if !in_handler() {
            closing.await.ok();
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.consumers.get_mut().by_topic.values().flatten().for_each(|it| it.begin_stop());
    }
}

impl Consumers {
    fn reserve(&mut self, key: &SubscriptionKey) -> Result<()> {
        if self.closed {
            return Err(Error::Closed);
        }
        let existing = self.by_topic.get(&key.topic);
        if existing.is_some_and(|consumer| !consumer.as_ref().is_some_and(|it| it.is_stopping())) {
            return Err(Error::AlreadySubscribed(key.clone()));
        }
        self.by_topic.insert(key.topic.clone(), None);
        Ok(())
    }
}

/// Runs the work in a task of its own, so that it is not left half done if the caller is cancelled.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::Closed),
    })
}

/// A running subscription. Dropping this leaves it running.
#[derive(Clone)]
pub struct Subscription(Arc<Consumer>);

impl Subscription {
    /// The stored settings, which may be of a higher version than those asked for.
    pub fn settings(&self) -> Settings {
        self.0.settings()
    }

    /// What this process has done, and whether it sees an outage.
    pub fn report(&self) -> crate::store::WorkerReport {
        self.0.report()
    }

    /// Stops receiving in this process, and waits for the calls in flight unless called from one.
    /// The stored subscription stays, and events wait for it.
    pub async fn unsubscribe(&self) {
        self.0.stop().await;
    }
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Subscription").field(self.0.key()).finish()
    }
}
