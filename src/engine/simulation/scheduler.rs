//! Runs tasks one at a time on a clock of its own, so that their order depends only on how long each sleeps.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

/// Times are in microseconds.
pub const MILLISECOND: u64 = 1000;
pub const SECOND: u64 = 1000 * MILLISECOND;

#[derive(Default)]
pub struct Scheduler {
    now: Cell<u64>,
    /// Each task is either here or in one [`Signal`].
    due: RefCell<BinaryHeap<Reverse<(u64, usize)>>>,
    tasks: RefCell<Vec<Option<Task>>>,
    running: Cell<usize>,
}

struct Task {
    group: Rc<Group>,
    work: Pin<Box<dyn Future<Output = ()>>>,
}

/// Tasks that are killed or frozen together.
#[derive(Default)]
pub struct Group {
    pub is_killed: Cell<bool>,
    pub frozen_until: Cell<u64>,
}

/// The tasks that wait for something.
#[derive(Default)]
pub struct Signal(RefCell<Vec<usize>>);

impl Scheduler {
    pub fn now(&self) -> u64 {
        self.now.get()
    }

    pub fn spawn(&self, group: &Rc<Group>, work: impl Future<Output = ()> + 'static) {
        let mut tasks = self.tasks.borrow_mut();
        self.schedule(self.now(), tasks.len());
        tasks.push(Some(Task { group: group.clone(), work: Box::pin(work) }));
    }

    pub async fn sleep(&self, time: u64) {
        self.schedule(self.now() + time, self.running.get());
        suspend().await;
    }

    pub async fn wait(&self, signal: &Signal) {
        signal.0.borrow_mut().push(self.running.get());
        suspend().await;
    }

    pub fn raise(&self, signal: &Signal) {
        for task in signal.0.take() {
            self.schedule(self.now() + 1, task);
        }
    }

    /// Runs the next task until it waits.
    pub fn step(&self) {
        let Reverse((time, number)) = self.due.borrow_mut().pop().expect("some task is awake");
        self.now.set(time);
        let Some(mut task) = self.tasks.borrow_mut()[number].take() else { return };
        self.running.set(number);
        if task.group.is_killed.get() {
            return;
        } else if task.group.frozen_until.get() > time {
            self.schedule(task.group.frozen_until.get(), number);
        } else if task.work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            return;
        }
        self.tasks.borrow_mut()[number] = Some(task);
    }

    /// Tasks refer to the world that has the scheduler, so neither is freed without this.
    pub fn clear(&self) {
        self.tasks.take();
    }

    fn schedule(&self, time: u64, task: usize) {
        self.due.borrow_mut().push(Reverse((time, task)));
    }
}

fn suspend() -> impl Future<Output = ()> {
    let mut has_waited = false;
    std::future::poll_fn(
        move |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending },
    )
}
