//! Work waiting for its place in the order. Operators go first, and root agents take turns.

use std::collections::VecDeque;
use std::time::Instant;

use countersign_gate::Caller;
use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};

use super::Job;

/// Counted in requests, so a batch weighs what it holds.
const MAX_PER_LANE: usize = 16_384;
const MAX_TOTAL: usize = 65_536;

/// One commit takes no more than this, so that a flood of batches keeps nobody waiting long.
const MAX_PER_COMMIT: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Operators,
    Tree(usize),
    /// Those who have no credential yet.
    Strangers,
}

impl Lane {
    pub(crate) fn of(caller: &Caller) -> Self {
        caller.authority().map_or(Self::Operators, |authority| Self::Tree(authority.tree()))
    }
}

/// A place in the queue.
pub(crate) struct Admission {
    lane: Lane,
    weight: usize,
    first: bool,
    may_run_alone: bool,
}

/// A job that has left the queue.
pub(super) struct Taken {
    pub(super) lane: Lane,
    weight: usize,
    pub(super) job: Box<dyn Job>,
}

impl Taken {
    pub(super) fn new(Admission { lane, weight, .. }: &Admission, job: Box<dyn Job>) -> Self {
        Self { lane: *lane, weight: *weight, job }
    }
}

impl Admission {
    /// Whether the caller's own thread may run the job, and so wait for the disk.
    pub(crate) fn may_run_alone(&self) -> bool {
        self.may_run_alone
    }

    /// For a caller that has to be able to give up on the ledger.
    pub(crate) fn queued(self) -> Self {
        Self { may_run_alone: false, ..self }
    }

    /// For a stop, which no bound turns away. It goes to the front of its own lane only, so it starves nobody.
    pub(crate) fn urgent(lane: Lane) -> Self {
        Self { lane, weight: 1, first: true, may_run_alone: false }
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    inner: Mutex<Inner>,
    arrived: Condvar,
}

#[derive(Default)]
struct Inner {
    lanes: HashMap<Lane, Line>,
    /// The lanes that have work, in the order of their turns.
    turns: VecDeque<Lane>,
    weight: usize,
    closed: bool,
}

#[derive(Default)]
struct Line {
    jobs: VecDeque<(usize, Box<dyn Job>)>,
    weight: usize,
}

impl Queue {
    /// A place, unless the lane is full. When the whole queue is, an empty lane still gets one.
    pub(crate) fn admit(&self, lane: Lane, weight: usize) -> Option<Admission> {
        let inner = self.inner.lock();
        let queued = inner.lanes.get(&lane).map_or(0, |line| line.weight);
        let has_room = queued + weight <= MAX_PER_LANE && (inner.weight < MAX_TOTAL || lane == Lane::Operators);
        (queued == 0 || has_room).then_some(Admission { lane, weight, first: false, may_run_alone: weight == 1 })
    }

    /// Queues a job. Once the queue is closed it is dropped, which tells its sender.
    pub(crate) fn push(&self, Admission { lane, weight, first, .. }: Admission, job: Box<dyn Job>) {
        let mut guard = self.inner.lock();
        let inner = &mut *guard;
        if inner.closed {
            return;
        }
        let line = inner.lanes.entry(lane).or_default();
        match lane {
            _ if !line.jobs.is_empty() => {}
            Lane::Operators => inner.turns.push_front(lane),
            _ => inner.turns.push_back(lane),
        }
        if first {
            line.jobs.push_front((weight, job))
        } else {
            line.jobs.push_back((weight, job))
        }
        line.weight += weight;
        inner.weight += weight;
        drop(guard);
        self.arrived.notify_one();
    }

    /// Takes one commit's worth of jobs, waiting until `deadline` for the first. False once closed and empty.
    pub(super) fn take(&self, jobs: &mut Vec<Taken>, deadline: Instant) -> bool {
        let mut guard = self.inner.lock();
        self.arrived.wait_while_until(&mut guard, |inner| inner.turns.is_empty() && !inner.closed, deadline);
        let inner = &mut *guard;
        let mut taken = 0;
        while let Some(lane) = inner.turns.pop_front_if(|_| taken < MAX_PER_COMMIT) {
            let Some(line) = inner.lanes.get_mut(&lane) else { continue };
            if let Some((weight, job)) = line.jobs.pop_front() {
                (line.weight, inner.weight, taken) = (line.weight - weight, inner.weight - weight, taken + weight);
                jobs.push(Taken { lane, weight, job });
            }
            match lane {
                _ if line.jobs.is_empty() => _ = inner.lanes.remove(&lane),
                Lane::Operators => inner.turns.push_front(lane),
                _ => inner.turns.push_back(lane),
            }
        }
        !(inner.closed && jobs.is_empty())
    }

    /// Puts jobs back that a commit had no time for. The lane that used the time up goes last.
    pub(super) fn give_back(&self, jobs: impl DoubleEndedIterator<Item = Taken>, slow: Lane) {
        let inner = &mut *self.inner.lock();
        for Taken { lane, weight, job } in jobs.rev() {
            let line = inner.lanes.entry(lane).or_default();
            if line.jobs.is_empty() {
                inner.turns.push_front(lane);
            }
            line.jobs.push_front((weight, job));
            (line.weight, inner.weight) = (line.weight + weight, inner.weight + weight);
        }
        inner.turns.make_contiguous().sort_by_key(|&lane| (lane != Lane::Operators, lane == slow));
    }

    pub(crate) fn depth(&self) -> usize {
        self.inner.lock().weight
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.inner.lock().closed
    }

    pub(crate) fn close(&self) {
        self.inner.lock().closed = true;
        self.arrived.notify_one();
    }
}
