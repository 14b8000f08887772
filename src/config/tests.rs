use std::fs;

use clap::{CommandFactory, Parser};

use super::*;

#[derive(Debug, Parser)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Run,
}

fn parse(line: &str) -> Result<Cli, clap::Error> {
    Cli::try_parse_from(["binlog2es"].into_iter().chain(line.split(' ').filter(|word| !word.is_empty())))
}

fn resolve(line: &str) -> Result<Settings, Fault> {
    parse(line).unwrap().options.resolve()
}

/// Resolves `flags` over a file that stands beside the password file `secret`.
fn with_file(text: &str, flags: &str) -> (Result<Settings, Fault>, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("b.toml"), text).unwrap();
    fs::write(folder.path().join("secret"), "\u{feff}from file \r\n").unwrap();
    (resolve(&format!("run --config {}/b.toml {flags}", folder.path().display())), folder.path().to_owned())
}

fn rule_tables(settings: &Settings) -> Vec<&str> {
    settings.rules.iter().map(|rule| rule.table.as_str()).collect()
}

fn mysql(url: &str) -> MysqlUrl {
    resolve(&format!("run --mysql {url}")).unwrap().mysql().unwrap().clone()
}

#[test]
fn defaults_need_no_servers() {
    let settings = resolve("run").unwrap();
    assert_eq!(rule_tables(&settings), DEFAULT_TABLES);
    assert_eq!((settings.memory, settings.lag_alarm, settings.http), (512 << 20, MINUTE, None));
    assert!(settings.tables.is_empty());
    assert!(settings.mysql().unwrap_err().remedy.contains("--mysql"));
    assert!(settings.cluster().unwrap_err().remedy.contains("--es"));
}

#[test]
fn the_time_zone_is_checked_and_kept_apart_from_the_rules() {
    for zone in ["Asia/Bangkok", "-03:00", "none"] {
        let settings = resolve(&format!("run --time-zone {zone}")).unwrap();
        assert_eq!((settings.time_zone.as_deref(), settings.has_file, settings.file_rules), (Some(zone), false, 0));
    }
    assert!(resolve("run --time-zone Mars/Olympus").unwrap_err().cause.contains("--time-zone"));

    let settings = with_file("time_zone = '+07:00'\n[[rule]]\ntable = 'a'", "--table b").0.unwrap();
    assert_eq!((settings.time_zone.as_deref(), settings.has_file, settings.file_rules), (Some("+07:00"), true, 1));
    assert!(settings.rules.len() == 2 && settings.rules.iter().all(|rule| rule.time_zone.is_none()));
}

#[test]
fn repeated_flags_add_up_across_the_subcommand() {
    let mut settings = resolve("--table a --es http://a --table b run --table c --es http://b:9200/x").unwrap();
    settings.tables.sort();
    assert_eq!(settings.tables, ["a", "b", "c"]);
    let nodes: Vec<_> = settings.cluster().unwrap().nodes.iter().map(url::Url::as_str).collect();
    assert_eq!(nodes, ["http://a/", "http://b:9200/x/"]);
    assert_eq!(resolve("--table a run").unwrap().tables, ["a"]);
}

/// Setting a variable is unsound beside other threads, so this runs itself again as a child that has them.
#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    if std::env::var_os("BINLOG2ES_MEMORY").is_none() {
        let variables = [
            ("BINLOG2ES_MEMORY", "32MiB"),
            ("BINLOG2ES_COPY_RATE", "2"),
            ("BINLOG2ES_ID_PREFIX", ""),
            ("BINLOG2ES_TABLE", "a, b"),
            ("BINLOG2ES_MYSQL", "mysql://u:hunter2@h/d"),
        ];
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.arg("a_flag_beats_the_environment").envs(variables).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
        return;
    }
    let file = "memory = '16MiB'\ncopy_rate = 1\nid_prefix = 'p'\ntable = 'z'";
    let settings = with_file(file, "--copy-rate 3").0.unwrap();
    assert_eq!((settings.memory, settings.copy_rate, settings.id_prefix.as_str()), (32 << 20, Some(3), "p"));
    assert_eq!(settings.tables, ["a", "b"]);
    assert_eq!(resolve("--table c run").unwrap().tables, ["c"]);
    assert_eq!(resolve("--copy-rate 3 run").unwrap().copy_rate, Some(3));
    let help = Cli::command().render_long_help().to_string();
    assert!(help.contains("BINLOG2ES_MYSQL_PASSWORD_FILE") && !help.contains("hunter2"), "{help}");
}

#[test]
fn paths_in_the_file_start_from_the_file() {
    let file = "state = 's'\nmysql = 'mysql://u@h/d?ssl-ca=ca.pem'\nmysql_password_file = 'secret'";
    let (settings, folder) = with_file(file, "--es https://h --es-ca mine.pem");
    let settings = settings.unwrap();
    assert_eq!(settings.state, folder.join("s"));
    assert_eq!(settings.mysql().unwrap().ssl_ca, Some(folder.join("ca.pem")));
    assert_eq!(settings.mysql().unwrap().password.expose(), "from file ");
    assert_eq!(settings.cluster().unwrap().ca, Some("mine.pem".into()));
    let settings = with_file(file, "--mysql mysql://u:flag@h/d").0.unwrap();
    assert_eq!(settings.mysql().unwrap().password.expose(), "flag");
}

#[test]
fn crlf_and_a_bom_change_nothing() {
    let file = "state = '/s'\nes = ['http://a']\n[[rule]]\ntable = 't'\nfilter = '''\na = 1\nAND b = 2'''\n";
    let shown = |text: &str| format!("{:?}", with_file(text, "").0.unwrap());
    assert_eq!(shown(&format!("\u{feff}{}", file.replace('\n', "\r\n"))), shown(file));
}

#[test]
fn faults_in_the_file_name_their_line() {
    for (file, expected) in [
        ("\n\nmemroy = '1GiB'", "line 3: unknown key `memroy`"),
        ("[[rule]]\r\ntable = 't'\r\nexlude = []", "line 3: unknown key `exlude`"),
        ("[[rule]]\ntable = 't'\nstate = 's'", "above the first [[rule]]"),
        ("[rule]\ntable = 't'", "start each rule with [[rule]]"),
        ("\n[[rule]]\nindex = 'i'", "line 2: missing field `table`"),
        ("\nmemory = '1MiB'", "line 2: `memory` is not valid"),
        ("lag_alarm = 60", "with its unit"),
        ("state = ['a', 'b']", "`state` is a list"),
        ("[[rule]]\ntable = 't'\n[[rule]]\ntable = 'u'\ntime_zone = 'Mars'", "line 3: "),
        ("copy_rate = 0", "above 0"),
    ] {
        let fault = with_file(file, "").0.unwrap_err().to_string();
        assert!(fault.contains(expected), "{fault}");
    }
}

#[test]
fn a_table_that_a_rule_names_gets_no_second_rule() {
    let flags = "--mysql mysql://u@h/d --table d.r_1 --table other.r_1 --table t --table d.t";
    assert_eq!(rule_tables(&with_file("[[rule]]\ntable = 'r_*'", flags).0.unwrap()), ["r_*", "other.r_1", "t"]);
    assert_eq!(rule_tables(&with_file("[[rule]]\ntable = 'r_*'", "").0.unwrap()), ["r_*"]);
}

#[test]
fn mysql_urls() {
    let url = mysql("mysql://a%40b:p%2Fw@d@[::1]:3307/my%20db");
    assert_eq!((url.user.as_str(), url.password.expose(), url.database.as_str()), ("a@b", "p/w@d", "my db"));
    assert_eq!((url.host.as_str(), url.to_string().as_str()), ("::1", "[::1]:3307"));
    assert_eq!(mysql("mysql://u@db").to_string(), "db:3306");
    for (url, mode) in [
        ("mysql://u@127.0.0.1/d", SslMode::IfDemanded),
        ("mysql://u@localhost/d", SslMode::IfDemanded),
        ("mysql://u@db/d", SslMode::Preferred),
        ("mysql://u@localhost/d?ssl-ca=ca.pem", SslMode::VerifyCa),
        ("mysql://u@db/d?ssl-mode=VERIFY_IDENTITY&ssl-ca=ca.pem", SslMode::VerifyIdentity),
        ("mysql://u@localhost/d?ssl-mode=required", SslMode::Required),
    ] {
        assert_eq!(mysql(url).ssl_mode, mode, "{url}");
    }
}

#[test]
fn cluster_credentials() {
    let auth = |flags: &str| resolve(&format!("run {flags}")).unwrap().cluster().map(|cluster| cluster.auth.clone());
    let basic = Auth::Basic { user: "u".into(), password: secret::Secret::new("p#") };
    assert_eq!(auth("--es http://a --es http://u:p%23@b"), Ok(Some(basic)));
    assert_eq!(auth("--es http://a --es-api-key abc=="), Ok(Some(Auth::ApiKey(secret::Secret::new("abc==")))));
    assert!(auth("--es http://u:p@a --es http://u:q@b").is_err());
    assert!(auth("--es http://u:p@a --es-api-key k").is_err());
    assert!(auth("--es http://a --es-password-file f").is_err());
}

#[test]
fn no_password_is_ever_shown() {
    let shown = |settings: Result<Settings, Fault>| format!("{settings:?}");
    let mut outputs = Vec::new();
    for url in [
        "u:hunter2@h/d",
        "u:hunter2@h:port/d",
        "u:1/hunter2@h/d",
        "u:1#hunter2@h/d",
        "u:1?hunter2@h/d",
        "u:hunter2",
        "u@h/d?password=hunter2",
        "u@h/d?ssl-mode=hunter2",
    ] {
        outputs.push(shown(resolve(&format!("run --mysql mysql://{url} --es http://{url}"))));
        outputs.push(shown(resolve(&format!("run --mysql {url} --es {url}"))));
    }
    for flag in ["memory", "config", "table", "log-format", "mysql-password-file", "es-api-key"] {
        let line = format!("run --mysql mysql://u@h --{flag} mysql://u:hunter2@h");
        outputs.extend([format!("{:?}", parse(&line).unwrap()), shown(resolve(&line))]);
    }
    for file in [
        "mysql = mysql://u:hunter2@h/d",
        "mysql = 'mysql://u:hunter2@h/d",
        "msyql = 'mysql://u:hunter2@h/d'",
        "'mysql://u:hunter2@h/d' = 1",
        "rule = 'hunter2'",
        "[mysql]\npassword = 'hunter2'",
        "[[rule]]\ntable = 't'\nkeep_deleted = 'hunter2'",
    ] {
        outputs.push(with_file(file, "").0.unwrap_err().to_string());
    }
    for line in ["mysql://u:hunter2@h", "run mysql://u:hunter2@h", "run --msyql=mysql://u:hunter2@h"] {
        outputs.push(without_secrets(parse(line).unwrap_err()).to_string());
    }
    for output in outputs {
        assert!(!output.contains("hunter2"), "{output}");
    }
}

#[test]
fn the_example_resolves_and_the_manual_names_every_flag() {
    let settings = with_file(include_str!("../../packaging/binlog2es.toml"), "").0.unwrap();
    assert_eq!(rule_tables(&settings), ["billing_result", "billing_event"]);
    assert!(settings.mysql().is_ok() && settings.cluster().is_ok());
    for flag in Cli::command().get_arguments().filter_map(clap::Arg::get_long) {
        assert!(include_str!("../../docs/configuration.md").contains(&format!("| `--{flag} ")), "{flag}");
    }
}
