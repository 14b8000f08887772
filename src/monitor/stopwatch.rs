//! The time that each stage spends in each state.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Clone, Copy)]
pub enum ReaderState {
    Waiting,
    Working,
    Blocked,
}

#[derive(Clone, Copy)]
pub enum WriterState {
    Idle,
    Busy,
    Saturated,
}

pub struct Stopwatch(Mutex<([Duration; 3], usize, Instant)>);

impl Default for Stopwatch {
    fn default() -> Self {
        Self(Mutex::new((Default::default(), 0, Instant::now())))
    }
}

impl Stopwatch {
    pub fn enter(&self, next: usize) {
        let (totals, state, since) = &mut *self.0.lock();
        let now = Instant::now();
        totals[std::mem::replace(state, next)] += now - std::mem::replace(since, now);
    }

    /// Including the state that it is in now.
    pub fn totals(&self) -> [Duration; 3] {
        let (mut totals, state, since) = *self.0.lock();
        totals[state] += since.elapsed();
        totals
    }
}
