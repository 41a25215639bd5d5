//! Which subscriptions a command is about: by group and topic, or by a PulseSubscription's name.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, ResourceExt, api::ListParams};

use super::{
    Failure, database,
    kubernetes::{client, read},
};
use crate::{
    Error,
    crd::PulseSubscription,
    model::SubscriptionKey,
    store::{Connection, Store, Subscription},
    worker::Secrets,
};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Subscription")]
pub struct Args {
    /// A PulseSubscription, whose Secret is read through the kubeconfig
    #[arg(conflicts_with_all = ["group", "topic"])]
    name: Option<String>,
    /// Its namespace, if not the kubeconfig's
    #[arg(short, long)]
    namespace: Option<String>,
    /// The kubeconfig's context, if not the current one
    #[arg(long)]
    context: Option<String>,
    #[command(flatten)]
    pair: Pair,
    #[command(flatten)]
    database: database::Args,
}

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Pair {
    /// The consumer group
    #[arg(short, long)]
    pub group: Option<String>,
    /// The topic
    #[arg(short, long)]
    pub topic: Option<String>,
}

/// Part of one installation.
pub struct Scope {
    pub store: Store,
    pub pair: Pair,
}

impl Scope {
    pub async fn find(
        &self,
    ) -> Result<Vec<(SubscriptionKey, crate::Result<Subscription>)>, Failure> {
        let Pair { group, topic } = &self.pair;
        let found = self.store.find_subscriptions(group.as_deref(), topic.as_deref()).await?;
        match (group, topic) {
            _ if !found.is_empty() => Ok(found),
            (Some(group), Some(topic)) => {
                Err(Error::NoSubscription(SubscriptionKey::new(group, topic)).into())
            }
            (Some(name), None) | (None, Some(name)) => {
                Err(format!("there is no subscription for {name:?}").into())
            }
            (None, None) => Ok(found),
        }
    }
}

/// Connects resources to their databases, once for each database.
pub struct Cluster {
    client: Client,
    namespace: String,
    stores: HashMap<Connection, crate::Result<Store>>,
}

impl Args {
    pub async fn scope(&self) -> Result<Scope, Failure> {
        if self.name.is_none() {
            if self.namespace.is_some() || self.context.is_some() {
                return Err("--namespace and --context go with a PulseSubscription's name".into());
            }
            return Ok(Scope { store: self.database.connect().await?, pair: self.pair.clone() });
        }
        let mut cluster = self.cluster().await?;
        let resource = self.resources(&mut cluster, false).await?.remove(0);
        self.scope_of(&mut cluster, &resource).await
    }

    /// Exactly one subscription, in the current format.
    pub async fn subscription(&self) -> Result<(Store, Subscription), Failure> {
        if self.name.is_none() && (self.pair.group.is_none() || self.pair.topic.is_none()) {
            return Err("name a PulseSubscription, or give both --group and --topic".into());
        }
        let scope = self.scope().await?;
        let subscription = scope.find().await?.remove(0).1?;
        if scope.store.needs_migration(&subscription).await? {
            return Err(Error::MigrationRequired(subscription.key).into());
        }
        Ok((scope.store, subscription))
    }

    /// Whether something in a cluster is named, or no database is.
    pub fn means_cluster(&self) -> bool {
        self.name.is_some()
            || self.namespace.is_some()
            || self.context.is_some()
            || self.database.connection().is_err()
    }

    /// The one named; or else those of the namespace, or of all, that have the group and the topic asked for.
    pub async fn resources(
        &self,
        cluster: &mut Cluster,
        everywhere: bool,
    ) -> Result<Vec<PulseSubscription>, Failure> {
        // A dead database is waited for once in each round, not once for each of its resources.
        cluster.stores.retain(|_, store| store.is_ok());
        let client = cluster.client.clone();
        let api: Api<PulseSubscription> =
            if everywhere { Api::all(client) } else { Api::namespaced(client, &cluster.namespace) };
        if let Some(name) = &self.name {
            return Ok(vec![read(|| api.get(name)).await?]);
        }
        let all = ListParams::default();
        let mut resources = read(|| api.list(&all)).await?.items;
        let allows =
            |wanted: &Option<String>, name: &String| wanted.as_ref().is_none_or(|it| it == name);
        resources.retain(|it| {
            allows(&self.pair.group, &it.spec.consumer_group)
                && allows(&self.pair.topic, &it.spec.topic)
        });
        Ok(resources)
    }

    pub async fn cluster(&self) -> Result<Cluster, Failure> {
        let client = client(self.context.clone()).await.map_err(|cause| {
            format!("{cause}; without a cluster, pass --mongodb-uri or set PULSE_MONGODB_URI, and name subscriptions by --group and --topic")
        })?;
        let namespace = self.namespace.as_deref().unwrap_or(client.default_namespace()).into();
        Ok(Cluster { client, namespace, stores: HashMap::new() })
    }

    /// An explicit `--mongodb-uri` takes the Secret's place, for a database behind a port-forward.
    pub async fn scope_of(
        &self,
        cluster: &mut Cluster,
        resource: &PulseSubscription,
    ) -> Result<Scope, Failure> {
        let mongodb = resource.spec.worker_config(None, false).mongodb;
        let connection = if self.database.mongodb_uri.is_some() {
            let given = self.database.connection()?;
            // Another database may have the same group and topic.
            let known = resource.status.as_ref().and_then(|status| status.database.clone());
            Connection {
                database: mongodb.database.or(known).or(given.database),
                collection_prefix: mongodb.collection_prefix,
                ..given
            }
        } else {
            let api = Api::<Secret>::namespaced(
                cluster.client.clone(),
                &resource.namespace().unwrap_or_default(),
            );
            let secret = read(|| api.get(&mongodb.uri.name)).await?;
            let data =
                secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect();
            let connection =
                Secrets([(mongodb.uri.name.clone(), data)].into()).connection(&mongodb)?;
            // Somebody else wrote that URI, and this machine's files and identity are the user's.
            Connection { allow_ambient_credentials: false, ..connection }
        };
        let store = match cluster.stores.get(&connection) {
            Some(known) => known.clone(),
            None => Store::connect(&connection).await,
        };
        cluster.stores.insert(connection, store.clone());
        let store = store.map_err(|error| match error {
            Error::Unreachable(_) | Error::AmbientCredentials(_) => {
                format!("{error}; from outside the cluster, --mongodb-uri can name another way in")
            }
            other => other.to_string(),
        })?;
        let SubscriptionKey { consumer_group, topic } = resource.spec.key();
        Ok(Scope { store, pair: Pair { group: Some(consumer_group), topic: Some(topic) } })
    }
}
