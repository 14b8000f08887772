//! Which tables are followed, and by which rule.

use std::sync::Arc;

use anyhow::{Result, bail};

use crate::config::Settings;
use crate::document::Rule;
use crate::fault::Fault;
use crate::source::server::{Server, Variables};
use crate::table::TableName;

pub struct Estate {
    /// Each with whether its ids name their table.
    rules: Vec<(Arc<Rule>, bool)>,
    database: String,
    lower_case: bool,
}

impl Estate {
    pub fn new(settings: &Settings, variables: &Variables) -> Result<Self, Fault> {
        let lower_case = variables.get("lower_case_table_names") == "1";
        let mut estate = Self { rules: Vec::new(), database: String::new(), lower_case };
        estate.database = estate.fold(&settings.mysql()?.database);
        let rules = settings.rules.iter().map(|rule| estate.qualified(rule)).collect::<Result<Vec<_>, _>>()?;
        for rule in &rules {
            if let Some((earlier, _)) = rule.exact_table(&estate.database).and_then(|table| estate.rule_for(&table)) {
                let cause =
                    format!("the rule for {} is never used: the one for {} comes first", rule.table, earlier.table);
                return Err(Fault::new(cause, "give a table one rule, and put it before any wildcard that matches it"));
            }
            let shares_index = |other: &&Rule| other.index.is_some() && other.index == rule.index;
            if rules.iter().filter(shares_index).any(|other| other.keep_deleted != rule.keep_deleted) {
                let cause = format!("only some of the rules for the index of {} have keep_deleted", rule.table);
                return Err(Fault::new(cause, "give all of them the same, or another index"));
            }
            estate.rules.push((Arc::new(rule.clone()), rule.merges(&rules)));
        }
        Ok(estate)
    }

    fn qualified(&self, rule: &Rule) -> Result<Rule, Fault> {
        let table = match self.fold(&rule.table) {
            table if table.contains('.') || !self.database.is_empty() => table,
            table => {
                return Err(Fault::new(
                    format!("{table} is in no database"),
                    "end --mysql with /DATABASE, or write DATABASE.TABLE",
                ));
            }
        };
        Ok(Rule { table, ..rule.clone() }.in_database(&self.database))
    }

    /// Each rule's tables and index, which are the same for a process and its standby.
    pub fn routes(&self) -> impl Iterator<Item = (&String, &Option<String>)> {
        self.rules.iter().map(|(rule, _)| (&rule.table, &rule.index))
    }

    /// What keeps changes to these tables out of the server's log, or out of our reach.
    pub async fn log_faults(server: &Server, variables: &Variables, tables: &[TableName]) -> Result<Vec<Fault>> {
        let mut faults = variables.faults();
        if variables.get("log_bin") != "ON" {
            return Ok(faults);
        }
        if server.hides_replicated_changes(variables).await? {
            let cause = "the server is a replica that does not log what it replicates";
            faults.push(Fault::new(cause, "start it with log_replica_updates=ON (log_slave_updates on MariaDB)"));
        }
        for database in tables.iter().map(|table| &table.database).collect::<std::collections::BTreeSet<_>>() {
            if !server.logs(database).await? {
                let cause = format!("the server leaves the database {database} out of its binlog");
                faults.push(Fault::new(cause, "start it without binlog-do-db and binlog-ignore-db"));
            }
        }
        Ok(faults)
    }

    /// A name as this server stores it.
    pub fn fold(&self, name: &str) -> String {
        if self.lower_case { name.to_lowercase() } else { name.to_owned() }
    }

    /// The first rule that matches.
    pub fn rule_for(&self, table: &TableName) -> Option<&(Arc<Rule>, bool)> {
        self.rules.iter().find(|(rule, _)| rule.matches(&self.database, table))
    }

    /// Whether `--table NAME` means this table.
    pub fn names(&self, name: &str, table: &TableName) -> bool {
        Rule { table: self.fold(name), ..Rule::default() }.matches(&self.database, table)
    }

    /// The tables that rules name in full, whether they exist or not, and those that wildcards match now.
    pub async fn tables(&self, server: &Server) -> Result<Vec<TableName>> {
        let mut tables: Vec<_> = self.named().collect();
        if self.rules.iter().any(|(rule, _)| rule.has_wildcard()) {
            let by_wildcard = |table: &TableName| self.rule_for(table).is_some_and(|(rule, _)| rule.has_wildcard());
            tables.extend(server.tables().await?.into_iter().filter(by_wildcard));
        }
        Ok(tables)
    }

    /// Fails if a table that a rule names in full cannot be read.
    pub async fn require_named(&self, server: &Server) -> Result<()> {
        for table in self.named() {
            if server.layout(&table).await?.0.is_none() {
                bail!(missing_table(&table));
            }
        }
        Ok(())
    }

    fn named(&self) -> impl Iterator<Item = TableName> {
        self.rules.iter().filter_map(|(rule, _)| rule.exact_table(&self.database))
    }
}

pub fn missing_table(table: &TableName) -> Fault {
    Fault::new(format!("there is no table {table}"), "create it, or name the tables to follow with --table")
}
