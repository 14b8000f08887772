//! As `backfill/source.rs`: reads rows from MySQL.

use crate::engine::Place;
use crate::engine::simulation::mysql::{Form, Row};
use crate::engine::simulation::process::Process;
use crate::engine::simulation::scheduler::MILLISECOND;
use crate::engine::simulation::world::{Event, World};
use crate::source::position::Point;

/// Returns once a SELECT sees all that the stream had taken in at `place`. None if another server has taken over.
pub async fn until_visible(process: &Process, place: &Place) -> Option<()> {
    let (world, point) = (&process.world, &place.position.point);
    loop {
        world.round_trip().await;
        world.mysql.borrow().has(point).then_some(())?;
        if world.mysql.borrow().visible(world.now()).end.point.reaches(point) {
            return Some(());
        }
        world.count(Event::WaitForVisibility);
        world.scheduler.sleep(50 * MILLISECOND).await;
    }
}

/// The rows with these keys, and the head of the binlog afterwards. None if there is no such table.
pub async fn select(
    world: &World,
    table: usize,
    keys: impl Iterator<Item = usize>,
) -> Option<(Vec<(usize, Row)>, Point)> {
    world.round_trip().await;
    let (found, server) = {
        let mysql = world.mysql.borrow();
        (mysql.visible(world.now()).tables[table], mysql.head())
    };
    world.round_trip().await;
    let mysql = world.mysql.borrow();
    (found.form != Form::Dropped && mysql.has(&server)).then_some(())?;
    Some((keys.filter_map(|key| Some((key, found.rows[key]?))).collect(), mysql.head()))
}
