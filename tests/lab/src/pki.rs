//! The lab's certificate authority and keys.

use std::net::IpAddr;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};
use reqwest::blocking::{Client, ClientBuilder};
use serde_json::{Value, json};

use crate::Sandbox;

/// Paths of PEM files.
pub(crate) struct Pki {
    pub ca: String,
    /// A certificate for every server of the lab, followed by its key.
    pub server: String,
    /// Signs ServiceAccount tokens.
    pub signing_key: String,
    pub verifying_key: String,
}

impl Pki {
    pub fn create(sandbox: &Sandbox, addresses: &[IpAddr]) -> Result<Self> {
        let authority = issuer("tailport lab")?;
        let names = addresses.iter().map(ToString::to_string).chain(["kubernetes.default.svc".to_owned()]);
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new(names.collect::<Vec<_>>())?.signed_by(&key, &authority)?;
        let signing = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        Ok(Self {
            ca: sandbox.write("ca.crt", authority.pem())?,
            server: sandbox.write("server.pem", certificate.pem() + &key.serialize_pem())?,
            signing_key: sandbox.write("signing.key", signing.serialize_pem())?,
            verifying_key: sandbox.write("signing.pub", signing.public_key_pem())?,
        })
    }

    /// Replaces the servers' certificate with one as `openssl req -x509` makes it: self-signed, and marked as a CA.
    pub fn self_signed(self, sandbox: &Sandbox, address: IpAddr) -> Result<Self> {
        let (mut params, key) = (CertificateParams::new([address.to_string()])?, KeyPair::generate()?);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let certificate = params.self_signed(&key)?.pem();
        sandbox.write("ca.crt", &certificate)?;
        sandbox.write("server.pem", certificate + &key.serialize_pem())?;
        Ok(self)
    }
}

/// A CA for TLS Secrets, as a user's cert-manager would have one.
pub struct Authority {
    /// The path of its certificate.
    pub root: String,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let issuer = issuer("a user's CA")?;
        Ok(Self { root: sandbox.write("user-ca.crt", issuer.pem())?, issuer })
    }

    /// A TLS Secret with its own certificate and key, for an issuer.
    pub fn own_secret(&self) -> Value {
        let data = json!({"tls.crt": self.issuer.pem(), "tls.key": self.issuer.key().serialize_pem()});
        json!({"type": "kubernetes.io/tls", "stringData": data})
    }

    /// A TLS Secret whose certificate expires when this year begins.
    pub fn secret(&self, names: &[&str], year: i32) -> Result<Value> {
        let mut params = CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.not_after = date_time_ymd(year, 1, 1);
        let key = KeyPair::generate()?;
        let data = json!({"tls.crt": params.signed_by(&key, &self.issuer)?.pem(), "tls.key": key.serialize_pem()});
        Ok(json!({"type": "kubernetes.io/tls", "stringData": data}))
    }
}

fn issuer(name: &str) -> Result<CertifiedIssuer<'static, KeyPair>> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?)
}

/// An HTTP client that trusts the CA in the file, if there is one, and no other.
pub(crate) fn http_client(ca: Option<&str>) -> Result<ClientBuilder> {
    let roots = ca.map(std::fs::read).transpose()?.map(|pem| reqwest::Certificate::from_pem(&pem)).transpose()?;
    Ok(Client::builder().no_proxy().tls_certs_only(roots))
}
