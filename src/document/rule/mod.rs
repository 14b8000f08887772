//! A `[[rule]]` of the configuration file, and the checks that need no table.

pub mod filter;
pub mod index_name;

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use self::index_name::{Part, check_index_name, glob, overlap};
use crate::document::mapping;
use crate::fault::Fault;
use crate::table::{TableName, split_name};

const SYSTEM_DATABASES: [&str; 4] = ["information_schema", "mysql", "performance_schema", "sys"];
/// The tables that gh-ost and pt-online-schema-change work in start with `_` and end with one of these.
const SHADOW_SUFFIXES: [&str; 6] = ["_gho", "_ghc", "_ghk", "_del", "_new", "_old"];
/// The `time_zone` that writes a DATETIME with no offset.
const NO_ZONE: &str = "none";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// `table` or `database.table`, with `*` as a wildcard.
    pub table: String,
    /// May hold `{column}`, `{column:month}`, `{@table}` and `{@database}`. Without it, the table's name.
    pub index: Option<String>,
    pub include: Option<Vec<String>>,
    #[serde(default)]
    pub exclude: Vec<String>,
    /// Column to field name.
    #[serde(default)]
    pub rename: BTreeMap<String, String>,
    /// The columns of a NOT NULL unique key, in place of the primary key.
    pub id: Option<Vec<String>>,
    pub routing: Option<String>,
    /// The zone of the DATETIME columns, or `none`.
    pub time_zone: Option<String>,
    #[serde(default)]
    pub keep_deleted: bool,
    /// Tables merged into one index never share a key, so ids need no table name.
    #[serde(default)]
    pub unique_keys: bool,
    #[serde(default)]
    pub searchable_json: Vec<String>,
    /// A SQL condition that a row must meet to have a document.
    pub filter: Option<String>,
    /// Set by [`Self::in_database`]. A database's name may hold a dot, so `table` alone cannot show where it ends.
    #[serde(skip)]
    pub default_database: String,
}

impl Rule {
    /// The same rule with `table` as `database.table`, unless it names its database already.
    pub fn in_database(&self, database: &str) -> Rule {
        let is_qualified = database.is_empty() || self.table.contains('.');
        let table = if is_qualified { self.table.clone() } else { format!("{database}.{}", self.table) };
        Rule { table, default_database: database.to_owned(), ..self.clone() }
    }

    /// Whether the rule keeps some columns or rows out of the index.
    pub fn restricts(&self) -> bool {
        self.include.is_some() || !self.exclude.is_empty() || self.filter.is_some()
    }

    /// A digest of every key but `table`. It stays the same from one release to the next.
    pub fn digest(&self) -> String {
        digest_of(&self.description())
    }

    /// What digests and fingerprints are made from. Stores hold those, so a change here copies every table again.
    ///
    /// A new key must be appended, and only when it is not at its default.
    pub(in crate::document) fn description(&self) -> Value {
        let Self {
            table: _,
            default_database: _,
            index,
            include,
            exclude,
            rename,
            id,
            routing,
            time_zone: _,
            keep_deleted,
            unique_keys,
            searchable_json,
            filter,
        } = self;
        json!({
            "table": "",
            "index": index,
            "include": include,
            "exclude": exclude,
            "rename": rename,
            "id": id,
            "routing": routing,
            "time_zone": self.zone_name(),
            "keep_deleted": keep_deleted,
            "unique_keys": unique_keys,
            "searchable_json": searchable_json,
            "filter": filter,
        })
    }

    pub fn matches(&self, default_database: &str, table: &TableName) -> bool {
        let (database, name) = split_name(&self.table, default_database);
        let is_system = || SYSTEM_DATABASES.contains(&table.database.as_str());
        let is_shadow = || table.table.starts_with('_') && SHADOW_SUFFIXES.iter().any(|end| table.table.ends_with(end));
        database.map_or(default_database == table.database, |database| glob(database, &table.database))
            && glob(name, &table.table)
            && !(self.has_wildcard() && is_system())
            && !(name.contains('*') && (is_shadow() || table.table.starts_with("#sql")))
    }

    pub fn has_wildcard(&self) -> bool {
        self.table.contains('*')
    }

    pub fn exact_table(&self, default_database: &str) -> Option<TableName> {
        let (database, name) = split_name(&self.table, default_database);
        (!self.has_wildcard()).then(|| TableName::new(database.unwrap_or(default_database), name))
    }

    /// The table's index, with `*` for each part that depends on the row.
    pub fn index_pattern(&self, table: &TableName) -> String {
        index_name::fill(&self.template().unwrap_or_default(), table, "*")
    }

    /// Whether ids start with `database.table`. Only the rules decide, so that no id changes when a table appears.
    pub fn merges(&self, all: &[Rule]) -> bool {
        if self.unique_keys {
            return false;
        }
        let (database, name) = self.names();
        let template = self.template().unwrap_or_default();
        let separates_tables = |(other_database, other_name): (Option<&str>, &str)| {
            let one_database = database == other_database && !database.is_some_and(|database| database.contains('*'));
            let one_name = name == other_name && !name.contains('*');
            (one_database || template.contains(&Part::Database)) && (one_name || template.contains(&Part::Table))
        };
        let all_indices = self.all_indices();
        let shares_index = |other: &Rule| {
            other.table != self.table
                && overlap(&all_indices, &other.all_indices())
                && !(separates_tables(other.names()) && other.template().is_ok_and(|other| other == template))
        };
        !separates_tables((database, name)) || all.iter().any(shares_index)
    }

    /// Checks all that can be checked without a table.
    pub fn validate(&self) -> Result<(), Fault> {
        let (database, name) = self.names();
        if name.is_empty() || database == Some("") {
            return Err(self.fault("names no table", "write `table` or `database.table`"));
        }
        self.validate_index()?;
        self.zone()?;
        if let Some(condition) = &self.filter {
            filter::parse(condition).map_err(|problem| self.filter_fault(&problem))?;
        }
        for (key, columns) in [("include", &self.include), ("id", &self.id)] {
            if columns.as_ref().is_some_and(Vec::is_empty) {
                return Err(self.fault(&format!("has an empty `{key}`"), "name a column there, or remove the key"));
            }
        }
        for (column, field) in &self.rename {
            if let Some(reason) = mapping::unusable_name(field) {
                return Err(
                    self.fault(&format!("renames `{column}` to `{field}`, but {reason}"), "choose another name")
                );
            }
        }
        Ok(())
    }

    fn validate_index(&self) -> Result<(), Fault> {
        let template = self.template()?;
        let sample = index_name::fill(&template, &TableName::new("database", "table"), "value");
        if let Err(problem) = check_index_name(&sample) {
            return Err(self.fault(&format!("has an unusable `index`: {problem}"), "choose another name"));
        }
        if template.iter().all(|part| matches!(part, Part::Column(..))) {
            let cause = "has an `index` made of columns alone, so a row could name any index of the cluster";
            return Err(self.fault(cause, "add fixed text, as in \"results-{billing_period}\""));
        }
        Ok(())
    }

    fn names(&self) -> (Option<&str>, &str) {
        split_name(&self.table, &self.default_database)
    }

    /// A wildcard pattern that matches every index that the rule can write to.
    fn all_indices(&self) -> String {
        let (database, name) = self.names();
        self.index_pattern(&TableName::new(database.unwrap_or("*"), name))
    }

    pub(in crate::document) fn template(&self) -> Result<Vec<Part<&str>>, Fault> {
        index_name::parse(self.index.as_deref().unwrap_or("{@table}")).map_err(|problem| {
            let remedy = "use fixed text with {column}, {column:month}, {@table} or {@database}";
            self.fault(&format!("has an unusable `index`: {problem}"), remedy)
        })
    }

    fn zone_name(&self) -> Option<&str> {
        self.time_zone.as_deref().filter(|&name| name != NO_ZONE)
    }

    pub(in crate::document) fn zone(&self) -> Result<Option<TimeZone>, Fault> {
        let parse = |name: &str| {
            jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(name).map_err(|_| {
                let remedy =
                    "give a name such as Asia/Bangkok (with tzdata installed), an offset such as +07:00, or none";
                self.fault(&format!("has the unknown time_zone {name:?}"), remedy)
            })
        };
        self.zone_name().map(parse).transpose()
    }

    pub(in crate::document) fn filter_fault(&self, problem: &str) -> Fault {
        let remedy =
            "compare columns and constants with =, <>, <, >, IN, BETWEEN or IS NULL, joined by AND, OR and NOT";
        self.fault(&format!("has an unusable `filter`: {problem}"), remedy)
    }

    pub(in crate::document) fn fault(&self, problem: &str, remedy: &str) -> Fault {
        Fault::new(format!("The rule for {:?} {problem}", self.table), remedy)
    }
}

pub fn digest_of(description: &Value) -> String {
    hex::encode(&Sha256::digest(description.to_string())[..16])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(table: &str, index: Option<&str>) -> Rule {
        Rule { table: table.into(), index: index.map(Into::into), ..Rule::default() }
    }

    #[test]
    fn wildcards_pass_over_shadow_and_system_tables() {
        let matches = |pattern, database, table| rule(pattern, None).matches("shop", &TableName::new(database, table));
        assert!(
            matches("*", "shop", "bill_old") && matches("*.bill", "eu", "bill") && matches("_t_new", "shop", "_t_new")
        );
        assert!(
            !matches("*", "shop", "_bill_gho") && !matches("*.*", "mysql", "user") && !matches("b?ll*", "shop", "bill")
        );
    }

    #[test]
    fn ids_name_the_table_only_where_tables_can_meet() {
        let merges = |rules: &[Rule]| rules[0].merges(rules);
        assert!(!merges(&[rule("a", None), rule("b", None)]));
        assert!(!merges(&[rule("t_*", None), rule("t_1", None)]));
        assert!(!merges(&[rule("a", Some("a-{month}")), rule("b", Some("b-{month}"))]));
        assert!(!merges(&[rule("*.*", Some("{@database}.{@table}"))]));
        assert!(!merges(&[Rule { unique_keys: true, ..rule("t_*", Some("all")) }]));
        assert!(merges(&[rule("t_*", Some("all"))]));
        assert!(merges(&[rule("shard_*.t", None)]));
        assert!(merges(&[rule("eu.t", None), rule("us.t", None)]));
        assert!(merges(&[rule("a", None), rule("b", Some("A"))]));
        assert!(merges(&[rule("a", Some("r-{month}")), rule("b", Some("r-2026"))]));
    }

    #[test]
    fn a_dot_in_the_default_database_does_not_split_it() {
        for typed in ["bill", "shop.example.bill"] {
            let rule = rule(typed, None).in_database("shop.example");
            assert_eq!(rule.table, "shop.example.bill");
            assert_eq!(rule.exact_table("shop.example"), Some(TableName::new("shop.example", "bill")));
            assert_eq!(rule.all_indices(), "bill");
        }
        let other = rule("shop.bill", None).in_database("shop.example");
        assert_eq!(other.exact_table("shop.example"), Some(TableName::new("shop", "bill")));
    }

    #[test]
    fn unusable_index_templates_are_refused() {
        for index in ["", "{month}", "a-{", "a}", "a b", "a-{at:week}", "a-{@shard}", "_a", "a*"] {
            assert!(rule("t", Some(index)).validate().is_err(), "{index}");
        }
        assert_eq!(rule("t", Some("{@table}-{at:month}")).validate(), Ok(()));
    }
}
