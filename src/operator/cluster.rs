//! Calls to the API server, bounded in number. The client gives each a deadline.

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::plan::Notice;

pub const MANAGER: &str = "pulse-operator";
/// Each call in flight takes a connection, and hundreds of resources may reconcile at once.
const CALLS_IN_FLIGHT: usize = 16;
/// The API server refuses an Event with a longer note.
const MAX_NOTE_BYTES: usize = 1024;

/// A namespaced kind that can be read, cached and patched.
pub trait Kind:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + std::fmt::Debug
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
}

impl<K> Kind for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + std::fmt::Debug
        + DeserializeOwned
        + Send
        + Sync
        + 'static
{
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Refused { code: u16, message: String },
    #[error("the Kubernetes API server cannot be reached: {0}")]
    Unreachable(String),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::Unreachable(_) => None,
        }
    }

    /// The object changed or went since it was read, so the next pass will do better.
    pub fn is_stale(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self::Refused { code: status.code, message: status.message }
            }
            other => Self::Unreachable(other.to_string()),
        }
    }
}

pub struct Cluster {
    pub client: Client,
    instance: String,
    calls: Semaphore,
}

impl Cluster {
    pub fn new(client: Client, instance: String) -> Self {
        Self { client, instance, calls: Semaphore::new(CALLS_IN_FLIGHT) }
    }

    pub fn api<K: Kind>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The call is boxed, since every waiting reconcile would otherwise hold room for it.
    pub async fn call<T>(
        &self,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let _permit = self.calls.acquire().await;
        Ok(Box::pin(call).await?)
    }

    pub async fn get<K: Kind>(&self, namespace: &str, name: &str) -> Result<Option<K>, ApiError> {
        self.call(self.api::<K>(namespace).get_opt(name)).await
    }

    /// Applies a JSON Patch to `object`, or to its `subresource`.
    pub async fn patch<K: Kind>(
        &self,
        object: &K,
        subresource: Option<&str>,
        operations: Value,
    ) -> Result<K, ApiError> {
        let (api, name) =
            (self.api::<K>(&object.namespace().unwrap_or_default()), object.name_any());
        let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() }
            .validation_strict();
        self.call(async {
            let patch = Patch::<()>::Json(
                serde_json::from_value(operations).map_err(kube::Error::SerdeError)?,
            );
            match subresource {
                Some(subresource) => {
                    api.patch_subresource(subresource, &name, &params, &patch).await
                }
                None => api.patch(&name, &params, &patch).await,
            }
        })
        .await
    }

    /// Sets one field of the resource, unless the resource has changed since it was read.
    pub async fn replace_field<K: Kind>(
        &self,
        resource: &K,
        path: &str,
        value: Value,
    ) -> Result<K, ApiError> {
        let operations = serde_json::json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": resource.resource_version()},
            {"op": "add", "path": path, "value": value},
        ]);
        self.patch(resource, (path == "/status").then_some("status"), operations).await
    }

    /// Logs the notice and publishes it as an Event. An Event that is lost is not worth a retry.
    pub async fn announce(&self, resource: &impl Kind, notice: Notice) {
        let Notice { warning, reason, mut message } = notice;
        let name = super::qualified_name(resource);
        if warning {
            tracing::warn!(resource = name, reason, "{}", message.escape_debug());
        } else {
            tracing::info!(resource = name, reason, "{}", message.escape_debug());
        }
        message.truncate(message.floor_char_boundary(MAX_NOTE_BYTES));
        let type_ = if warning { EventType::Warning } else { EventType::Normal };
        let event = Event {
            type_,
            reason,
            note: Some(message),
            action: "Reconcile".into(),
            secondary: None,
        };
        // A recorder that is kept would merge this with an earlier Event, whatever its text.
        let reporter =
            Reporter { controller: MANAGER.into(), instance: Some(self.instance.clone()) };
        let recorder = Recorder::new(self.client.clone(), reporter);
        if let Err(error) = self.call(recorder.publish(&event, &resource.object_ref(&()))).await {
            tracing::debug!(resource = name, %error, "an Event was not recorded");
        }
    }
}
