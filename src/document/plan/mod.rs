//! A plan: a table's layout, its rule and its index's mapping, compiled once for use on every row.

mod address;
mod binder;
pub mod id;

use std::collections::BTreeMap;
use std::sync::Arc;

use compact_str::CompactString;
use jiff::tz::TimeZone;
use serde_json::{Map, Value, json};

use self::binder::Binder;
use crate::document::mapping::field::{Field, Form};
use crate::document::mapping::{self, Found};
use crate::document::rule::digest_of;
use crate::document::rule::filter::{self, Condition, Test, Truth};
use crate::document::rule::index_name::{self, Part};
use crate::document::value::cell::Cell;
use crate::document::{Column, Kind, Layout, Place, Rule, UniqueKey};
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
    pub(in crate::document) layout: Arc<Layout>,
    pub(in crate::document) rule: Rule,
    /// One for each column. `None` for those that the rule leaves out.
    pub(in crate::document) fields: Vec<Option<Field>>,
    /// Replaces `fields` for each dated index that wants other forms, by the readers' name.
    sibling_fields: BTreeMap<String, Vec<Option<Field>>>,
    /// The columns that a document, its address or the filter depends on, in order.
    pub(in crate::document) needed: Vec<usize>,
    /// The columns of the key, the index name, the routing and the filter.
    pub(in crate::document) placement_columns: Vec<usize>,
    /// Whether any of `needed` is a generated column.
    pub(in crate::document) has_generated_columns: bool,
    pub(in crate::document) key: UniqueKey,
    /// The text before the key in every id.
    pub(in crate::document) id_head: String,
    pub(in crate::document) merged: bool,
    pub(in crate::document) zone: Option<TimeZone>,
    /// Empty unless the index depends on the row.
    index: Vec<Part<usize>>,
    pub(in crate::document) routing: Option<usize>,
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

    /// The plan can be used only if nothing was added to `misfits`.
    fn bind(layout: Arc<Layout>, rule: &Rule, target: Target, misfits: &mut Vec<Fault>) -> Result<Plan, Fault> {
        rule.validate()?;
        let binder = Binder { layout: &layout, rule };
        let (key, index) = (binder.key()?, binder.index()?);
        let routing = rule.routing.as_ref().map(|name| binder.address_column(name, "routing")).transpose()?;
        let mut placement_columns: Vec<usize> = key.iter().map(|part| part.column).chain(routing).collect();
        placement_columns
            .extend(index.iter().filter_map(|part| if let Part::Column(at, _) = part { Some(at) } else { None }));
        let filter = rule.filter.as_ref().map(|text| filter::parse(text)?.bind(&layout, &mut placement_columns));
        let mut plan = Plan {
            layout: layout.clone(),
            rule: rule.clone(),
            fields: Vec::new(),
            sibling_fields: BTreeMap::new(),
            needed: placement_columns.clone(),
            placement_columns,
            has_generated_columns: false,
            key,
            id_head: binder.id_head(target)?,
            merged: target.merged,
            zone: rule.zone()?,
            index,
            routing,
            filter: filter.transpose().map_err(|problem| rule.filter_fault(&problem))?,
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
                let fit = mapping::fit_for(&self.layout.columns[ordinal], mapped).ok_or_else(|| refusal(&described))?;
                let unsearchable = "is not searchable until `binlog2es reindex --fresh-mapping` has run";
                let warning = if searchable && mapping::is_disabled(mapped) { Some(unsearchable) } else { fit.warning };
                self.warnings.extend(warning.map(|warning| format!("{}, which {warning}", subject(&described))));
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
    pub(in crate::document) fn fields_for(&self, index: Option<&str>) -> &[Option<Field>] {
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

    /// Whether the index depends on the row.
    pub fn has_dated_index(&self) -> bool {
        !self.index.is_empty()
    }

    /// Whether the index or the routing depends on the row.
    pub fn moves(&self) -> bool {
        self.has_dated_index() || self.routing.is_some()
    }

    pub fn keeps_deleted(&self) -> bool {
        self.rule.keep_deleted
    }

    /// Whether a document may need deleting although its row still exists.
    pub fn can_leave_documents(&self) -> bool {
        self.moves() || self.filter.is_some()
    }

    /// Whether the filter lets a row through. `None` if a cell that it needs cannot be read.
    #[inline]
    pub(in crate::document) fn passes_filter<'a>(
        &self,
        cell: &impl Fn(usize) -> Option<Cell<'a>>,
        scratch: &mut Vec<u8>,
    ) -> Option<bool> {
        let Some(filter) = &self.filter else { return Some(true) };
        Some(filter.evaluate(&self.layout.columns, cell, scratch)? == Truth::True)
    }

    /// `Some(None)` for a plan whose rows never move, and `None` if a cell that it needs cannot be read.
    #[inline]
    pub(in crate::document) fn place_from<'a>(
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
        Found::Mapped(mapped) => mapping::fit_for(column, mapped).map(|fit| fit.form),
        Found::Blocked(_) => None,
    }
}
