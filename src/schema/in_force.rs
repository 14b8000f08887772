//! The rules that the documents are written under. A command that was given others could index what they keep out.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::TableRules;
use crate::config::Settings;
use crate::fault::Fault;
use crate::state::RulesRecord;
use crate::table::TableName;

impl TableRules {
    pub fn record(&self, assumes_utc: bool) -> RulesRecord {
        let rules = self.rules.iter().map(|entry| (entry.rule.table.clone(), entry.rule.digest())).collect();
        RulesRecord { rules, from_file: self.rules.iter().any(|entry| entry.is_from_file), assumes_utc }
    }

    /// For a repair or a replay: each of the tables must have the rule that is in force for it, if one is.
    pub fn require_same(&self, in_force: &RulesRecord, tables: &[TableName]) -> Result<(), Fault> {
        for table in tables {
            let stored = in_force.rules.iter().find(|(pattern, _)| self.names(pattern, table));
            if stored.zip(self.entry(table)).is_some_and(|((_, digest), given)| *digest != given.rule.digest()) {
                return Err(Self::other_rules(table));
            }
        }
        Ok(())
    }

    /// For `run` and `reindex`, which may change the rules, but not by leaving out the file.
    pub fn require_file(settings: &Settings, in_force: &RulesRecord) -> Result<(), Fault> {
        if in_force.from_file && !settings.has_file {
            let cause = "the rules differ from those in force, which came from a configuration file";
            return Err(Fault::new(cause, "give that file as --config; to drop its rules, give a file without them"));
        }
        Ok(())
    }

    pub fn other_rules(table: &TableName) -> Fault {
        Fault::new(
            format!("the rules given for {table} differ from those that its documents are written under"),
            "give the --config and --time-zone that `run` has; to change the rules, give them to `run` or `reindex`",
        )
    }
}

/// The rules that a command was given, to compare with those of the running process.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct GivenRules {
    has_file: bool,
    digest: String,
    time_zone: Option<String>,
}

impl GivenRules {
    pub fn of(settings: &Settings) -> Self {
        let rules: Vec<_> =
            settings.rules[..settings.file_rules].iter().map(|rule| (&rule.table, rule.digest())).collect();
        let digest = hex::encode(Sha256::digest(json!(rules).to_string()));
        Self { has_file: settings.has_file, digest, time_zone: settings.time_zone.clone() }
    }

    /// What a command leaves out, it takes from the running process.
    pub fn require_same(&self, running: &Self) -> Result<(), Fault> {
        if (self.has_file && self.digest != running.digest)
            || (self.time_zone.is_some() && self.time_zone != running.time_zone)
        {
            let cause = "the rules given differ from those of the running process";
            return Err(Fault::new(
                cause,
                "restart `run` to put them into force, or leave out --config to use the present ones",
            ));
        }
        Ok(())
    }
}
