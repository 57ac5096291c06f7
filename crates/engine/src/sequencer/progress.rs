//! How the sequencer is getting on, for those who must not wait for it to say.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Progress {
    busy_since: Mutex<Option<Instant>>,
    is_writing: AtomicBool,
}

/// A step under way.
pub(super) struct Step<'a>(&'a Progress);

impl Progress {
    /// How long the present step has taken so far, its commit included.
    pub(crate) fn busy_for(&self) -> Duration {
        self.busy_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether this gateway can write the ledger.
    pub(crate) fn is_writing(&self) -> bool {
        self.is_writing.load(Ordering::Relaxed)
    }

    pub(super) fn set_writing(&self, is_writing: bool) {
        self.is_writing.store(is_writing, Ordering::Relaxed);
    }

    pub(super) fn step(&self) -> Step<'_> {
        *self.busy_since.lock() = Some(Instant::now());
        Step(self)
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        // A gate must not go on with half-applied state: the process ends, and starts again from the ledger.
        if std::thread::panicking() {
            std::process::abort();
        }
        *self.0.busy_since.lock() = None;
    }
}
