//! Where the stream begins, and what is known of each view there.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Mode;
use super::takeover::Acquired;
use crate::document::glob;
use crate::engine::{Access, Opening, Verdict, ViewId};
use crate::fault::Fault;
use crate::schema::{Designer, Look, TableRules};
use crate::source::log::statements_between;
use crate::source::server::is_lock_timeout;
use crate::state::*;
use crate::table::TableName;

const TABLES_AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Beginning {
    Checkpoint,
    /// At `--from`.
    Given,
    /// At the head, with a copy of every table.
    Copy,
    /// At the head, for one job.
    Head,
}

/// Takes over the last holder's published state, where that is newer than ours.
pub fn beginning(mode: &Mode, store: &Store, acquired: Option<&Acquired>) -> Result<Beginning> {
    let Some(acquired) = acquired.filter(|_| mode.access() == Access::Follow) else { return Ok(Beginning::Head) };
    let holder: Option<String> = store.get(HOLDER)?;
    let published = acquired.previous.as_ref().and_then(|terms| Some((terms, terms.state.as_ref()?)));
    let newer = published.filter(|(terms, state)| Some(&terms.holder) != holder.as_ref() || store.is_behind(state));
    if let Some((terms, state)) = newer
        && (store.has(CHECKPOINT) || acquired.stood_by)
        && store.import(state)?
    {
        tracing::info!("taking over from {}", terms.description);
    }
    if store.has(CHECKPOINT) {
        return Ok(Beginning::Checkpoint);
    }
    let plan = if mode.from().is_some() { "starting at --from" } else { "copying all tables again" };
    if store.lost_checkpoint() {
        tracing::warn!("the store in {} has lost its checkpoint; {plan}", store.directory().display());
    } else if let Some((terms, _)) = newer {
        tracing::warn!("there is no checkpoint here, though {} wrote these indices before; {plan}", terms.description);
    }
    Ok(if mode.from().is_some() { Beginning::Given } else { Beginning::Copy })
}

/// Gives each table its view, with what the store knows of it. Also returns the prepared XA transactions.
pub fn load(
    store: &Store,
    rules: &TableRules,
    tables: &[TableName],
    mode: &Mode,
    beginning: Beginning,
) -> Result<(Opening, BTreeMap<String, Prepared>)> {
    let resumes = beginning == Beginning::Checkpoint;
    let mut stored: HashMap<String, ViewRecord> = store.all(VIEW)?.into_iter().collect();
    let indices: BTreeMap<String, String> = store.all(INDEX)?.into_iter().collect();
    // A table that a wildcard matched may have had changes before it was dropped, and its documents may still be there.
    let is_still_needed = |record: &&ViewRecord| {
        let has_documents = record.addressing.is_some() && indices.keys().any(|name| glob(&record.index, name));
        (record.fingerprint.is_some() || has_documents) && rules.spec(&record.table).is_some()
    };
    let earlier = stored.values().filter(is_still_needed).map(|record| record.table.clone());
    let tables: BTreeSet<TableName> = tables.iter().cloned().chain(earlier).collect();
    let (mut opening, mut all_known) = (Opening::default(), resumes);
    for spec in tables.iter().filter_map(|table| rules.spec(table)) {
        let fresh = |rebuild| ViewRecord::new(spec.table.clone(), spec.index.clone(), rebuild);
        let live = stored.remove(&fresh(None).name()).map(|record| match resumes {
            true => record,
            false => ViewRecord { addressing: record.addressing, renamed: record.renamed, ..fresh(None) },
        });
        all_known &= live.is_some();
        let rebuilding = resumes.then(|| stored.remove(&fresh(Some(Rebuild::Previous)).name())).flatten();
        opening.views.extend([live].into_iter().chain(rebuilding.map(Some)).map(|record| (spec.clone(), record)));
    }
    let left_out = stored.values().find(|record| rules.spec(&record.table).is_none());
    if let Some(record) = left_out.filter(|_| *mode == Mode::Rebuild) {
        let cause = format!("this state also follows {}, which would miss changes meanwhile", record.table);
        bail!(Fault::new(cause, "give the tables that `run` has, or give this command while `run` is running"));
    }
    // A table that is followed again later has missed changes, and must be copied as a new one.
    for record in stored.into_values() {
        opening.records.extend([record.update().0, StoredLayout::name(&record.table)].map(|name| (name, None)));
    }
    if !all_known {
        // They do not say what they did to tables that were not followed then.
        opening.records.push((XA.into(), None));
    }
    opening.letters = store.all(LETTER)?.into_iter().map(|(_, letter)| letter).collect();
    if resumes {
        opening.indices = indices;
        opening.unsafe_commits = store.get(UNSAFE_COMMITS)?.unwrap_or(false);
    }
    Ok((opening, store.get(XA)?.filter(|_| all_known).unwrap_or_default()))
}

/// A store of an earlier release has no record of its rules, but its fingerprints depend on them.
pub async fn require_stored_rules(designer: &Designer, look: &Look<'_>) -> Result<()> {
    for (_, record) in
        designer.store.all::<ViewRecord>(VIEW)?.into_iter().filter(|(_, record)| record.rebuild.is_none())
    {
        for view in designer.engine.views(|view| (view.is_live() && *view.table() == record.table).then(|| view.id())) {
            ensure!(look.has_rule_of(view, &record).await?, TableRules::other_rules(&record.table));
        }
    }
    Ok(())
}

/// Gives each view the design that it had at the checkpoint. One for which that cannot be done is backfilled.
pub async fn resume_views(designer: &Designer, look: &Look<'_>) -> Result<()> {
    let engine = &designer.engine;
    let resume = |(view, record): (ViewId, ViewRecord)| async move {
        let found = if record.fingerprint.is_some() { look.at_checkpoint(view).await? } else { None };
        match found {
            Some((verdict, is_present)) => {
                engine.resume(view, verdict);
                // The stream will meet the statement that changed it, unless that was not logged.
                if !is_present {
                    engine.recheck(view);
                }
            }
            None => {
                if record.fingerprint.is_some() {
                    let table = record.table;
                    tracing::info!("the layout, the rule or the mapping of {table} has changed, so it is read again");
                }
                engine.invalidate_schema(view, Cleanup::Guarded);
            }
        }
        Ok(())
    };
    let views = engine.views(|view| Some((view.id(), view.record())));
    stream::iter(views).map(Ok).try_for_each_concurrent(TABLES_AT_ONCE, resume).await
}

/// Gives each view its present design, if no DDL lies between the first position and the head.
///
/// Returns whether all their indices are empty.
pub async fn begin_views(designer: &Designer, look: &Look<'_>, mode: &Mode, beginning: Beginning) -> Result<bool> {
    let Designer { engine, server, .. } = designer;
    let judge = |view: ViewId| async move {
        match look.at_head(view).await {
            Ok((Verdict::Unusable { fault, .. }, _)) if *mode != Mode::Rebuild => bail!(fault),
            // A table that is locked must not keep the others from starting.
            Err(error) if is_lock_timeout(&error) => Ok((view, None)),
            found => Ok((view, Some(found?.0).filter(|verdict| verdict.design().is_some()))),
        }
    };
    let views = engine.views(|view| Some(view.id()));
    let mut verdicts: Vec<_> = stream::iter(views).map(judge).buffered(TABLES_AT_ONCE).try_collect().await?;
    let all_empty = verdicts.iter().all(|(_, verdict)| matches!(verdict, Some(Verdict::Usable { is_empty: true, .. })));

    let (from, head) = (engine.place().position, server.head().await?);
    tokio::task::block_in_place(|| {
        statements_between(server, &from, &head, |statement| {
            for (_, verdict) in &mut verdicts {
                verdict.take_if(|verdict| verdict.design().is_some_and(|design| design.begins_with(statement)));
            }
        })
    })?;
    for (view, verdict) in verdicts {
        let Some(verdict) = verdict else {
            engine.invalidate_schema(view, Cleanup::Guarded);
            continue;
        };
        if beginning == Beginning::Copy {
            engine.request_backfill(view, Cleanup::Guarded);
        }
        engine.resume(view, verdict);
    }
    Ok(all_empty)
}
