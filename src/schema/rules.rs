//! Which tables are followed, and by which rule.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::config::Settings;
use crate::document::{Plan, Rule, id_head};
use crate::engine::ViewSpec;
use crate::fault::Fault;
use crate::source::server::{Server, Variables};
use crate::table::TableName;

pub struct TableRules {
    pub(super) rules: Vec<Entry>,
    pub(super) database: String,
    id_prefix: String,
    lower_case: bool,
}

pub(super) struct Entry {
    pub rule: Arc<Rule>,
    /// Whether its ids include the table's name.
    merged: bool,
    /// False for one that only stands for a `--table`.
    pub is_from_file: bool,
}

impl TableRules {
    pub fn new(settings: &Settings, variables: &Variables) -> Result<Self, Fault> {
        let (lower_case, id_prefix) = (variables.get("lower_case_table_names") == "1", settings.id_prefix.clone());
        let mut all = Self { rules: Vec::new(), database: String::new(), id_prefix, lower_case };
        all.database = all.fold(&settings.mysql()?.database);
        let rules = settings.rules.iter().map(|rule| all.complete(rule, settings)).collect::<Result<Vec<_>, _>>()?;
        for (number, rule) in rules.iter().enumerate() {
            if let Some(earlier) = rule.exact_table(&all.database).and_then(|table| all.entry(&table)) {
                let cause = format!(
                    "the rule for {} is never used: the one for {} comes first",
                    rule.table, earlier.rule.table
                );
                return Err(Fault::new(cause, "give a table one rule, and put it before any wildcard that matches it"));
            }
            let shares_index = |other: &&Rule| other.index.is_some() && other.index == rule.index;
            if rules.iter().filter(shares_index).any(|other| other.keep_deleted != rule.keep_deleted) {
                let cause = format!("only some of the rules for the index of {} have keep_deleted", rule.table);
                return Err(Fault::new(cause, "give all of them the same, or another index"));
            }
            let is_from_file = number < settings.file_rules;
            all.rules.push(Entry { rule: Arc::new(rule.clone()), merged: rule.merges(&rules), is_from_file });
        }
        Ok(all)
    }

    /// With the default database and time zone.
    fn complete(&self, rule: &Rule, settings: &Settings) -> Result<Rule, Fault> {
        let (table, time_zone) = (self.fold(&rule.table), rule.time_zone.clone().or(settings.time_zone.clone()));
        if !table.contains('.') && self.database.is_empty() {
            let remedy = "end --mysql with /DATABASE, or write DATABASE.TABLE";
            return Err(Fault::new(format!("{table} is in no database"), remedy));
        }
        Ok(Rule { table, time_zone, ..rule.clone() }.in_database(&self.database))
    }

    /// Each rule's tables and index, which are the same for a process and its standby.
    pub fn routes(&self) -> impl Iterator<Item = (&String, &Option<String>)> {
        self.rules.iter().map(|Entry { rule, .. }| (&rule.table, &rule.index))
    }

    /// A name as this server stores it.
    pub fn fold(&self, name: &str) -> String {
        if self.lower_case { name.to_lowercase() } else { name.to_owned() }
    }

    /// None if the table is not followed.
    pub fn spec(&self, table: &TableName) -> Option<ViewSpec> {
        let Entry { rule, merged, .. } = self.entry(table)?;
        Some(ViewSpec {
            table: table.clone(),
            rule: rule.clone(),
            index: rule.index_pattern(table),
            merged: *merged,
            id_head: id_head(&self.id_prefix, merged.then_some(table)).into(),
            addressing: json!([self.id_prefix, merged, rule.id, rule.routing]).to_string(),
        })
    }

    pub fn id_prefix(&self) -> &str {
        &self.id_prefix
    }

    /// Whether `--table NAME` means this table.
    pub fn names(&self, name: &str, table: &TableName) -> bool {
        Rule { table: self.fold(name), ..Rule::default() }.matches(&self.database, table)
    }

    /// The tables that rules name in full, whether they exist or not, and those that wildcards match now.
    pub async fn tables(&self, server: &Server) -> Result<Vec<TableName>> {
        let mut tables: Vec<_> = self.named().collect();
        if self.rules.iter().any(|entry| entry.rule.has_wildcard()) {
            let by_wildcard = |table: &TableName| self.entry(table).is_some_and(|entry| entry.rule.has_wildcard());
            tables.extend(server.tables().await?.into_iter().filter(by_wildcard));
        }
        Ok(tables)
    }

    /// Fails if a table that a rule names in full cannot be read.
    pub async fn require_named(&self, server: &Server) -> Result<()> {
        for table in self.named() {
            ensure!(server.present_layout(&table).await?.is_some(), missing_table(&table));
        }
        Ok(())
    }

    /// Fails if the table has no rule of its own while a rule that keeps something out matches none of `all` the tables.
    ///
    /// That is what a misspelt rule looks like, and the table would then be indexed whole.
    pub fn check_spelling(&self, table: &TableName, all: &[TableName]) -> Result<(), Fault> {
        if self.entry(table).is_none_or(|entry| entry.is_from_file) {
            return Ok(());
        }
        let matches_none = |rule: &Rule| !all.iter().any(|table| rule.matches(&self.database, table));
        match self.rules.iter().find(|Entry { rule, .. }| rule.restricts() && matches_none(rule)) {
            Some(Entry { rule, .. }) => Err(Fault::new(
                format!("the rule for {} matches no table, and {table} is followed with no rule", rule.table),
                format!("correct that rule's `table`, or give {table} a rule of its own"),
            )),
            None => Ok(()),
        }
    }

    /// The first rule that matches.
    pub(super) fn entry(&self, table: &TableName) -> Option<&Entry> {
        self.rules.iter().find(|entry| entry.rule.matches(&self.database, table))
    }

    fn named(&self) -> impl Iterator<Item = TableName> {
        self.rules.iter().filter_map(|entry| entry.rule.exact_table(&self.database))
    }
}

/// What keeps changes to these tables out of the server's binlog, or out of our reach.
pub async fn log_faults(server: &Server, variables: &Variables, tables: &[TableName]) -> Result<Vec<Fault>> {
    let mut faults = variables.faults();
    if variables.get("log_bin") != "ON" {
        return Ok(faults);
    }
    if server.hides_replicated_changes(variables).await? {
        let cause = "the server is a replica that does not log what it replicates";
        faults.push(Fault::new(cause, "start it with log_replica_updates=ON (log_slave_updates on MariaDB)"));
    }
    for database in tables.iter().map(|table| &table.database).collect::<BTreeSet<_>>() {
        if !server.logs(database).await? {
            let cause = format!("the server leaves the database {database} out of its binlog");
            faults.push(Fault::new(cause, "start it without binlog-do-db and binlog-ignore-db"));
        }
    }
    Ok(faults)
}

pub fn missing_table(table: &TableName) -> Fault {
    Fault::new(format!("there is no table {table}"), "create it, or name the tables to follow with --table")
}

/// For a server that is not at UTC. The data cannot tell in which zone a DATETIME is meant.
pub fn missing_time_zone(plan: &Plan) -> Option<Fault> {
    let (column, table) = (plan.has_zoneless_datetime()?, &plan.layout().name);
    Some(Fault::new(
        format!("MySQL is not at UTC, and no time zone is given for the DATETIME column `{column}` of {table}"),
        "give --time-zone the zone of its values, such as Asia/Bangkok, or `none` to have the index read them as UTC",
    ))
}
