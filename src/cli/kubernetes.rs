//! The API server, through the user's kubeconfig.

use std::time::Duration;

use kube::{Client, Config, config::KubeConfigOptions};

use super::Failure;

pub async fn client(context: Option<String>) -> Result<Client, Failure> {
    let mut config = match context {
        Some(_) => {
            Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await?
        }
        None => Config::infer().await.map_err(|_| "there is no usable kubeconfig")?,
    };
    config.read_timeout = Some(Duration::from_secs(30));
    Ok(config.try_into()?)
}

/// The library's own text for a refusal repeats the server's whole answer.
pub fn explain(error: kube::Error) -> Failure {
    match error {
        kube::Error::Api(status) => status.message.into(),
        other => format!("cannot use the Kubernetes API: {other}").into(),
    }
}
