//! Finds the documents of a scope, and has them written ahead of the backlog.

use std::ops::Bound;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Source;
use super::keys::{KEYS_IN_A_STATEMENT, read_keys};
use crate::deliver::{Indices, ViewIndex};
use crate::document::{Change, Key, Owner, Plan, Scope};
use crate::engine::{Awaited, Document, LEAST_VERSION, Step, ViewId};
use crate::fault::{Fault, Side};
use crate::sink::search::{Hit, Scan};

const ROWS_IN_A_PAGE: usize = 5000;

/// Some of a table's rows, as a user names them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Rows {
    Where(String),
    Ids(Vec<String>),
}

/// Goes through the rows that MySQL selects, and then through the documents that the indices find.
pub struct Search<'a> {
    source: &'a Source,
    indices: &'a Indices,
    view: ViewId,
    plan: Arc<Plan>,
    addresses: Arc<Plan>,
    subject: Subject,
    stage: Stage<'a>,
}

enum Subject {
    Scope(Scope),
    Ids(Vec<String>),
}

enum Stage<'a> {
    /// After this key.
    Table(Bound<Key>),
    Indices {
        left: Vec<ViewIndex>,
        present: Option<Box<(ViewIndex, Scan<'a>)>>,
    },
}

/// What a search gives at a time.
pub enum Page {
    Documents(Vec<Document>),
    /// One of the documents has a hash as its id, which does not say which row it is of.
    Unknown,
}

impl<'a> Search<'a> {
    /// A SELECT must see all that the caller asks about, and the indices must have been refreshed since.
    pub fn new(
        source: &'a Source,
        indices: &'a Indices,
        view: ViewId,
        plan: Arc<Plan>,
        rows: &Rows,
    ) -> Result<Self, Fault> {
        let (addresses, subject) = match rows {
            Rows::Where(condition) => {
                let scope = plan.scope(condition)?;
                (plan.addresses_only(Some(&scope))?, Subject::Scope(scope))
            }
            Rows::Ids(ids) => (plan.addresses_only(None)?, Subject::Ids(ids.clone())),
        };
        Ok(Self { source, indices, view, plan, addresses, subject, stage: Stage::Table(Bound::Unbounded) })
    }

    pub async fn next(&mut self) -> Result<Option<Page>> {
        loop {
            let (left, present) = match &mut self.stage {
                Stage::Indices { left, present } => (left, present),
                Stage::Table(after) => {
                    let after = after.clone();
                    return self.rows(after).await.map(Some);
                }
            };
            if let Some((index, scan)) = present.as_deref_mut()
                && let Some(hits) = scan.next().await?
            {
                return Ok(Some(documents_of(hits, &index.name, &self.plan)));
            }
            let Some(index) = left.pop() else { return Ok(None) };
            let query = match &self.subject {
                Subject::Scope(scope) => self.plan.query_for(scope, &index.name, &index.index.mappings),
                Subject::Ids(ids) => json!({ "ids": { "values": ids } }),
            };
            let scan = Scan::matching(&self.indices.cluster, &index.index.name, query);
            *present = Some(Box::new((index, scan)));
        }
    }

    async fn rows(&mut self, after: Bound<Key>) -> Result<Page> {
        let (server, plan, most_bytes) = (&self.source.server, &self.addresses, self.source.engine.budget().chunk);
        let (mut rows, mut next, mut is_known) = (Vec::new(), None, true);
        match &self.subject {
            Subject::Scope(scope) => {
                let query =
                    plan.select_range(after.as_ref().map(Key::as_str), Bound::Unbounded, Some(scope), ROWS_IN_A_PAGE)?;
                let selected = server.select(plan, query, most_bytes).await?;
                let has_more = !selected.whole || selected.changes.len() == ROWS_IN_A_PAGE;
                next = selected.changes.last().filter(|_| has_more).map(|last| last.key.clone());
                rows = selected.changes;
            }
            Subject::Ids(ids) => {
                let owners: Vec<_> = ids.iter().map(|id| self.plan.key_of(id)).collect();
                is_known = !owners.contains(&Owner::Hashed);
                let keys: Vec<Key> = owners.into_iter().filter_map(Owner::into_key).collect();
                for query in keys.chunks(KEYS_IN_A_STATEMENT).filter_map(|keys| plan.select_keys(keys)) {
                    rows.extend(server.select(plan, query, usize::MAX).await?.changes);
                }
            }
        }
        self.stage = match next {
            Some(last) => Stage::Table(Bound::Excluded(last)),
            None => Stage::Indices { left: self.indices.list(self.view).await?, present: None },
        };
        Ok(if is_known { Page::Documents(rows.iter().map(document_of).collect()) } else { Page::Unknown })
    }
}

pub fn document_of(row: &Change) -> Document {
    let index = row.places.as_ref().and_then(|places| places.current.as_ref()?.index.clone());
    Document { index, key: row.key.clone(), found_under: None }
}

fn documents_of(hits: Vec<Hit>, index: &str, plan: &Plan) -> Page {
    let mut documents = Vec::new();
    // A document that something else wrote is not ours to delete, and if it has a row, MySQL has given that.
    for hit in hits.into_iter().filter(|hit| hit.version >= LEAST_VERSION) {
        match plan.key_of(&hit.id) {
            Owner::Key(key) => {
                let index = plan.has_dated_index().then(|| index.into());
                documents.push(Document { index, key, found_under: Some(hit.routing.map(Into::into)) });
            }
            Owner::Hashed => return Page::Unknown,
            Owner::Other => {}
        }
    }
    Page::Documents(documents)
}

/// Returns once the awaited documents are written.
pub async fn expedite(source: &Source, mut awaited: Awaited) -> Result<()> {
    let mut retry = source.monitor.retry(Side::Source);
    while let Step::Read(read) = source.engine.expedite(&mut awaited).await? {
        match read_keys(source, *read).await {
            Ok(_) => retry.succeeded(),
            Err(error) => tokio::time::sleep(retry.failed(&error)).await,
        }
    }
    Ok(())
}
