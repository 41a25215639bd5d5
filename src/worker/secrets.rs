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
    /// Adds those of the named Secrets that have a folder in `dir`, laid out as a volume is.
    pub fn read_mounted<'a>(
        &mut self,
        dir: &Path,
        names: impl IntoIterator<Item = &'a str>,
    ) -> std::io::Result<()> {
        for name in names.into_iter().filter(|name| dir.join(name).is_dir()) {
            let mut data = BTreeMap::new();
            for entry in std::fs::read_dir(dir.join(name))? {
                let entry = entry?;
                if entry.path().is_file() {
                    let key = entry.file_name().to_string_lossy().into_owned();
                    data.insert(key, std::fs::read(entry.path())?);
                }
            }
            self.0.insert(name.into(), data);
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
        // The last word, which follows a scheme such as Bearer.
        let credentials =
            sink.headers.iter().zip(&headers).filter_map(|((_, source), (_, value))| {
                value
                    .split_whitespace()
                    .last()
                    .filter(|_| matches!(source, HeaderSource::Secret(_)))
            });
        let signing = sink.signing_secret.as_ref().map(|it| self.text("sink.signingSecretRef", it));
        let tls = sink.tls_secret.as_ref().map(|name| self.tls("sink.tlsSecretRef", name));
        Ok(SinkOptions {
            url: sink.url.clone(),
            timeout: Duration::from_millis(sink.timeout_ms),
            format: sink.format,
            envelope: sink.envelope,
            batch,
            credentials: credentials.map(Into::into).collect(),
            headers,
            signing_keys: signing.transpose()?,
            tls: tls.transpose()?,
        })
    }
}
