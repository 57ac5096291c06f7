//! Stops and revocations, kept apart from the ledger so that losing its last events undoes none of them.
//!
//! The file is JSON lines: its version, and then one safeguard on each. Each is synced before it is acknowledged.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use countersign_gate::{Gate, Safeguard};
use countersign_protocol::json;

use crate::DataFolder;
use crate::folder::{open_private, write_private};

const HEADER: &[u8] = b"{\"version\":1}\n";

pub(crate) struct Safeguards {
    path: PathBuf,
    /// With the length of its whole lines.
    file: Option<(File, u64)>,
    /// The lines that a full disk has not taken yet.
    unsaved: Vec<u8>,
}

impl Safeguards {
    pub(crate) fn new(folder: &DataFolder) -> Self {
        Self { path: folder.safeguards(), file: None, unsaved: Vec::new() }
    }

    /// All of them, oldest first. A line that cannot be read was cut by a crash, before it was acknowledged.
    pub(crate) fn read(&self) -> Vec<Safeguard> {
        let saved = std::fs::read(&self.path).unwrap_or_default();
        let lines = [&saved, &self.unsaved].into_iter().flat_map(|bytes| bytes.split(|&byte| byte == b'\n'));
        lines.filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }

    /// Whether the file is there, and has only lines that can be read, but for a last one that was cut.
    pub(crate) fn is_whole(&self) -> bool {
        let saved = std::fs::read(&self.path).unwrap_or_default();
        let is_read = |line: &[u8]| !line.ends_with(b"\n") || serde_json::from_slice::<Safeguard>(line).is_ok();
        saved.strip_prefix(HEADER).is_some_and(|rest| rest.split_inclusive(|&byte| byte == b'\n').all(is_read))
    }

    /// Replaces the stops and revocations by those of a gate that lacks none of them.
    pub(crate) fn renew_from(&mut self, gate: &Gate) {
        let known = self.read();
        let not_in_state = |one: &&Safeguard| matches!(one, Safeguard::OperatorRemoved(_) | Safeguard::GrantEnded(_));
        let all: Vec<_> = known.iter().filter(not_in_state).cloned().chain(gate.safeguards()).collect();
        if all != known || !self.path.exists() {
            match write_private(&self.path, &[HEADER, &lines(&all)].concat()) {
                Ok(()) => (self.file, self.unsaved) = (None, Vec::new()),
                Err(error) => tracing::warn!(%error, "cannot rewrite the file of stops and revocations"),
            }
        }
        // It is opened now, since there may be no descriptor to spare when it is needed.
        let _ = self.open();
    }

    /// Appends these, and any that could not be written before.
    pub(crate) fn keep(&mut self, safeguards: &[Safeguard]) {
        self.unsaved.extend(lines(safeguards));
        if !self.unsaved.is_empty()
            && let Err(error) = self.append()
            && !safeguards.is_empty()
        {
            tracing::error!(%error, "a stop or revocation is in the ledger alone, until there is room for its copy");
        }
    }

    fn append(&mut self) -> io::Result<()> {
        self.open()?;
        if let Some((file, length)) = &mut self.file {
            file.write_all_at(&self.unsaved, *length)?;
            file.sync_data()?;
            *length += std::mem::take(&mut self.unsaved).len() as u64;
        }
        Ok(())
    }

    fn open(&mut self) -> io::Result<()> {
        if self.file.is_none() {
            if !self.path.exists() {
                write_private(&self.path, HEADER)?;
            }
            let whole = std::fs::read(&self.path)?.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            self.file = Some((open_private(&self.path)?, whole as u64));
        }
        Ok(())
    }
}

fn lines(safeguards: &[Safeguard]) -> Vec<u8> {
    safeguards.iter().flat_map(|one| json::to_bytes(one).into_iter().chain([b'\n'])).collect()
}
