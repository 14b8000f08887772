//! A model of the search cluster: indices with external versions, tombstones and shards, behind an unreliable link.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::checks::{check_change, check_swap};
use super::mysql::Row;
use super::rules::OUR_IDS;
use super::scheduler::{MILLISECOND, SECOND};
use super::world::{Event, World, trace};
use crate::document::glob;
use crate::engine::{LEAST_VERSION, Outcome};
use crate::fault::Fault;
use crate::state::Rebuild;

pub const SHARDS: usize = 2;

/// Two of the three routings lead to the same shard.
pub fn shard_of(id: usize, routing: Option<u8>) -> usize {
    routing.map_or(id, usize::from) % SHARDS
}

/// The name under which rows for the readers' index `name` are written.
pub fn target(name: &str, rebuild: Option<Rebuild>) -> String {
    match rebuild {
        Some(Rebuild::Next { generation, .. }) => format!("{name}@{generation}"),
        _ => name.into(),
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Content {
    pub row: Row,
    pub routing: Option<u8>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Document {
    /// With a version and no content, it is a tombstone. Those outlast every request.
    pub version: u64,
    pub content: Option<Content>,
    /// How far down the list of its id's states it is.
    pub state_at: usize,
}

pub struct Index {
    /// As readers name it.
    pub name: String,
    /// With its generation, if a rebuild made it.
    pub own_name: String,
    /// By id and shard.
    pub documents: Vec<[Document; SHARDS]>,
    pub blocked_until: u64,
    /// Whether it has the alias of a rebuild.
    pub is_rebuilding: bool,
    /// Requests with lower versions were built before the last clean-up began.
    cleaned_below: u64,
    is_deleted: bool,
}

/// An index's place in `indices` is its identity.
#[derive(Default)]
pub struct Cluster {
    pub indices: Vec<Index>,
    /// A rebuilt index has a name with its generation, and after the swap the readers' name too.
    names: BTreeMap<String, usize>,
    pub generations: u32,
    pub deletions: u32,
    pub requests_under_way: usize,
}

/// The actions of a request on one id.
pub struct Item {
    pub index: usize,
    pub id: usize,
    pub actions: Vec<Action>,
}

#[derive(Debug, Clone, Copy)]
pub struct Action {
    pub routing: Option<u8>,
    pub version: u64,
    /// None is a delete.
    pub row: Option<Row>,
}

impl Cluster {
    pub fn find(&self, name: &str) -> Option<usize> {
        self.names.get(name).copied()
    }

    pub fn create(&mut self, name: &str) -> usize {
        self.indices.push(Index {
            name: name.split('@').next().unwrap_or_default().into(),
            own_name: name.into(),
            documents: vec![Default::default(); OUR_IDS + 2],
            blocked_until: 0,
            is_rebuilding: false,
            cleaned_below: 0,
            is_deleted: false,
        });
        self.names.insert(name.into(), self.indices.len() - 1);
        self.indices.len() - 1
    }

    /// One has a low version, and the other has another server's prefix.
    pub fn add_foreign_documents(&mut self, name: &str) {
        let (index, row) = (self.create(name), Row::parse(&[0; 5]));
        for (id, version) in [(OUR_IDS, 1), (OUR_IDS + 1, LEAST_VERSION + 1)] {
            let content = Some(Content { row, routing: None });
            self.indices[index].documents[id][shard_of(id, None)] = Document { version, content, state_at: 0 };
        }
    }

    pub fn delete(&mut self, index: usize) {
        self.names.retain(|_, named| *named != index);
        (self.indices[index].is_deleted, self.indices[index].is_rebuilding) = (true, false);
    }

    /// The indices of the pattern that readers see, or else those of any rebuild.
    pub fn list(&self, pattern: &str, is_live: bool) -> Vec<usize> {
        let is_listed = |&number: &usize| {
            let index = &self.indices[number];
            (if is_live { self.find(&index.name) == Some(number) } else { index.is_rebuilding })
                && glob(pattern, &index.name)
        };
        (0..self.indices.len()).filter(is_listed).collect()
    }

    /// The indices of the pattern that belong to this rebuild, or with None to the readers.
    pub fn list_of(&self, pattern: &str, rebuild: Option<Rebuild>) -> Vec<usize> {
        let mut indices = self.list(pattern, rebuild.is_none());
        indices.retain(|&index| self.find(&target(&self.indices[index].name, rebuild)) == Some(index));
        indices
    }

    /// Returns the readers' name of the index.
    pub fn begin_cleanup(&mut self, index: usize, present_version: u64) -> String {
        let index = &mut self.indices[index];
        index.cleaned_below = index.cleaned_below.max(present_version);
        index.name.clone()
    }

    /// Each document's id, routing and version.
    pub fn scan(&self, index: usize) -> Vec<(usize, Option<u8>, u64)> {
        let documents = self.indices[index].documents.iter().enumerate();
        let hit = |id, document: &Document| Some((id, document.content?.routing, document.version));
        documents.flat_map(|(id, shards)| shards.iter().filter_map(move |document| hit(id, document))).collect()
    }

    /// Gives the rebuilt index the readers' name.
    pub fn swap(&mut self, world: &World, new: usize, frozen_at: usize) {
        self.indices[new].is_rebuilding = false;
        if let Some(old) = self.names.insert(self.indices[new].name.clone(), new) {
            check_swap(world, &self.indices[old], &self.indices[new], frozen_at);
        }
    }

    /// A `busy` shard turns its actions away. A shard applies the actions of one item with no refresh between them.
    fn apply(&mut self, world: &World, Item { index, id, actions }: &Item, busy: Option<usize>) -> Outcome {
        let (number, index) = (index, &mut self.indices[*index]);
        if index.is_deleted || index.blocked_until > world.now() {
            return Outcome::Blocked(Fault::new("the index is blocked or missing", ""));
        }
        let (old, mut outcome) = (index.documents[*id], Outcome::Written);
        // A known limit. A clean-up can delete only what its scan finds, so an older request that arrives after the scan
        // could leave a document with no row. The model loses such a request.
        let escapes_cleanup = |action: &Action| {
            let Document { version, content, .. } = old[shard_of(*id, action.routing)];
            action.row.is_some() && content.is_none() && (version..index.cleaned_below).contains(&action.version)
        };
        if actions.iter().any(escapes_cleanup) {
            return Outcome::Retry;
        }
        for (place, &Action { routing, version, row }) in actions.iter().enumerate() {
            let document = &mut index.documents[*id][shard_of(*id, routing)];
            let failure = if busy == Some(shard_of(*id, routing)) {
                Outcome::Retry
            } else if row.is_some_and(|row| row.is_bad) {
                world.count(Event::RowRefused);
                Outcome::Refused { fault: Fault::new("a value does not fit", ""), reason: String::new() }
            } else if version > document.version {
                (document.version, document.content) = (version, row.map(|row| Content { row, routing }));
                continue;
            } else if place > 0 && version == document.version {
                continue;
            } else {
                world.count(Event::OldVersionRefused);
                Outcome::VersionConflict(document.version)
            };
            if outcome == Outcome::Written {
                outcome = failure;
            }
        }
        trace!(world, "index {number} ({}) takes {} {actions:?}: {outcome:?}", index.name, world.rules.ids[*id]);
        for (old, new) in old.iter().zip(&mut index.documents[*id]).filter(|(old, new)| old.content != new.content) {
            new.state_at = check_change(world, &index.name, *id, old, new.content);
            world.count(if new.content.is_some() { Event::DocumentWritten } else { Event::DocumentDeleted });
        }
        outcome
    }
}

/// Returns each item's outcome, or None if the request failed as a whole. It may be applied all the same, even later.
pub async fn send(world: &Rc<World>, items: Vec<Item>) -> Option<Vec<Outcome>> {
    let (travel, answer) = (world.delay(500 * MILLISECOND), Rc::new(RefCell::new(None)));
    if !world.happens(Event::LostRequest, 10) {
        let late_by = if world.happens(Event::LateRequest, 10) { world.pick(..3 * SECOND as usize) as u64 } else { 0 };
        let (shared, answer) = (world.clone(), answer.clone());
        world.cluster.borrow_mut().requests_under_way += 1;
        world.spawn(async move {
            let world = &*shared;
            world.scheduler.sleep(travel + late_by).await;
            let busy = world.happens(Event::BusyShard, 15).then(|| world.pick(..SHARDS));
            let mut cluster = world.cluster.borrow_mut();
            cluster.requests_under_way -= 1;
            answer.replace(Some(items.iter().map(|item| cluster.apply(world, item, busy)).collect()));
        });
    }
    world.scheduler.sleep(travel + 1 + world.delay(200 * MILLISECOND)).await;
    answer.take().filter(|_| !world.happens(Event::LostAnswer, 10))
}
