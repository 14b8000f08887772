//! Puts the figures of the engine, the workers and the store together for `status`.

use std::sync::Arc;

use crate::engine::Handle;
use crate::fault::Side;
use crate::monitor::Monitor;
use crate::observe::{Counts, Letter, Role, Sample};
use crate::source::position::Position;
use crate::state::{CHECKPOINT, DeadLetter, LETTER, Store};

const LETTERS_SHOWN: usize = 50;

#[derive(Clone)]
pub struct Sampler {
    pub(super) engine: Handle,
    pub(super) monitor: Monitor,
    pub(super) store: Arc<Store>,
    pub(super) memory: usize,
}

impl Sampler {
    pub fn sample(&self) -> Sample {
        let (engine, source, requests) = (self.engine.snapshot(), &self.monitor.source, *self.monitor.requests.lock());
        let [reader_waiting, reader_working, reader_blocked] = self.monitor.reader.totals();
        let [_, busy, saturated] = self.monitor.writer.totals();
        let checkpoint = self.store.get::<Position>(CHECKPOINT).ok().flatten();
        let (lag, live_delay) = source.lags(&engine);
        Sample {
            role: Role::Active,
            lag_seconds: lag.as_secs_f64(),
            live_delay_seconds: Some(live_delay.as_secs_f64()),
            unread_bytes: source.bytes_after(&engine.position, &engine.position),
            lag_bytes: source.bytes_after(&engine.acknowledged, &engine.position),
            retention_seconds: source.retention_seconds(),
            logs_before_checkpoint: checkpoint.as_ref().and_then(|checkpoint| source.files_before(&checkpoint.point)),
            counts: Counts {
                requests: requests.sent,
                refusals: requests.refused,
                failed_requests: requests.failed,
                ..engine.counts
            },
            waiting: engine.waiting as u64,
            stale_keys: engine.stale_keys as u64,
            queue_bytes: engine.queue_bytes as u64,
            memory_limit: self.memory as u64,
            in_flight: requests.in_flight as u64,
            concurrency: requests.concurrency as u64,
            request_bytes: requests.bytes_each as u64,
            reader_waiting,
            reader_working,
            reader_blocked,
            index_busy: busy + saturated,
            index_saturated: saturated,
            source_problem: self.monitor.problem(Side::Source),
            index_problem: self.monitor.problem(Side::Index),
            tables: engine.tables,
            ..base(checkpoint, self.engine.dead_letters(LETTERS_SHOWN))
        }
    }
}

/// What the store alone can say.
pub fn stored_sample(store: &Store) -> Sample {
    base(store.get(CHECKPOINT).ok().flatten(), store.some(LETTER, LETTERS_SHOWN))
}

/// The letters are shown without their reasons, which can quote a row.
fn base(checkpoint: Option<Position>, (count, first): (usize, Vec<DeadLetter>)) -> Sample {
    let letters =
        first.into_iter().map(|letter| Letter { table: letter.table, key: letter.key.into(), error: letter.error });
    Sample {
        checkpoint: checkpoint.as_ref().map(|checkpoint| checkpoint.point.to_string()),
        gtids: checkpoint.map(|checkpoint| checkpoint.gtids.to_string()).filter(|gtids| !gtids.is_empty()),
        dead_letters: count as u64,
        letters: letters.collect(),
        ..Sample::default()
    }
}
