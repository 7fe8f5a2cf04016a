//! A Gateway's `tls.frontend`.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::sign::SingleCertAndKey;

use super::Who::Member;
use super::*;

/// A CA in PEM, and a client's certificate from it.
pub fn authority() -> (String, Certificate) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (issuer, key) =
        (CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let mut leaf = CertificateParams::new(["client".to_owned()]).unwrap();
    leaf.distinguished_name.push(rcgen::DnType::CommonName, "ada,OU=admins");
    let leaf = leaf.signed_by(&key, &issuer).unwrap();
    (issuer.pem(), Certificate::from_pem(leaf.pem().as_bytes(), key.serialize_pem().as_bytes()).unwrap())
}

fn objects(validation: &Value, pem: &str) -> [Value; 3] {
    let frontend = json!({"frontend": {"default": {"validation": validation}}});
    let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "a", "name": "ca"}, "data": {"ca.crt": pem}});
    [with(gateway(&json!({})), "/spec/tls", frontend), route("site", &json!({}), "/", "app"), config_map]
}

async fn connect(hosts: &Hosts, certificate: Option<&Certificate>) -> Box<dyn Socket> {
    let own = certificate.map(|own| Arc::new(SingleCertAndKey::from(Arc::clone(&own.signer))) as _);
    hosts.serve_with(hosts.client(Member, "gw", 443).unwrap(), "gw.tail.test", own).await
}

async fn is_served(connection: &mut Box<dyn Socket>) -> bool {
    let (request, mut reply) = (b"GET / HTTP/1.1\r\nHost: gw.tail.test\r\n\r\n", Vec::new());
    let _ = connection.write_all(request).await;
    while !reply.ends_with(b"0\r\n\r\n") && connection.read_buf(&mut reply).await.is_ok_and(|length| length > 0) {}
    reply.starts_with(b"HTTP/1.1 200")
}

#[tokio::test]
async fn only_a_client_of_the_current_authorities_is_served() {
    let ([(old_ca, old), (new_ca, new)], strict) =
        ([authority(), authority()], json!({"caCertificateRefs": [{"name": "ca"}]}));
    let mut hosts = Hosts::serving(&objects(&with(strict.clone(), "/mode", "AllowInsecureFallback"), &old_ca)).await;
    let mut without = connect(&hosts, None).await;
    assert!(is_served(&mut without).await);

    hosts.apply(&objects(&strict, &old_ca));
    let mut first = connect(&hosts, Some(&old)).await;
    assert!(is_served(&mut first).await && !is_served(&mut without).await);
    assert!(
        !is_served(&mut connect(&hosts, None).await).await && !is_served(&mut connect(&hosts, Some(&new)).await).await
    );

    hosts.apply(&objects(&strict, &format!("{old_ca}{new_ca}")));
    let mut second = connect(&hosts, Some(&new)).await;
    assert!(is_served(&mut first).await && is_served(&mut second).await);
    hosts.apply(&objects(&strict, &new_ca));
    assert!(!is_served(&mut first).await && is_served(&mut second).await);
}

#[tokio::test]
async fn a_port_that_cannot_check_its_clients_is_closed() {
    let (pem, _) = authority();
    for (validation, pem, reason) in [
        (json!({"caCertificateRefs": [{"name": "ca"}]}), "not PEM", Reason::NoValidCACertificate),
        (json!({"caCertificateRefs": [{"name": "ca", "namespace": "b"}]}), &pem, Reason::RefNotPermitted),
        (json!({"caCertificateRefs": [{"name": "ca", "kind": "Secret"}]}), &pem, Reason::InvalidCACertificateKind),
        (json!({"caCertificateRefs": [{"name": "ca"}], "subjectAltNames": ["a"]}), &pem, Reason::UnsupportedValue),
    ] {
        let hosts = Hosts::serving(&objects(&validation, pem)).await;
        assert!(
            hosts.client(Member, "gw", 443).is_none() && hosts.reports("gateway", reason),
            "{:#?}",
            hosts.plan.problems
        );
        hosts.expect(Member, &["gw http://gw/ 200"]).await;
    }
}
