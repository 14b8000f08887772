//! Works out a view's design from its table's layout, its rule and its index's mapping, and prepares the index.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::{TableRules, missing_time_zone};
use crate::deliver::Indices;
use crate::document::{Layout, Plan, Rule, Target};
use crate::engine::{Design, Handle, Verdict, ViewId, ViewSpec};
use crate::fault::Fault;
use crate::sink::indices::{self, rebuild_alias};
use crate::sink::lease::Lease;
use crate::sink::search;
use crate::source::cascade::cascades_into;
use crate::source::position::Point;
use crate::source::server::{Cascade, Server};
use crate::state::{Rebuild, Store, StoredLayout, ViewRecord};

#[derive(Clone)]
pub struct Designer {
    pub server: Arc<Server>,
    pub indices: Indices,
    pub engine: Handle,
    pub store: Arc<Store>,
    pub rules: Arc<TableRules>,
    /// None if the process writes nothing.
    pub lease: Option<Arc<Lease>>,
    pub has_unsigned_long: bool,
    /// Whether a DATETIME column needs a time zone.
    pub asks_time_zone: bool,
}

/// One look at many tables. It asks the cluster about each index only once.
pub struct Look<'a> {
    designer: &'a Designer,
    cascades: Vec<Cascade>,
    seen: Mutex<HashMap<(String, bool), Existing>>,
}

/// What is known of a view's indices.
#[derive(Default)]
struct Existing {
    /// The mappings whose forms a new index gets. None if they are ours to choose.
    newest: Option<Value>,
    /// Those of each dated index, by the readers' name.
    dated: Vec<(String, Value)>,
    is_empty: Option<bool>,
}

/// A view as it was when the look began.
struct Subject {
    view: ViewId,
    spec: Arc<ViewSpec>,
    record: ViewRecord,
}

impl Designer {
    pub async fn look(&self) -> Result<Look<'_>> {
        Ok(Look { designer: self, cascades: self.server.cascades().await?, seen: Mutex::default() })
    }

    fn subject(&self, view: ViewId) -> Result<Subject> {
        let subject =
            self.engine.view(view, |found| Subject { view, spec: found.spec().clone(), record: found.record() });
        subject.context("a reindex has replaced the index")
    }

    fn target<'a>(&'a self, spec: &ViewSpec, existing: &'a Existing) -> Target<'a> {
        let (id_prefix, unsigned_long) = (self.rules.id_prefix(), self.has_unsigned_long);
        Target {
            id_prefix,
            merged: spec.merged,
            existing: existing.newest.as_ref(),
            siblings: &existing.dated,
            unsigned_long,
        }
    }

    /// A plan that reads only keys, for a table that cannot be indexed.
    fn key_plan(&self, spec: &ViewSpec, layout: Arc<Layout>) -> Option<Arc<Plan>> {
        let first_of_key = || Some(vec![layout.columns[layout.keys.first()?.first()?.column].name.clone()]);
        let (table, index, id) = (spec.rule.table.clone(), Some("keys".into()), spec.rule.id.clone());
        let (include, time_zone) = (id.clone().or_else(first_of_key), spec.rule.time_zone.clone());
        let rule = Rule { table, index, id, include, time_zone, ..Rule::default() };
        Plan::compile(layout, &rule, self.target(spec, &Existing::default())).ok().map(Arc::new)
    }

    async fn existing(&self, Subject { view, record, .. }: &Subject) -> Result<Existing> {
        let (cluster, is_dated) = (&self.indices.cluster, record.index.contains('*'));
        let mut own = self.indices.list(*view).await?;
        own.retain(|index| index.is_written);
        let mut own: Vec<_> = own.into_iter().map(|index| (index.name, index.index.mappings)).collect();
        own.sort_by(|a, b| a.0.cmp(&b.0));
        // An index that is yet to be made takes the forms of the one that it follows or replaces.
        let mut models = Vec::new();
        if record.rebuild == Some(Rebuild::Previous) && !is_dated {
            models =
                indices::find_all(cluster, &self.indices.target(&record.index, record.rebuild).await?, false).await?;
        } else if (is_dated || own.is_empty())
            && !matches!(record.rebuild, Some(Rebuild::Next { fresh_mapping: true, .. }))
        {
            models = indices::find_all(cluster, &record.index, false).await?;
        }
        models.sort_by(|a, b| a.name.cmp(&b.name));
        let newest = own.last().map(|(_, mappings)| mappings).or(models.last().map(|index| &index.mappings)).cloned();
        let unwritten = models.into_iter().filter(|model| !own.iter().any(|(name, _)| name == model.public_name()));
        let unwritten: Vec<_> = unwritten.map(|model| (model.public_name().to_owned(), model.mappings)).collect();
        let dated = if is_dated { [own, unwritten].concat() } else { Vec::new() };
        Ok(Existing { newest, dated, is_empty: None })
    }
}

impl Look<'_> {
    /// The verdict on the table as it is now, and a point of the binlog at which its layout holds.
    pub async fn at_head(&self, view: ViewId) -> Result<(Verdict, Point)> {
        let subject = self.designer.subject(view)?;
        match self.designer.server.layout(&subject.spec.table).await {
            Ok((Some(layout), at)) => Ok((self.judge(&subject, layout).await?, at)),
            Ok((None, at)) => Ok((Verdict::Missing, at)),
            Err(error) => Ok((unusable(error, None)?, self.designer.server.head().await?)),
        }
    }

    /// The design that has the view's stored fingerprint, and whether it is that of the table as it is now.
    ///
    /// The fingerprint is the proof, so no lock on the table is needed.
    pub async fn at_checkpoint(&self, view: ViewId) -> Result<Option<(Verdict, bool)>> {
        let (subject, server) = (self.designer.subject(view)?, &self.designer.server);
        let table = &subject.spec.table;
        let present = match server.layout_without_lock(table).await {
            Err(error) if Fault::of(&error).is_some() => None,
            layout => layout?,
        };
        if let Some(layout) = present
            && let Some(verdict) = self.matching(&subject, layout, cascades_into(table, &self.cascades)).await?
        {
            return Ok(Some((verdict, true)));
        }
        let stored = self.designer.store.get::<StoredLayout>(&StoredLayout::name(table))?;
        let Some((mut layout, cascades)) = stored.and_then(|stored| stored.open(&subject.spec.rule)) else {
            return Ok(None);
        };
        server.revive(&mut layout).await?;
        Ok(self.matching(&subject, layout, cascades).await?.map(|verdict| (verdict, false)))
    }

    /// Whether the record's fingerprint can be made again from its stored layout and the view's rule.
    pub async fn has_rule_of(&self, view: ViewId, record: &ViewRecord) -> Result<bool> {
        let subject = self.designer.subject(view)?;
        let stored = self.designer.store.get::<StoredLayout>(&StoredLayout::name(&record.table))?;
        let stored = stored.and_then(|stored| stored.open(&subject.spec.rule)).filter(|_| record.fingerprint.is_some());
        let Some((mut layout, cascades)) = stored else { return Ok(true) };
        self.designer.server.revive(&mut layout).await?;
        match self.design(&subject, Arc::new(layout), cascades).await {
            Err(error) if Fault::of(&error).is_some() => Ok(false),
            design => Ok(Some(&design?.fingerprint) == record.fingerprint.as_ref()),
        }
    }

    async fn matching(&self, subject: &Subject, layout: Layout, cascades: Vec<Cascade>) -> Result<Option<Verdict>> {
        let matching = async {
            let design = self.design(subject, Arc::new(layout), cascades).await?;
            let is_same = Some(&design.fingerprint) == subject.record.fingerprint.as_ref();
            if is_same { self.prepare(subject, design).await.map(Some) } else { Ok(None) }
        };
        match matching.await {
            Err(error) if Fault::of(&error).is_some() => Ok(None),
            found => found,
        }
    }

    async fn judge(&self, subject: &Subject, layout: Layout) -> Result<Verdict> {
        let (designer, layout) = (self.designer, Arc::new(layout));
        let judged = async {
            let design = self.design(subject, layout.clone(), cascades_into(&layout.name, &self.cascades)).await?;
            if let Some(fault) = missing_time_zone(&design.plan) {
                let is_new = subject.record.fingerprint.as_ref() != Some(&design.fingerprint);
                ensure!(!(designer.asks_time_zone && is_new), fault);
            }
            if subject.record.addressing.is_none() && designer.rules.check_spelling(&layout.name, &[]).is_err() {
                designer.rules.check_spelling(&layout.name, &designer.rules.tables(&designer.server).await?)?;
            }
            self.prepare(subject, design).await
        };
        judged.await.or_else(|error| unusable(error, designer.key_plan(&subject.spec, layout.clone())))
    }

    /// Changes nothing in the cluster.
    async fn design(&self, subject: &Subject, layout: Arc<Layout>, cascades: Vec<Cascade>) -> Result<Arc<Design>> {
        let (mut seen, group) = (self.seen.lock().await, subject.group());
        if !seen.contains_key(&group) {
            seen.insert(group.clone(), self.designer.existing(subject).await?);
        }
        let plan = Plan::compile(layout, &subject.spec.rule, self.designer.target(&subject.spec, &seen[&group]))?;
        let mut mappings = seen[&group].newest.clone().unwrap_or_else(|| json!({ "dynamic": false }));
        for (field, mapping) in plan.missing_properties() {
            mappings["properties"][field] = mapping.clone();
        }
        let keys = cascades.iter().map(|key| json!([key.parent, key.on_delete, key.on_update]).to_string());
        let fingerprint = [plan.fingerprint()].into_iter().chain(keys).collect();
        Ok(Arc::new(Design { plan: Arc::new(plan), mappings, cascades, fingerprint }))
    }

    /// Makes sure that the design can be written to the index.
    async fn prepare(&self, subject: &Subject, mut design: Arc<Design>) -> Result<Verdict> {
        let (Designer { indices, store, lease, .. }, Subject { view, spec, record }) = (self.designer, subject);
        if record.addressing.as_ref().is_some_and(|known| *known != spec.addressing) {
            let cause = format!("the ids or the routing of {} have changed, so rows would appear twice", spec.table);
            bail!(Fault::new(cause, "run `binlog2es reindex`, or change the rule and id_prefix back"));
        }
        let layout_is_stored = store.has(&StoredLayout::name(&spec.table));
        let Some(lease) = lease else { return Ok(Verdict::Usable { design, is_empty: false, layout_is_stored }) };
        lease.extend_to(&indices.cluster, &spec.index).await?;

        let mut seen = self.seen.lock().await;
        let existing = seen.entry(subject.group()).or_default();
        if !design.plan.missing_properties().is_empty() && existing.newest.is_some() {
            // Another table of this index may have mapped those fields since the design was made.
            let plan = Plan::compile(design.plan.layout().clone(), &spec.rule, self.designer.target(spec, existing))?;
            if plan.missing_properties() != design.plan.missing_properties() {
                drop(seen);
                design = self.design(subject, plan.layout().clone(), design.cascades.clone()).await?;
                return Box::pin(self.prepare(subject, design)).await;
            }
        }
        if record.addressing.is_none() && existing.is_empty.is_none() {
            existing.is_empty = Some(self.is_empty(record, &design.plan).await?);
        }
        if !spec.index.contains('*') {
            indices.open(*view, &spec.index, &design, true).await?;
        }
        existing.newest = Some(design.mappings.clone());
        let is_empty = record.addressing.is_none() && existing.is_empty == Some(true);
        Ok(Verdict::Usable { design, is_empty, layout_is_stored })
    }

    /// Fails if the index has documents whose ids are of another form.
    async fn is_empty(&self, record: &ViewRecord, plan: &Plan) -> Result<bool> {
        let indices = &self.designer.indices;
        // A new generation too may have been written, by a process that died before it stored the view.
        let name = match record.rebuild {
            Some(Rebuild::Next { .. }) => rebuild_alias(&record.index),
            rebuild => indices.target(&record.index, rebuild).await?,
        };
        let is_empty = search::count(&indices.cluster, &name).await? == 0;
        if !is_empty {
            super::check_cutover(&indices.cluster, &name, plan).await?;
        }
        // Which generation is the previous one differs from index to index, so one name does not count them all.
        Ok(is_empty && record.rebuild != Some(Rebuild::Previous))
    }
}

impl Subject {
    fn group(&self) -> (String, bool) {
        (self.record.index.clone(), self.record.rebuild.is_some())
    }
}

/// A fault stops one table. Any other error is passed on.
fn unusable(error: anyhow::Error, keys: Option<Arc<Plan>>) -> Result<Verdict> {
    Ok(Verdict::Unusable { fault: Fault::of(&error).cloned().ok_or(error)?, keys })
}
