//! `pulse import`.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    Failure, database,
    output::{self, counted, printable, remark},
    target::{Pair, Scope},
};
use crate::{
    consumer::Tuning,
    crd::{PulseResource, PulseSubscription, PulseWorkerPool},
    model::{Settings, SubscriptionKey},
    store::{DEFAULT_PREFIX, Store, Subscription},
};

/// Print a manifest for each stored subscription, and a pool for each consumer group. Changes nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  pulse import --mongodb-uri URI --secret mongodb > subscriptions.yaml
  pulse import --group billing --topic order.created -n shop | kubectl apply -f -

The manifests have no sink, so Node services go on consuming. Those that a resource already manages are left out.")]
pub struct Args {
    /// The Secret that will hold the URI
    #[arg(long, default_value = "mongodb", value_name = "NAME")]
    secret: String,
    /// Its key for the URI
    #[arg(long, default_value = "uri", value_name = "KEY")]
    secret_key: String,
    /// A namespace to write into the manifests
    #[arg(short, long)]
    namespace: Option<String>,
    /// Also print those that a resource already manages
    #[arg(long)]
    include_managed: bool,
    #[command(flatten)]
    pair: Pair,
    #[command(flatten)]
    database: database::Args,
}

impl Args {
    pub async fn run(self) -> Result<(), Failure> {
        let scope = Scope { store: self.database.connect().await?, pair: self.pair.clone() };
        // From all of them, so that a name does not depend on what was asked for.
        let all = scope.store.find_subscriptions(None, None).await?;
        let names = resource_names(all.iter().map(|(key, _)| key));
        let groups: Vec<_> = all.iter().map(|(key, _)| group_alone(key)).collect();
        let (pool_names, mut printed_pools) = (resource_names(groups.iter()), HashSet::new());
        let (found, mut failed) = (scope.find().await?, 0);
        if found.is_empty() {
            return Err(
                "there is no subscription here; check the database and --collection-prefix".into(),
            );
        }
        for (key, subscription) in found {
            if let Some(owner) = subscription.as_ref().ok().and_then(Subscription::owner)
                && !self.include_managed
            {
                remark(printable(&format!(
                    "Left out {key}: {}/{} manages it.",
                    owner.namespace, owner.name
                )));
                continue;
            }
            let name = names.get(&key).cloned().unwrap_or_else(|| hashed_name(&key));
            let group = group_alone(&key);
            let pool = pool_names.get(&group).cloned().unwrap_or_else(|| hashed_name(&group));
            match async { self.document(&scope.store, &subscription?, (&name, &pool)).await }.await
            {
                Ok(document) => {
                    if printed_pools.insert(group) {
                        let pool = self.manifest::<PulseWorkerPool>(&pool, json!({}));
                        output::print(format!(
                            "---\n{}",
                            serde_saphyr::to_string(&pool)?.trim_end()
                        ))?;
                    }
                    output::print(document)?
                }
                Err(error) => {
                    remark(printable(&format!("Cannot import {key}: {error}")));
                    failed += 1;
                }
            }
        }
        if failed > 0 {
            Err(format!("{} left out", counted(failed, "subscription")).into())
        } else {
            Ok(())
        }
    }

    fn manifest<R: PulseResource>(&self, name: &str, spec: Value) -> Value {
        let (version, kind) = (R::api_version(&()), R::kind(&()));
        let mut manifest =
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        if let Some(namespace) = &self.namespace {
            manifest["metadata"]["namespace"] = json!(namespace);
        }
        manifest
    }

    async fn document(
        &self,
        store: &Store,
        subscription: &Subscription,
        (name, pool): (&str, &str),
    ) -> Result<String, Failure> {
        let Subscription { key, settings, .. } = subscription;
        if settings.retry.delay_ms.fract() != 0.0 {
            return Err("a manifest cannot state its settings exactly; in Node, make retryDelayMs a whole number and raise configVersion".into());
        }
        let mut spec = json!({
            "mongodb": {"secretRef": {"name": self.secret}, "database": store.database_name()},
            "consumerGroup": key.consumer_group,
            "topic": key.topic,
        });
        if settings.config_version != 0 {
            spec["configVersion"] = json!(settings.config_version);
        }
        if self.secret_key != "uri" {
            spec["mongodb"]["secretRef"]["key"] = json!(self.secret_key);
        }
        if self.database.collection_prefix != DEFAULT_PREFIX {
            spec["mongodb"]["collectionPrefix"] = json!(self.database.collection_prefix);
        }
        for ((name, value), (_, default)) in
            settings.fields().into_iter().zip(Settings::default().fields())
        {
            if value != default {
                spec[name] = value;
            }
        }
        // Node does not store it, and our cleanup has to agree with what its workers write.
        let retention = store.observed_history_retention(key).await?;
        if let Some(retention) =
            retention.filter(|it| Some(*it) != Tuning::default().history_retention)
        {
            spec["historyRetentionMs"] = json!(retention.as_millis() as u64);
        }
        spec["workers"] = json!({"pool": pool});
        let manifest = self.manifest::<PulseSubscription>(name, spec);
        PulseSubscription::from_manifest(manifest.clone())?;
        let mut text = String::from("---\n");
        if store.needs_migration(subscription).await? {
            text += "# Stalled until `pulse migrate` has run.\n";
        }
        if settings.ordered {
            text += "# Node 4.5.14 and later ignore `ordered`. With a sink it holds again: one event at a time.\n";
        }
        Ok(text + serde_saphyr::to_string(&manifest)?.trim_end())
    }
}

/// Leaves room for a hash within a resource's 63 characters.
const LONGEST_SLUG: usize = 54;

/// A pool is named as a subscription to no topic would be.
fn group_alone(key: &SubscriptionKey) -> SubscriptionKey {
    SubscriptionKey::new(&key.consumer_group, "")
}

fn slug(key: &SubscriptionKey) -> String {
    let text = format!("{}-{}", key.consumer_group, key.topic).to_ascii_lowercase();
    let words = text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-")
}

fn hashed_name(key: &SubscriptionKey) -> String {
    let hash = Sha256::digest(json!(key).to_string());
    let mut slug = slug(key);
    slug.truncate(LONGEST_SLUG);
    format!("{}-{}", slug.trim_end_matches('-'), hex::encode(&hash[..4]))
        .trim_start_matches('-')
        .into()
}

/// `group-topic`, with a hash where that is too long, empty or shared.
fn resource_names<'a>(
    keys: impl Iterator<Item = &'a SubscriptionKey>,
) -> HashMap<SubscriptionKey, String> {
    let mut by_slug = HashMap::<_, HashSet<_>>::new();
    keys.for_each(|key| _ = by_slug.entry(slug(key)).or_default().insert(key));
    let named = by_slug.iter().flat_map(|(slug, keys)| {
        let plain = keys.len() == 1 && (1..=LONGEST_SLUG).contains(&slug.len());
        keys.iter()
            .map(move |key| ((*key).clone(), if plain { slug.clone() } else { hashed_name(key) }))
    });
    named.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_subscription_gets_a_valid_name_of_its_own() {
        let long = "Ab.".repeat(40);
        let pairs = [
            ("Billing", "order.created"),
            ("a", "b.c"),
            ("a.b", "c"),
            ("日", "本"),
            ("語", "-"),
            (&long, "1"),
            (&long, "2"),
        ];
        let keys = pairs.map(|(group, topic)| SubscriptionKey::new(group, topic));
        let names = resource_names(keys.iter());
        assert_eq!(names[&keys[0]], "billing-order-created");
        let valid = regex_lite::Regex::new("^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$").unwrap();
        assert!(names.values().all(|name| valid.is_match(name)), "{names:?}");
        assert_eq!(names.values().collect::<HashSet<_>>().len(), keys.len());
    }
}
