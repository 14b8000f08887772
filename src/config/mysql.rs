//! Where MySQL is, and how to log in.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use super::given::Setting;
use super::secret::{self, Login, Secret};
use crate::fault::Fault;

const FORM: &str = "mysql://user:password@host:3306/database";

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum SslMode {
    Disabled,
    /// The default on loopback: plain, unless the server or the account demands TLS.
    #[value(skip)]
    IfDemanded,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

impl SslMode {
    pub fn verifies_authority(self) -> bool {
        matches!(self, Self::VerifyCa | Self::VerifyIdentity)
    }

    pub fn verifies_host(self) -> bool {
        self == Self::VerifyIdentity
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MysqlUrl {
    /// An IPv6 address has no brackets.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Secret,
    /// May be empty, if every table is named with its database.
    pub database: String,
    pub ssl_mode: SslMode,
    pub ssl_ca: Option<PathBuf>,
}

impl fmt::Display for MysqlUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

pub(super) fn resolve(setting: &Setting, password_file: &Setting) -> Result<MysqlUrl, Fault> {
    let malformed = |cause| setting.fault(cause, format!("write it as {FORM}"));
    let text = setting.text()?.ok_or_else(|| Fault::new("No MySQL server is given", format!("add --mysql {FORM}")))?;
    let Login { url, user, password } = Login::parse(text, ["mysql", "mariadb"], setting, FORM)?;
    if user.is_empty() {
        return Err(malformed("names no user"));
    }
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let database = secret::decode(url.path().trim_matches('/')).ok_or_else(|| malformed("is not UTF-8"))?;

    let (mut ssl_mode, mut ssl_ca) = (None, None);
    for (key, value) in url.query_pairs() {
        match key.replace('_', "-").as_str() {
            "ssl-mode" => {
                let modes = "use DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY";
                let mode = clap::ValueEnum::from_str(&value.replace('_', "-"), true);
                ssl_mode = Some(mode.map_err(|_| setting.fault("has an unknown ssl-mode", modes))?);
            }
            "ssl-ca" => ssl_ca = Some(setting.locate(&value)),
            _ => return Err(setting.fault("has an unknown parameter", "use only ssl-mode and ssl-ca after the ?")),
        }
    }
    let is_loopback = host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let ssl_mode = ssl_mode.unwrap_or(match ssl_ca {
        Some(_) => SslMode::VerifyCa,
        None if is_loopback => SslMode::IfDemanded,
        None => SslMode::Preferred,
    });
    let password = secret::choose(password, setting, password_file)?.unwrap_or_default();
    Ok(MysqlUrl { host, port: url.port().unwrap_or(3306), user, password, database, ssl_mode, ssl_ca })
}
