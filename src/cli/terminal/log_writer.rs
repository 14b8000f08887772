//! Writes log lines to standard error, so that a failed or blocked write cannot stop the process.
//!
//! One thread does the writing. A caller waits briefly for its line, so normally no line is lost in a crash, and logs
//! keep their order with other output. If the wait times out, callers stop waiting until the thread has caught up.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::BARS;

const LINE_TIMEOUT: Duration = Duration::from_millis(100);
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// Above this, the oldest lines are dropped. The newest ones say why the process ended.
const MAX_QUEUED_BYTES: usize = 1 << 20;

static QUEUE: LazyLock<Mutex<Queue>> = LazyLock::new(|| {
    std::thread::spawn(write_queued_lines);
    Mutex::default()
});
static LINE_QUEUED: Condvar = Condvar::new();
static CAUGHT_UP: Condvar = Condvar::new();

#[derive(Default)]
struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Dropped from the queue or refused by standard error, and not reported yet.
    lost_lines: u64,
    writer: WriterState,
}

#[derive(Default, PartialEq)]
enum WriterState {
    #[default]
    Idle,
    Writing,
    /// Callers do not wait for their lines.
    Behind,
}

impl Queue {
    fn push(&mut self, line: &[u8]) {
        while self.bytes + line.len() > MAX_QUEUED_BYTES && self.pop().is_some() {
            self.lost_lines += 1;
        }
        self.bytes += line.len();
        self.lines.push_back(line.into());
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        self.lines.pop_front().inspect(|line| self.bytes -= line.len())
    }
}

/// Each `write` takes one whole line, and never fails.
pub struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        queue.push(line);
        LINE_QUEUED.notify_one();
        if queue.writer != WriterState::Behind {
            queue.writer = WriterState::Writing;
            CAUGHT_UP.wait_while_for(&mut queue, |queue| queue.writer == WriterState::Writing, LINE_TIMEOUT);
            if queue.writer == WriterState::Writing {
                queue.writer = WriterState::Behind;
            }
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives a slow reader of standard error a few seconds to take the last lines. Call it before the process exits.
pub fn flush_logs() {
    CAUGHT_UP.wait_while_for(&mut QUEUE.lock(), |queue| queue.writer != WriterState::Idle, EXIT_TIMEOUT);
}

fn write_queued_lines() {
    let mut queue = QUEUE.lock();
    loop {
        let Some(line) = queue.pop() else {
            queue.writer = WriterState::Idle;
            CAUGHT_UP.notify_all();
            LINE_QUEUED.wait(&mut queue);
            continue;
        };
        if MutexGuard::unlocked(&mut queue, || write_to_stderr(&line)).is_err() {
            queue.lost_lines += 1;
        } else if queue.lost_lines > 0 && queue.lines.is_empty() {
            let lost_lines = std::mem::take(&mut queue.lost_lines);
            // This thread must not wait for its own line.
            queue.writer = WriterState::Behind;
            MutexGuard::unlocked(&mut queue, || {
                tracing::warn!("{lost_lines} log lines were lost, because standard error did not accept them");
            });
        }
    }
}

fn write_to_stderr(line: &[u8]) -> io::Result<()> {
    let write = || io::stderr().write_all(line);
    // `suspend` holds the progress bar's lock, so with a blocked pipe it would also block the job that owns the bar.
    if io::stderr().is_terminal() { BARS.suspend(write) } else { write() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_its_oldest_lines() {
        let mut queue = Queue::default();
        (0..10).for_each(|number| queue.push(&vec![number; MAX_QUEUED_BYTES / 4]));
        assert_eq!(Vec::from_iter(queue.lines.iter().map(|line| line[0])), [6, 7, 8, 9]);
        assert_eq!((queue.lost_lines, queue.bytes), (6, MAX_QUEUED_BYTES));
    }
}
