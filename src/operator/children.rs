//! Keeps one Deployment or disruption budget as it should be.
//!
//! Its whole `spec` is replaced, since a server-side apply would leave in place a field that someone
//! has added by hand. Any edit of a spec raises its generation, which is how drift is noticed.

use std::sync::Arc;

use kube::api::{DeleteParams, PostParams};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::cluster::{ApiError, Cluster, Kind, MANAGER};
use super::pods;
use crate::crd::PulseResource;

pub struct Child<K> {
    pub live: Option<Arc<K>>,
    written: Option<Written>,
}

/// The operator's last write.
struct Written {
    version: Version,
    /// Of the object that was asked for; absent after a partial write.
    digest: Option<String>,
}

type Version = (Option<String>, Option<i64>);

fn version(object: &impl Resource) -> Version {
    (object.meta().uid.clone(), object.meta().generation)
}

#[derive(Debug, PartialEq)]
pub enum Synced {
    AsAsked,
    /// Someone had edited it.
    EditUndone,
    /// An object of that name belongs to someone else.
    NameTaken,
}

impl<K> Default for Child<K> {
    fn default() -> Self {
        Self { live: None, written: None }
    }
}

impl<K: Kind> Child<K> {
    /// Reads it from the cache, unless that may be behind the operator's own last write.
    pub async fn observe(
        &mut self,
        cluster: &Cluster,
        cache: &Store<K>,
        owner: &impl PulseResource,
        name: &str,
    ) -> Result<(), ApiError> {
        let namespace = owner.namespace().unwrap_or_default();
        self.live = cache.get(&ObjectRef::new(name).within(&namespace));
        let cached = self.live.as_deref().map(version);
        if self.written.as_ref().is_some_and(|written| Some(&written.version) != cached.as_ref()) {
            self.live = cluster.get(&namespace, name).await?.map(Arc::new);
        }
        self.live.take_if(|live| !belongs(&**live, owner));
        self.written.take_if(|_| self.live.is_none());
        Ok(())
    }

    pub async fn sync(
        &mut self,
        cluster: &Cluster,
        owner: &impl PulseResource,
        wanted: Value,
    ) -> Result<Synced, ApiError> {
        let digest = Some(pods::digest(wanted.clone()));
        let same_wish = self.written.as_ref().is_some_and(|written| written.digest == digest);
        let live = match self.live.clone() {
            Some(live)
                if same_wish
                    && self.written.as_ref().is_some_and(|it| it.version == version(&*live)) =>
            {
                return Ok(Synced::AsAsked);
            }
            Some(live) => live,
            None => {
                let namespace = owner.namespace().unwrap_or_default();
                let error = match create(cluster, &namespace, &wanted).await {
                    Ok(created) => return Ok(self.remember(created, digest)),
                    Err(error) if error.code() == Some(409) => error,
                    Err(error) => return Err(error),
                };
                let name = wanted["metadata"]["name"].as_str().unwrap_or_default();
                match cluster.get::<K>(&namespace, name).await? {
                    Some(existing) if belongs(&existing, owner) => Arc::new(existing),
                    Some(_) => return Ok(Synced::NameTaken),
                    None => return Err(error),
                }
            }
        };
        let mut labels = json!(live.labels());
        for (key, value) in wanted["metadata"]["labels"].as_object().into_iter().flatten() {
            labels[key] = value.clone();
        }
        let operations = json!([
            {"op": "add", "path": "/metadata/labels", "value": labels},
            {"op": "add", "path": "/metadata/ownerReferences", "value": wanted["metadata"]["ownerReferences"]},
            {"op": "add", "path": "/spec", "value": wanted["spec"]},
        ]);
        let patched = cluster.patch(&*live, None, operations).await?;
        let was_edited = same_wish && version(&patched) != version(&*live);
        self.remember(patched, digest);
        Ok(if was_edited { Synced::EditUndone } else { Synced::AsAsked })
    }

    pub async fn scale(&mut self, cluster: &Cluster, replicas: u32) -> Result<(), ApiError> {
        let Some(live) = self.live.clone() else { return Ok(()) };
        let operations = json!([{"op": "add", "path": "/spec/replicas", "value": replicas}]);
        self.remember(cluster.patch(&*live, None, operations).await?, None);
        Ok(())
    }

    pub async fn delete(&mut self, cluster: &Cluster) -> Result<(), ApiError> {
        let Some(live) = self.live.take() else { return Ok(()) };
        let api = cluster.api::<K>(&live.namespace().unwrap_or_default());
        match cluster.call(api.delete(&live.name_any(), &DeleteParams::background())).await {
            Err(error) if !error.is_stale() => Err(error),
            _ => Ok(()),
        }
    }

    fn remember(&mut self, object: K, digest: Option<String>) -> Synced {
        self.written = Some(Written { version: version(&object), digest });
        self.live = Some(Arc::new(object));
        Synced::AsAsked
    }
}

/// The label also matches what an earlier resource of this name left behind, which is adopted.
fn belongs<R: PulseResource>(object: &impl Resource, owner: &R) -> bool {
    object.labels().get(R::LABEL) == owner.meta().name.as_ref()
        || object
            .owner_references()
            .iter()
            .any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
}

/// Creates with strict validation, which `Api::create` cannot ask for, so that a misspelt field in a
/// `podTemplate` is refused and not dropped.
async fn create<K: Kind>(
    cluster: &Cluster,
    namespace: &str,
    object: &Value,
) -> Result<K, ApiError> {
    let params = PostParams { field_manager: Some(MANAGER.into()), ..PostParams::default() };
    let path = K::url_path(&(), Some(namespace));
    let call = async {
        let request =
            kube::core::Request::new(path).create(&params, object.to_string().into_bytes());
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        let strict = format!("{}&fieldValidation=Strict", request.uri()).parse();
        *request.uri_mut() = strict
            .map_err(|error: axum::http::uri::InvalidUri| kube::Error::HttpError(error.into()))?;
        cluster.client.request(request).await
    };
    cluster.call(call).await
}
