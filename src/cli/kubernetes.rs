//! The API server, through the user's kubeconfig.

use kube::{Client, Config, config::KubeConfigOptions};

use super::Failure;

pub async fn client(context: Option<String>) -> Result<Client, Failure> {
    let config = match context {
        Some(_) => {
            Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() }).await?
        }
        None => Config::infer().await.map_err(|_| "there is no usable kubeconfig")?,
    };
    Ok(crate::operator::api_client(config)?)
}

/// Tries a read that got no answer once more. The second try uses another connection.
pub async fn read<T, F>(call: impl Fn() -> F) -> Result<T, Failure>
where
    F: Future<Output = kube::Result<T>>,
{
    match call().await {
        Err(error) if !matches!(error, kube::Error::Api(_)) => call().await.map_err(explain),
        answer => answer.map_err(explain),
    }
}

/// The library's own text for a refusal repeats the server's whole answer.
pub fn explain(error: kube::Error) -> Failure {
    match error {
        kube::Error::Api(status) => status.message.into(),
        other => format!("cannot use the Kubernetes API: {other}").into(),
    }
}
