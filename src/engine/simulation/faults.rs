//! The course of one seed: commits and faults side by side, then a calm in which everything must come right.

use std::cell::Cell;
use std::rc::Rc;

use super::process::{Process, Store};
use super::scheduler::{MILLISECOND, SECOND};
use super::workers::jobs;
use super::workload;
use super::world::{Event, World};
use crate::source::position::Position;
use crate::state::CHECKPOINT;

const LONGEST_SEED: u64 = 200 * SECOND;

/// Panics if a promise is broken.
pub fn play(world: &Rc<World>) {
    if world.chance(50) {
        world.cluster.borrow_mut().add_foreign_documents(world.rules.index(0, 0));
    }
    workload::create_tables(world);
    let is_over = Rc::new(Cell::new(false));
    world.spawn(commit(world.clone()));
    world.spawn(disturb_servers(world.clone()));
    world.spawn(run_processes(world.clone(), is_over.clone()));
    while !is_over.get() {
        world.scheduler.step();
        assert!(world.now() < LONGEST_SEED, "promise 1: the index or the checkpoint never catches up");
    }
}

async fn commit(world: Rc<World>) {
    let longest_gap = [100, 400, 1200][world.pick(..3)] * MILLISECOND;
    for _ in 0..world.pick(5..50) {
        // After two idle seconds the engine pulls the horizon back.
        world.scheduler.sleep(if world.chance(1) { 3 * SECOND } else { world.delay(longest_gap) }).await;
        workload::maybe_alter(&world);
        workload::change_rows(&world);
    }
    world.pause(3 * SECOND).await;
    world.is_calm.set(true);
    workload::make_tables_usable(&world);
}

async fn disturb_servers(world: Rc<World>) {
    while !world.is_calm.get() {
        world.scheduler.sleep(world.pick(..600) as u64 * MILLISECOND).await;
        if world.happens(Event::Failover, 8) {
            fail_over(&world, 0);
        } else if world.happens(Event::LossyFailover, 8) {
            fail_over(&world, world.pick(1..5));
        }
        let mut cluster = world.cluster.borrow_mut();
        let indices = [cluster.list("*", true), cluster.list("*", false)].concat();
        let Some(&index) = indices.get(world.pick(..indices.len().max(1))) else { continue };
        if world.happens(Event::BlockedIndex, 25) {
            cluster.indices[index].blocked_until = world.now() + world.pick(..1500) as u64 * MILLISECOND;
        } else if !cluster.indices[index].is_rebuilding && world.happens(Event::DeletedIndex, 8) {
            cluster.delete(index);
            cluster.deletions += 1;
        }
    }
}

fn fail_over(world: &World, lost: usize) {
    let mut mysql = world.mysql.borrow_mut();
    mysql.fail_over(lost);
    if lost > 0 {
        world.history.borrow_mut().add(world.rules, &mysql.last().tables, Vec::new(), None);
    }
    world.scheduler.raise(&world.logged);
}

async fn run_processes(world: Rc<World>, is_over: Rc<Cell<bool>>) {
    let mut process = Process::start(&world, Store::default());
    while !world.is_calm.get() {
        world.scheduler.sleep(world.pick(..600) as u64 * MILLISECOND).await;
        if world.happens(Event::Crash, 30) {
            process.kill();
        } else if world.happens(Event::CleanStop, 8) {
            process.stop();
        } else if world.happens(Event::Freeze, 8) {
            process.group.frozen_until.set(world.now() + world.pick(2200..4000) as u64 * MILLISECOND);
        } else {
            continue;
        }
        let store = if !process.group.is_killed.get() || world.happens(Event::Takeover, 30) {
            while !world.lease.borrow().is_over(world.now()) {
                world.scheduler.sleep(100 * MILLISECOND).await;
            }
            world.lease.borrow().import()
        } else {
            world.pause(SECOND).await;
            process.store.borrow().clone()
        };
        process = Process::start(&world, store);
    }
    finish(&process).await;
    is_over.set(true);
}

/// The index must come to equal the tables and stay so, and the checkpoint must reach the head.
async fn finish(process: &Process) {
    let world = &process.world;
    jobs::wait_and_check(process).await;
    loop {
        let checkpoint = process.store.borrow().get::<Position>(CHECKPOINT).map(|position| position.point);
        let is_quiet = world.cluster.borrow().requests_under_way == 0 && !process.has_job.get();
        if is_quiet && checkpoint == Some(world.mysql.borrow().head()) {
            break;
        }
        world.scheduler.sleep(300 * MILLISECOND).await;
    }
    world.count(Event::CheckpointAtHead);
    assert!(jobs::wait_and_check(process).await, "a table stays halted");
}
