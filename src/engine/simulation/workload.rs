//! Random transactions and DDL.
//!
//! With `unique_keys`, two tables have the same key only while a row moves between them, and that row does not change.

use super::checks::Fate;
use super::mysql::{Form, KEYS, Logged, Row, RowEvent, TABLES, Tables};
use super::scheduler::MILLISECOND;
use super::world::{Event, World, trace};
use crate::source::statement::Effect;

/// A transaction that is being made.
struct Draft<'a> {
    world: &'a World,
    tables: Tables,
    logged: Logged,
    /// The rows that it deleted or gave another key, in order, by id.
    removed: Vec<(usize, Fate)>,
    /// Whether its next changes are made by a statement that logs no rows.
    is_statement: bool,
}

/// The first transaction. The second table is sometimes created only later.
pub fn create_tables(world: &World) {
    let mut draft = Draft::new(world, Tables::default());
    for table in 0..if world.chance(85) { TABLES } else { 1 } {
        draft.tables[table].form = Form::Narrow;
    }
    (0..world.pick(..12)).for_each(|_| draft.change_row());
    draft.commit(0);
}

pub fn change_rows(world: &World) {
    let mut draft = Draft::after_last(world);
    draft.logged.is_bulk = world.chance(60);
    for _ in 0..if world.chance(60) { 1 } else { world.pick(2..7) } {
        draft.is_statement = world.happens(Event::StatementWrite, 4);
        if !draft.is_statement && world.happens(Event::PartialRollback, 6) {
            let (tables, removed) = (draft.tables, draft.removed.len());
            draft.change_row();
            (draft.tables, draft.logged.is_partly_rolled_back) = (tables, true);
            draft.removed.truncate(removed);
        } else {
            draft.change_row();
        }
    }
    draft.commit(world.now() + world.delay(400 * MILLISECOND));
}

/// Does nothing most of the time.
pub fn maybe_alter(world: &World) {
    let table = world.pick(..TABLES);
    let form = world.mysql.borrow().last().tables[table].form;
    if !form.is_usable() {
        if world.chance(25) {
            alter(world, table, Form::Narrow, Effect::Rewrites);
        }
    } else if world.happens(Event::Truncate, 4) {
        alter(world, table, form, Effect::Empties);
    } else if world.happens(Event::HarmlessAlter, 4) {
        alter(world, table, form, Effect::KeepsColumns);
    } else if world.happens(Event::Alter, 4) {
        alter(world, table, if form == Form::Wide { Form::Narrow } else { Form::Wide }, Effect::Rewrites);
    } else if world.happens(Event::UnusableAlter, 2) {
        alter(world, table, Form::Unusable, Effect::Rewrites);
    } else if world.happens(Event::DropTable, 2) {
        alter(world, table, Form::Dropped, Effect::Rewrites);
    }
}

pub fn make_tables_usable(world: &World) {
    let tables = world.mysql.borrow().last().tables;
    for table in (0..TABLES).filter(|&table| !tables[table].form.is_usable()) {
        alter(world, table, Form::Narrow, Effect::Rewrites);
    }
}

fn alter(world: &World, table: usize, form: Form, effect: Effect) {
    let mut draft = Draft::after_last(world);
    (draft.tables[table].form, draft.is_statement) = (form, true);
    for key in 0..KEYS {
        let Some(row) = draft.tables[table].rows[key] else { continue };
        if effect == Effect::Empties || form == Form::Dropped {
            draft.apply(table, Some(key), None);
        } else if effect == Effect::Rewrites && !draft.is_in_other_table(table, key) {
            draft.apply(table, Some(key), Some((key, Row { state: draft.new_row(None).state, ..row })));
        }
    }
    draft.logged = Logged { ddl: Some((table, effect)), ..Logged::default() };
    draft.commit(world.now());
}

impl<'a> Draft<'a> {
    fn new(world: &'a World, tables: Tables) -> Self {
        Self { world, tables, logged: Logged::default(), removed: Vec::new(), is_statement: false }
    }

    fn after_last(world: &'a World) -> Self {
        Self::new(world, world.mysql.borrow().last().tables)
    }

    fn commit(self, visible_at: u64) {
        let Self { world, tables, logged, removed, .. } = self;
        world.history.borrow_mut().add(world.rules, &tables, removed, Some(&logged));
        let mut mysql = world.mysql.borrow_mut();
        mysql.commit(logged, tables, visible_at);
        trace!(world, "MySQL logs {}: {:?}", mysql.head().offset, mysql.last().logged);
        world.scheduler.raise(&world.logged);
    }

    fn change_row(&mut self) {
        let world = self.world;
        let (table, key, other_key) = (world.pick(..TABLES), world.pick(..KEYS), world.pick(..KEYS));
        let (row, other) = (self.tables[table].rows[key], 1 - table);
        let is_free = |key: usize| self.tables[table].rows[key].is_none() && !self.is_in_other_table(table, key);
        match row {
            _ if self.tables[table].form == Form::Dropped => {}
            None if is_free(key) => self.apply(table, None, Some((key, self.new_row(None)))),
            None if world.happens(Event::MoveBetweenTables, 70) => self.move_row(other, table, key),
            None => {}
            Some(_) if self.is_in_other_table(table, key) || world.chance(25) => self.apply(table, Some(key), None),
            Some(_) if is_free(other_key) && world.happens(Event::KeyChange, 30) => {
                self.apply(table, Some(key), Some((other_key, self.new_row(row))));
            }
            Some(_) => self.apply(table, Some(key), Some((key, self.new_row(row)))),
        }
    }

    fn move_row(&mut self, from: usize, to: usize, key: usize) {
        let row = self.tables[from].rows[key].map(|row| (key, row));
        match self.world.pick(..3) {
            0 => {
                self.apply(from, Some(key), None);
                self.apply(to, None, row);
            }
            1 => {
                self.apply(to, None, row);
                self.apply(from, Some(key), None);
            }
            // A later transaction deletes one of the two.
            _ => self.apply(to, None, row),
        }
    }

    fn is_in_other_table(&self, table: usize, key: usize) -> bool {
        self.world.rules.has_unique_keys() && self.tables[1 - table].rows[key].is_some()
    }

    /// An updated row mostly stays in its place.
    fn new_row(&self, old: Option<Row>) -> Row {
        let (world, place) = (self.world, old.filter(|_| self.world.chance(60)));
        Row {
            state: world.history.borrow_mut().new_state(),
            month: place.map_or_else(|| world.pick(..2) as u8, |row| row.month),
            region: place.map_or_else(|| world.pick(..3) as u8, |row| row.region),
            is_filtered_out: world.rules.shape.is_filtered && world.chance(25),
            is_bad: world.happens(Event::BadRow, 10),
        }
    }

    fn apply(&mut self, table: usize, old_key: Option<usize>, after: Option<(usize, Row)>) {
        let rows = &mut self.tables[table].rows;
        let before = old_key.and_then(|key| Some((key, rows[key].take()?)));
        after.into_iter().for_each(|(key, row)| rows[key] = Some(row));
        if let Some((key, row)) = before.filter(|(key, _)| after.is_none_or(|(new, _)| new != *key)) {
            let fate = if after.is_none() { Fate::Archived(row) } else { Fate::Gone };
            let stays = after.is_some() && self.is_in_other_table(table, key);
            self.removed.extend((!stays).then_some((self.world.rules.id(table, key), fate)));
        }
        if self.is_statement {
            trace!(self.world, "a statement changes table {table}: {before:?} to {after:?}");
            self.logged.statement_writes.push(table);
        } else {
            let is_partial = after.is_some() && self.world.happens(Event::PartialImage, 15);
            self.logged.rows.push(RowEvent { table, before, after, is_partial });
        }
    }
}
