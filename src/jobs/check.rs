//! `check`: all that would stop `run` or put it at risk, at once. It changes nothing and needs no state.

use std::sync::Arc;

use anyhow::Result;

use crate::config::Settings;
use crate::document::{Plan, Target};
use crate::fault::{Fault, describe};
use crate::schema::{TableRules, check_cutover, log_faults, missing_table, missing_time_zone};
use crate::sink::cluster::Cluster;
use crate::sink::indices::{self, Index};
use crate::source::cascade::cascades_into;
use crate::source::locate::Locator;
use crate::source::server::{Cascade, Server, Variables};
use crate::state::Store;
use crate::table::TableName;

const WEEK: u64 = 7 * 24 * 3600;

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
    pub tables: usize,
}

impl Findings {
    /// The value, or None with the error noted.
    fn unless_fault<T>(&mut self, result: Result<T, impl Into<anyhow::Error>>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => describe(&error.into()),
        };
        if !self.faults.contains(&error) {
            self.faults.push(error);
        }
        None
    }

    fn fault(&mut self, fault: Fault) {
        self.unless_fault(Err::<(), _>(fault));
    }

    fn warn(&mut self, cause: impl Into<String>, remedy: impl Into<String>) {
        let warning = Fault::new(cause, remedy).to_string();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

struct Checker<'a> {
    settings: &'a Settings,
    server: &'a Server,
    rules: &'a TableRules,
    is_at_utc: bool,
    /// With whether it has `unsigned_long`. None if it cannot be reached.
    cluster: Option<(Cluster, bool)>,
    cascades: Vec<Cascade>,
}

pub async fn check(settings: &Settings) -> Findings {
    let mut findings = Findings::default();
    let reach = async {
        let cluster = Cluster::new(settings.cluster()?)?;
        cluster.has_unsigned_long().await.map(|has| (cluster, has))
    };
    let cluster = findings.unless_fault(reach.await);
    check_source(settings, cluster, &mut findings).await;
    findings
}

async fn check_source(settings: &Settings, cluster: Option<(Cluster, bool)>, findings: &mut Findings) -> Option<()> {
    let server = Server::new(findings.unless_fault(settings.mysql())?.clone());
    let variables = findings.unless_fault(server.variables().await)?;
    variables.faults().into_iter().for_each(|fault| findings.fault(fault));
    warn_of_settings(&variables, findings);
    findings.unless_fault(tokio::task::block_in_place(|| Locator::new(&server)?.try_link()));
    let rules = findings.unless_fault(TableRules::new(settings, &variables))?;
    let tables = findings.unless_fault(rules.tables(&server).await)?;
    let faults = findings.unless_fault(log_faults(&server, &variables, &tables).await);
    faults.into_iter().flatten().for_each(|fault| findings.fault(fault));
    if tables.is_empty() {
        findings.warn("no table matches", "correct --table or the rules, unless the tables are yet to be made");
    }
    let cascades = findings.unless_fault(server.cascades().await).unwrap_or_default();
    let checker =
        Checker { settings, server: &server, rules: &rules, is_at_utc: variables.is_at_utc(), cluster, cascades };
    for table in &tables {
        findings.unless_fault(rules.check_spelling(table, &tables));
        let checked = checker.table(table, findings).await;
        findings.unless_fault(checked);
    }
    findings.tables = tables.len();
    Some(())
}

fn warn_of_settings(variables: &Variables, findings: &mut Findings) {
    let risks = [
        ("sync_binlog", "1", "a crash of its host can lose the end of the log, which then needs a copy"),
        ("innodb_flush_log_at_trx_commit", "1", "a crash can lose commits that are logged, which then needs a copy"),
        ("binlog_row_image", "FULL", "each changed row has to be read from MySQL"),
        ("binlog_row_value_options", "", "a row whose JSON changes has to be read from MySQL"),
        ("binlog_checksum", "CRC32", "damage to the log cannot be noticed"),
    ];
    for (name, wanted, risk) in risks {
        let value = variables.get(name);
        if value != wanted {
            let wanted = if wanted == "1" { wanted.into() } else { format!("'{wanted}'") };
            findings.warn(format!("{name} is {value}: {risk}"), variables.set(name, &wanted));
        }
    }
    if let Some(seconds) = variables.retention_seconds().filter(|&seconds| seconds < WEEK / 2) {
        let cause =
            format!("binlog_expire_logs_seconds is {seconds}: after a longer stop, all tables are copied again");
        findings.warn(cause, variables.set("binlog_expire_logs_seconds", &WEEK.to_string()));
    }
}

impl Checker<'_> {
    async fn table(&self, table: &TableName, findings: &mut Findings) -> Result<()> {
        let layout = Arc::new(self.server.present_layout(table).await?.ok_or_else(|| missing_table(table))?);
        let Some(crate::engine::ViewSpec { rule, merged, .. }) = &self.rules.spec(table) else { return Ok(()) };
        for Cascade { parent, .. } in cascades_into(table, &self.cascades) {
            let cause =
                format!("a cascade from {parent} changes {table} unseen, so each one reads the whole table again");
            let remedy = "if the table is large, make the foreign key RESTRICT and change its rows in the application";
            findings.warn(cause, remedy);
        }
        let target = Target {
            id_prefix: &self.settings.id_prefix,
            merged: *merged,
            existing: None,
            siblings: &[],
            unsigned_long: true,
        };
        match missing_time_zone(&Plan::compile(layout.clone(), rule, target)?).filter(|_| !self.is_at_utc) {
            // A state that has been running carries on as it did.
            Some(Fault { cause, remedy }) if Store::exists(&self.settings.state) => findings.warn(cause, remedy),
            Some(fault) => findings.fault(fault),
            None => {}
        }
        let Some((cluster, unsigned_long)) = &self.cluster else { return Ok(()) };
        let pattern = rule.index_pattern(table);
        let found = match pattern.contains('*') {
            true => indices::find_all(cluster, &pattern, false).await?,
            false => Vec::from_iter(indices::find(cluster, &pattern).await?),
        };
        for index in found {
            let is_open = check_blocks(&index, findings);
            let target = Target { existing: Some(&index.mappings), unsigned_long: *unsigned_long, ..target };
            Plan::misfits(&layout, rule, target).into_iter().for_each(|fault| findings.fault(fault));
            if let Ok(plan) = Plan::compile(layout.clone(), rule, target) {
                let remedy = "if that matters, run `binlog2es reindex --fresh-mapping`";
                plan.warnings().iter().for_each(|warning| findings.warn(warning, remedy));
                if is_open {
                    findings.unless_fault(check_cutover(cluster, &index.name, &plan).await);
                }
            }
        }
        Ok(())
    }
}

/// Returns whether the index is open.
fn check_blocks(index: &Index, findings: &mut Findings) -> bool {
    let is_set = |setting: &str| index.settings.get(setting).is_some_and(|value| value == "true");
    let name = &index.name;
    for block in ["write", "read_only", "read_only_allow_delete"].map(|block| format!("index.blocks.{block}")) {
        if is_set(&block) {
            findings.fault(Fault::new(
                format!("{name} has {block}"),
                format!("PUT /{name}/_settings {{\"{block}\": null}}"),
            ));
        }
    }
    let closed = is_set("index.verified_before_close");
    if closed {
        findings.fault(Fault::new(format!("{name} is closed"), format!("POST /{name}/_open")));
    }
    !closed
}
