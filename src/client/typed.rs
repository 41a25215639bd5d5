//! Closures over serde types, as [`Handler`]s.

use std::{fmt::Display, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use serde::de::DeserializeOwned;

use crate::{
    consumer::{Call, Handler},
    model::{Cause, Envelope, Event, Failure, Verdict},
};

/// An event as a handler gets it. It derefs to the event: `received.data`, `received.id`.
#[derive(Debug, Clone, PartialEq)]
pub struct Received<T> {
    pub event: Event<T>,
    /// Counts from 1.
    pub attempt: u32,
}

impl<T> std::ops::Deref for Received<T> {
    type Target = Event<T>;

    fn deref(&self) -> &Event<T> {
        &self.event
    }
}

/// Why a handler did not succeed. `?` makes a failed attempt of any error.
#[derive(Debug)]
pub struct HandlerError(Box<Verdict>);

impl HandlerError {
    /// This event can never succeed: a dead letter, without retries.
    pub fn reject(cause: impl Display) -> Self {
        Self(Box::new(Verdict::Reject(Failure::new("Rejected", cause.to_string()))))
    }

    /// A failed attempt, whose retry waits for `delay` at least.
    pub fn retry_after(delay: Duration, cause: impl Display) -> Self {
        let failure = Failure::new("Error", cause.to_string());
        Self(Box::new(Verdict::Retry { failure, after: Some(delay), cause: Cause::Error }))
    }

    /// Nothing was done, because something that every event needs is down. It costs no attempt,
    /// even under at-most-once, and calls stop until a probe succeeds.
    pub fn unavailable(cause: impl Display) -> Self {
        Self(Box::new(Verdict::NotSent(Failure::new("Unavailable", cause.to_string()))))
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self(Box::new(Verdict::retry(Failure::from_error("Error", &*error.into()))))
    }
}

type Answer = BoxFuture<'static, Result<(), HandlerError>>;

struct Typed<T> {
    envelope: Option<Envelope>,
    batches: bool,
    receive: Box<dyn Fn(Vec<Received<T>>) -> Answer + Send + Sync>,
}

impl<T: DeserializeOwned + 'static> Handler for Typed<T> {
    fn call<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Verdict> {
        let (mut received, mut misfit) = (Vec::new(), None);
        for event in call.events {
            match event.typed(self.envelope) {
                Ok(event) => received.push(Received { event, attempt: call.attempt }),
                Err(error) => {
                    let message = format!("event {}: {error}", event.id);
                    misfit = Some(Failure::new("UnexpectedPayload", message));
                }
            }
        }
        let at_best = match misfit {
            Some(failure) if received.is_empty() => {
                return std::future::ready(Verdict::Reject(failure)).boxed();
            }
            Some(failure) => Verdict::Partial(failure),
            None => Verdict::Success,
        };
        (self.receive)(received).map(|it| it.map_or_else(|error| *error.0, |()| at_best)).boxed()
    }

    fn takes_batches(&self) -> bool {
        self.batches
    }
}

/// A handler of single events, for [`worker::serve`](crate::worker::serve).
pub fn handler<T, F, Done>(envelope: Option<Envelope>, on_event: F) -> Arc<dyn Handler>
where
    T: DeserializeOwned + 'static,
    F: Fn(Received<T>) -> Done + Send + Sync + 'static,
    Done: Future<Output = Result<(), HandlerError>> + Send + 'static,
{
    let receive = Box::new(move |mut one: Vec<_>| on_event(one.swap_remove(0)).boxed());
    Arc::new(Typed { envelope, batches: false, receive })
}

/// A handler of batches, for [`worker::serve`](crate::worker::serve).
pub fn batch_handler<T, F, Done>(envelope: Option<Envelope>, on_batch: F) -> Arc<dyn Handler>
where
    T: DeserializeOwned + 'static,
    F: Fn(Vec<Received<T>>) -> Done + Send + Sync + 'static,
    Done: Future<Output = Result<(), HandlerError>> + Send + 'static,
{
    Arc::new(Typed { envelope, batches: true, receive: Box::new(move |all| on_batch(all).boxed()) })
}
