//! A table's layout, its rule and its index's mapping, compiled once into all that each row needs.

use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;
use jiff::tz::TimeZone;
use serde_json::{Map, Value, json};

use super::cell::Cell;
use super::field::{Field, Form};
use super::filter::{self, Condition, Test, Truth};
use super::index_name::{self, Part, check_index_name};
use super::mapping::{self, Found};
use super::rule::digest_of;
use super::{Column, Kind, Layout, Place, Rule, UniqueKey, id};
use crate::fault::Fault;

/// What a plan must know of the index that it writes to.
#[derive(Clone, Copy, Default)]
pub struct Target<'a> {
    pub id_prefix: &'a str,
    /// Whether ids start with `database.table`.
    pub merged: bool,
    /// The index's `mappings` object. For a dated rule it is the newest index's, which new indices inherit.
    pub existing: Option<&'a Value>,
    /// The readers' name and the `mappings` of every existing index of a dated rule.
    pub siblings: &'a [(String, Value)],
    /// Whether the cluster has the field type `unsigned_long`.
    pub unsigned_long: bool,
}

pub struct Plan {
    pub(super) layout: Arc<Layout>,
    pub(super) rule: Rule,
    /// One for each column. `None` for those that the rule leaves out.
    pub(super) fields: Vec<Option<Field>>,
    /// Replaces `fields` for each dated index that wants other forms, by the readers' name.
    sibling_fields: BTreeMap<String, Vec<Option<Field>>>,
    /// The columns that a document, its address or the filter depends on, in order.
    pub(super) needed: Vec<usize>,
    /// Those of them that decide whether a row has a document, and where.
    pub(super) deciding: Vec<usize>,
    /// Whether any of `needed` is a generated column.
    pub(super) has_generated_columns: bool,
    pub(super) key: UniqueKey,
    /// What stands before the key in every id.
    pub(super) id_head: String,
    pub(super) merged: bool,
    pub(super) zone: Option<TimeZone>,
    /// Empty unless the index depends on the row.
    index: Vec<Part<usize>>,
    pub(super) routing: Option<usize>,
    filter: Option<Condition<Test>>,
    warnings: Vec<String>,
    missing_properties: Map<String, Value>,
}

impl Plan {
    pub fn compile(layout: Arc<Layout>, rule: &Rule, target: Target) -> Result<Plan, Fault> {
        let mut misfits = Vec::new();
        let plan = Self::bind(layout, rule, target, &mut misfits)?;
        misfits.into_iter().next().map_or(Ok(plan), Err)
    }

    /// Every way in which the index's mapping cannot take the table.
    pub fn misfits(layout: &Arc<Layout>, rule: &Rule, target: Target) -> Vec<Fault> {
        let mut misfits = Vec::new();
        let fault = Self::bind(layout.clone(), rule, target, &mut misfits).err();
        misfits.into_iter().chain(fault).collect()
    }

    /// The plan is whole only if nothing was added to `misfits`.
    fn bind(layout: Arc<Layout>, rule: &Rule, target: Target, misfits: &mut Vec<Fault>) -> Result<Plan, Fault> {
        rule.validate()?;
        let binder = Binder { layout: &layout, rule };
        let (key, index) = (binder.key()?, binder.index()?);
        let routing = rule.routing.as_ref().map(|name| binder.address_column(name, "routing")).transpose()?;
        let mut deciding: Vec<usize> = key.iter().map(|part| part.column).chain(routing).collect();
        deciding.extend(index.iter().filter_map(|part| if let Part::Column(at, _) = part { Some(at) } else { None }));
        let filter = rule.filter.as_ref().map(|text| filter::parse(text)?.bind(&layout, &mut deciding));
        let mut plan = Plan {
            layout: layout.clone(),
            rule: rule.clone(),
            fields: Vec::new(),
            sibling_fields: BTreeMap::new(),
            needed: deciding.clone(),
            deciding,
            has_generated_columns: false,
            key,
            id_head: binder.id_head(target)?,
            merged: target.merged,
            zone: rule.zone()?,
            index,
            routing,
            filter: filter.transpose().map_err(|flaw| rule.filter_fault(&flaw))?,
            warnings: Vec::new(),
            missing_properties: Map::new(),
        };
        let searchable = binder.searchable_json()?;
        for (ordinal, name) in binder.field_names()?.iter().enumerate() {
            let field = name.as_ref().map(|name| plan.field(ordinal, name, searchable.contains(&ordinal), target));
            plan.needed.extend(field.is_some().then_some(ordinal));
            plan.fields.push(field.and_then(|field| field.map_err(|misfit| misfits.push(misfit)).ok()));
        }
        target.siblings.iter().for_each(|(index, mappings)| plan.add_sibling(index, mappings));
        plan.needed.sort_unstable();
        plan.needed.dedup();
        plan.has_generated_columns = plan.needed.iter().any(|&at| layout.columns[at].generated.is_some());
        if routing.is_none() && target.existing.is_some_and(|mappings| mappings["_routing"]["required"] == true) {
            let cause = format!("The index of {} requires routing, and no rule gives any", layout.name);
            return Err(Fault::new(cause, "set `routing` in the table's rule"));
        }
        Ok(plan)
    }

    fn field(&mut self, ordinal: usize, name: &str, searchable: bool, target: Target) -> Result<Field, Fault> {
        let Column { name: column_name, kind, sql_type, .. } = &self.layout.columns[ordinal];
        let subject = |mapped: &str| {
            format!(
                "Column `{column_name}` of {} is {sql_type}, and the index maps `{name}` as {mapped}",
                self.layout.name
            )
        };
        let refusal = |mapped: &str| {
            let remedy = "run `binlog2es reindex --fresh-mapping`, or exclude or rename the column in a rule";
            Fault::new(format!("{}, which takes none of its values", subject(mapped)), remedy)
        };
        let form = match target.existing.map_or(Found::Missing, |mappings| mapping::find(mappings, name)) {
            Found::Missing => {
                let is_key = self.key.iter().any(|part| part.column == ordinal);
                let default = || mapping::default_for(kind, is_key, target.unsigned_long);
                self.missing_properties
                    .insert(name.into(), if searchable { mapping::searchable_json() } else { default() });
                Form::Plain
            }
            Found::Blocked(parent) => return Err(refusal(&format!("a member of a {parent} field"))),
            Found::Mapped(mapped) => {
                let mut described = mapping::type_of(mapped).to_owned();
                described.extend(mapped["format"].as_str().map(|format| format!(" ({format})")));
                let fit = mapping::judge(&self.layout.columns[ordinal], mapped).ok_or_else(|| refusal(&described))?;
                let unsearchable = "is not searchable until `binlog2es reindex --fresh-mapping` has run";
                let flaw = if searchable && mapping::is_disabled(mapped) { Some(unsearchable) } else { fit.flaw };
                self.warnings.extend(flaw.map(|flaw| format!("{}, which {flaw}", subject(&described))));
                fit.form
            }
        };
        Ok(Field::new(name, kind, form, self.zone.as_ref()))
    }

    fn add_sibling(&mut self, index: &str, mappings: &Value) {
        let mut fields = self.fields.clone();
        for (column, field) in self.layout.columns.iter().zip(&mut fields) {
            let Some(field) = field else { continue };
            match wanted_form(column, field, mappings) {
                Some(form) => field.form = form,
                None => self.warnings.push(format!(
                    "Column `{}` of {} is {}, and the mapping of `{}` in {index} takes none of its values, \
                     so the rows of that index become dead letters",
                    column.name, self.layout.name, column.sql_type, field.name
                )),
            }
        }
        if forms(&fields) != forms(&self.fields) {
            self.sibling_fields.insert(index.to_owned(), fields);
        }
    }

    /// The fields in the forms that this index wants. `index` is that of a [`Place`].
    #[inline]
    pub(super) fn fields_for(&self, index: Option<&str>) -> &[Option<Field>] {
        index.and_then(|index| self.sibling_fields.get(index)).unwrap_or(&self.fields)
    }

    /// Whether the plan already writes the forms that this index wants. If not, compile it again with that sibling.
    pub fn fits(&self, index: &str, mappings: &Value) -> bool {
        let mut columns = self.layout.columns.iter().zip(&self.fields).zip(self.fields_for(Some(index)));
        columns.all(|((column, default), written)| {
            let Some((default, written)) = default.as_ref().zip(written.as_ref()) else { return true };
            wanted_form(column, default, mappings).is_none_or(|form| form == written.form)
        })
    }

    /// The text that every id starts with: the prefix, and the table's name if ids have it.
    pub fn id_head(&self) -> &str {
        &self.id_head
    }

    /// The name of each column that is in the document, and of its field.
    pub fn written_fields(&self) -> Vec<(&str, &str)> {
        let columns = self.layout.columns.iter().zip(&self.fields);
        columns.filter_map(|(column, field)| Some((&*column.name, &*field.as_ref()?.name))).collect()
    }

    /// The names of the columns that `include` and `exclude` keep out of the document.
    pub fn omitted_columns(&self) -> Vec<&str> {
        let columns = self.layout.columns.iter().zip(&self.fields);
        columns.filter(|(_, field)| field.is_none()).map(|(column, _)| &*column.name).collect()
    }

    /// The first DATETIME column of the document, if the rule has no `time_zone`, not even `none`.
    pub fn has_zoneless_datetime(&self) -> Option<&str> {
        let mut columns = self.layout.columns.iter().zip(&self.fields);
        let found = columns.find(|(column, field)| field.is_some() && matches!(column.kind, Kind::DateTime { .. }));
        found.filter(|_| self.rule.time_zone.is_none()).map(|(column, _)| &*column.name)
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// The fields whose existing mapping refuses or distorts some values.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The `properties` to add to the index before a document is written.
    pub fn missing_properties(&self) -> &Map<String, Value> {
        &self.missing_properties
    }

    /// Changes with anything that decides how stored rows decode, or what their documents are.
    ///
    /// Stores hold it, and a table is copied again when it differs. So it must not change from one release to the next.
    pub fn fingerprint(&self) -> String {
        let describe = |(column, field): (&Column, &Option<Field>)| {
            let Column { name, sql_type, nullable, collation, generated, kind, .. } = column;
            json!([name, sql_type, nullable, collation, generated, kind.is_json(), field.as_ref().map(|f| &f.form)])
        };
        let columns: Vec<_> = self.layout.columns.iter().zip(&self.fields).map(describe).collect();
        let key: Vec<_> = self.key.iter().map(|part| (part.column, part.descending)).collect();
        let mut parts = vec![
            json!(columns),
            json!(key),
            json!(self.layout.versioned),
            self.rule.description(),
            json!(self.id_head),
        ];
        parts.extend(self.sibling_fields.iter().map(|(index, fields)| json!([index, forms(fields)])));
        digest_of(&parts.into())
    }

    /// Whether the index or the routing depends on the row.
    pub fn moves(&self) -> bool {
        !self.index.is_empty() || self.routing.is_some()
    }

    pub fn keeps_deleted(&self) -> bool {
        self.rule.keep_deleted
    }

    /// Whether a document can have to go although its row stays.
    pub fn can_leave_documents(&self) -> bool {
        self.moves() || self.filter.is_some()
    }

    /// Whether the filter lets a row through. `None` if a cell that it needs cannot be read.
    #[inline]
    pub(super) fn admits<'a>(&self, cell: &impl Fn(usize) -> Option<Cell<'a>>, scratch: &mut Vec<u8>) -> Option<bool> {
        let Some(filter) = &self.filter else { return Some(true) };
        Some(filter.evaluate(&self.layout.columns, cell, scratch)? == Truth::True)
    }

    /// `Some(None)` for a plan whose rows never move, and `None` if a cell that it needs cannot be read.
    #[inline]
    pub(super) fn place_from<'a>(
        &self,
        cell: &impl Fn(usize) -> Option<Cell<'a>>,
        scratch: &mut Vec<u8>,
    ) -> Option<Option<Place>> {
        if !self.moves() {
            return Some(None);
        }
        let mut index = CompactString::default();
        for part in &self.index {
            match *part {
                Part::Literal(ref text) => index.push_str(text),
                Part::Column(at, date_bytes) => {
                    index_name::push_value(&self.layout.columns[at], cell(at)?, date_bytes, &mut index, scratch)?;
                }
                Part::Table | Part::Database => {}
            }
        }
        let routing = match self.routing {
            Some(at) => self.text_of(at, cell(at)?, scratch)?.into(),
            None => CompactString::default(),
        };
        let unless_empty = |text: CompactString| (!text.is_empty()).then_some(text);
        Some(Some(Place { index: unless_empty(index), routing: unless_empty(routing) }))
    }
}

fn forms(fields: &[Option<Field>]) -> Vec<&Form> {
    fields.iter().flatten().map(|field| &field.form).collect()
}

/// The form in which an index wants a column, or `None` if it takes no value of it.
fn wanted_form(column: &Column, default: &Field, mappings: &Value) -> Option<Form> {
    match mapping::find(mappings, &default.name) {
        // The field will be added with the newest index's mapping.
        Found::Missing => Some(default.form.clone()),
        Found::Mapped(mapped) => mapping::judge(column, mapped).map(|fit| fit.form),
        Found::Blocked(_) => None,
    }
}

/// Finds the columns that a rule names in one table.
struct Binder<'a> {
    layout: &'a Layout,
    rule: &'a Rule,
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
    fn address_column(&self, name: &str, setting: &str) -> Result<usize, Fault> {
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

    fn key(&self) -> Result<UniqueKey, Fault> {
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

    fn id_head(&self, target: Target) -> Result<String, Fault> {
        let mut head = target.id_prefix.to_owned();
        if target.merged {
            head.extend([&id::escape_part(&self.layout.name.to_string()), ":"]);
        }
        if head.len() > id::MAX_HEAD_BYTES {
            let cause = format!("The ids of {} would start with {} bytes before the key", self.layout.name, head.len());
            return Err(Fault::new(cause, "shorten id_prefix"));
        }
        Ok(head)
    }

    fn index(&self) -> Result<Vec<Part<usize>>, Fault> {
        let (table, template) = (&self.layout.name, self.rule.template()?);
        check_index_name(&index_name::fill(&template, table, "x")).map_err(|flaw| {
            Fault::new(format!("{table} has no index: {flaw}"), "set `index` in a rule for the table")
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

    fn searchable_json(&self) -> Result<Vec<usize>, Fault> {
        let ordinals = self.columns(&self.rule.searchable_json, "searchable_json")?;
        match ordinals.iter().map(|&at| &self.layout.columns[at]).find(|column| !column.kind.is_json()) {
            Some(Column { name, sql_type, .. }) => Err(self
                .rule
                .fault(&format!("names `{name}` in `searchable_json`, but it is {sql_type}"), "take it out")),
            None => Ok(ordinals),
        }
    }

    /// Each column's field name, or `None` if it is left out.
    fn field_names(&self) -> Result<Vec<Option<String>>, Fault> {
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
