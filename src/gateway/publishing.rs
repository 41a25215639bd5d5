//! `POST /v1/topics/{topic}/events`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    body::{Bytes, HttpBody},
    extract::{DefaultBodyLimit, FromRequest, Path, State, rejection::PathRejection},
    http::StatusCode,
    response::IntoResponse,
};
use serde::Serialize;
use tokio::{sync::OwnedSemaphorePermit, time::timeout};

use super::{Backend, Gateway, refusal::Refusal, request::Request};
use crate::{
    model::{EventId, check_name},
    store::{Error, EventDocument},
};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// Outlasts an election.
const WRITE_TIMEOUT: Duration = Duration::from_secs(20);
/// A request counts toward the limit once for each this many bytes, so the limit bounds memory too.
const BYTES_PER_PERMIT: usize = 128 << 10;

#[derive(Serialize)]
struct Receipt {
    ids: Vec<EventId>,
    /// How many of them had been stored before.
    repeated: usize,
}

pub(super) async fn post(
    State(gateway): State<Arc<Gateway>>,
    topic: Result<Path<String>, PathRejection>,
    mut request: axum::extract::Request,
) -> Result<impl IntoResponse, Refusal> {
    let Path(topic) = topic.map_err(|_| Refusal::malformed("the topic is not UTF-8"))?;
    let (tokens, backend) = (gateway.tokens.borrow().clone(), gateway.backend.borrow().clone());
    let headers = std::mem::take(request.headers_mut());
    let client = tokens.as_ref().map(|tokens| tokens.admit(&headers, &topic)).transpose()?;
    check_name("topic", &topic)?;

    let (body, mut share) = gateway.read_body(request).await?;
    let options = &gateway.options;
    let events = Request { client, topic: &topic, headers: &headers }.events(&body)?;
    let encode = |mut event: crate::NewEvent| {
        if let Some(envelope) = options.envelope {
            event = event.envelope(envelope);
        }
        let encoded = backend.store.encode_event(&event, client, options.retention);
        encoded.map_err(|invalid| Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, invalid))
    };
    let events: Vec<_> = events.into_iter().map(encode).collect::<Result<_, _>>()?;
    drop(body);
    // BSON can be several times the size of its JSON.
    share.merge(gateway.share(events.iter().map(EventDocument::size).sum(), share.num_permits())?);

    // Spawned: the events stay in memory, and so count, even if the client leaves.
    let written = tokio::spawn(async move { (store(&backend, events).await, share).0 });
    let Ok(Ok(receipt)) = timeout(WRITE_TIMEOUT, written).await else {
        return Err(unavailable("no answer in time"));
    };
    let receipt = receipt?;
    let new = receipt.ids.len() - receipt.repeated;
    gateway.metrics.published(client, new);
    Ok((if new > 0 { StatusCode::CREATED } else { StatusCode::OK }, Json(receipt)))
}

impl Gateway {
    async fn read_body(
        &self,
        mut request: axum::extract::Request,
    ) -> Result<(Bytes, OwnedSemaphorePermit), Refusal> {
        let limit = self.options.max_body_bytes;
        let too_large = || {
            Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {limit} bytes"))
        };
        let size = request.body().size_hint().exact().map_or(limit, |size| size as usize);
        if size > limit {
            return Err(too_large());
        }
        let share = self.share(size, 0)?;
        DefaultBodyLimit::max(limit).apply(&mut request);
        match timeout(BODY_TIMEOUT, Bytes::from_request(request, &())).await {
            Ok(Ok(body)) => Ok((body, share)),
            Ok(Err(error)) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => Err(too_large()),
            Ok(Err(error)) => Err(Refusal::malformed(error)),
            Err(_) => Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body came too slowly")),
        }
    }

    /// What holding this many bytes takes, beyond the permits `held`.
    fn share(&self, bytes: usize, held: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        let needed = bytes.div_ceil(BYTES_PER_PERMIT).clamp(1, self.options.max_in_flight);
        let share = self.room.clone().try_acquire_many_owned(needed.saturating_sub(held) as u32);
        share.map_err(|_| {
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too much is in flight; nothing was stored")
        })
    }
}

async fn store(backend: &Backend, events: Vec<EventDocument>) -> Result<Receipt, Refusal> {
    let ids: Vec<_> = events.iter().map(|event| event.id().clone()).collect();
    let reused = |index: usize| {
        let detail = "its Idempotency-Key, or its source and id, came before with other data";
        Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, detail).at("event", index + 1)
    };
    // Before the write, so that the rest of a refused batch is not stored.
    if events.len() > 1 {
        // Boxed, so that a request with one event does not carry this large future.
        let first_reused = Box::pin(backend.store.first_reused_id(&events));
        if let Some(index) = first_reused.await.map_err(unavailable)? {
            return Err(reused(index));
        }
    }
    let (results, mut repeated) = (backend.publisher.publish(events).await, 0);
    for (index, result) in results.map_err(not_written)?.into_iter().enumerate() {
        match result {
            Ok(new) => repeated += usize::from(!new),
            Err(Error::EventIdReused(_)) => return Err(reused(index)),
            Err(error) => return Err(unavailable(error)),
        }
    }
    Ok(Receipt { ids, repeated })
}

/// A client should not send again what this server will always refuse.
fn not_written(error: Error) -> Refusal {
    if !matches!(error, Error::NoStamps) {
        return unavailable(error);
    }
    tracing::error!(%error, "events are refused");
    Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error)
}

/// The cause names MongoDB's hosts, so it goes to the log alone.
fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    tracing::warn!(%cause, "a write was not confirmed");
    let detail = "MongoDB did not confirm the write, which may yet be stored; send it again with \
                  the same Idempotency-Key";
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, detail)
}
