//! A private certificate authority and one server certificate.

use std::path::PathBuf;

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Builder, X509Name};
use tempfile::TempDir;

/// The paths of PEM files.
pub struct Certificates {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
    _folder: TempDir,
}

impl Certificates {
    /// Signed by a new authority, for an IP address or a host name.
    pub fn issue(host: &str) -> Self {
        let (mut ca, ca_key) = draft("binlog2es test authority", None);
        ca.append_extension(BasicConstraints::new().critical().ca().build().unwrap()).unwrap();
        ca.sign(&ca_key, MessageDigest::sha256()).unwrap();
        let ca = ca.build();

        let (mut server, key) = draft(host, Some(&ca));
        let mut names = SubjectAlternativeName::new();
        let names = if host.parse::<std::net::IpAddr>().is_ok() { names.ip(host) } else { names.dns(host) };
        let names = names.build(&server.x509v3_context(Some(&ca), None)).unwrap();
        server.append_extension(names).unwrap();
        server.sign(&ca_key, MessageDigest::sha256()).unwrap();

        let folder = super::scratch();
        let write = |name: &str, pem: Vec<u8>| {
            std::fs::write(folder.path().join(name), pem).unwrap();
            folder.path().join(name)
        };
        Self {
            ca: write("ca.pem", ca.to_pem().unwrap()),
            certificate: write("certificate.pem", server.build().to_pem().unwrap()),
            key: write("key.pem", key.private_key_to_pem_pkcs8().unwrap()),
            _folder: folder,
        }
    }

    pub fn mysqld_options(&self) -> [String; 3] {
        [("ca", &self.ca), ("cert", &self.certificate), ("key", &self.key)]
            .map(|(name, path)| format!("--ssl-{name}={}", path.display()))
    }
}

fn draft(subject: &str, issuer: Option<&X509>) -> (X509Builder, PKey<Private>) {
    let key = PKey::from_rsa(Rsa::generate(2048).unwrap()).unwrap();
    let mut name = X509Name::builder().unwrap();
    name.append_entry_by_text("CN", subject).unwrap();
    let name = name.build();
    let mut draft = X509::builder().unwrap();
    draft.set_version(2).unwrap();
    draft.set_serial_number(&BigNum::from_u32(fastrand::u32(1..)).unwrap().to_asn1_integer().unwrap()).unwrap();
    draft.set_subject_name(&name).unwrap();
    draft.set_issuer_name(issuer.map_or(&name, |issuer| issuer.subject_name())).unwrap();
    draft.set_pubkey(&key).unwrap();
    draft.set_not_before(&Asn1Time::from_unix(0).unwrap()).unwrap();
    draft.set_not_after(&Asn1Time::days_from_now(30).unwrap()).unwrap();
    (draft, key)
}
