//! Finds the columns that a rule names in one table, and refuses a rule that does not fit the table.

use std::collections::BTreeMap;

use super::{Target, id};
use crate::document::rule::index_name::{self, Part, check_index_name};
use crate::document::{Column, Layout, Rule, UniqueKey, mapping};
use crate::fault::Fault;

pub struct Binder<'a> {
    pub layout: &'a Layout,
    pub rule: &'a Rule,
}

impl Binder<'_> {
    fn column(&self, name: &str, setting: &str) -> Result<usize, Fault> {
        self.layout.find(name).ok_or_else(|| {
            let cause = format!("names `{name}` in `{setting}`, but {} has no such column", self.layout.name);
            self.rule.fault(&cause, "correct the name, or take it out of the rule")
        })
    }

    fn columns(&self, names: &[String], setting: &str) -> Result<Vec<usize>, Fault> {
        names.iter().map(|name| self.column(name, setting)).collect()
    }

    /// A column whose values show in a document's id, routing or index.
    pub fn address_column(&self, name: &str, setting: &str) -> Result<usize, Fault> {
        let ordinal = self.column(name, setting)?;
        let remedy = format!("set `{setting}` to use another column");
        if self.columns(&self.rule.exclude, "exclude")?.contains(&ordinal) {
            let cause =
                format!("excludes `{name}` of {}, whose values would still show in the {setting}", self.layout.name);
            return Err(self.rule.fault(&cause, &format!("{remedy}, or do not exclude it")));
        }
        let Column { kind, sql_type, .. } = &self.layout.columns[ordinal];
        if !kind.is_scalar() {
            let cause = format!("takes its {setting} from `{name}` of {}, which is {sql_type}", self.layout.name);
            return Err(self.rule.fault(&cause, &remedy));
        }
        Ok(ordinal)
    }

    pub fn key(&self) -> Result<UniqueKey, Fault> {
        let table = &self.layout.name;
        let key = match &self.rule.id {
            None => self.layout.keys.first().cloned().ok_or_else(|| {
                let cause = format!("{table} has neither a primary key nor a unique key of NOT NULL columns");
                let column = "row_id BIGINT UNSIGNED NOT NULL AUTO_INCREMENT INVISIBLE PRIMARY KEY";
                Fault::new(cause, format!("ALTER TABLE {} ADD COLUMN {column}", table.quoted()))
            })?,
            Some(names) => {
                let chosen = self.columns(names, "id")?;
                let in_chosen_order = |key: &UniqueKey| {
                    let parts = chosen.iter().map(|&at| key.iter().find(|part| part.column == at).copied());
                    parts.collect::<Option<UniqueKey>>().filter(|parts| key.iter().all(|part| parts.contains(part)))
                };
                self.layout.keys.iter().find_map(in_chosen_order).ok_or_else(|| {
                    let cause = format!("has id = {names:?}, which is not a unique key of NOT NULL columns in {table}");
                    self.rule.fault(&cause, "name the columns of such a key, or add one")
                })?
            }
        };
        for part in &key {
            self.address_column(&self.layout.columns[part.column].name, "id")?;
        }
        Ok(key)
    }

    pub fn id_head(&self, target: Target) -> Result<String, Fault> {
        let head = id::id_head(target.id_prefix, target.merged.then_some(&self.layout.name));
        if head.len() > id::MAX_HEAD_BYTES {
            let cause = format!("The ids of {} would start with {} bytes before the key", self.layout.name, head.len());
            return Err(Fault::new(cause, "shorten id_prefix"));
        }
        Ok(head)
    }

    pub fn index(&self) -> Result<Vec<Part<usize>>, Fault> {
        let (table, template) = (&self.layout.name, self.rule.template()?);
        check_index_name(&index_name::fill(&template, table, "x")).map_err(|problem| {
            Fault::new(format!("{table} has no index: {problem}"), "set `index` in a rule for the table")
        })?;
        if !template.iter().any(|part| matches!(part, Part::Column(..))) {
            return Ok(Vec::new());
        }
        let bind = |part: &Part<&str>| {
            let &Part::Column(name, date_bytes) = part else {
                return Ok(Part::Literal(index_name::fill(std::slice::from_ref(part), table, "")));
            };
            let ordinal = self.address_column(name, "index")?;
            match index_name::unusable_column(&self.layout.columns[ordinal].kind, date_bytes) {
                Some(reason) => {
                    Err(self.rule.fault(&format!("names an index by `{name}`, but {reason}"), "correct `index`"))
                }
                None => Ok(Part::Column(ordinal, date_bytes)),
            }
        };
        template.iter().map(bind).collect()
    }

    pub fn searchable_json(&self) -> Result<Vec<usize>, Fault> {
        let ordinals = self.columns(&self.rule.searchable_json, "searchable_json")?;
        match ordinals.iter().map(|&at| &self.layout.columns[at]).find(|column| !column.kind.is_json()) {
            Some(Column { name, sql_type, .. }) => Err(self
                .rule
                .fault(&format!("names `{name}` in `searchable_json`, but it is {sql_type}"), "take it out")),
            None => Ok(ordinals),
        }
    }

    /// Each column's field name, or `None` if it is left out.
    pub fn field_names(&self) -> Result<Vec<Option<String>>, Fault> {
        let mut names: Vec<_> = self.layout.columns.iter().map(|column| Some(column.name.clone())).collect();
        for (column, field) in &self.rule.rename {
            names[self.column(column, "rename")?] = Some(field.clone());
        }
        let included = self.rule.include.as_ref().map(|names| self.columns(names, "include")).transpose()?;
        let excluded = self.columns(&self.rule.exclude, "exclude")?;
        for (ordinal, name) in names.iter_mut().enumerate() {
            if excluded.contains(&ordinal) || included.as_ref().is_some_and(|included| !included.contains(&ordinal)) {
                *name = None;
            }
        }
        self.check_field_names(&names)?;
        Ok(names)
    }

    fn check_field_names(&self, names: &[Option<String>]) -> Result<(), Fault> {
        let refusal = |column: &str, name: &str, reason: &str| {
            let cause = format!("Column `{column}` of {} cannot be the field `{name}`: {reason}", self.layout.name);
            Fault::new(cause, "give it another name with `rename` in a rule, or `exclude` it")
        };
        let mut columns = BTreeMap::new();
        for (name, column) in names.iter().zip(&self.layout.columns) {
            let Some(name) = name else { continue };
            if let Some(reason) = mapping::unusable_name(name) {
                return Err(refusal(&column.name, name, reason));
            }
            if let Some(other) = columns.insert(name.as_str(), &column.name) {
                return Err(refusal(&column.name, name, &format!("column `{other}` has that name")));
            }
        }
        for (name, column) in &columns {
            if let Some(parent) = name.match_indices('.').map(|(at, _)| &name[..at]).find(|p| columns.contains_key(p)) {
                return Err(refusal(column, name, &format!("the index would put it inside the field `{parent}`")));
            }
        }
        if columns.is_empty() {
            return Err(self.rule.fault(&format!("leaves {} no column", self.layout.name), "include at least one"));
        }
        Ok(())
    }
}
