//! The HTTP handler: one `POST` a call, and its answer as a verdict.

mod answer;
mod format;
mod signing;

use std::{net::IpAddr, time::Duration};

pub use format::Format;
use futures::{FutureExt, future::BoxFuture};
use reqwest::{
    Certificate, Client, Identity, Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use signing::Signer;

use crate::{
    model::{Envelope, Failure, Invalid, Verdict},
    runtime::{Call, Handler},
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
            timeout: Duration::from_secs(30),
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
    client: Client,
    url: Url,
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
            client: client(options, &url)?,
            url,
            encoder: format::Encoder { format, envelope, batch },
            headers: headers.collect::<Result<_, _>>()?,
            credentials: answer::secret_parts(&options.credentials),
            signer: options.signing_keys.as_deref().map(Signer::new).transpose()?,
        })
    }

    async fn send(&self, call: Call<'_>) -> Verdict {
        let (mut headers, body) = match self.encoder.encode(call) {
            Ok(request) => request,
            Err(error) => return Verdict::Reject(Failure::from_error("UndecodableEvent", &error)),
        };
        headers.extend(self.headers.clone());
        if let Some(signer) = &self.signer {
            signer.sign(call, jiff::Timestamp::now().as_second(), &body, &mut headers);
        }
        let request = self.client.post(self.url.clone()).headers(headers).body(body);
        answer::judge(request.send().await, &self.credentials).await
    }
}

impl Handler for HttpSink {
    fn call<'a>(&'a self, call: Call<'a>) -> BoxFuture<'a, Verdict> {
        self.send(call).boxed()
    }

    fn takes_batches(&self) -> bool {
        self.encoder.batch
    }
}

fn client(options: &SinkOptions, url: &Url) -> Result<Client, Invalid> {
    let invalid = |error: reqwest::Error| {
        Invalid::new("sink.tlsSecretRef", Failure::from_error("", &error).message)
    };
    let mut builder = Client::builder()
        .user_agent(concat!("pulse/", env!("CARGO_PKG_VERSION")))
        .redirect(reqwest::redirect::Policy::none())
        // A repeat that the runtime did not count would break at-most-once.
        .retry(reqwest::retry::never())
        .timeout(options.timeout)
        // Shorter, so that a host that never answers shows as "nothing was sent".
        .connect_timeout(options.timeout.min(Duration::from_secs(20)) / 2)
        // Below the 5 s at which Node's and Apache's servers close an idle connection.
        .pool_idle_timeout(Duration::from_secs(4));
    // A proxy from the environment would reach its own loopback, not a sidecar.
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        builder = builder.no_proxy();
    }
    let tls = options.tls.clone().unwrap_or_default();
    if let Some(ca) = &tls.ca {
        let roots = Certificate::from_pem_bundle(ca).map_err(invalid)?;
        Invalid::unless(!roots.is_empty(), "sink.tlsSecretRef", "ca.crt holds no certificate")?;
        builder = builder.tls_certs_only(roots);
    } else if url.scheme() == "http" {
        builder = builder.tls_certs_only([]); // an image need not have the system's roots
    }
    if let Some(pem) = tls.identity()? {
        builder = builder.identity(Identity::from_pem(&pem).map_err(invalid)?);
    }
    builder.build().map_err(invalid)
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
