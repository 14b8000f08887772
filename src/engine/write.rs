//! One document's new state.

use super::ViewId;
use crate::document::{Change, Key, Place, Row};

/// None lets the index route by the id.
pub type Routing = Option<Key>;

pub struct Write {
    /// The view whose table it comes from.
    pub view: ViewId,
    pub key: Key,
    /// None is a delete.
    pub row: Option<Row>,
    /// Boxed, since most rules have no routing.
    routings: Option<Box<Routings>>,
}

#[derive(Default)]
struct Routings {
    current: Routing,
    vacated: Vec<Routing>,
}

impl Write {
    pub fn new(view: ViewId, key: Key, row: Option<Row>, current: Routing) -> Self {
        let routings = current.is_some().then(|| Box::new(Routings { current, vacated: Vec::new() }));
        Self { view, key, row, routings }
    }

    /// Emits one write for each document that a row's change affects, with the index if the row names it.
    ///
    /// Two routings can lead to the same shard, so they belong to one document. Two indices do not.
    #[inline]
    pub fn split(view: ViewId, change: Change, mut emit: impl FnMut(Option<Key>, Self)) {
        let Change { key, row, places } = change;
        let Some(places) = places else { return emit(None, Self::new(view, key, row, None)) };
        let mut current = places.current.map(|place| (place.index, Self::new(view, key.clone(), row, place.routing)));
        for Place { index, routing } in places.vacated {
            match &mut current {
                Some((same, write)) if *same == index => write.vacate(routing),
                _ => emit(index, Self::new(view, key.clone(), None, routing)),
            }
        }
        current.into_iter().for_each(|(index, write)| emit(index, write));
    }

    pub fn routing(&self) -> Option<&str> {
        self.routings.as_ref()?.current.as_deref()
    }

    /// The other routings under which the document must be deleted.
    pub fn vacated(&self) -> &[Routing] {
        self.routings.as_ref().map_or(&[], |routings| &routings.vacated)
    }

    /// Every routing under which it deletes the document.
    pub(super) fn deletions(&self) -> impl Iterator<Item = Routing> {
        self.vacated().iter().cloned().chain(self.row.is_none().then(|| self.routing().map(Key::from)))
    }

    pub(super) fn vacate(&mut self, routing: Routing) {
        if self.routing() != routing.as_deref() && !self.vacated().contains(&routing) {
            self.routings.get_or_insert_default().vacated.push(routing);
        }
    }

    /// Takes on the deletes of an older write that will not be sent.
    #[inline]
    pub(super) fn supersede(&mut self, older: &Self) {
        if self.routings.is_some() || older.routings.is_some() {
            // Its own routing too, since the delete between the two may not have been logged.
            older
                .vacated()
                .iter()
                .cloned()
                .chain([older.routing().map(Key::from)])
                .for_each(|routing| self.vacate(routing));
        }
    }

    /// Moves the contents out, and leaves the key.
    pub(super) fn take(&mut self) -> Self {
        Self { view: self.view, key: self.key.clone(), row: self.row.take(), routings: self.routings.take() }
    }

    /// The memory that it takes in a queue: its bytes, a slot with room to grow, and the allocator's headers.
    #[inline]
    pub(super) fn weight(&self) -> usize {
        let key = if self.key.is_heap_allocated() { 2 * self.key.len() } else { 0 };
        let routings = self.routings.as_ref().map_or(0, |routings| (4 + routings.vacated.len()) * size_of::<Routing>());
        2 * size_of::<Self>() + 40 + key + self.row.as_ref().map_or(0, Row::size) + routings
    }
}
