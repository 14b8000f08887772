//! As `deliver`: sends the engine's batches, and tells it which index has each name.

use std::rc::Rc;

use crate::document;
use crate::engine::simulation::cluster::{self, Action, Item};
use crate::engine::simulation::mysql::{Row, key_number};
use crate::engine::simulation::process::Process;
use crate::engine::simulation::scheduler::{MILLISECOND, SECOND};
use crate::engine::simulation::world::Event;
use crate::engine::{Batch, Lines, Outcome, Outcomes, View, ViewId, Write};
use crate::fault::Fault;

/// Each of these has one request in flight at a time.
pub async fn keep_written(process: Rc<Process>) {
    let world = &process.world;
    loop {
        let ready = process.apply(|engine| engine.ready());
        if ready.writes == 0 || ready.is_held {
            world.scheduler.wait(&process.writer).await;
            continue;
        }
        let lines = if ready.live > 0 && world.chance(40) { Lines::Live } else { Lines::All };
        let (bytes, full_bytes) = (world.pick(1..3000), world.pick(200..3000));
        let Some(mut batch) = process.ask(|engine| engine.take(lines, bytes, full_bytes)).await else {
            world.scheduler.sleep(100 * MILLISECOND).await;
            continue;
        };
        world.count_if(lines == Lines::Live, Event::LiveBatch);
        world.count_if(lines == Lines::Live && ready.writes > ready.live, Event::BacklogWaited);
        world.pause(50 * MILLISECOND).await;
        let outcomes = send(&process, &batch).await;
        process.ask(|engine| engine.settle(&mut batch, &outcomes)).await;
    }
}

async fn send(process: &Process, batch: &Batch) -> Outcomes {
    let (world, mut outcomes) = (&process.world, Outcomes { own: Default::default(), others: Outcome::Retry });
    let (mut items, mut places, mut place) = (Vec::new(), Vec::new(), 0);
    for group in &batch.groups {
        let creates = !group.design.plan.has_dated_index() || group.writes().any(|write| write.row.is_some());
        let index = open(process, group.view, &group.index, creates);
        for write in group.writes() {
            let unsent = match &index {
                Err(fault) => Some(Outcome::Blocked(fault.clone())),
                Ok(None) => Some(Outcome::Written),
                Ok(Some(_)) if write.row.is_some() && world.happens(Event::UnreadableRow, 4) => {
                    world.history.borrow_mut().archive_may_lack_rows = true;
                    Some(Outcome::Unreadable)
                }
                &Ok(Some(index)) => {
                    let table = world.rules.table_named(&group.design.plan.layout().name);
                    let id = world.rules.id(table, key_number(&write.key).expect("the key is one of the model's"));
                    items.push(Item { index, id, actions: actions(write, batch.version) });
                    places.push(place);
                    None
                }
            };
            outcomes.own.extend(unsent.map(|outcome| (place, outcome)));
            place += 1;
        }
    }
    world.pause(50 * MILLISECOND).await;
    outcomes.own.extend(places.into_iter().zip(cluster::send(world, items).await.unwrap_or_default()));
    outcomes
}

fn actions(write: &Write, version: u64) -> Vec<Action> {
    let number = |routing: Option<&str>| routing.map(|text| text.as_bytes()[0] - b'0');
    let row =
        write.row.as_ref().map(|(document::Row::Rendered(bytes) | document::Row::Image(_, bytes))| Row::parse(bytes));
    let deletes =
        write.vacated().iter().map(|routing| Action { routing: number(routing.as_deref()), version, row: None });
    deletes.chain([Action { routing: number(write.routing()), version: version + 1, row }]).collect()
}

/// The index that takes the view's rows for the readers' index `name`.
pub fn open(process: &Process, view: ViewId, name: &str, creates: bool) -> Result<Option<usize>, Fault> {
    let rebuild =
        process.view(view, View::rebuild).ok_or_else(|| Fault::new("a reindex has replaced the index", ""))?;
    let target = cluster::target(name, rebuild);
    let mut cluster = process.world.cluster.borrow_mut();
    let index = cluster.find(&target).or_else(|| creates.then(|| cluster.create(&target)));
    index.into_iter().for_each(|index| cluster.indices[index].is_rebuilding |= rebuild.is_some());
    process.apply(|engine| engine.index_seen(&target, index.map(|index| index.to_string()).as_deref()));
    Ok(index)
}

pub fn check_indices(process: &Process) {
    for (name, _) in process.apply(|engine| engine.known_indices(|_| true)) {
        let identity = process.world.cluster.borrow().find(&name).map(|index| index.to_string());
        process.apply(|engine| engine.index_seen(&name, identity.as_deref()));
    }
}

pub async fn keep_indices_checked(process: Rc<Process>) {
    loop {
        process.world.scheduler.sleep(SECOND).await;
        check_indices(&process);
    }
}
