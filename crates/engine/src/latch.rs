//! Stops that have taken effect and are not yet in the ledger.
//!
//! If the ledger cannot take one, it goes into a file whose room was claimed in advance, and so outlasts a restart
//! on a full disk.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use countersign_gate::{Authority, Stop};
use countersign_protocol::{Id, json};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::folder::{open_private, write_private};

const FORMAT_VERSION: u32 = 1;
const FILE_BYTES: usize = 128 << 10;

/// The file is this, padded with spaces.
#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    stops: Vec<Stop>,
}

pub(crate) struct Latch {
    engaged: AtomicBool,
    stops: Mutex<Vec<Stop>>,
    /// Those that another gateway may have recorded, and cleared since. None of them can stand for a new stop.
    handed_over: Mutex<Vec<Id>>,
    /// With whether it holds any stop. It has its own lock, so that a slow disk holds up nobody who only looks.
    file: Mutex<(File, bool)>,
}

impl Latch {
    /// Opens the file. One that cannot be read may have held a stop, so it counts as `if_damaged`.
    pub(crate) fn open(path: &Path, if_damaged: impl FnOnce() -> Stop) -> io::Result<Self> {
        if !path.exists() {
            write_private(path, &encode(Vec::new()).0)?;
        }
        let mut file = open_private(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let contents =
            serde_json::from_slice::<Contents>(&bytes).ok().filter(|contents| contents.version == FORMAT_VERSION);
        let stops = contents.map_or_else(|| vec![if_damaged()], |contents| contents.stops);
        let engaged = !stops.is_empty();
        Ok(Self {
            engaged: engaged.into(),
            stops: stops.into(),
            handed_over: Mutex::default(),
            file: (file, engaged).into(),
        })
    }

    /// Returns the id of the stop that now holds: this one, or one that says the same and that was already waiting.
    pub(crate) fn engage(&self, stop: Stop) -> Id {
        let mut stops = self.stops.lock();
        if let Some(like) =
            stops.iter().find(|other| other.repeats(&stop) && !self.handed_over.lock().contains(&other.stop_id))
        {
            return like.stop_id;
        }
        let id = stop.stop_id;
        stops.push(stop);
        self.engaged.store(true, Ordering::SeqCst);
        id
    }

    /// Takes a stop that was left for this gateway. Returns whether it is new.
    pub(crate) fn restore(&self, stop: &Stop) -> bool {
        let mut stops = self.stops.lock();
        let is_new = stops.iter().all(|other| other.stop_id != stop.stop_id);
        if is_new {
            stops.push(stop.clone());
            self.engaged.store(true, Ordering::SeqCst);
        }
        is_new
    }

    /// The stops, to be left for another gateway.
    pub(crate) fn hand_over(&self) -> Vec<Stop> {
        let stops = self.stops.lock();
        *self.handed_over.lock() = stops.iter().map(|stop| stop.stop_id).collect();
        stops.clone()
    }

    pub(crate) fn is_engaged(&self) -> bool {
        self.engaged.load(Ordering::SeqCst)
    }

    pub(crate) fn stops(&self) -> Vec<Stop> {
        if self.is_engaged() { self.stops.lock().clone() } else { Vec::new() }
    }

    pub(crate) fn covering(&self, authority: &Authority) -> Option<Stop> {
        self.is_engaged().then(|| self.stops.lock().iter().find(|stop| stop.covers(authority)).cloned())?
    }

    /// Forgets the stops that the ledger now has.
    pub(crate) fn release(&self, recorded: &[Id]) -> io::Result<()> {
        let mut stops = self.stops.lock();
        stops.retain(|stop| !recorded.contains(&stop.stop_id));
        self.engaged.store(!stops.is_empty(), Ordering::SeqCst);
        drop(stops);
        let in_file = self.file.lock().1;
        if in_file { self.save().map(drop) } else { Ok(()) }
    }

    /// Writes the waiting stops to the file, and returns those for which there was no room.
    pub(crate) fn save(&self) -> io::Result<Vec<Id>> {
        let mut file = self.file.lock();
        let stops = self.stops();
        file.1 = !stops.is_empty();
        let (bytes, left_out) = encode(stops);
        file.0.write_all_at(&bytes, 0)?;
        file.0.sync_data()?;
        Ok(left_out)
    }
}

/// The widest stops go first, then operators', so that no number of agents' own can crowd them out.
fn encode(mut stops: Vec<Stop>) -> (Vec<u8>, Vec<Id>) {
    stops.sort_by_key(|stop| (stop.agent_did.is_some(), !stop.lineage.is_empty()));
    let mut used = 64;
    let fitting = stops.iter().take_while(|stop| {
        used += json::to_bytes(stop).len() + 1;
        used <= FILE_BYTES
    });
    let left_out = stops.split_off(fitting.count()).into_iter().map(|stop| stop.stop_id).collect();
    let mut bytes = json::to_bytes(&Contents { version: FORMAT_VERSION, stops });
    bytes.resize(FILE_BYTES, b' ');
    (bytes, left_out)
}
