//! Logs in and gives the socket to the caller, which mysql_async does not do.
//!
//! It has the authentication plugins of the SQL connections. One of those has always logged in just before.

use std::net::{TcpStream, ToSocketAddrs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mysql_common::collations::CollationId;
use mysql_common::constants::CapabilityFlags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest};
use native_tls::{Certificate, HandshakeError, TlsConnector};
use openssl::rsa::{Padding, Rsa};

use super::packets::{Packets, Stream};
use super::{OK, accepted, serialized};
use crate::config::MysqlUrl;
use crate::source::session::{CONNECT_TIMEOUT, MAX_PACKET};

const CAPABILITIES: CapabilityFlags = CapabilityFlags::CLIENT_LONG_PASSWORD
    .union(CapabilityFlags::CLIENT_PROTOCOL_41)
    .union(CapabilityFlags::CLIENT_SECURE_CONNECTION)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA);
const NONCE_BYTES: usize = 20;

const MORE_DATA: u8 = 1;
const SWITCH_PLUGIN: u8 = 0xFE;
/// The messages of `caching_sha2_password`.
const PUBLIC_KEY_REQUEST: u8 = 2;
const FOUND_IN_CACHE: u8 = 3;
const PASSWORD_NEEDED: u8 = 4;

pub fn log_in(url: &MysqlUrl, encrypted: bool) -> Result<Packets> {
    let mut packets = Packets::over(connect(url)?)?;
    let greeting = accepted(packets.receive()?)?;
    let greeting: HandshakePacket<'_> = ParseBuf(&greeting).parse(())?;
    let mut capabilities = CAPABILITIES & greeting.capabilities();
    if encrypted {
        ensure!(greeting.capabilities().contains(CapabilityFlags::CLIENT_SSL), "the server no longer offers TLS");
        capabilities |= CapabilityFlags::CLIENT_SSL;
        let request = SslRequest::new(capabilities, MAX_PACKET as u32, CollationId::UTF8MB4_GENERAL_CI as u8);
        packets.reply(&serialized(&request))?;
        packets = packets.wrap(|stream| encrypt(url, stream))?;
    }

    let password = url.password.expose();
    // The server asks for a switch if the account has another plugin.
    let plugin = greeting.auth_plugin().filter(is_supported).unwrap_or(AuthPlugin::MysqlNativePassword);
    let mut nonce = nonce_of(&greeting.nonce());
    packets.reply(&serialized(&HandshakeResponse::new(
        plugin.gen_data(Some(password), &nonce).as_deref(),
        greeting.server_version_parsed().unwrap_or_default(),
        Some(url.user.as_bytes()),
        None::<&[u8]>,
        Some(plugin),
        capabilities,
        None,
        MAX_PACKET as u32,
    )))?;
    loop {
        match accepted(packets.receive()?)?.as_slice() {
            [OK, ..] => return Ok(packets),
            request @ [SWITCH_PLUGIN, ..] => {
                let request: AuthSwitchRequest<'_> = ParseBuf(request).parse(())?;
                let plugin = request.auth_plugin();
                let name = String::from_utf8_lossy(plugin.as_bytes());
                ensure!(is_supported(&plugin), "the authentication plugin {name} is not supported");
                nonce = nonce_of(request.plugin_data());
                packets.reply(plugin.gen_data(Some(password), &nonce).as_deref().unwrap_or_default())?;
            }
            [MORE_DATA, FOUND_IN_CACHE] => {}
            [MORE_DATA, PASSWORD_NEEDED] => {
                let password = [password.as_bytes(), &[0]].concat();
                let answer = if encrypted { password } else { seal(&mut packets, &password, &nonce)? };
                packets.reply(&answer)?;
            }
            _ => bail!("MySQL gave an unexpected answer to the login"),
        }
    }
}

fn connect(url: &MysqlUrl) -> Result<TcpStream> {
    let mut failure = anyhow!("{} has no address", url.host);
    for address in (url.host.as_str(), url.port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

fn encrypt(url: &MysqlUrl, stream: Box<dyn Stream>) -> Result<Box<dyn Stream>> {
    let mut connector = TlsConnector::builder();
    connector
        .disable_built_in_roots(url.ssl_ca.is_some())
        .danger_accept_invalid_certs(!url.ssl_mode.verifies_authority())
        .danger_accept_invalid_hostnames(!url.ssl_mode.verifies_host());
    if let Some(path) = &url.ssl_ca {
        let file = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let roots = Certificate::from_der(&file).map(|root| vec![root]);
        for root in roots.or_else(|_| Certificate::stack_from_pem(&file))? {
            connector.add_root_certificate(root);
        }
    }
    match connector.build()?.connect(&url.host, stream) {
        Ok(stream) => Ok(Box::new(stream)),
        Err(HandshakeError::Failure(error)) => Err(error.into()),
        Err(HandshakeError::WouldBlock(_)) => bail!("the server went silent in the TLS handshake"),
    }
}

fn is_supported(plugin: &AuthPlugin<'_>) -> bool {
    matches!(plugin, AuthPlugin::MysqlNativePassword | AuthPlugin::CachingSha2Password)
}

/// The server ends its random bytes with a zero, which is not part of them.
fn nonce_of(sent: &[u8]) -> [u8; NONCE_BYTES] {
    std::array::from_fn(|at| sent.get(at).copied().unwrap_or(0))
}

/// Without TLS, the password is encrypted with the server's public key.
fn seal(packets: &mut Packets, password: &[u8], nonce: &[u8]) -> Result<Vec<u8>> {
    packets.reply(&[PUBLIC_KEY_REQUEST])?;
    let answer = accepted(packets.receive()?)?;
    let key = Rsa::public_key_from_pem(answer.strip_prefix(&[MORE_DATA]).context("MySQL sent no public key")?)?;
    let masked: Vec<u8> = password.iter().zip(nonce.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
    let mut sealed = vec![0; key.size() as usize];
    key.public_encrypt(&masked, &mut sealed, Padding::PKCS1_OAEP)?;
    Ok(sealed)
}

#[cfg(test)]
mod tests {
    use test_support::MySqlOptions;

    use super::*;
    use crate::config::{Secret, SslMode};
    use crate::source::link::query;

    /// In the binary, the SQL connection before it always fills the server's cache of passwords.
    #[test]
    fn each_plugin_logs_in_with_a_cold_and_a_warm_cache() {
        let server = MySqlOptions::default().version("8.4.2").with(["--mysql-native-password=ON"]).start();
        let url = |user: &str, password: &str| MysqlUrl {
            host: "127.0.0.1".into(),
            port: server.port(),
            user: user.into(),
            password: Secret::new(password),
            database: String::new(),
            ssl_mode: SslMode::Required,
            ssl_ca: None,
        };
        for plugin in ["caching_sha2_password", "mysql_native_password"] {
            for password in ["", "longer than the nonce, and ลับ"] {
                server.sql(&format!("DROP USER IF EXISTS u; CREATE USER u IDENTIFIED WITH {plugin} BY '{password}'"));
                for encrypted in [false, true] {
                    server.sql("FLUSH PRIVILEGES");
                    for _cold_then_warm in 0..2 {
                        let mut packets = log_in(&url("u", password), encrypted).unwrap();
                        assert_eq!(query(&mut packets, "SELECT CURRENT_USER()").unwrap(), b"u@%");
                    }
                    let refusal = log_in(&url("u", "wrong"), encrypted).err().unwrap().to_string();
                    assert!(refusal.starts_with("Access denied") && refusal.ends_with("(1045)"), "{refusal}");
                }
            }
        }
        let verifying = MysqlUrl { ssl_mode: SslMode::VerifyCa, ..url("root", "") };
        assert!(log_in(&verifying, true).err().unwrap().to_string().contains("certificate"));
    }
}
