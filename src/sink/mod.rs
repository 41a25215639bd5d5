//! The HTTP handler: one `POST` a call, and its answer as a verdict.

mod answer;
mod connections;
mod connector;
mod format;
mod idle;
mod route;
mod signing;
mod tls;

use std::time::Duration;

#[cfg(test)]
pub(crate) use answer::verdict_of;
use connections::{Connections, Request};
use connector::Connector;
pub use format::Format;
use futures::{FutureExt, future::BoxFuture};
use hyper::{
    Method, Uri,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use route::Route;
use signing::Signer;
use url::Url;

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
    target: Uri,
    encoder: format::Encoder,
    /// The headers that are the same in every request.
    headers: HeaderMap,
    credentials: Vec<String>,
    signer: Option<Signer>,
}

impl HttpSink {
    pub fn new(options: &SinkOptions) -> Result<Self, Invalid> {
        let route = Route::new(&parse_url(&options.url)?)?;
        let (target, mut headers) = (route.request_target(), route.default_headers());
        let own = options.headers.iter().map(|(name, value)| parse_header(name, value));
        headers.extend(own.collect::<Result<HeaderMap, _>>()?);
        let SinkOptions { format, envelope, batch, .. } = *options;
        Ok(Self {
            connections: Connections::new(Connector::new(route, options)?, options.timeout),
            target,
            encoder: format::Encoder { format, envelope, batch },
            headers,
            credentials: answer::secret_parts(&options.credentials),
            signer: options.signing_keys.as_deref().map(Signer::new).transpose()?,
        })
    }

    async fn send(&self, call: Call<'_>) -> Verdict {
        let request = match self.request(call) {
            Ok(request) => request,
            Err(error) => return Verdict::Reject(Failure::from_error("UndecodableEvent", &error)),
        };
        let answer = self.connections.send(request, call.at_most_once, || self.request(call).ok());
        answer::judge(answer.await, &self.credentials)
    }

    fn request(&self, call: Call<'_>) -> serde_json::Result<Request> {
        /// Room for an event's attributes, a signature and the length, so that the map need not grow.
        const CALL_HEADERS: usize = 12;
        let mut headers = HeaderMap::with_capacity(self.headers.len() + CALL_HEADERS);
        for (name, value) in &self.headers {
            headers.append(name, value.clone());
        }
        let body = self.encoder.encode(call, &mut headers)?;
        if let Some(signer) = &self.signer {
            signer.sign(call, jiff::Timestamp::now().as_second(), &body, &mut headers);
        }
        let mut request = Request::new(body.into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.target.clone();
        *request.headers_mut() = headers;
        Ok(request)
    }
}

impl Handler for HttpSink {
    fn call<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Verdict> {
        self.send(call).boxed()
    }

    fn takes_batches(&self) -> bool {
        self.encoder.batch
    }

    fn check_connection(&self) -> BoxFuture<'_, Result<(), String>> {
        let describe = |error| Failure::from_error("NoConnection", &error).to_string();
        self.connections.check().map(move |checked| checked.map_err(describe)).boxed()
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
