//! One bulk request, from its actions to what became of each item. An item is all the actions for one document.

use std::collections::BTreeMap;

use anyhow::Result;

use super::indices::{Destination, Indices};
use crate::sink::bulk::{self, Address, Answer, Body, Rejection};
use crate::sink::indices::identities;
use crate::sink::policy::{Action, Failure};

#[derive(Default)]
pub struct Request {
    body: Body,
    actions: Vec<Sent>,
    /// Each with whether it was sent a document, and not only deletes.
    destinations: Vec<(Destination, bool)>,
}

struct Sent {
    item: u32,
    destination: u32,
    version: u64,
}

/// A document's address in one of the request's destinations.
pub struct Target<'a> {
    pub item: usize,
    pub destination: usize,
    /// As it stands inside JSON quotes.
    pub id: &'a [u8],
    pub routing: Option<&'a str>,
    pub version: u64,
}

impl Request {
    /// Empties it, and keeps its buffer.
    pub fn reset(&mut self, expected_bytes: usize) {
        self.body.clear();
        self.body.lines.reserve(expected_bytes);
        self.actions.clear();
        self.destinations.clear();
    }

    pub fn bytes(&self) -> usize {
        self.body.lines.len()
    }

    pub fn capacity(&self) -> usize {
        self.body.lines.capacity()
    }

    /// Returns its number in this request.
    pub fn destination(&mut self, destination: Destination) -> usize {
        self.destinations.iter().position(|(known, _)| *known == destination).unwrap_or_else(|| {
            self.destinations.push((destination, false));
            self.destinations.len() - 1
        })
    }

    #[inline]
    pub fn delete(&mut self, target: &Target<'_>) {
        self.body.delete(&target.address(&self.destinations));
        self.actions.push(target.sent());
    }

    /// If `render` fails, the item must be taken back.
    #[inline]
    pub fn index(&mut self, target: &Target<'_>, render: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
        self.body.index(&target.address(&self.destinations));
        self.actions.push(target.sent());
        self.destinations[target.destination].1 = true;
        render(&mut self.body.lines).map(|()| self.body.lines.push(b'\n'))
    }

    /// Removes the last item, which began when the request had `bytes`.
    pub fn take_back(&mut self, item: usize, bytes: usize) {
        self.body.lines.truncate(bytes);
        while self.actions.pop_if(|sent| sent.item as usize == item).is_some() {}
        // That may have been its only document.
        self.destinations.iter_mut().for_each(|(_, has_documents)| *has_documents = false);
    }

    /// Returns the items that failed, or the failure of the whole request.
    pub async fn send(&mut self, indices: &Indices) -> Result<BTreeMap<usize, Rejection>, Rejection> {
        let items = self.actions.chunk_by(|a, b| a.item == b.item).count();
        if items == 0 {
            return Ok(BTreeMap::new());
        }
        let Answer { mut failed, missed } =
            bulk::post(&indices.cluster, &mut self.body, self.actions.len(), items).await?;
        if missed {
            failed.extend(self.deletes_that_went_astray(indices).await);
        }
        let (mut rejections, mut lost) = (BTreeMap::<usize, Rejection>::new(), Vec::new());
        for (action, rejection) in failed {
            let sent = &self.actions[action];
            // Two routings of one document can lead to one shard, where the second delete meets the first.
            let is_repeat = action > 0 && self.actions[action - 1].item == sent.item;
            if is_repeat && rejection.action == Action::VersionConflict(sent.version) {
                continue;
            }
            if rejection.action == Action::Reopen && !lost.contains(&sent.destination) {
                lost.push(sent.destination);
                indices.forget(&self.destinations[sent.destination as usize].0).await;
            }
            // Of an item's several actions, one that can be tried again counts before one that cannot.
            if rejections.get(&(sent.item as usize)).is_none_or(|known| known.action == Action::DeadLetter) {
                rejections.insert(sent.item as usize, rejection);
            }
        }
        Ok(rejections)
    }

    /// Deletes are not held to `require_alias`: where the index is gone they make an empty one, and succeed.
    async fn deletes_that_went_astray(&self, indices: &Indices) -> Vec<(usize, Rejection)> {
        let mut astray = Vec::new();
        for (number, (destination, _)) in self.destinations.iter().enumerate().filter(|(_, (_, documents))| !documents)
        {
            let found = identities(&indices.cluster, &[&destination.alias]).await.unwrap_or_default();
            if !found.iter().any(|identity| **identity == *destination.identity) {
                let kind = "index_not_found_exception";
                let rejection = Rejection::new(Failure::Item { status: 404, kind, reason: "" }, kind, "");
                let actions = self.actions.iter().enumerate().filter(|(_, sent)| sent.destination as usize == number);
                astray.extend(actions.map(|(action, _)| (action, rejection.clone())));
            }
        }
        astray
    }
}

impl<'a> Target<'a> {
    fn address(&self, destinations: &'a [(Destination, bool)]) -> Address<'a> {
        Address {
            index: &destinations[self.destination].0.alias,
            id: self.id,
            routing: self.routing,
            version: self.version,
        }
    }

    fn sent(&self) -> Sent {
        Sent { item: self.item as u32, destination: self.destination as u32, version: self.version }
    }
}
