//! What `verify --where` does beyond comparing the rows that MySQL selects.

use anyhow::Result;

use super::Comparison;
use crate::backfill::{KEYS_IN_A_STATEMENT, document_of, expedite};
use crate::deliver::ViewIndex;
use crate::document::{Change, Key, Plan, Scope};
use crate::engine::{Paused, ViewId};
use crate::fault::Fault;
use crate::runtime::Pipeline;
use crate::sink::search::{self, Scan};

impl<'a> Comparison<'a> {
    pub(super) fn scope(&self, plan: &Plan) -> Result<Option<Scope>, Fault> {
        self.options.condition.as_deref().map(|condition| plan.scope(condition)).transpose()
    }

    /// The documents of the index that the comparison covers, and maybe more.
    pub(super) async fn scan(&self, index: &ViewIndex, views: &[ViewId]) -> Result<Scan<'a>> {
        let Pipeline { engine, indices, .. } = self.pipeline;
        let mut queries = Vec::new();
        for plan in
            engine.views(|view| view.design().filter(|_| views.contains(&view.id())).map(|design| design.plan.clone()))
        {
            let query = self.scope(&plan)?.map(|scope| plan.query_for(&scope, &index.name, &index.index.mappings));
            queries.extend(query.filter(|query| !queries.contains(query)));
        }
        search::refresh(&indices.cluster, std::slice::from_ref(&index.index.name)).await?;
        Ok(Scan::matching(&indices.cluster, &index.index.name, serde_json::json!({ "bool": { "should": queries } })))
    }

    /// Compares the rows that do not meet the condition while their documents do.
    pub(super) async fn rows_that_left_the_scope(&self, view: ViewId) -> Result<()> {
        let Pipeline { source, engine, indices, .. } = self.pipeline;
        let (from, to) = self.range();
        let (from, to) = (from.as_ref().map(Key::as_str), to.as_ref().map(Key::as_str));
        for index in indices.list(view).await? {
            let mut scan = self.scan(&index, &[view]).await?;
            while let Some(hits) = scan.next().await? {
                let (mut rest, mut at_once, mut attempt) = (hits.as_slice(), KEYS_IN_A_STATEMENT, 0);
                while !rest.is_empty() {
                    let (read, plans) = self.begin_read(&[view], attempt).await?;
                    let Some((plan, scope)) =
                        plans.get(&view).and_then(|plan| Some((plan, self.scope(plan).transpose()?)))
                    else {
                        return Ok(());
                    };
                    let (some, later) = rest.split_at(at_once.min(rest.len()));
                    let mut keys: Vec<Key> = some.iter().filter_map(|hit| plan.key_of(&hit.id).into_key()).collect();
                    if self.has_range() {
                        keys = source.server.keys_in_range(plan, &keys, from, to).await?;
                    }
                    let Some(query) = plan.select_keys_outside(&keys, &scope?) else {
                        rest = later;
                        continue;
                    };
                    source.until_visible(&read.start).await?;
                    match source.select(&read.start, plan, query, engine.budget().chunk).await? {
                        Some(rows) if !rows.whole && some.len() > 1 => at_once = some.len() / 2,
                        Some(rows) => match self.chunk(read, view, plan, rows.changes).await? {
                            Some(_) => (rest, attempt) = (later, 0),
                            None => attempt += 1,
                        },
                        None => attempt += 1,
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits until the rows' documents have all that the stream has taken in, unless their index is paused.
    pub(super) async fn settle(&self, view: ViewId, rows: &[Change]) -> Result<()> {
        let Pipeline { engine, source, .. } = self.pipeline;
        if self.options.condition.is_none() {
            return engine.drain(|other| other.id() == view).await.map(drop);
        }
        let mut awaited = engine.await_overtaken(view, engine.cut(), Paused::Skip);
        engine.await_documents(view, &Vec::from_iter(rows.iter().map(document_of)), &mut awaited);
        expedite(source, awaited).await
    }
}
