//! Threads for work whose cost a caller chooses. Each delegation tree gets a few at a time, so that its work queues
//! behind its own and nobody else's.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::Duration;

use async_task::{Runnable, Task};
use countersign_gate::Caller;
use countersign_protocol::{Code, Problem};
use foldhash::HashMap;
use futures_util::FutureExt;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::sequencer::Lane;

const IDLE: Duration = Duration::from_secs(10);

/// Heavy work gets about a tenth of a core that something else wants.
const HEAVY_NICENESS: i32 = 10;

static LIGHT: LazyLock<Pool> = LazyLock::new(|| Pool::new("requests", cores().max(4), cores().max(4) * 16, 0));
static HEAVY: LazyLock<Pool> =
    LazyLock::new(|| Pool::new("heavy work", (cores() / 2).max(2), cores().max(2) * 16, HEAVY_NICENESS));
static OPERATORS: LazyLock<Pool> = LazyLock::new(|| Pool::new("operators", 64, 64, 0));

thread_local!(static IS_HEAVY: Cell<bool> = const { Cell::new(false) });

/// Whose share of the threads some work takes.
#[derive(Clone, Copy)]
pub struct Share {
    pool: &'static Pool,
    lane: Lane,
}

struct Pool {
    name: &'static str,
    threads_per_lane: usize,
    max_threads: usize,
    niceness: i32,
    state: Mutex<PoolState>,
    arrived: Condvar,
}

#[derive(Default)]
struct PoolState {
    lanes: HashMap<Lane, LaneState>,
    /// A place for each step that may start, in order. A lane never has more places and running steps than its share.
    turns: VecDeque<Lane>,
    threads: usize,
    idle: usize,
}

#[derive(Default)]
struct LaneState {
    steps: VecDeque<(Runnable, Option<Handle>)>,
    /// Its places among the turns, and its running steps.
    placed: usize,
    running: usize,
}

impl Share {
    /// For work that never holds a thread for long. With no caller it is a stranger's.
    pub fn light(caller: Option<&Caller>) -> Self {
        Self::light_for(caller.map_or(Lane::Strangers, Lane::of))
    }

    /// For work that may. An agent's gives way to everything else on the machine.
    pub fn heavy(caller: &Caller) -> Self {
        Self::heavy_for(Lane::of(caller))
    }

    /// For the gateway's own work, and its operators'.
    pub fn own() -> Self {
        Self::heavy_for(Lane::Operators)
    }

    pub(crate) fn light_for(lane: Lane) -> Self {
        Self::among(&LIGHT, lane)
    }

    pub(crate) fn heavy_for(lane: Lane) -> Self {
        Self::among(&HEAVY, lane)
    }

    fn among(pool: &'static Pool, lane: Lane) -> Self {
        Self { pool: if lane == Lane::Operators { &OPERATORS } else { pool }, lane }
    }

    /// Polls `work` on this share's threads, within the present runtime. Dropping the result cancels it, and a panic
    /// in it becomes a problem.
    pub fn run<T, F>(self, work: F) -> impl Future<Output = Result<T, Problem>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Problem>> + Send + 'static,
    {
        self.spawn(without_panic(work))
    }

    /// The same for a closure.
    pub async fn compute<T: Send + 'static>(
        self,
        work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        self.run(async { work() }).await
    }

    fn spawn<T: Send + 'static>(self, work: impl Future<Output = T> + Send + 'static) -> Task<T> {
        let runtime = Handle::try_current().ok();
        let (step, task) = async_task::spawn(work, move |step| self.pool.schedule(self.lane, step, runtime.clone()));
        step.schedule();
        task
    }
}

/// Turns a panic into a problem, so that it fails one request and nothing else.
pub async fn without_panic<T>(work: impl Future<Output = Result<T, Problem>>) -> Result<T, Problem> {
    let fault = "the gateway met a fault of its own in this request, and has logged it";
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(Problem::new(Code::Unavailable, fault)))
}

/// Polls a task that works through something large so that the runtime's other tasks go on meanwhile. Unlike a share's
/// threads this never queues, so the task can still be halted at once.
pub async fn run_large<T>(is_large: bool, work: impl Future<Output = T>) -> T {
    let can_block =
        || Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    // Boxed, so that it is also dropped at its end, within the last poll.
    let mut work = Some(Box::pin(work));
    std::future::poll_fn(|context| {
        let mut step = || {
            let polled = work.as_mut().map_or(Poll::Pending, |work| work.as_mut().poll(context));
            work.take_if(|_| polled.is_ready());
            polled
        };
        if is_large && can_block() { tokio::task::block_in_place(step) } else { step() }
    })
    .await
}

/// Frees something large where that holds up nobody.
pub fn dispose<T: Send + 'static>(value: T) {
    if !is_heavy_thread() {
        Share::heavy_for(Lane::Strangers).spawn(async { drop(value) }).detach();
    }
}

pub(crate) fn is_heavy_thread() -> bool {
    IS_HEAVY.get()
}

impl Pool {
    fn new(name: &'static str, threads_per_lane: usize, max_threads: usize, niceness: i32) -> Self {
        Self { name, threads_per_lane, max_threads, niceness, state: Mutex::default(), arrived: Condvar::new() }
    }

    fn schedule(&'static self, lane: Lane, step: Runnable, runtime: Option<Handle>) {
        let mut state = self.state.lock();
        state.lanes.entry(lane).or_default().steps.push_back((step, runtime));
        if !self.place(&mut state, lane) {
            return;
        }
        if state.turns.len() <= state.idle {
            self.arrived.notify_one();
        } else if state.threads < self.max_threads {
            state.threads += 1;
            let _ = STARTER.send(self);
        }
    }

    /// Gives a lane a turn if it has a step that may start.
    fn place(&self, state: &mut PoolState, lane: Lane) -> bool {
        let Some(own) = state.lanes.get_mut(&lane) else { return false };
        let may_start = own.placed < own.steps.len() && own.placed + own.running < self.threads_per_lane;
        if may_start {
            own.placed += 1;
            state.turns.push_back(lane);
        } else if own.steps.is_empty() && own.running == 0 {
            state.lanes.remove(&lane);
        }
        may_start
    }

    fn work(&self) {
        if self.niceness > 0 {
            IS_HEAVY.set(true);
            let _ = rustix::process::nice(self.niceness);
        }
        let mut state = self.state.lock();
        loop {
            state.idle += 1;
            self.arrived.wait_while_for(&mut state, |state| state.turns.is_empty(), IDLE);
            state.idle -= 1;
            let Some(lane) = state.turns.pop_front() else { break };
            let own = state.lanes.entry(lane).or_default();
            (own.placed, own.running) = (own.placed - 1, own.running + 1);
            if let Some((step, runtime)) = own.steps.pop_front() {
                MutexGuard::unlocked(&mut state, || {
                    let _entered = runtime.as_ref().map(Handle::enter);
                    step.run();
                });
            }
            state.lanes.entry(lane).or_default().running -= 1;
            self.place(&mut state, lane);
        }
        state.threads -= 1;
    }
}

/// Starts a thread for each pool that it is sent. Heavy work cannot do that itself: its thread would pass on its niceness.
static STARTER: LazyLock<std::sync::mpsc::Sender<&'static Pool>> = LazyLock::new(|| {
    let (sender, pools) = std::sync::mpsc::channel::<&'static Pool>();
    std::thread::spawn(move || {
        for pool in pools {
            while let Err(error) = std::thread::Builder::new().name(pool.name.into()).spawn(|| pool.work()) {
                tracing::error!(%error, "cannot start a thread");
                std::thread::sleep(Duration::from_secs(1));
            }
        }
    });
    sender
});

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
