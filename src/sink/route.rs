//! How requests reach a sink's URL: directly, or through a proxy that the environment names.

use std::net::IpAddr;

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::{
    HeaderMap, Uri,
    header::{AUTHORIZATION, HOST, HeaderValue, PROXY_AUTHORIZATION, USER_AGENT},
    http::uri::Scheme,
};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use crate::model::Invalid;

const OUR_USER_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("pulse/", env!("CARGO_PKG_VERSION")));

pub(super) struct Route {
    /// The sink's URL without its credentials.
    pub sink: Uri,
    pub proxy: Option<Intercept>,
    host: HeaderValue,
    /// The URL's credentials.
    authorization: Option<HeaderValue>,
}

impl Route {
    pub fn new(url: &Url) -> Result<Self, Invalid> {
        let host = &url[Position::BeforeHost..Position::AfterPort];
        let sink =
            format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
        let sink = Uri::try_from(sink).map_err(|error| Invalid::new("sink.url", error))?;
        // A proxy would reach its own loopback, not a sidecar.
        let proxy = if is_loopback(url) { None } else { Matcher::from_env().intercept(&sink) };
        let host = host.try_into().map_err(|error| Invalid::new("sink.url", error))?;
        Ok(Self { sink, proxy, host, authorization: basic_authorization(url) })
    }

    pub fn uses_tls(&self) -> bool {
        is_https(&self.sink) || self.proxy.as_ref().is_some_and(|proxy| is_https(proxy.uri()))
    }

    /// The proxy of an `https` sink, and the headers of the `CONNECT` request that asks it for a tunnel.
    pub fn tunnel(&self) -> Option<(Uri, HeaderMap)> {
        let proxy = self.proxy.as_ref().filter(|_| is_https(&self.sink))?;
        let mut headers = HeaderMap::from_iter([(USER_AGENT, OUR_USER_AGENT)]);
        headers.extend(proxy.basic_auth().map(|value| (PROXY_AUTHORIZATION, value.clone())));
        Some((proxy.uri().clone(), headers))
    }

    /// The proxy of an `http` sink, which reads each request and passes it on.
    fn forwarding_proxy(&self) -> Option<&Intercept> {
        self.proxy.as_ref().filter(|_| !is_https(&self.sink))
    }

    /// What the request line names: the whole URL for a proxy, and otherwise the path and query.
    pub fn request_target(&self) -> Uri {
        match self.sink.path_and_query() {
            Some(path) if self.forwarding_proxy().is_none() => path.clone().into(),
            _ => self.sink.clone(),
        }
    }

    /// The headers that each request has, unless `sink.headers` replaces them.
    pub fn default_headers(&self) -> HeaderMap {
        let mut headers =
            HeaderMap::from_iter([(HOST, self.host.clone()), (USER_AGENT, OUR_USER_AGENT)]);
        headers.insert("accept", HeaderValue::from_static("*/*"));
        headers.extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let for_proxy = self.forwarding_proxy().and_then(Intercept::basic_auth);
        headers.extend(for_proxy.map(|value| (PROXY_AUTHORIZATION, value.clone())));
        headers
    }
}

fn is_https(uri: &Uri) -> bool {
    uri.scheme() == Some(&Scheme::HTTPS)
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn basic_authorization(url: &Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let encoded = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&pair)));
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}
