//! Sends a batch of the engine's writes. Rows are rendered only here, so a superseded row is never rendered.

use std::collections::BTreeMap;
use std::time::Instant;

use super::indices::Indices;
use super::request::{Request, Target};
use crate::document::check_index_name;
use crate::engine::{Batch, Group, Outcome, Outcomes};
use crate::fault::cause_of;
use crate::sink::bulk::Rejection;
use crate::sink::policy::{Action, Failure};

pub struct Delivery {
    pub batch: Batch,
    pub request: Request,
    pub outcomes: Outcomes,
    pub sent_at: Instant,
    /// A failure that bears on the pace of all requests.
    pub pressure: Option<Rejection>,
    pub failed_as_a_whole: bool,
    pub some_written: bool,
}

/// Writes that would take the request well past `most_bytes` are left for the next.
pub async fn send(indices: Indices, mut batch: Batch, mut request: Request, most_bytes: usize) -> Delivery {
    let count: usize = batch.groups.iter().map(|group| group.writes().len()).sum();
    let limit = most_bytes / 8 * 9;
    request.reset(if count * 128 > most_bytes / 16 { limit } else { count * 128 });
    let mut renderer = Renderer { request, version: batch.version, limit, item: 0, unsent: BTreeMap::new() };
    for group in &mut batch.groups {
        if !renderer.group(&indices, group).await {
            break;
        }
    }
    let Renderer { mut request, unsent: mut own, item: rendered, .. } = renderer;
    own.extend((rendered..count).map(|item| (item, Outcome::Retry)));

    let sent_at = Instant::now();
    let answer = request.send(&indices).await;
    let failed_as_a_whole = answer.is_err();
    let (others, pressure) = match answer {
        Ok(rejections) => {
            own.extend(rejections.iter().map(|(&item, rejection)| (item, outcome_of(rejection))));
            (Outcome::Written, rejections.into_values().find(|rejection| outcome_of(rejection) == Outcome::Retry))
        }
        Err(rejection) => (outcome_of(&rejection), Some(rejection)),
    };
    let some_written = !failed_as_a_whole && own.len() < count;
    Delivery { batch, request, outcomes: Outcomes { own, others }, sent_at, pressure, failed_as_a_whole, some_written }
}

fn outcome_of(rejection: &Rejection) -> Outcome {
    match rejection.action {
        Action::Retry | Action::SlowDown | Action::Split => Outcome::Retry,
        Action::VersionConflict(version) => Outcome::VersionConflict(version),
        Action::Reopen | Action::Pause | Action::Stop => Outcome::Blocked(rejection.fault.clone()),
        Action::Reread => Outcome::Unreadable,
        Action::DeadLetter => Outcome::Refused { fault: rejection.fault.clone(), reason: rejection.reason.clone() },
    }
}

struct Renderer {
    request: Request,
    version: u64,
    limit: usize,
    /// The place of the next write in the batch.
    item: usize,
    /// The outcomes of writes that need no action, or cannot have one.
    unsent: BTreeMap<usize, Outcome>,
}

impl Renderer {
    /// False once the request is full.
    async fn group(&mut self, indices: &Indices, group: &mut Group) -> bool {
        let is_dated = group.design.plan.has_dated_index();
        // An index is not created just to delete from it. The one index of a table is, so that it is filled again.
        let create = !is_dated || group.writes().any(|write| write.row.is_some());
        let mut for_deletes = Outcome::Written;
        let opened = match check_index_name(&group.index) {
            Err(flaw) => Err(outcome_of(&Rejection::new(Failure::IndexName, "invalid_index_name", flaw))),
            Ok(()) => match indices.open(group.view, &group.index, &group.design, create).await {
                Ok(destination) => destination.ok_or(Outcome::Written),
                Err(error) => {
                    let blocked = outcome_of(&Rejection::new(Failure::Opening, cause_of(&error), ""));
                    for_deletes = blocked.clone();
                    Err(blocked)
                }
            },
        };
        match opened {
            Ok(destination) => {
                let destination = self.request.destination(destination);
                self.writes(group, destination)
            }
            Err(for_rows) => {
                for write in group.writes() {
                    self.unsent.insert(self.item, if write.row.is_some() { &for_rows } else { &for_deletes }.clone());
                    self.item += 1;
                }
                true
            }
        }
    }

    fn writes(&mut self, group: &mut Group, destination: usize) -> bool {
        let (mut id, mut bytes, mut documents, mut has_room) = (Vec::new(), 0, 0, true);
        let dated_index = group.design.plan.has_dated_index().then_some(group.index.as_str());
        for write in group.writes() {
            let (item, start) = (self.item, self.request.bytes());
            id.clear();
            group.design.plan.write_id(&write.key, &mut id);
            let target = Target { item, destination, id: &id, routing: write.routing(), version: self.version + 1 };
            for routing in write.vacated() {
                self.request.delete(&Target { routing: routing.as_deref(), version: self.version, ..target });
            }
            match &write.row {
                None => self.request.delete(&target),
                Some(row) if self.request.index(&target, |out| row.write(dated_index, out)).is_ok() => {
                    (bytes, documents) = (bytes + self.request.bytes() - start, documents + 1);
                }
                Some(_) => {
                    self.request.take_back(item, start);
                    self.unsent.insert(item, outcome_of(&Rejection::new(Failure::Rendering, "unreadable_row", "")));
                }
            }
            if start > 0 && self.request.bytes() > self.limit {
                self.request.take_back(item, start);
                has_room = false;
                break;
            }
            self.item += 1;
        }
        group.document_bytes = bytes.checked_div(documents);
        has_room
    }
}
