//! Secrets, read with `get` alone. They cannot be watched, so a reading is used only for a short time.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::cached::Cached;
use super::cluster::{ApiError, Cluster};
use super::plan::Problem;
use crate::crd::{PulseResource, PulseSubscription};
use crate::worker;

/// A rotation reaches the operator well before it reaches the pods.
const MAX_AGE: Duration = Duration::from_secs(30);
/// While a resource is not ready, someone may be mending its Secret.
const MAX_AGE_IN_TROUBLE: Duration = Duration::from_secs(2);

type Keys = BTreeMap<String, Vec<u8>>;
type Reading = Cached<Result<Option<Keys>, ApiError>>;

#[derive(Default)]
pub struct Secrets {
    /// By `namespace/name`, with when it was last asked for.
    readings: Mutex<HashMap<String, (Instant, Arc<Reading>)>>,
}

impl Secrets {
    /// These Secrets, from the resource's own namespace.
    pub async fn read(
        &self,
        cluster: &Cluster,
        resource: &PulseSubscription,
        names: Vec<&str>,
    ) -> Result<worker::Secrets, Problem> {
        let namespace = resource.namespace().unwrap_or_default();
        let max_age = match &resource.status {
            Some(status) if resource.is_observed() && status.is("Ready") => MAX_AGE,
            Some(_) if resource.is_observed() => MAX_AGE_IN_TROUBLE,
            // A Secret may have come with the new spec, and an old reading could stall it.
            _ => Duration::ZERO,
        };
        let mut secrets = worker::Secrets::default();
        for name in names {
            let fetch = async {
                let keys = |secret: Secret| {
                    secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect()
                };
                Ok(cluster.get(&namespace, name).await?.map(keys))
            };
            let keys = self.reading(format!("{namespace}/{name}")).get(max_age, fetch).await;
            let keys = keys.map_err(|error| {
                Problem::waiting(
                    "SecretUnreadable",
                    format!("Cannot read the Secret {name}, so check the operator's role: {error}"),
                )
            })?;
            // Not stalled: another controller may be about to create it.
            let missing = || {
                Problem::waiting(
                    "SecretMissing",
                    format!("There is no Secret {name} in {namespace}. Create it"),
                )
            };
            secrets.0.insert(name.into(), keys.ok_or_else(missing)?);
        }
        Ok(secrets)
    }

    fn reading(&self, name: String) -> Arc<Reading> {
        let mut readings = self.readings.lock();
        let (asked, reading) =
            readings.entry(name).or_insert_with(|| (Instant::now(), Arc::default()));
        *asked = Instant::now();
        reading.clone()
    }

    pub fn forget_unused(&self) {
        self.readings.lock().retain(|_, (asked, _)| asked.elapsed() < MAX_AGE * 2);
    }
}
