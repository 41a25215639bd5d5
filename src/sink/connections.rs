//! Sends a request on an idle or a new connection, and reads its answer.

use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::{
    Response,
    body::{Body, Bytes, Incoming},
};
use tokio::time::{Instant, timeout_at};

use super::{
    connector::{ConnectError, Connector},
    idle::{Connection, IdleConnections},
};

/// A body is read so that its connection can be used again. An endless one is cut off.
const BODY_LIMIT: usize = 64 * 1024;
const BODY_WAIT: Duration = Duration::from_secs(1);

pub(super) type Request = hyper::Request<Full<Bytes>>;

pub(super) enum SendError {
    /// Nothing was sent.
    NoConnection(ConnectError),
    Timeout,
    Broken(hyper::Error),
}

pub(super) struct Connections {
    connector: Connector,
    idle: IdleConnections,
    /// For a whole call, with any connecting and resending.
    timeout: Duration,
}

impl Connections {
    pub fn new(connector: Connector, timeout: Duration) -> Self {
        Self { connector, idle: IdleConnections::default(), timeout }
    }

    /// Opens a connection, and closes it again.
    pub async fn check(&self) -> Result<(), ConnectError> {
        self.connector.connect().await.map(drop)
    }

    /// Returns the answer with the start of its body. `rebuild` makes the request again for a
    /// resend, so that the calls that need none pay for no copy.
    pub async fn send(
        &self,
        request: Request,
        at_most_once: bool,
        rebuild: impl FnOnce() -> Option<Request>,
    ) -> Result<Response<Vec<u8>>, SendError> {
        let started = Instant::now();
        let deadline = started + self.timeout;
        let answered = timeout_at(deadline, self.deliver(request, started, at_most_once, rebuild));
        let (response, mut connection) = answered.await.map_err(|_| SendError::Timeout)??;
        let ((head, body), mut text) = (response.into_parts(), Vec::new());
        if !body.is_end_stream() || !connection.sender.is_ready() {
            let finish = async {
                read_body(body, &mut text).await;
                connection.sender.ready().await
            };
            // The status is the answer, however the body ends.
            timeout_at(deadline.min(Instant::now() + BODY_WAIT), finish).await.ok();
        }
        if connection.sender.is_ready() {
            self.idle.put(connection);
        }
        Ok(Response::from_parts(head, text))
    }

    async fn deliver(
        &self,
        mut request: Request,
        started: Instant,
        at_most_once: bool,
        rebuild: impl FnOnce() -> Option<Request>,
    ) -> Result<(Response<Incoming>, Connection), SendError> {
        // Why a reused connection gave no answer to a request that was written to it.
        let mut unanswered = None;
        while let Some(mut connection) = self.idle.take(started, at_most_once) {
            let mut error = match connection.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, connection)),
                Err(error) => error,
            };
            if let Some(unwritten) = error.take_message() {
                request = unwritten;
                continue;
            }
            // Most likely the sink closed the connection for being idle, and never saw the request.
            let error = error.into_error();
            let may_resend = !at_most_once && !error.is_parse();
            let Some(again) = may_resend.then(rebuild).flatten() else {
                return Err(SendError::Broken(error));
            };
            (request, unanswered) = (again, Some(error));
            break;
        }
        // An unanswered request may have arrived, and may be why the sink is now down. So that call
        // must not count as one that was never sent.
        let failed = |error| unanswered.map_or(SendError::NoConnection(error), SendError::Broken);
        let mut sender = self.connector.connect().await.map_err(failed)?;
        let opened = Instant::now();
        let response = sender.send_request(request).await.map_err(SendError::Broken)?;
        Ok((response, Connection { sender, opened }))
    }
}

async fn read_body(mut body: Incoming, text: &mut Vec<u8>) {
    while let Some(Ok(frame)) = body.frame().await
        && text.len() < BODY_LIMIT
    {
        text.extend_from_slice(frame.data_ref().map_or(&[], |chunk| chunk));
    }
}
