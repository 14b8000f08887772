//! Which tables a document can belong to. The clean-up, `verify` and the redaction all ask here.
//!
//! An id that includes a table's name belongs to that table alone. Any other id with our prefix can belong to each table
//! of the index whose ids include no name.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{Engine, LEAST_VERSION, SchemaState, View, ViewId};
use crate::document::{self, Plan};
use crate::state::Cleanup;
use crate::table::TableName;

/// A table that can have a document's row.
#[derive(Clone)]
pub struct Owner {
    pub view: ViewId,
    pub table: TableName,
    pub schema: SchemaState,
    /// How to ask the table for rows. None if it has none that could be asked for.
    pub plan: Option<Arc<Plan>>,
    pub is_archive: bool,
}

impl Owner {
    pub(super) fn new(view: &View) -> Self {
        let plan =
            if let SchemaState::Halted { keys, .. } = &view.schema { keys.as_ref() } else { view.verified_plan() };
        let (table, schema) = (view.table().clone(), view.schema.clone());
        Self { view: view.id(), table, schema, plan: plan.cloned(), is_archive: view.is_archive() }
    }
}

/// The owners of one index's documents at one moment.
pub struct Owners {
    id_prefix: String,
    by_head: HashMap<Arc<str>, Claim>,
}

/// The tables whose ids start alike.
#[derive(Default)]
struct Claim {
    owners: Vec<Owner>,
    /// The highest version of the backfills that are being cleaned up.
    cleaned_below: Option<u64>,
    /// Whether a low version alone does not prove that a document must go.
    needs_asking: bool,
    /// Rows that a backfill found and the index refused. They keep their older documents.
    refused: HashSet<String>,
    is_routed: bool,
}

/// What a clean-up does with one document. The version is the one for the delete.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Judgement {
    Keep,
    Delete(u64),
    /// Delete it unless one of its owners has its row.
    Ask(u64),
}

impl Owners {
    /// None for a document of another server. Empty for one whose table is not known.
    pub fn of(&self, id: &str) -> Option<&[Owner]> {
        id.starts_with(&self.id_prefix).then(|| self.claim(id).map_or(&[][..], |claim| &claim.owners))
    }

    pub fn all(&self) -> impl Iterator<Item = &Owner> {
        self.by_head.values().flat_map(|claim| &claim.owners)
    }

    /// Whether the id holds a hash in place of its key.
    pub fn is_hashed(&self, id: &str) -> bool {
        let plan = self.of(id).into_iter().flatten().find_map(|owner| owner.plan.as_ref());
        plan.is_some_and(|plan| plan.key_of(id) == document::Owner::Hashed)
    }

    pub fn needs_cleanup(&self) -> bool {
        self.by_head.values().any(|claim| claim.cleaned_below.is_some())
    }

    /// Only a document that we wrote, and that a backfill of its table did not write again, may go.
    pub fn judge(&self, id: &str, version: u64) -> Judgement {
        match self.claim(id).and_then(|claim| Some((claim, claim.cleaned_below?))) {
            Some((claim, below)) if (LEAST_VERSION..below).contains(&version) => match claim.refused.contains(id) {
                // The row's later changes would not reach a document under a routing that it has left.
                true if claim.is_routed && !self.is_hashed(id) => Judgement::Ask(below),
                true => Judgement::Keep,
                false if claim.needs_asking => Judgement::Ask(below),
                false => Judgement::Delete(below),
            },
            _ => Judgement::Keep,
        }
    }

    fn claim(&self, id: &str) -> Option<&Claim> {
        // A table's name ends at the first colon, since colons inside it are escaped.
        let named = id.strip_prefix(&self.id_prefix)?.find(':').map(|colon| &id[..=self.id_prefix.len() + colon]);
        named.and_then(|head| self.by_head.get(head)).or_else(|| self.by_head.get(self.id_prefix.as_str()))
    }
}

impl Engine {
    /// The owners in the readers' index of this name, or else in the rebuilt one.
    ///
    /// `backfills` are those to clean up after, from [`Self::ready_for_cleanup`].
    pub fn owners(&self, index: &str, live: bool, backfills: &[(ViewId, u64)]) -> Owners {
        let (mut by_head, versions) = (HashMap::<_, Claim>::default(), HashMap::from_iter(backfills.iter().copied()));
        for view in self.views().filter(|view| view.feeds(index, live)) {
            let (claim, owner) = (by_head.entry(view.spec.id_head.clone()).or_default(), Owner::new(view));
            let progress = versions.get(&view.id()).and_then(|&version| self.running_backfill(view.id(), version));
            match progress.zip(owner.plan.as_ref()) {
                Some((progress, plan))
                    if progress.allows_cleanup() && (!owner.is_archive || plan.can_leave_documents()) =>
                {
                    // A version between those of two backfills may be of a row that the earlier one wrote.
                    claim.needs_asking |= claim.cleaned_below.is_some_and(|other| other != progress.version);
                    claim.cleaned_below = claim.cleaned_below.max(Some(progress.version));
                    // An archive loses only what a row that still exists has left behind.
                    claim.needs_asking |= owner.is_archive;
                    // A change that logged no rows may have moved a row from an unread table to one that was read.
                    claim.needs_asking |= view.backfill.requested().is_some() && self.siblings(view.id()).len() > 1;
                    let letters = view.spaces.get(index).into_iter().flat_map(|&space| &self.spaces[space].letters);
                    let refused = letters
                        .filter(|(_, letter)| letter.view == view.id() && letter.record.version >= progress.version);
                    claim.refused.extend(refused.map(|(key, _)| plan.id(key)));
                }
                _ => claim.needs_asking |= !matches!(owner.schema, SchemaState::Missing),
            }
            claim.is_routed |= view.spec.rule.routing.is_some();
            claim.owners.push(owner);
        }
        Owners { id_prefix: self.id_prefix.clone(), by_head }
    }

    /// Backfills tables together, which shows whose a document is where its id does not give the key.
    pub fn backfill_together(&mut self, owners: &[Owner]) {
        if owners.iter().all(|owner| !matches!(owner.schema, SchemaState::Halted { .. })) {
            let first = owners.iter().filter_map(|owner| self.views.get(owner.view)?.backfill.oldest_window()).min();
            for owner in owners {
                self.request_backfill(owner.view, Cleanup::All);
                self.views.get_mut(owner.view).into_iter().for_each(|view| view.backfill.cover(first));
            }
        }
    }
}
