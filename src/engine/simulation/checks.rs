//! The promises, checked against the list of committed states that each id has had.
//!
//! What a document shows over time must be some of those states, in their order. So a document remembers how far down
//! the list it is, and each change of it must match a state from there on. That one rule finds an uncommitted state
//! (promise 3), a step back or a revival (2), and a delete although the row was there all the time (7).

use super::cluster::{Content, Document, Index, SHARDS, shard_of};
use super::mysql::{KEYS, Logged, Row, Tables, key_text};
use super::rules::{OUR_IDS, Rules};
use super::world::{Event, World};
use crate::engine::Engine;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Present(Row),
    /// The row was deleted, and an archive keeps its document.
    Archived(Row),
    Gone,
}

#[derive(Debug, Clone, Copy)]
struct State {
    since: usize,
    fate: Fate,
    /// Whether the binlog has all of the transaction that led to it.
    is_logged: bool,
}

/// A failover that loses transactions takes nothing away from it. It adds the states that the tables go back to.
pub struct History {
    /// By id.
    states: [Vec<State>; OUR_IDS],
    /// Rises with each transaction and failover.
    pub moment: usize,
    /// The last moment at which a table was dropped or could not be indexed.
    unusable_at: usize,
    last_state: u16,
    has_lost_transactions: bool,
    /// Set once a read from MySQL stands in for the binlog. It cannot find a row that was deleted meanwhile.
    pub archive_may_lack_rows: bool,
}

impl Default for History {
    fn default() -> Self {
        let states = std::array::from_fn(|_| vec![State { since: 0, fate: Fate::Gone, is_logged: true }]);
        Self {
            states,
            moment: 0,
            unusable_at: 0,
            last_state: 0,
            has_lost_transactions: false,
            archive_may_lack_rows: false,
        }
    }
}

impl History {
    pub fn new_state(&mut self) -> u16 {
        self.last_state += 1;
        self.last_state
    }

    /// `logged` is None for a failover.
    pub fn add(&mut self, rules: &Rules, tables: &Tables, removed: Vec<(usize, Fate)>, logged: Option<&Logged>) {
        self.moment += 1;
        // The rows of such a transaction are read again, in place of the images that were waiting.
        self.archive_may_lack_rows |= logged.is_some_and(|logged| logged.is_partly_rolled_back);
        self.has_lost_transactions |= logged.is_none();
        if tables.iter().any(|table| !table.form.is_usable()) {
            self.unusable_at = self.moment;
        }
        let is_whole = |logged: &Logged| {
            let has_all_rows = logged.statement_writes.is_empty() && logged.rows.iter().all(|row| !row.is_partial);
            has_all_rows && !logged.is_partly_rolled_back && logged.ddl.is_none()
        };
        // The rows of the first transaction are copied.
        let (since, is_logged) = (self.moment, self.moment > 1 && logged.is_some_and(is_whole));
        for (id, fate) in removed.into_iter().filter(|_| rules.shape.is_archive) {
            self.states[id].push(State { since, fate, is_logged });
        }
        for (id, states) in self.states.iter_mut().enumerate() {
            let owners = tables.iter().enumerate().filter(|(table, _)| rules.id(*table, id % KEYS) == id);
            let fate =
                owners.into_iter().find_map(|(_, table)| table.rows[id % KEYS]).map_or(Fate::Gone, Fate::Present);
            let last = states[states.len() - 1].fate;
            let stays_archived = fate == Fate::Gone && matches!(last, Fate::Archived(_)) && logged.is_some();
            if fate != last && !stays_archived {
                states.push(State { since, fate, is_logged });
            }
        }
    }

    /// The place in the id's list of the state that it had at that moment.
    fn state_at(&self, id: usize, moment: usize) -> usize {
        self.states[id].partition_point(|state| state.since <= moment) - 1
    }

    /// Whether an archive must have the state at this place, although its row has been deleted since.
    fn must_be_archived(&self, id: usize, at: usize) -> bool {
        let (Fate::Archived(row), false) = (self.states[id][at].fate, self.archive_may_lack_rows) else { return false };
        let first = self.states[id].iter().position(|state| state.row() == Some(row)).unwrap_or(at);
        !row.is_bad && self.states[id][first..=at].iter().all(|state| state.is_logged)
    }
}

impl State {
    fn row(&self) -> Option<Row> {
        if let Fate::Present(row) | Fate::Archived(row) = self.fate { Some(row) } else { None }
    }

    /// What the id should have in this index, on whichever shard.
    fn content(&self, rules: &Rules, id: usize, index: &str) -> Option<Content> {
        let row = self.row().filter(|row| !row.is_filtered_out && rules.index(id / KEYS, row.month) == index)?;
        Some(Content { row, routing: rules.routing(&row) })
    }

    fn is_archived(&self) -> bool {
        matches!(self.fate, Fate::Archived(_))
    }

    fn is_bad(&self) -> bool {
        self.row().is_some_and(|row| row.is_bad && !row.is_filtered_out)
    }
}

/// Promises 2, 3 and 7. Returns the place in the id's list that the document is at, once it has the `new` content.
pub fn check_change(world: &World, index: &str, id: usize, old: &Document, new: Option<Content>) -> usize {
    assert!(id < OUR_IDS, "promise 7: {} of another writer is changed in {index}", world.rules.ids[id]);
    if old.content == new {
        return old.state_at;
    }
    let history = world.history.borrow();
    let states = &history.states[id];
    let from = match world.rules.shape.is_archive {
        // It goes back to the deleted rows of the transactions that a failover has left.
        true if history.has_lost_transactions => 0,
        // When a new row takes a deleted one's id in another place, a clean-up removes the archived document and the
        // binlog keeps it. Both are right.
        true if old.content.is_none() => {
            states[..=old.state_at].iter().position(State::is_archived).unwrap_or(old.state_at)
        }
        _ => old.state_at,
    };
    let matches = |state: &State| match (state.content(world.rules, id, index), new) {
        (wanted, Some(_)) => wanted == new,
        // The delete under the old routing can be accepted, and the row refused under the new one.
        (wanted, None) => state.is_bad() || wanted.map(|it| it.routing) != old.content.map(|it| it.routing),
    };
    let found = states[from..].iter().position(matches).map(|later| from + later);
    found.unwrap_or_else(|| {
        let broken = match new {
            None => "promise 7: a document is deleted although its row is there",
            Some(_) if states.iter().any(matches) => "promise 2: a document goes back",
            Some(_) => "promise 3: a state appears that was never committed there",
        };
        panic!("{broken}: {} in {index}, from {old:?} to {new:?}; its states are {states:?}", world.rules.ids[id])
    })
}

/// Readers must not see a document go back or go missing when a rebuilt index takes the place of the `old` one.
///
/// That one was frozen at the moment `frozen_at`.
pub fn check_swap(world: &World, old: &Index, new: &Index, frozen_at: usize) {
    // A dropped table keeps whichever documents each index has.
    if world.history.borrow().unusable_at >= frozen_at {
        return;
    }
    for (id, shard) in (0..OUR_IDS).flat_map(|id| (0..SHARDS).map(move |shard| (id, shard))) {
        let document = &old.documents[id][shard];
        // A row that both indices refuse keeps whichever older document each of them has.
        if !world.history.borrow().states[id][document.state_at..].iter().any(State::is_bad) {
            check_change(world, &old.name, id, document, new.documents[id][shard].content);
        }
    }
}

/// Promise 1: each document has its state of that moment or a later one, unless its row is a dead letter.
pub fn check_caught_up(world: &World, engine: &Engine, moment: usize) {
    let (history, cluster, rules) = (world.history.borrow(), world.cluster.borrow(), world.rules);
    if history.unusable_at >= moment {
        return;
    }
    for id in (0..OUR_IDS).filter(|&id| rules.id(id / KEYS, id % KEYS) == id) {
        let (states, from) = (&history.states[id], history.state_at(id, moment));
        let has_letter = || engine.dead_letters().any(|letter| letter.key == key_text(id % KEYS));
        // A later write clears the letter, although a backfill may have yet to delete the older document.
        let is_overtaken = |bad: usize| states[bad + 1..].iter().any(|state| !state.is_logged);
        for (month, shard) in
            (0..=u8::from(rules.shape.is_dated)).flat_map(|month| (0..SHARDS).map(move |it| (month, it)))
        {
            let name = rules.index(id / KEYS, month);
            let document =
                cluster.find(name).map(|index| cluster.indices[index].documents[id][shard]).unwrap_or_default();
            let is_here = |content: &Content| shard_of(id, content.routing) == shard;
            let matches = |state: &State| state.content(rules, id, name).filter(is_here) == document.content;
            if let Some(later) = states[from..].iter().position(matches) {
                let is_archived = document.content.is_some() && history.must_be_archived(id, from + later);
                world.count_if(is_archived, Event::ArchivedRowChecked);
            } else if states[from..]
                .iter()
                .position(State::is_bad)
                .is_some_and(|bad| has_letter() || is_overtaken(from + bad))
            {
                world.count(Event::DeadLetterExcused);
            } else if !(rules.shape.is_routed && awaits_new_routing(states, &document, from)) {
                assert!(
                    rules.shape.is_archive
                        && archive_may_differ(&history, id, &document, from, |state| {
                            state.content(rules, id, name).filter(is_here).is_some()
                        }),
                    "promise 1: {} in shard {shard} of {name} is {document:?} when moment {moment} is caught up; its \
                     states are {states:?}",
                    rules.ids[id]
                );
            }
        }
    }
    world.count(Event::CaughtUp);
}

/// A later change of the routing that was not logged can reach a clean-up before the backfill that writes the row again.
fn awaits_new_routing(states: &[State], document: &Document, from: usize) -> bool {
    document.content.is_none() && document.state_at > from && !states[document.state_at].is_logged
}

/// MySQL cannot be asked about a deleted row, so an archive is exact only as far as the binlog gave it the rows.
fn archive_may_differ(
    history: &History,
    id: usize,
    document: &Document,
    from: usize,
    belongs_here: impl Fn(&State) -> bool,
) -> bool {
    let states = &history.states[id];
    let may_be_missed = |at: usize| match states[at].fate {
        Fate::Archived(_) => !history.must_be_archived(id, at),

        Fate::Gone => !states[at].is_logged || history.archive_may_lack_rows,
        Fate::Present(_) => false,
    };
    // A row that takes the id again in another place leaves the earlier row's document where it is.
    let is_left_behind = document.content.is_some()
        && !states[from..].iter().all(belongs_here)
        && (document.state_at..states.len()).any(|at| states[at].is_archived() || may_be_missed(at));
    is_left_behind || (from..states.len()).any(may_be_missed)
}
