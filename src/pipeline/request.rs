//! One bulk request, from queued changes to its reply. Only here are rows rendered.

mod settle;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::Pipeline;
use super::lane::Design;
use crate::document::{Key, Place, check_index_name};
use crate::fault::{Fault, describe};
use crate::queue::{LaneId, Taken};
use crate::sink::bulk::{self, Address, Answer, Body, Setback};
use crate::sink::indices;
use crate::sink::policy::{Action, Failure};

pub struct Request {
    items: Vec<Taken>,
    /// For deletes at places that a row has left. Everything else has the next, since both can meet on one shard.
    version: u64,
    most_bytes: usize,
    body: Body,
    /// The item of each action.
    actions: Vec<u32>,
    /// Items from here on did not fit.
    sent_items: usize,
    sent_at: Instant,
    setbacks: BTreeMap<usize, Setback>,
    /// It stands for every item that has no setback of its own.
    whole: Option<Setback>,
    /// The aliases that were sent deletes, and those that were sent documents.
    aliases: [foldhash::HashSet<Arc<str>>; 2],
    /// The bytes and the number of each lane's documents.
    sizes: foldhash::HashMap<LaneId, (usize, usize)>,
}

type Destination = Result<(Arc<str>, Arc<Design>), Setback>;

#[derive(Default)]
struct Destinations(Vec<(LaneId, Option<Key>, Destination)>);

impl Destinations {
    /// A request has its items lane by lane, so only the present lane's are kept.
    fn known(&mut self, lane: LaneId, index: &Option<Key>) -> Option<usize> {
        if self.0.first().is_some_and(|(known, ..)| *known != lane) {
            self.0.clear();
        }
        self.0.iter().position(|(_, known, _)| known == index)
    }

    async fn look_up(&mut self, pipeline: &Pipeline, lane: LaneId, index: &Option<Key>) -> usize {
        let destination = match index.as_deref().map_or(Ok(()), check_index_name) {
            Err(flaw) => Err(Setback::new(Failure::IndexName, "invalid_index_name", flaw)),
            Ok(()) => pipeline.destination(lane, index.as_deref()).await.map_err(|error| {
                let cause = Fault::of(&error).map_or_else(|| describe(&error), |fault| fault.cause.clone());
                Setback::new(Failure::Opening, cause.split(". Remedy").next().unwrap_or_default(), "")
            }),
        };
        self.0.push((lane, index.clone(), destination));
        self.0.len() - 1
    }
}

impl Request {
    pub fn new(items: Vec<Taken>, version: u64, most_bytes: usize, body: Body) -> Self {
        let (actions, sent_at) = (Vec::with_capacity(items.len()), Instant::now());
        let (setbacks, aliases, sizes) = Default::default();
        Self {
            items,
            version,
            most_bytes,
            body,
            actions,
            sent_items: 0,
            sent_at,
            setbacks,
            whole: None,
            aliases,
            sizes,
        }
    }

    pub fn into_body(self) -> Body {
        self.body
    }

    pub async fn send(mut self, pipeline: Arc<Pipeline>) -> Self {
        self.render(&pipeline).await;
        if self.actions.is_empty() {
            return self;
        }

        let rows = self.actions.chunk_by(|a, b| a == b).count();
        self.sent_at = Instant::now();
        match bulk::post(&pipeline.cluster, &mut self.body, self.actions.len(), rows).await {
            Ok(Answer { failed, missed }) => {
                failed.into_iter().for_each(|(action, setback)| self.set_back(self.actions[action] as usize, setback));
                if missed && !self.indices_are_the_same(&pipeline).await {
                    let kind = "index_not_found_exception";
                    self.whole = Some(Setback::new(Failure::Item { status: 404, kind, reason: "" }, kind, ""));
                }
            }
            Err(setback) => self.whole = Some(setback),
        }
        self
    }

    /// Deletes alone are not held to `require_alias`: where the index is gone they make an empty one, and succeed.
    async fn indices_are_the_same(&self, pipeline: &Pipeline) -> bool {
        for alias in self.aliases[0].difference(&self.aliases[1]) {
            let uuid = indices::uuid(&pipeline.cluster, alias).await.ok().flatten();
            if !pipeline.ledger.lock().uuids.values().any(|known| Some(known) == uuid.as_ref()) {
                return false;
            }
        }
        true
    }

    async fn render(&mut self, pipeline: &Pipeline) {
        let (items, mut destinations, mut id) = (std::mem::take(&mut self.items), Destinations::default(), Vec::new());
        let mut last_purpose = (0, false);
        let (fixed, expected) = (Place::default(), items.len() * 128);
        self.body.clear();
        self.body.lines.reserve(if expected > self.most_bytes / 16 { self.most_bytes / 8 * 9 } else { expected });
        for (number, Taken { lane, change, .. }) in items.iter().enumerate() {
            let (start, first_action) = (self.body.lines.len(), self.actions.len());
            let (vacated, current) = match &change.places {
                Some(places) => (places.vacated.as_slice(), places.current.as_ref()),
                None => (&[][..], Some(&fixed)),
            };
            for step in 0..=vacated.len() {
                let is_current = step == vacated.len();
                let Some(place) = vacated.get(step).or(current) else { break };
                let found = match destinations.known(*lane, &place.index) {
                    Some(found) => found,
                    None => destinations.look_up(pipeline, *lane, &place.index).await,
                };
                let (index, design) = match &destinations.0[found].2 {
                    Ok(destination) => destination,
                    // No document can be in an index that cannot exist.
                    Err(setback) if !is_current && setback.verdict.action == Action::DeadLetter => continue,
                    Err(setback) => {
                        self.set_back(number, setback.clone());
                        continue;
                    }
                };
                id.clear();
                design.plan.write_id(&change.key, &mut id);
                let version = self.version + u64::from(is_current);
                let address = Address { index, id: &id, routing: place.routing.as_deref(), version };
                let (before, row) = (self.body.lines.len(), change.row.as_ref().filter(|_| is_current));
                let purpose = (Arc::as_ptr(index).addr(), row.is_some());
                if std::mem::replace(&mut last_purpose, purpose) != purpose {
                    self.aliases[usize::from(row.is_some())].insert(index.clone());
                }
                match row {
                    None => self.body.delete(&address),
                    Some(row) => {
                        self.body.index(&address);
                        if let Err(flaw) = row.write(place.index.as_deref(), &mut self.body.lines) {
                            self.body.lines.truncate(before);
                            self.set_back(number, Setback::new(Failure::Rendering, "unreadable_row", flaw.to_string()));
                            continue;
                        }
                        self.body.lines.push(b'\n');
                        let (bytes, documents) = self.sizes.entry(*lane).or_default();
                        (*bytes, *documents) = (*bytes + self.body.lines.len() - before, *documents + 1);
                    }
                }
                self.actions.push(number as u32);
            }
            if start > 0 && self.body.lines.len() > self.most_bytes / 8 * 9 {
                self.body.lines.truncate(start);
                self.actions.truncate(first_action);
                break;
            }
            self.sent_items = number + 1;
        }
        self.items = items;
    }

    /// Of an item's several actions, one that can be tried again counts before one that cannot.
    fn set_back(&mut self, item: usize, setback: Setback) {
        let is_own_delete = setback.verdict.action == Action::Outbid(self.version)
            && self.actions.iter().filter(|&&other| other as usize == item).count() > 1;
        let known = self.setbacks.get(&item);
        if !is_own_delete && known.is_none_or(|known| known.verdict.action == Action::DeadLetter) {
            self.setbacks.insert(item, setback);
        }
    }
}
