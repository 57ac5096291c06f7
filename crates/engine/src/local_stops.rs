//! Stops that a command on the gateway's machine leaves in the data folder, for a gateway that answers nothing.
//!
//! The file's room is claimed in advance, and the gateway keeps it open, so neither a full disk nor the limit on open
//! files is in the way. A stop stays in it until the ledger has it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use countersign_gate::{Stop, StopRequest};
use countersign_protocol::{Did, Digest, Id, Timestamp, json, text};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::DataFolder;
use crate::folder::open_private;
use crate::keys::fresh_id;

const FORMAT_VERSION: u32 = 1;
const FILE_BYTES: usize = 32 << 10;
const MAX_REASON_BYTES: usize = 1000;

/// Nobody holds the lock for longer than a write to memory takes, unless they are frozen.
const LOCK_PATIENCE: Duration = Duration::from_millis(200);

/// The file is this, padded with spaces.
#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    stops: Vec<Left>,
}

#[derive(Serialize, Deserialize)]
struct Left {
    id: Id,
    request: StopRequest,
}

/// The file, as the gateway and the command both have it.
pub struct LocalStops {
    file: Mutex<File>,
    /// How the file starts when it holds no stop.
    empty: Vec<u8>,
}

impl LocalStops {
    /// Opens a folder's file, and makes it if there is none.
    pub fn open(folder: &DataFolder) -> io::Result<Self> {
        let empty = json::to_bytes(&Contents { version: FORMAT_VERSION, stops: Vec::new() });
        let stops = Self { file: open_private(&folder.local_stops())?.into(), empty };
        if stops.file.lock().metadata()?.len() == 0 {
            // On a full disk the gateway must start all the same.
            let _ = stops
                .edit(LOCK_PATIENCE, |_| {})
                .inspect_err(|error| tracing::warn!(%error, "no room for local stops"));
        }
        Ok(stops)
    }

    /// Leaves a stop, which the gateway takes before it next decides anything. It is not yet [synced](Self::sync).
    pub fn leave(&self, mut request: StopRequest) -> io::Result<Id> {
        request.reason = request.reason.map(|reason| text::excerpt(&reason, MAX_REASON_BYTES).into());
        let id = fresh_id();
        self.edit(LOCK_PATIENCE, |stops| stops.push(Left { id, request })).map(|()| id)
    }

    /// Makes what was left outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        let file = self.file.lock().try_clone()?;
        file.sync_data()
    }

    /// Whether the gateway has recorded a stop that was left.
    pub fn is_taken(&self, id: Id) -> bool {
        self.left().is_ok_and(|left| left.iter().all(|one| one.id != id))
    }

    /// The stops that wait, as the gateway's own.
    pub(crate) fn waiting(&self, gateway: &Did, now: Timestamp) -> Vec<Stop> {
        let left = self.left().unwrap_or_default();
        left.iter().map(|Left { id, request }| Stop::by_gateway(gateway.clone(), request, *id, now)).collect()
    }

    /// Forgets the stops that the ledger now has. If that fails they are taken again, which changes nothing.
    pub(crate) fn release(&self, recorded: &[Id]) {
        if self.left().is_ok_and(|left| left.iter().any(|one| recorded.contains(&one.id))) {
            let _ = self
                .edit(Duration::ZERO, |stops| stops.retain(|one| !recorded.contains(&one.id)))
                .and_then(|()| self.sync());
        }
    }

    fn left(&self) -> io::Result<Vec<Left>> {
        let (file, mut start) = (self.file.lock(), vec![0; self.empty.len()]);
        if file.read_at(&mut start, 0)? == 0 || start == self.empty {
            return Ok(Vec::new());
        }
        locked(&file, Duration::ZERO, || read(&file))
    }

    fn edit(&self, patience: Duration, change: impl FnOnce(&mut Vec<Left>)) -> io::Result<()> {
        let file = self.file.lock();
        locked(&file, patience, || {
            let mut stops = read(&file)?;
            change(&mut stops);
            let mut bytes = json::to_bytes(&Contents { version: FORMAT_VERSION, stops });
            bytes.resize(bytes.len().max(FILE_BYTES).max(file.metadata()?.len() as usize), b' ');
            file.write_all_at(&bytes, 0)
        })
    }
}

fn locked<T>(file: &File, patience: Duration, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + patience;
    while let Err(error) = file.try_lock() {
        if Instant::now() >= deadline {
            return Err(error.into());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let done = work();
    file.unlock().and(done)
}

/// A file that cannot be read may have held a stop, so it counts as one.
fn read(file: &File) -> io::Result<Vec<Left>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(match serde_json::from_slice::<Contents>(&bytes) {
        Ok(contents) if contents.version == FORMAT_VERSION => contents.stops,
        _ if bytes.is_empty() => Vec::new(),
        _ => {
            let id = Id::from_random(Digest::of(&bytes).0.first_chunk().copied().unwrap_or_default());
            let reason = Some("the file of local stops is damaged, and may have held one".into());
            vec![Left { id, request: StopRequest { reason, agent_did: None } }]
        }
    })
}
