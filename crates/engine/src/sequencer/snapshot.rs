//! Snapshots, so that starting takes no longer as the ledger grows.
//!
//! They are a cache, and are sealed with the gateway's key: one that was edited, or written by another version, is
//! passed over and the state is folded again from the first event.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use countersign_gate::{Gate, Journal, State};
use countersign_ledger::{Cached, Chain, StoreError};
use countersign_protocol::{Timestamp, cbor};
use serde::{Deserialize, Serialize};

use crate::engine::Shared;

/// Raise the number whenever the shape of the state or the meaning of the fold changes.
const FORMAT: &str = concat!("snapshot 2 of ", env!("CARGO_PKG_VERSION"));
const STATE: &str = "state";

/// At most this many events are folded at a start, more only where the state is so large that saving it costs more.
const EVERY_EVENTS: u64 = 50_000;
const EVENTS_PER_TOKEN: u64 = 10;

/// A gate that is not busy saves sooner.
const EVERY: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub(super) state: State,
    pub(super) chain: Chain,
    /// Oldest first.
    journals: Vec<JournalEntry>,
}

/// A journal's name in the cache, and its bounds.
type JournalEntry = (String, (u64, Timestamp));

pub(super) struct Snapshots {
    journals: Vec<JournalEntry>,
    size: u64,
    at: Instant,
    encoding: Option<JoinHandle<Option<Cached>>>,
}

impl Snapshot {
    pub(super) fn read(shared: &Shared) -> Result<Option<Self>, StoreError> {
        Ok(read(shared, STATE)?.and_then(|bytes| cbor::decode(&bytes).ok()))
    }

    /// A gate in this state. `None` if a journal is missing, since a forgotten request id could be used again.
    pub(super) fn restore(
        self,
        shared: &Shared,
        new_gate: impl FnOnce(State) -> Gate,
    ) -> Result<Option<(Gate, Chain, Snapshots)>, StoreError> {
        let mut gate = new_gate(self.state);
        for (name, _) in &self.journals {
            let Some(bytes) = read(shared, name)? else { return Ok(None) };
            gate.restore_journal(&Journal::from_bytes(&bytes));
        }
        let snapshots = Snapshots { journals: self.journals, size: self.chain.size(), ..Snapshots::none() };
        Ok(Some((gate, self.chain, snapshots)))
    }
}

impl Snapshots {
    pub(super) fn none() -> Self {
        Self { journals: Vec::new(), size: 0, at: Instant::now(), encoding: None }
    }

    /// For a gate whose next journal holds all that it remembers. Its first snapshot is due at once, so that writers
    /// who follow each other quickly still leave one.
    pub(super) fn without_journals(&self) -> Self {
        Self { size: self.size, at: Instant::now().checked_sub(EVERY).unwrap_or(self.at), ..Self::none() }
    }

    /// Returns a snapshot that is ready to be written, or starts one if it is due. The gate must be wholly on disk.
    pub(super) fn step(&mut self, shared: &Arc<Shared>, gate: &mut Gate, chain: &Chain) -> Option<Cached> {
        if self.encoding.is_some() {
            return self.encoding.take_if(|thread| thread.is_finished())?.join().ok()?;
        }
        let (behind, cost) = (chain.size() - self.size, gate.condition().tokens as u64 * EVENTS_PER_TOKEN);
        if behind >= EVERY_EVENTS.max(cost) || (behind >= cost.max(1000) && self.at.elapsed() >= EVERY) {
            let (work, shared) = (self.capture(gate, chain), shared.clone());
            self.encoding =
                std::thread::Builder::new().name("snapshot".into()).spawn(move || encode(&shared, work)).ok();
        }
        None
    }

    /// The last snapshot, with whatever an earlier one has yet to write.
    pub(super) fn finish(&mut self, shared: &Shared, gate: &mut Gate, chain: &Chain) -> Option<Cached> {
        let earlier = self.encoding.take().and_then(|thread| thread.join().ok()?);
        if chain.size() == self.size {
            return earlier;
        }
        let mut last = encode(shared, self.capture(gate, chain))?;
        last.write.splice(..0, earlier.into_iter().flat_map(|earlier| earlier.write));
        Some(last)
    }

    fn capture(&mut self, gate: &mut Gate, chain: &Chain) -> (Snapshot, Journal) {
        let journal = gate.take_journal();
        // A later journal may hold the end of a request that an earlier one has as running, so only the oldest go.
        let forgotten = self.journals.iter().take_while(|(_, bounds)| !gate.needs_journal(*bounds)).count();
        self.journals.drain(..forgotten);
        self.journals.push((format!("journal {}", chain.size()), journal.bounds()));
        (self.size, self.at) = (chain.size(), Instant::now());
        (Snapshot { state: gate.state().clone(), chain: chain.clone(), journals: self.journals.clone() }, journal)
    }
}

fn encode(shared: &Shared, (snapshot, journal): (Snapshot, Journal)) -> Option<Cached> {
    let seal = |name: &str, plain| Some((name.to_owned(), shared.keys.seal(&format!("{FORMAT}: {name}"), plain)?));
    let write = vec![seal(STATE, cbor::encode(&snapshot))?, seal(&snapshot.journals.last()?.0, journal.to_bytes())?];
    Some(Cached { write, keep: snapshot.journals.into_iter().map(|(name, _)| name).collect() })
}

fn read(shared: &Shared, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
    Ok(shared.reader.cached(name)?.and_then(|sealed| shared.keys.open(&format!("{FORMAT}: {name}"), sealed)))
}
