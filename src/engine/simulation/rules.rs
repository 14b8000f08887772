//! Two small tables under each combination of rule settings, with their real plans.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::mysql::{Form, KEYS, Row, TABLES, key_text};
use crate::document::{self, Change, Column, KeyPart, Kind, Layout, Place, Places, Plan, Rule, Target, id_head};
use crate::engine::{Design, View, ViewSpec};
use crate::table::TableName;

pub const ID_PREFIX: &str = "eu-";
/// Ids are numbered. Those from here on are another writer's.
pub const OUR_IDS: usize = TABLES * KEYS;
const NAMES: [&str; TABLES] = ["a", "b"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    OwnIndices,
    /// One index, whose ids include the table's name.
    NamedIds,
    UniqueKeys,
    /// One index, and only the first table has `unique_keys`.
    Mixed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub sharing: Sharing,
    pub is_dated: bool,
    pub is_routed: bool,
    pub is_filtered: bool,
    pub is_archive: bool,
}

impl Shape {
    pub fn choose(random: &mut fastrand::Rng) -> Self {
        use Sharing::*;
        let sharing = [OwnIndices, OwnIndices, NamedIds, Mixed, UniqueKeys, UniqueKeys, UniqueKeys][random.usize(..7)];
        let [is_dated, is_routed, is_filtered, is_archive] = [30, 30, 30, 20].map(|percent| random.u8(..100) < percent);
        Self { sharing, is_dated, is_routed, is_filtered, is_archive }
    }
}

pub struct Rules {
    pub shape: Shape,
    pub specs: [ViewSpec; TABLES],
    pub ids: Vec<String>,
    /// By table, in the narrow form and in the wide one.
    designs: [[Arc<Design>; 2]; TABLES],
}

impl Rules {
    /// Seeds share them, since compiling the plans takes longer than a seed does.
    pub fn of(shape: Shape) -> &'static Self {
        static COMPILED: Mutex<BTreeMap<Shape, &Rules>> = Mutex::new(BTreeMap::new());
        COMPILED.lock().entry(shape).or_insert_with(|| Box::leak(Box::new(Self::compile(shape))))
    }

    fn compile(shape: Shape) -> Self {
        let specs = std::array::from_fn(|table| spec(shape, table));
        let designs = specs.each_ref().map(|spec| [false, true].map(|is_wide| design(spec, is_wide)));
        let ours = (0..OUR_IDS).map(|id| designs[id / KEYS][0].plan.id(&key_text(id % KEYS)));
        // The first looks like ours, and only its low version shows that it is not.
        let ids = ours.chain([designs[0][0].plan.id("99"), "us-1".into()]).collect();
        Self { shape, specs, ids, designs }
    }

    pub fn design(&self, table: usize, form: Form) -> &Arc<Design> {
        &self.designs[table][usize::from(form == Form::Wide)]
    }

    pub fn table_of(&self, view: &View) -> usize {
        self.table_named(view.table())
    }

    pub fn table_named(&self, name: &TableName) -> usize {
        usize::from(name.table != NAMES[0])
    }

    pub fn has_unique_keys(&self) -> bool {
        self.shape.sharing == Sharing::UniqueKeys
    }

    /// The number of the row's id.
    pub fn id(&self, table: usize, key: usize) -> usize {
        if self.has_unique_keys() { key } else { table * KEYS + key }
    }

    /// The readers' name of the row's index.
    pub fn index(&self, table: usize, month: u8) -> &'static str {
        let names = match (self.shape.sharing, table) {
            (Sharing::OwnIndices, 0) => ["a", "a-0", "a-1"],
            (Sharing::OwnIndices, _) => ["b", "b-0", "b-1"],
            _ => ["all", "all-0", "all-1"],
        };
        names[if self.shape.is_dated { 1 + usize::from(month) } else { 0 }]
    }

    pub fn routing(&self, row: &Row) -> Option<u8> {
        self.shape.is_routed.then_some(row.region)
    }

    /// None unless documents can move.
    pub fn place(&self, table: usize, row: &Row) -> Option<Place> {
        let index = self.shape.is_dated.then(|| self.index(table, row.month).into());
        let routing = self.routing(row).map(|region| ["0", "1", "2"][usize::from(region)].into());
        (index.is_some() || routing.is_some()).then_some(Place { index, routing })
    }

    /// What a SELECT makes of the row.
    pub fn selected(&self, table: usize, key: usize, row: &Row) -> Change {
        if row.is_filtered_out { self.delete(table, key, row) } else { self.write(table, key, row, None) }
    }

    pub fn write(&self, table: usize, key: usize, row: &Row, vacated: Option<Place>) -> Change {
        let places =
            self.place(table, row).map(|place| Places { current: Some(place), vacated: Vec::from_iter(vacated) });
        Change { key: key_text(key), row: Some(document::Row::Rendered(row.render())), places: places.map(Box::new) }
    }

    pub fn delete(&self, table: usize, key: usize, row: &Row) -> Change {
        let places = self.place(table, row).map(|place| Box::new(Places { current: None, vacated: vec![place] }));
        Change { key: key_text(key), row: None, places }
    }
}

fn spec(shape: Shape, table: usize) -> ViewSpec {
    let name = TableName::new("shop", NAMES[table]);
    let stem = if shape.sharing == Sharing::OwnIndices { NAMES[table] } else { "all" };
    let unique_keys = shape.sharing == Sharing::UniqueKeys || (shape.sharing == Sharing::Mixed && table == 0);
    let rule = Rule {
        table: format!("{name}*"),
        index: Some(if shape.is_dated { format!("{stem}-{{month}}") } else { stem.into() }),
        routing: shape.is_routed.then(|| "region".into()),
        filter: shape.is_filtered.then(|| "hidden = 0".into()),
        keep_deleted: shape.is_archive,
        unique_keys,
        ..Rule::default()
    };
    let merged = shape.sharing != Sharing::OwnIndices && !unique_keys;
    let (index, id_head) = (rule.index_pattern(&name), id_head(ID_PREFIX, merged.then_some(&name)).into());
    ViewSpec { table: name, rule: Arc::new(rule), index, merged, id_head, addressing: String::new() }
}

fn design(spec: &ViewSpec, is_wide: bool) -> Arc<Design> {
    let column = |name: &str| Column {
        name: name.into(),
        kind: Kind::Integer { bytes: 4, unsigned: false },
        sql_type: "int".into(),
        nullable: false,
        max_bytes: 0,
        collation: None,
        generated: None,
    };
    let layout = Layout {
        name: spec.table.clone(),
        columns: ["id", "month", "region", "hidden"]
            .into_iter()
            .chain(is_wide.then_some("added"))
            .map(column)
            .collect(),
        keys: vec![vec![KeyPart { column: 0, descending: false }]],
        versioned: false,
        estimated_rows: 0,
        estimated_row_bytes: 0,
    };
    let target = Target { id_prefix: ID_PREFIX, merged: spec.merged, ..Target::default() };
    let plan = Plan::compile(Arc::new(layout), &spec.rule, target).expect("the rule fits the table");
    let fingerprint = plan.fingerprint();
    Arc::new(Design { plan: Arc::new(plan), mappings: serde_json::Value::Null, cascades: Vec::new(), fingerprint })
}
