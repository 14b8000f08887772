//! What DDL does to each view, and how a view gets a design again.
//!
//! Stock servers log no column names, and the dictionary shows only the present. So a design is used only where no
//! statement that may change the table lies between the stream and the point at which its layout was read.

use std::sync::Arc;

use super::{Design, Engine, SchemaState, View, ViewId, ViewSpec};
use crate::document::Plan;
use crate::fault::Fault;
use crate::source::log::effect_on;
use crate::source::statement::{Effect, Statement};
use crate::state::{Cleanup, INDEX, StoredLayout, ViewRecord};

/// What a look at a table and its index has found.
#[derive(Clone)]
pub enum Verdict {
    Usable {
        design: Arc<Design>,
        /// Whether the index had no documents. It is asked only for a view that has never written.
        is_empty: bool,
        layout_is_stored: bool,
    },
    Missing,
    Unusable {
        fault: Fault,
        keys: Option<Arc<Plan>>,
    },
}

impl Verdict {
    pub fn design(&self) -> Option<&Arc<Design>> {
        if let Self::Usable { design, .. } = self { Some(design) } else { None }
    }

    pub fn fingerprint(&self) -> Option<&str> {
        self.design().map(|design| design.fingerprint.as_str())
    }
}

impl Design {
    /// Whether the design may not hold before the statement, although it holds after it.
    pub fn begins_with(&self, statement: &Statement) -> bool {
        let drops_constraint = matches!(statement, Statement::Ddl { drops_constraint: true, .. });
        let tables = self.cascades.iter().map(|cascade| &cascade.parent).chain([&self.plan.layout().name]);
        tables
            .filter_map(|table| effect_on(statement, table))
            .any(|effect| drops_constraint || matches!(effect, Effect::RedefinesColumns | Effect::Rewrites))
    }
}

impl Engine {
    /// Gives a view to a table that has appeared under a wildcard, and a second one if its index is being rebuilt.
    pub fn discover(&mut self, spec: ViewSpec) {
        if self.views().any(|view| *view.table() == spec.table) {
            return;
        }
        let rebuild = self.views().filter(|view| view.index() == spec.index).find_map(View::rebuild);
        for rebuild in [None].into_iter().chain(rebuild.map(Some)) {
            self.add_new_view(spec.clone(), rebuild);
        }
    }

    pub(super) fn add_new_view(&mut self, spec: ViewSpec, rebuild: Option<crate::state::Rebuild>) {
        let record = ViewRecord::new(spec.table.clone(), spec.index.clone(), rebuild);
        let view = self.add_view(View::new(spec, Some(record), self.windows.open()));
        self.invalidate_schema(view, Cleanup::All);
    }

    /// Takes in a statement of the binlog. The layouts of the views in `unchanged` are known to be the same after it.
    pub fn apply_ddl(&mut self, statement: &Statement, unchanged: &[ViewId]) {
        let (adds_cascade, is_about_one_table) = match statement {
            Statement::Ddl { adds_cascade, tables, .. } => (*adds_cascade, tables.len() == 1),
            _ => (false, false),
        };
        for id in self.ids(|_| true) {
            let view = &self.views[id];
            let own = effect_on(statement, view.table());
            let on_parents = view.cascades().iter().map(|cascade| effect_on(statement, &cascade.parent));
            let redefines_parent = on_parents.clone().flatten().any(|effect| effect != Effect::KeepsColumns);
            if own.is_none() && on_parents.flatten().next().is_none() {
                continue;
            }
            // A cascade that is new, or whose parent has another name, would be missed from here on.
            let hides_cascades = adds_cascade || (redefines_parent && !is_about_one_table);
            let keeps_layout =
                matches!(own, None | Some(Effect::KeepsColumns | Effect::Empties)) || unchanged.contains(&id);
            if view.verified_plan().is_none() || hides_cascades || !keeps_layout {
                if view.verified_plan().is_some() {
                    let after = &self.stream.position.point;
                    tracing::info!("{} was redefined after {after}, so it is read again", view.table());
                }
                self.invalidate_schema(id, Cleanup::All);
                self.views[id].backfill.count_in_lag(self.now.instant);
                continue;
            }
            if own == Some(Effect::Empties) && !view.is_archive() {
                self.backfill_for_commit(id, Cleanup::All);
            }
            if redefines_parent {
                (self.views[id].history.parent_redefined, self.wake.routes) = (true, true);
                self.save_view(id);
            }
            self.recheck(id);
        }
    }

    /// The design is probably still right, but must be compared with the table and the index.
    pub fn recheck(&mut self, id: ViewId) {
        let Some(view) = self.views.get_mut(id) else { return };
        if let SchemaState::Verified = view.schema {
            view.schema = SchemaState::Rechecking(self.windows.open());
        }
        (view.schema_version, self.wake.waiters) = (view.schema_version + 1, true);
    }

    /// The design may no longer fit. The table's rows are skipped until it has a new one, and then it is backfilled.
    pub fn invalidate_schema(&mut self, id: ViewId, cleanup: Cleanup) {
        let Some(view) = self.views.get_mut(id) else { return };
        let earlier = std::mem::replace(&mut view.schema, SchemaState::Unverified);
        (view.history.fingerprint, view.schema_version) = (None, view.schema_version + 1);
        self.request_backfill(id, cleanup);
        self.restart_backfill(id);
        if let SchemaState::Rechecking(window) = earlier {
            self.views[id].backfill.cover(Some(window));
        }
        self.save_view(id);
        self.wake.routes = true;
    }

    /// Puts a design into force at the start. The caller has shown that it fits at the first position.
    pub fn resume(&mut self, id: ViewId, verdict: Verdict) {
        self.put_in_force(id, verdict);
        if self.views[id].history.parent_redefined {
            self.recheck(id);
        }
    }

    /// Puts the verdict into force, unless DDL has come since `schema_version`.
    ///
    /// The stream must have reached the point at which the layout was read.
    pub fn install(&mut self, id: ViewId, schema_version: u64, verdict: Verdict) {
        let Some(view) = self.views.get(id).filter(|view| view.schema_version == schema_version) else { return };
        if view.verified_plan().is_some() && verdict.fingerprint() != view.history.fingerprint.as_deref() {
            tracing::info!("the documents of {} have changed their form, so it is read again", view.table());
            self.invalidate_schema(id, Cleanup::All);
        }
        self.views[id].history.parent_redefined = false;
        self.put_in_force(id, verdict);
    }

    fn put_in_force(&mut self, id: ViewId, verdict: Verdict) {
        let view = &mut self.views[id];
        let (spec, mut has_documents) = (view.spec.clone(), view.history.addressing.is_some());
        view.schema = match verdict {
            Verdict::Usable { design, is_empty, layout_is_stored } => {
                if view.design.as_ref().is_none_or(|old| old.plan.warnings() != design.plan.warnings()) {
                    design.plan.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
                }
                if view.history.fingerprint.is_none() || !layout_is_stored {
                    self.windows.record(StoredLayout::update(design.plan.layout(), &design.cascades, &spec.rule));
                }
                if is_empty {
                    view.backfill.limit_cleanup(Cleanup::Needless);
                }
                has_documents |= !is_empty;
                let renamed = design.plan.written_fields().into_iter().filter(|(column, field)| column != field);
                view.history.renamed.extend(renamed.map(|(column, field)| (column.to_lowercase(), field.to_owned())));
                view.history.fingerprint = Some(design.fingerprint.clone());
                view.history.addressing = Some(spec.addressing.clone());
                view.design = Some(design);
                SchemaState::Verified
            }
            Verdict::Missing => {
                if !matches!(view.schema, SchemaState::Missing) && (view.design.is_some() || !spec.rule.has_wildcard())
                {
                    tracing::warn!("there is no table {}; its documents stay until there is one", spec.table);
                }
                SchemaState::Missing
            }
            Verdict::Unusable { fault, keys } => {
                if view.fault() != Some(&fault) {
                    tracing::error!("{} is stopped: {fault}", spec.table);
                }
                SchemaState::Halted { fault, keys }
            }
        };
        let digest = Some(spec.rule.digest());
        if std::mem::replace(&mut view.history.rule_digest, digest.clone()) != digest && has_documents {
            self.request_redaction(id);
        }
        self.save_view(id);
        self.wake.routes = true;
    }

    /// Notes which index has the name now, if any. If it is not the one that was written before, it is filled again.
    ///
    /// `name` is the readers' name, or that of a generation which is being rebuilt.
    pub fn index_seen(&mut self, name: &str, identity: Option<&str>) {
        // No checkpoint may pass a write to a new index without naming the index, or its loss would go unnoticed.
        if let Some(identity) = identity.filter(|_| !self.indices.contains_key(name)) {
            let record = format!("{INDEX}{name}");
            if !self.windows.has_record(&record) {
                self.unsaved.insert(record, Some(identity.into()));
            }
        }
        if self.set_index(name, identity).is_some_and(|known| Some(&*known) != identity) {
            tracing::warn!("the index {name} was deleted, replaced or restored, so it is filled again");
            self.indices_lost += 1;
            let (index, live) = name.split_once('@').map_or((name, true), |(index, _)| (index, false));
            for view in self.ids(|view| view.feeds(index, live)) {
                self.recheck(view);
                self.backfill_for_commit(view, Cleanup::Guarded);
                self.restart_backfill(view);
                self.request_redaction(view);
            }
        }
        // No view may go while the start is giving them their designs. The first horizon comes after that.
        if self.stream.horizon.is_some() {
            self.drop_swapped_rebuild(name.split_once('@').map_or(name, |(index, _)| index));
        }
    }

    /// How often an index has had to be filled again.
    pub fn indices_lost(&self) -> u64 {
        self.indices_lost
    }

    /// The indices that the views have written to: the name that each is written under, and its identity.
    pub fn known_indices(&self, which: impl Fn(&View) -> bool) -> Vec<(String, String)> {
        let (dated, fixed): (Vec<&View>, Vec<&View>) =
            self.views().filter(|view| which(view)).partition(|view| view.space.is_none());
        let fixed: foldhash::HashSet<_> = fixed.into_iter().map(|view| (view.index(), view.is_live())).collect();
        let is_theirs = |name: &str| {
            let (index, live) = name.split_once('@').map_or((name, true), |(index, _)| (index, false));
            fixed.contains(&(index, live)) || dated.iter().any(|view| view.feeds(index, live))
        };
        self.indices.iter().filter(|(name, _)| is_theirs(name)).map(|(name, id)| (name.clone(), id.clone())).collect()
    }

    /// Returns the identity that was known before.
    pub(super) fn set_index(&mut self, name: &str, identity: Option<&str>) -> Option<String> {
        let known = self.indices.remove(name);
        self.indices.extend(identity.map(|identity| (name.to_owned(), identity.to_owned())));
        if known.as_deref() != identity {
            self.windows.record((format!("{INDEX}{name}"), identity.map(Into::into)));
        }
        known
    }
}
