//! The settings as typed. One struct is both the flags and the file's keys, so the two cannot drift apart.

use clap::{Arg, ArgAction, ValueHint};
use serde::Deserialize;
use toml::Spanned;

use super::given::{Given, ListParser};
use crate::document::Rule;

// A doc comment here would become the program's description in --help.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The source: mysql://user:password@host:port/database, with ?ssl-mode= and ssl-ca=
    #[arg(long, setting = "URL")]
    pub(super) mysql: Option<Given>,
    /// A file that holds the MySQL password
    #[arg(long, setting = "FILE")]
    pub(super) mysql_password_file: Option<Given>,
    /// An Elasticsearch or OpenSearch node, which may hold user:password; repeat it for several
    #[arg(long, repeatable = "URL")]
    pub(super) es: Option<Given>,
    /// A file that holds the password of the user in --es
    #[arg(long, setting = "FILE")]
    pub(super) es_password_file: Option<Given>,
    /// An encoded API key, in place of a user and password
    #[arg(long, setting = "KEY")]
    pub(super) es_api_key: Option<Given>,
    /// A file that holds the API key
    #[arg(long, setting = "FILE")]
    pub(super) es_api_key_file: Option<Given>,
    /// The PEM certificate of the authority that signed the cluster's
    #[arg(long, setting = "FILE")]
    pub(super) es_ca: Option<Given>,
    /// `table` or `database.table`, with * as a wildcard; repeatable [default: billing_event and billing_result]
    #[arg(long, repeatable = "NAME")]
    pub(super) table: Option<Given>,
    /// Where the checkpoint and the dead letters are kept [default: ./binlog2es-state]
    #[arg(long, setting = "DIR")]
    pub(super) state: Option<Given>,
    /// Serve the status page, /metrics, /health and /wait here, such as 127.0.0.1:9630
    #[arg(long, setting = "ADDR")]
    pub(super) http: Option<Given>,
    /// A TOML file of settings and rules
    #[arg(long, setting = "FILE")]
    #[serde(skip)]
    pub(super) config: Option<Given>,
    /// The most memory that waiting changes may take, at least 16MiB [default: 512MiB]
    #[arg(long, setting = "SIZE")]
    pub(super) memory: Option<Given>,
    /// Put before every id, so that several servers can feed one index
    #[arg(long, setting = "TEXT")]
    pub(super) id_prefix: Option<Given>,
    /// The zone of DATETIME columns for rules that name none, such as Asia/Bangkok or +07:00; `none` writes no offset
    #[arg(long, setting = "ZONE", allow_hyphen_values = true)]
    pub(super) time_zone: Option<Given>,
    /// The most rows that a copy reads in a second [default: unlimited]
    #[arg(long, setting = "ROWS")]
    pub(super) copy_rate: Option<Given>,
    /// Warn and fail /health past this lag [default: 60s]
    #[arg(long, setting = "TIME")]
    pub(super) lag_alarm: Option<Given>,
    /// How long the index may take to answer [default: 60s]
    #[arg(long, setting = "TIME")]
    pub(super) request_timeout: Option<Given>,
    /// `text` or `json` [default: text]
    #[arg(long, setting = "FORMAT")]
    pub(super) log_format: Option<Given>,
    #[arg(skip)]
    pub(super) rule: Vec<Spanned<Rule>>,
}

/// What every setting's flag has in common. The derive calls these as it calls `Arg`'s own methods.
trait SettingArg {
    fn setting(self, value_name: &'static str) -> Self;
    fn repeatable(self, value_name: &'static str) -> Self;
}

impl SettingArg for Arg {
    fn setting(self, value_name: &'static str) -> Self {
        let variable = format!("BINLOG2ES_{}", self.get_id().as_str().to_uppercase());
        let hint = match value_name {
            "FILE" => ValueHint::FilePath,
            "DIR" => ValueHint::DirPath,
            _ => ValueHint::Other,
        };
        self.global(true)
            .env(variable)
            .hide_env_values(true)
            .value_name(value_name)
            .value_hint(hint)
            .help_heading("Settings")
    }

    fn repeatable(self, value_name: &'static str) -> Self {
        self.setting(value_name).action(ArgAction::Append).value_parser(ListParser::default())
    }
}
