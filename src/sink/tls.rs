//! Which servers a sink's connections trust, and the certificate that they show.

use std::sync::Arc;

use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::{model::Invalid, store::TlsFiles};

/// A CA among the files is the only one trusted. Without one, the system's roots are read, but only
/// if `uses_tls`, because an image need not have them.
pub(super) fn client_config(files: &TlsFiles, uses_tls: bool) -> Result<ClientConfig, Invalid> {
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_safe_default_protocol_versions().map_err(invalid)?;
    let builder = match &files.ca {
        Some(ca) => builder.with_root_certificates(roots(ca)?),
        None if uses_tls => builder.with_platform_verifier().map_err(invalid)?,
        None => builder.with_root_certificates(RootCertStore::empty()),
    };
    let mut config = match files.identity()? {
        Some(pem) => {
            let key = PrivateKeyDer::from_pem_slice(&pem);
            let key = key.map_err(|_| invalid("tls.key holds no private key"))?;
            builder.with_client_auth_cert(certificates("tls.crt", &pem)?, key).map_err(invalid)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(config)
}

fn roots(pem: &[u8]) -> Result<RootCertStore, Invalid> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates("ca.crt", pem)? {
        roots.add(certificate).map_err(invalid)?;
    }
    Ok(roots)
}

fn certificates(file: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Invalid> {
    // The parser's errors can quote a line of the file, which may be part of a key.
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    match certificates {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        Ok(_) => Err(invalid(format_args!("{file} holds no certificate"))),
        Err(_) => Err(invalid(format_args!("{file} is not valid PEM"))),
    }
}

fn invalid(problem: impl ToString) -> Invalid {
    Invalid::new("sink.tlsSecretRef", problem)
}
