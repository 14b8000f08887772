//! What the rows of each table map are wanted for.

use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;

use crate::document::{Decoder, Plan, RowsKind, TableMap, table_of};
use crate::engine::{Handle, SchemaState, View, ViewId};
use crate::schema::TableRules;
use crate::source::server::Cascade;
use crate::table::TableName;

/// Table ids are never reused while the server runs, so the routes of old ones would pile up.
const MOST_ROUTES: usize = 1 << 16;

#[derive(Default)]
pub struct Routes(HashMap<u64, Route>);

#[derive(Default)]
pub struct Route {
    /// The map's bytes. An id can mean another table after the server restarts.
    body: Box<[u8]>,
    version: u64,
    map: Option<TableMap>,
    pub uses: Vec<(ViewId, Use)>,
}

pub enum Use {
    Decode(Arc<Plan>, Arc<Decoder>),
    /// The view has no design, and a backfill makes up for the rows.
    Skip,
    Misfit(String),
    /// The table is a parent, whose changes can reach the view's table without a trace in the binlog.
    Cascade {
        cascade: Cascade,
        knows_columns: bool,
    },
}

impl Routes {
    pub fn get(&self, table_id: u64) -> Result<&Route> {
        self.0.get(&table_id).context("rows come without their table map")
    }

    pub fn learn(&mut self, body: &[u8], engine: &Handle, rules: &TableRules) -> Result<()> {
        let (id, database, table) = table_of(body)?;
        let version = engine.routes_version();
        if self.0.get(&id).is_none_or(|route| route.version != version || *route.body != *body) {
            let table = TableName::new(String::from_utf8_lossy(database), String::from_utf8_lossy(table));
            rules.spec(&table).into_iter().for_each(|spec| engine.discover(spec));
            self.0.insert(id, Route { body: body.into(), version, ..Route::new(&table, body, engine) });
        }
        Ok(())
    }

    /// Call between transactions.
    pub fn trim(&mut self) {
        if self.0.len() > MOST_ROUTES {
            self.0.clear();
        }
    }
}

impl Route {
    fn new(table: &TableName, body: &[u8], engine: &Handle) -> Self {
        let map = std::cell::LazyCell::new(|| TableMap::parse(body));
        let own_use = |view: &View| match (view.verified_plan(), &*map) {
            (Some(plan), Ok(map)) => plan.decoder(map).map_or_else(
                |misfit| Use::Misfit(misfit.to_string()),
                |decoder| Use::Decode(plan.clone(), Arc::new(decoder)),
            ),
            (Some(_), Err(misfit)) => Use::Misfit(misfit.to_string()),
            // It was created without a trace in the binlog.
            (None, _) if matches!(view.schema(), SchemaState::Missing) => Use::Misfit("the table is back".into()),
            (None, _) => Use::Skip,
        };
        let uses = engine.views(|view| {
            let knows_columns = !view.has_redefined_parent();
            let cascades = view.cascades().iter().filter(|cascade| cascade.parent == *table);
            let cascades = cascades.map(|cascade| Use::Cascade { cascade: cascade.clone(), knows_columns });
            let uses = (view.table() == table).then(|| own_use(view)).into_iter().chain(cascades);
            Some(Vec::from_iter(uses.map(|what| (view.id(), what))))
        });
        let uses: Vec<_> = uses.into_iter().flatten().collect();
        let map = if uses.is_empty() { None } else { TableMap::parse(body).ok() };
        Self { map, uses, ..Self::default() }
    }

    pub fn fires(&self, cascade: &Cascade, knows_columns: bool, kind: RowsKind, rows: &[u8]) -> bool {
        cascade.is_fired_by(self.map.as_ref().filter(|_| knows_columns), kind, rows)
    }
}
