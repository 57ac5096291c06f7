//! Reading the store, from any thread or process, while the gateway writes.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use countersign_protocol::Digest;
use parking_lot::{Condvar, Mutex};

use super::backend::{Shelf, Source};
use super::index::SEGMENT;
use super::{Location, StoreError};
use crate::{Record, StoredEvent};

/// More are opened only for a reader that has waited [`PATIENCE`], since it may itself be holding one.
const CONNECTIONS: usize = 8;
const PATIENCE: Duration = Duration::from_millis(500);

/// A pool of read-only connections.
pub struct Reader {
    location: Location,
    pool: Mutex<Pool>,
    returned: Condvar,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Box<dyn Source>>,
    lent: usize,
}

impl Reader {
    /// The number of events under each of [`Reader::segment_roots`].
    pub const SEGMENT: u64 = SEGMENT;

    /// Opens a ledger that exists.
    pub fn open(location: &Location) -> Result<Self, StoreError> {
        let reader = Self::unopened(location);
        reader.with(|_| Ok(()))?;
        Ok(reader)
    }

    pub(super) fn unopened(location: &Location) -> Self {
        Self { location: location.clone(), pool: Mutex::default(), returned: Condvar::new() }
    }

    /// Where the ledger is.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// One more than the last sequence number.
    pub fn size(&self) -> Result<u64, StoreError> {
        self.with(|source| source.size())
    }

    /// The latest signed checkpoint.
    pub fn checkpoint(&self) -> Result<Option<String>, StoreError> {
        self.with(|source| source.checkpoint())
    }

    /// A sealed secret.
    pub fn secret(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.with(|source| source.value(Shelf::Secrets, name))
    }

    /// The names of the first `limit` secrets after `after`, in order.
    pub fn secret_names(&self, after: &str, limit: u64) -> Result<Vec<String>, StoreError> {
        self.with(|source| source.names(Shelf::Secrets, after, limit))
    }

    /// An entry of the cache.
    pub fn cached(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.with(|source| source.value(Shelf::Cache, name))
    }

    /// One event.
    pub fn get(&self, sequence_number: u64) -> Result<Option<Record>, StoreError> {
        Ok(self.pick(&[sequence_number], |event| ControlFlow::Break(event.owned()))?.break_value())
    }

    /// The hashes of the events in `range` that are there, in order.
    pub fn hashes(&self, range: Range<u64>) -> Result<Vec<Digest>, StoreError> {
        self.with(|source| source.hashes(range))
    }

    /// For the full segments in `segments`, in order: each one's number and Merkle root.
    ///
    /// They are a cache: any may be missing, and none is more trustworthy than the store.
    pub fn segment_roots(&self, segments: Range<u64>) -> Result<Vec<(u64, Digest)>, StoreError> {
        let segments = self.with(|source| source.segments(segments))?;
        Ok(segments.into_iter().map(|segment| (segment.id, segment.root)).collect())
    }

    /// Visits those of `events` that are there, in the order given, until `visit` breaks.
    pub fn pick<B>(
        &self,
        events: &[u64],
        mut visit: impl FnMut(StoredEvent) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, StoreError> {
        let mut flow = ControlFlow::Continue(());
        self.with(|source| {
            source.pick(events, &mut |event| visit(event).map_break(|value| flow = ControlFlow::Break(value)))
        })?;
        Ok(flow)
    }

    /// Visits events in order, until `visit` breaks.
    pub fn scan<B>(
        &self,
        mut range: Range<u64>,
        mut visit: impl FnMut(StoredEvent) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, StoreError> {
        let (mut flow, mut visited) = (ControlFlow::Continue(()), SEGMENT);
        // Short transactions: one long reader would keep the write-ahead log from being reused.
        while flow.is_continue() && std::mem::take(&mut visited) == SEGMENT && !range.is_empty() {
            self.with(|source| {
                source.scan(range.clone(), SEGMENT, &mut |event| {
                    (range.start, visited) = (event.sequence_number + 1, visited + 1);
                    visit(event).map_break(|value| flow = ControlFlow::Break(value))
                })
            })?;
        }
        Ok(flow)
    }

    pub(super) fn with<T>(&self, read: impl FnOnce(&mut dyn Source) -> Result<T, StoreError>) -> Result<T, StoreError> {
        let mut pool = self.pool.lock();
        self.returned.wait_while_for(&mut pool, |pool| pool.lent >= CONNECTIONS, PATIENCE);
        pool.lent += 1;
        let idle = pool.idle.pop();
        drop(pool);
        let source = idle.map_or_else(|| self.location.source(), Ok);
        let done = source.and_then(|mut source| Ok((read(&mut *source)?, source)));
        let mut pool = self.pool.lock();
        pool.lent -= 1;
        self.returned.notify_one();
        // What broke one connection has most likely broken the others.
        let (value, source) = done.inspect_err(|_| pool.idle.clear())?;
        if pool.idle.len() < CONNECTIONS {
            pool.idle.push(source);
        }
        Ok(value)
    }
}
