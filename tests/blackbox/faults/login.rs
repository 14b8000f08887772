//! Passwords, keys and certificates, towards both servers.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::ledger::Ledger;
use crate::support::case::PASSWORD;
use crate::support::proxy::HttpsFront;
use crate::support::{Certificates, Link, MySqlOptions};

const RUN: &[&str] = &["run", "--until-caught-up"];

#[test]
fn mysql_logins_work_with_a_cold_cache_and_over_required_tls() {
    let (certificates, other) = (Certificates::issue("127.0.0.1"), Certificates::issue("127.0.0.1"));
    let server = MySqlOptions::default().with(certificates.mysqld_options()).start();
    let ledger = Ledger::on(&server, 20);
    // Each URL below chooses its own link.
    let binary = ledger.binary().link(Link::Plain);
    let with = |query: &str| binary.clone().set("--mysql", format!("{}{query}", ledger.url()));
    let trusting = |authority: &Certificates| format!("?ssl-mode=VERIFY_CA&ssl-ca={}", authority.ca.display());
    let assert_follows = |query: &str| {
        ledger.change();
        // Empties the cache of caching_sha2_password, so the next login takes the long road.
        server.sql("FLUSH PRIVILEGES");
        with(query).catch_up();
        ledger.assert_indexed();
    };
    assert_follows("");
    assert_follows("?ssl-mode=DISABLED");

    server.sql("SET GLOBAL require_secure_transport = ON");
    assert_follows("");
    assert_follows(&trusting(&certificates));
    let wrong = format!("{}{}", ledger.url(), trusting(&other));
    ledger.binary().set("--mysql", wrong).run(RUN).refuses("certificate");
}

#[test]
fn https_takes_a_private_authority_with_basic_auth_or_an_api_key() {
    let (certificates, other) = (Certificates::issue("127.0.0.1"), Certificates::issue("127.0.0.1"));
    let ledger = Ledger::new(20);
    let (proxy, binary) = ledger.behind_proxy();
    let front = HttpsFront::start(&certificates, proxy.port);
    let url = |login: &str| format!("https://{login}127.0.0.1:{}", front.port);
    let anonymous = binary.set("--es", url("")).set("--es-ca", certificates.ca.display());
    let secret_file = anonymous.folder().join("secret");
    std::fs::write(&secret_file, format!("{PASSWORD}\n")).unwrap();

    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("writer:{PASSWORD}")));
    let with_password = anonymous.clone().set("--es", url(&format!("writer:{PASSWORD}@")));
    proxy.demand(&basic);
    anonymous.run(RUN).refuses("401");
    with_password.clone().set("--es-ca", other.ca.display()).run(RUN).refuses("certificate");
    with_password.clone().unset("--es-ca").run(RUN).refuses("certificate");
    assert_eq!(proxy.traffic().bulk_requests, 0);

    let api_key = format!("ApiKey {PASSWORD}");
    let logins = [
        (&basic, with_password),
        (&basic, anonymous.clone().set("--es", url("writer@")).set("--es-password-file", secret_file.display())),
        (&api_key, anonymous.clone().set("--es-api-key", PASSWORD)),
        (&api_key, anonymous.clone().set("--es-api-key-file", secret_file.display())),
    ];
    for (authorization, binary) in logins {
        proxy.demand(authorization);
        ledger.change();
        ledger.assert_catches_up(&binary);
    }
    assert!(!super::store::holds(&anonymous.state(), PASSWORD), "a password is in the state");
}
