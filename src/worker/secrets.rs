//! Puts Secrets' values into a worker's configuration.

use std::{collections::BTreeMap, path::Path, time::Duration};

use super::{HeaderSource, MongoConfig, SecretKey, SinkConfig};
use crate::{
    model::Invalid,
    sink::SinkOptions,
    store::{Connection, TlsFiles},
};

/// The data of Secrets, by name and key.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(pub BTreeMap<String, BTreeMap<String, Vec<u8>>>);

impl Secrets {
    /// Adds a Secret from a folder with a file for each key, if the folder exists. It reads only these
    /// keys and those of TLS files, since the folder may hold anything.
    pub fn read_mounted(
        &mut self,
        name: &str,
        folder: &Path,
        keys: &[&str],
    ) -> std::io::Result<()> {
        if folder.is_dir() {
            let present =
                keys.iter().chain(&TlsFiles::KEYS).filter(|key| folder.join(key).is_file());
            let data = present.map(|key| Ok((key.to_string(), std::fs::read(folder.join(key))?)));
            self.0.insert(name.into(), data.collect::<std::io::Result<_>>()?);
        }
        Ok(())
    }

    fn data(&self, field: &str, name: &str) -> Result<&BTreeMap<String, Vec<u8>>, Invalid> {
        self.0.get(name).ok_or_else(|| Invalid::new(field, format!("there is no Secret {name:?}")))
    }

    /// Without the byte-order mark and the newline that a value made from a file may have.
    fn text(&self, field: &str, SecretKey { name, key }: &SecretKey) -> Result<String, Invalid> {
        let problem =
            |what| Invalid::new(field, format!("the key {key:?} of Secret {name:?} {what}"));
        let value = self.data(field, name)?.get(key).ok_or_else(|| problem("does not exist"))?;
        let text = str::from_utf8(value).map_err(|_| problem("is not UTF-8 text"))?;
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }

    fn tls(&self, field: &str, name: &str) -> Result<TlsFiles, Invalid> {
        let data = self.data(field, name)?;
        Ok(TlsFiles::from_secret(|key| data.get(key).cloned()))
    }

    pub fn connection(&self, mongodb: &MongoConfig) -> Result<Connection, Invalid> {
        Ok(Connection {
            database: mongodb.database.clone(),
            collection_prefix: mongodb.collection_prefix.clone(),
            tls: self.tls("mongodb.secretRef", &mongodb.uri.name)?,
            ..Connection::new(self.text("mongodb.secretRef", &mongodb.uri)?)
        })
    }

    pub fn sink(&self, sink: &SinkConfig, batch: bool) -> Result<SinkOptions, Invalid> {
        let header = |(name, source): &(String, HeaderSource)| match source {
            HeaderSource::Value(value) => Ok((name.clone(), value.clone())),
            HeaderSource::Secret(secret) => Ok((name.clone(), self.text("sink.headers", secret)?)),
        };
        let headers: Vec<_> = sink.headers.iter().map(header).collect::<Result<_, Invalid>>()?;
        let sources = sink.headers.iter().map(|(_, source)| source).zip(&headers);
        let secret = sources.filter(|(source, _)| matches!(source, HeaderSource::Secret(_)));
        let signing = sink.signing_secret.as_ref().map(|it| self.text("sink.signingSecretRef", it));
        let tls = sink.tls_secret.as_ref().map(|name| self.tls("sink.tlsSecretRef", name));
        Ok(SinkOptions {
            url: sink.url.clone(),
            timeout: Duration::from_millis(sink.timeout_ms),
            format: sink.format,
            envelope: sink.envelope,
            batch,
            credentials: secret.map(|(_, (_, value))| value.clone()).collect(),
            headers,
            signing_keys: signing.transpose()?,
            tls: tls.transpose()?,
        })
    }
}
