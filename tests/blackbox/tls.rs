//! Each `ssl-mode`, with the meaning that the mysql client gives it.

use crate::scenario::numbered_rows;
use crate::support::proxy::TcpProxy;
use crate::support::{Binlog2es, Case, Certificates, HostedCase, MySqlOptions};

fn serving(certificates: &Certificates) -> HostedCase {
    let case = Case::private(MySqlOptions::default().with(certificates.mysqld_options()));
    numbered_rows(&case, 3);
    case
}

fn connecting(binlog2es: &Binlog2es, case: &Case, mode: &str, authority: Option<&Certificates>) -> Binlog2es {
    let ca = authority.map(|authority| format!("&ssl-ca={}", authority.ca.display())).unwrap_or_default();
    binlog2es.clone().set("--mysql", format!("{}?ssl-mode={mode}{ca}", case.url()))
}

/// Both the SQL connection and the replica link get through.
#[track_caller]
fn assert_works(case: &Case, binlog2es: Binlog2es) {
    case.sql("UPDATE t SET n = n + 1");
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
}

#[test]
fn every_mode_but_disabled_encrypts() {
    let certificates = Certificates::issue("127.0.0.1");
    let case = serving(&certificates);
    let binlog2es = case.follow(&["t"]);
    assert_works(&case, connecting(&binlog2es, &case, "DISABLED", None));

    case.sql("SET GLOBAL require_secure_transport = ON");
    for (mode, authority) in [
        ("PREFERRED", None),
        ("required", None),
        ("VERIFY_CA", Some(&certificates)),
        ("VERIFY_IDENTITY", Some(&certificates)),
    ] {
        assert_works(&case, connecting(&binlog2es, &case, mode, authority));
    }
    connecting(&case.follow(&["t"]), &case, "DISABLED", None).run(&["run"]).refuses("ssl-mode");
}

#[test]
fn a_wrong_authority_or_name_is_refused() {
    let (certificates, stranger) = (Certificates::issue("another-host.invalid"), Certificates::issue("127.0.0.1"));
    let case = serving(&certificates);
    let binlog2es = case.follow(&["t"]);
    for (mode, authority) in
        [("VERIFY_CA", &stranger), ("VERIFY_IDENTITY", &stranger), ("VERIFY_IDENTITY", &certificates)]
    {
        connecting(&binlog2es, &case, mode, Some(authority)).run(&["run"]).refuses("certificate");
    }
    connecting(&binlog2es, &case, "SOMETIMES", None).run(&["run"]).refuses("ssl-mode");
    assert_works(&case, connecting(&binlog2es, &case, "VERIFY_CA", Some(&certificates)));
}

/// A wrong certificate stops a running process, and an outage does not.
#[test]
fn a_cut_handshake_is_an_outage_and_not_a_wrong_certificate() {
    let case = serving(&Certificates::issue("127.0.0.1"));
    let proxy = TcpProxy::start(&case.mysql.url);
    let binlog2es = case.follow(&["t"]).set("--mysql", format!("{}?ssl-mode=REQUIRED", case.url_at(proxy.port)));
    // The certificates end within this range, and what follows them in the handshake is longer than a step.
    for bytes in (1000..2600).step_by(200) {
        proxy.cut_after(bytes);
        binlog2es.run(&["run"]).refuses("that the server is running");
    }
}

#[test]
fn only_preferred_falls_back_on_a_server_without_tls() {
    let options = MySqlOptions::default();
    let off = if options.is_mariadb() { "--skip-ssl" } else { "--tls-version=" };
    let case = Case::private(options.with([off]));
    numbered_rows(&case, 3);
    let binlog2es = case.follow(&["t"]);
    connecting(&binlog2es, &case, "REQUIRED", None).run(&["run"]).refuses("TLS");
    assert_works(&case, connecting(&binlog2es, &case, "PREFERRED", None));
}
