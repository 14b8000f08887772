//! Settings: a flag wins over the environment, which wins over the file, which wins over the default.
//!
//! No message here quotes a value, because the user may have typed a password in the wrong place.

mod cluster;
mod file;
mod given;
mod mysql;
mod options;
mod secret;
#[cfg(test)]
mod tests;

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

pub use cluster::{Auth, ClusterSettings};
pub use mysql::{MysqlUrl, SslMode};
pub use options::Options;
#[cfg(test)]
pub use secret::Secret;
pub use secret::without_secrets;

use crate::document::Rule;
use crate::fault::Fault;
use crate::table::{TableName, split_name};
use given::Setting;

const DEFAULT_TABLES: [&str; 2] = ["billing_event", "billing_result"];
const DEFAULT_MEMORY: usize = 512 << 20;
const MIN_MEMORY: usize = 16 << 20;
/// Leaves most of an id's 512 bytes to the key.
const MAX_ID_PREFIX_BYTES: usize = 128;
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone)]
pub struct Settings {
    /// The file's rules, then a plain rule for each `--table` that no rule names.
    pub rules: Vec<Rule>,
    /// Whether a configuration file was given.
    pub has_file: bool,
    /// How many of `rules`, from the first on, come from the file's `[[rule]]` sections.
    pub file_rules: usize,
    /// A valid `time_zone` for rules that name none. It is not yet applied to `rules`.
    pub time_zone: Option<String>,
    /// The tables that a command is narrowed to. Empty means all that are followed.
    pub tables: Vec<String>,
    pub state: PathBuf,
    pub http: Option<SocketAddr>,
    pub memory: usize,
    pub id_prefix: String,
    /// Rows a second.
    pub copy_rate: Option<u64>,
    pub lag_alarm: Duration,
    pub log_format: LogFormat,
    // A fault in these two is kept until they are needed: `status` works for someone who cannot read the passwords.
    mysql: Result<MysqlUrl, Fault>,
    cluster: Result<ClusterSettings, Fault>,
}

impl Settings {
    pub fn mysql(&self) -> Result<&MysqlUrl, Fault> {
        self.mysql.as_ref().map_err(Fault::clone)
    }

    pub fn cluster(&self) -> Result<&ClusterSettings, Fault> {
        self.cluster.as_ref().map_err(Fault::clone)
    }
}

impl Options {
    pub fn resolve(self) -> Result<Settings, Fault> {
        let path = Setting::choose("config", self.config.as_ref(), None, &Default::default()).path()?;
        let (file, rules, source) = path.as_deref().map(file::read).transpose()?.unwrap_or_default();
        let file_rules = rules.len();
        macro_rules! setting {
            ($key:ident) => {
                Setting::choose(stringify!($key), self.$key.as_ref(), file.$key.as_ref(), &source)
            };
        }

        let mysql = mysql::resolve(&setting!(mysql), &setting!(mysql_password_file));
        let cluster = cluster::Given {
            nodes: setting!(es),
            password_file: setting!(es_password_file),
            api_key: setting!(es_api_key),
            api_key_file: setting!(es_api_key_file),
            ca: setting!(es_ca).path()?,
            request_timeout: duration(&setting!(request_timeout))?.unwrap_or(MINUTE),
        };
        let tables = tables(&setting!(table))?;
        let database = mysql.as_ref().map_or("", |url| &url.database);
        let rules = with_plain_rules(rules, &tables, database);
        rules.iter().try_for_each(Rule::validate)?;
        Ok(Settings {
            rules,
            has_file: path.is_some(),
            file_rules,
            time_zone: setting!(time_zone).parse(
                "a name such as Asia/Bangkok (with tzdata installed), an offset such as +07:00, or none",
                time_zone,
            )?,
            // The file's list adds tables and does not narrow commands. Otherwise `verify` would skip the rules' tables.
            tables: if setting!(table).is_from_file() { Vec::new() } else { tables },
            state: setting!(state).path()?.unwrap_or_else(|| "./binlog2es-state".into()),
            http: setting!(http).parse("an address and a port, such as 127.0.0.1:9630", address)?,
            memory: setting!(memory)
                .parse("a size of 16MiB or more, such as 512MiB", memory)?
                .unwrap_or(DEFAULT_MEMORY),
            id_prefix: setting!(id_prefix).parse("at most 128 bytes of printable text", id_prefix)?.unwrap_or_default(),
            copy_rate: setting!(copy_rate)
                .parse("a whole number of rows a second, above 0", |text| text.parse().ok().map(NonZeroU64::get))?,
            lag_alarm: duration(&setting!(lag_alarm))?.unwrap_or(MINUTE),
            log_format: setting!(log_format)
                .parse("`text` or `json`", |text| clap::ValueEnum::from_str(text, true).ok())?
                .unwrap_or_default(),
            mysql,
            cluster: cluster.resolve(),
        })
    }
}

fn duration(setting: &Setting) -> Result<Option<Duration>, Fault> {
    // The upper limit keeps `Instant + Duration` from overflowing.
    let sensible = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    setting.parse("a time with its unit, between 1ms and 365d, such as 60s", |text| {
        humantime::parse_duration(text).ok().filter(|time| sensible.contains(time))
    })
}

fn address(text: &str) -> Option<SocketAddr> {
    // IPv4 sorts first, and is where most clients look for `localhost`.
    text.to_socket_addrs().ok()?.min()
}

fn memory(text: &str) -> Option<usize> {
    let bytes = text.parse::<ByteSize>().ok()?.as_u64();
    usize::try_from(bytes).ok().filter(|bytes| *bytes >= MIN_MEMORY)
}

fn time_zone(text: &str) -> Option<String> {
    let rule = Rule { table: "any".into(), time_zone: Some(text.to_owned()), ..Rule::default() };
    rule.validate().ok().and(rule.time_zone)
}

fn id_prefix(text: &str) -> Option<String> {
    (text.len() <= MAX_ID_PREFIX_BYTES && !text.contains(char::is_control)).then(|| text.to_owned())
}

fn tables(setting: &Setting) -> Result<Vec<String>, Fault> {
    let is_name = |name: &String| !name.contains("://") && name.splitn(2, '.').all(|part| !part.is_empty());
    if setting.values.iter().all(is_name) {
        Ok(setting.values.clone())
    } else {
        Err(setting.fault("is not a table's name", "give `table` or `database.table`"))
    }
}

fn with_plain_rules(mut rules: Vec<Rule>, tables: &[String], database: &str) -> Vec<Rule> {
    let plain = |table: &str| Rule { table: table.to_owned(), ..Rule::default() };
    if rules.is_empty() && tables.is_empty() {
        return DEFAULT_TABLES.map(plain).into();
    }
    for table in tables {
        let (its_database, name) = split_name(table, database);
        if !rules.iter().any(|rule| rule.matches(database, &TableName::new(its_database.unwrap_or(database), name))) {
            rules.push(plain(table));
        }
    }
    rules
}
