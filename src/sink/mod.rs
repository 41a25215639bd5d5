//! The HTTP handler: one `POST` a call, and its answer as a verdict.

mod answer;
mod connections;
mod format;
mod signing;

use std::time::{Duration, Instant};

#[cfg(test)]
pub(crate) use answer::verdict_of;
use connections::{Connections, SendError};
pub use format::Format;
use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use reqwest::{
    Client, RequestBuilder, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use signing::Signer;

use crate::{
    consumer::{Call, Handler},
    model::{Envelope, Failure, Invalid, Verdict, limits},
    store::TlsFiles,
};

/// A sink's configuration, with its secrets' values.
#[derive(Clone, PartialEq)]
pub struct SinkOptions {
    pub url: String,
    pub timeout: Duration,
    pub format: Format,
    pub envelope: Option<Envelope>,
    /// Send arrays.
    pub batch: bool,
    pub headers: Vec<(String, String)>,
    /// Header values to mask where an answer repeats them, since its body is stored and shown.
    pub credentials: Vec<String>,
    /// Standard Webhooks keys (`whsec_…`), separated by white space.
    pub signing_keys: Option<String>,
    /// A CA here is the only one trusted.
    pub tls: Option<TlsFiles>,
}

impl SinkOptions {
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            timeout: Duration::from_millis(limits::DEFAULT_SINK_TIMEOUT_MS),
            format: Format::default(),
            envelope: None,
            batch: false,
            headers: Vec::new(),
            credentials: Vec::new(),
            signing_keys: None,
            tls: None,
        }
    }
}

pub struct HttpSink {
    connections: Connections,
    url: Url,
    timeout: Duration,
    encoder: format::Encoder,
    headers: HeaderMap,
    credentials: Vec<String>,
    signer: Option<Signer>,
}

impl HttpSink {
    pub fn new(options: &SinkOptions) -> Result<Self, Invalid> {
        let url = parse_url(&options.url)?;
        let headers = options.headers.iter().map(|(name, value)| parse_header(name, value));
        let SinkOptions { format, envelope, batch, .. } = *options;
        Ok(Self {
            connections: Connections::new(options)?,
            url,
            timeout: options.timeout,
            encoder: format::Encoder { format, envelope, batch },
            headers: headers.collect::<Result<_, _>>()?,
            credentials: answer::secret_parts(&options.credentials),
            signer: options.signing_keys.as_deref().map(Signer::new).transpose()?,
        })
    }

    /// Fails if an event cannot be encoded.
    async fn send(&self, call: Call<'_>) -> Result<Verdict, Failure> {
        let started = Instant::now();
        let request = self.request(&self.connections.pooled(started, call.at_most_once), call)?;
        let answer = match connections::send(request).await {
            Ok(response) => Ok(response),
            Err(SendError::ReusedConnectionClosed(closed)) if !call.at_most_once => {
                // The request is built again, so that calls that need no resend pay for no copy.
                let request = self.request(self.connections.unpooled(), call)?;
                let resent = request.timeout(self.timeout.saturating_sub(started.elapsed())).send();
                // The first request may have arrived, and may be why the sink is now down. So the
                // call must not count as one that was never sent.
                resent.await.map_err(|error| if error.is_connect() { closed } else { error })
            }
            Err(SendError::ReusedConnectionClosed(error) | SendError::Other(error)) => Err(error),
        };
        Ok(answer::judge(answer, &self.credentials).await)
    }

    fn request(&self, client: &Client, call: Call<'_>) -> Result<RequestBuilder, Failure> {
        let encoded = self.encoder.encode(call);
        let (mut headers, body) =
            encoded.map_err(|error| Failure::from_error("UndecodableEvent", &error))?;
        headers.extend(self.headers.clone());
        if let Some(signer) = &self.signer {
            signer.sign(call, jiff::Timestamp::now().as_second(), &body, &mut headers);
        }
        Ok(client.post(self.url.clone()).headers(headers).body(body))
    }
}

impl Handler for HttpSink {
    fn call<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Verdict> {
        self.send(call).unwrap_or_else(Verdict::Reject).boxed()
    }

    fn takes_batches(&self) -> bool {
        self.encoder.batch
    }
}

pub(crate) fn parse_url(url: &str) -> Result<Url, Invalid> {
    let url = Url::parse(url).map_err(|error| Invalid::new("sink.url", error))?;
    let web = matches!(url.scheme(), "http" | "https");
    Invalid::unless(web, "sink.url", "must start with http:// or https://")?;
    Ok(url)
}

pub(crate) fn parse_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), Invalid> {
    let problem = |what| Invalid::new("sink.headers", format!("{name:?} {what}"));
    let name = HeaderName::try_from(name).map_err(|_| problem("is not a header name"))?;
    if format::is_ours(&name) {
        return Err(problem("is set by Pulse itself"));
    }
    let mut value = HeaderValue::try_from(value)
        .map_err(|_| problem("has a control character in its value"))?;
    value.set_sensitive(true);
    Ok((name, value))
}
