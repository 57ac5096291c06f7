//! What a data folder remembers of its ledger, apart from it: which it is, and the last event that the gateway saw
//! there. So a gateway notices a ledger that has gone back in time, or has gone.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use countersign_ledger::{Chain, Location, Reader, StoreError};
use countersign_protocol::{Digest, json};
use serde::{Deserialize, Serialize};

use crate::folder::{open_private, write_private};
use crate::{DataFolder, OpenError};

const FORMAT_VERSION: u32 = 1;

/// One sector, so that it is overwritten whole or not at all.
const FILE_BYTES: usize = 512;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    ledger: String,
    size: u64,
    head: Digest,
}

pub(crate) struct LastSeen {
    path: PathBuf,
    contents: Contents,
    file: Option<File>,
    /// A failure is logged once, since a note follows every commit.
    has_failed: bool,
}

impl LastSeen {
    /// For the folder's own ledger. It is read before that is opened, which makes a new one if it has gone.
    pub(crate) fn of_own_ledger(folder: &DataFolder) -> Result<Self, OpenError> {
        let path = folder.last_seen_in_file();
        let contents = Contents::read(&path)?;
        // An admin comes after this file and before the first commit, so without the file there was a ledger before it.
        let size =
            u64::from(folder.admin_key().exists() && !folder.ledger().metadata().is_ok_and(|file| file.len() > 0));
        let contents = contents.unwrap_or(Contents { size, ..Contents::new("ledger.db") });
        let mut own = Self { path, contents, file: None, has_failed: false };
        // On a full disk the gateway must start all the same.
        let _ = own.save().inspect_err(|error| tracing::warn!(%error, "cannot note how far the ledger has come"));
        Ok(own)
    }

    /// Refuses a folder that belongs to another ledger: a new one would replace its `admin.key`, and know nothing of
    /// its revocations and stops.
    pub(crate) fn open(folder: &DataFolder, reader: &Reader, name: &str) -> Result<Self, OpenError> {
        let (path, location, is_empty) = (folder.last_seen(), reader.location(), reader.size()? == 0);
        let refuse = |why: String| Err(OpenError::Other(why));
        match Contents::read(&path)? {
            None if folder.ledger().exists() => refuse(format!(
                "{} has a ledger of its own; move it with `countersign ledger move`, or give another --data-dir",
                folder.path().display()
            )),
            Some(Contents { ledger, .. }) if ledger != name => refuse(format!(
                "{} belongs to the ledger `{ledger}`, not `{name}`; give each gateway a --data-dir of its own",
                folder.path().display()
            )),
            Some(Contents { size: size @ 1.., .. }) if is_empty => refuse(format!(
                "{location} is empty, but this gateway has seen {size} events there; restore it, or start anew with another --data-dir"
            )),
            contents => Ok(Self {
                path,
                contents: contents.unwrap_or_else(|| Contents::new(name)),
                file: None,
                has_failed: false,
            }),
        }
    }

    pub(crate) fn has_seen_any(&self) -> bool {
        self.contents.size > 0
    }

    /// Makes the last note outlast a power cut.
    pub(crate) fn sync(&self) {
        let synced = self.file.iter().try_for_each(File::sync_data);
        let _ = synced.inspect_err(|error| tracing::warn!(%error, "cannot note how far the ledger has come"));
    }

    /// It is not synced: after a power cut it may be older, which raises no false alarm.
    pub(crate) fn note(&mut self, chain: &Chain) {
        if chain.head() != self.contents.head {
            (self.contents.size, self.contents.head) = (chain.size(), chain.head());
            if let Err(error) = self.save()
                && !std::mem::replace(&mut self.has_failed, true)
            {
                tracing::warn!(%error, "cannot note how far the ledger has come");
            }
        }
    }

    /// Where and how the ledger lacks what was seen, if it does.
    pub(crate) fn missing_from(&self, reader: &Reader) -> Result<Option<(u64, String)>, StoreError> {
        self.contents.missing_from(reader)
    }

    fn save(&mut self) -> io::Result<()> {
        match &self.file {
            Some(file) => file.write_all_at(&self.contents.encode(), 0),
            None => {
                if !self.path.exists() {
                    write_private(&self.path, &self.contents.encode())?;
                }
                self.file.insert(open_private(&self.path)?).write_all_at(&self.contents.encode(), 0)
            }
        }
    }
}

impl Contents {
    fn new(ledger: &str) -> Self {
        Self { version: FORMAT_VERSION, ledger: ledger.into(), size: 0, head: Digest::default() }
    }

    fn read(path: &Path) -> Result<Option<Self>, OpenError> {
        match std::fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => {
                let contents = json::parse::<Self>(&read.map_err(OpenError::at(path))?, 2).ok();
                let unreadable = || OpenError::Other(format!("{} cannot be read; delete it", path.display()));
                contents.filter(|contents| contents.version == FORMAT_VERSION).ok_or_else(unreadable).map(Some)
            }
        }
    }

    fn missing_from(&self, reader: &Reader) -> Result<Option<(u64, String)>, StoreError> {
        let Self { size, head, .. } = *self;
        let Some(last) = size.checked_sub(1) else { return Ok(None) };
        if reader.get(last)?.is_some_and(|event| event.hash == head) {
            return Ok(None);
        }
        let reason = format!("the ledger has gone back in time: it no longer has event {last}, {head}");
        Ok(Some((last.min(reader.size()?), reason)))
    }

    fn encode(&self) -> Vec<u8> {
        let mut bytes = json::to_bytes(self);
        bytes.resize(FILE_BYTES, b' ');
        bytes
    }
}

impl DataFolder {
    /// The folder's own ledger, unless it is kept in a database.
    pub fn own_ledger(&self) -> Result<Location, OpenError> {
        match self.last_seen().exists() {
            true => Err(OpenError::Other(format!(
                "the ledger of {} is in PostgreSQL; give --database-url or COUNTERSIGN_DATABASE_URL",
                self.path().display()
            ))),
            false => Ok(Location::file(self.ledger())),
        }
    }

    /// Where and how the folder's own ledger lacks what its gateway last saw there, if it does.
    pub fn lost_events(&self, reader: &Reader) -> Result<Option<(u64, String)>, OpenError> {
        let seen = Contents::read(&self.last_seen_in_file())?.filter(|_| reader.location().shared_name().is_none());
        Ok(seen.map(|seen| seen.missing_from(reader)).transpose()?.flatten())
    }

    /// Makes the folder that of the ledger `name` in a database, which has `size` events up to `head`.
    pub(crate) fn note_moved(&self, name: &str, size: u64, head: Digest) -> io::Result<()> {
        write_private(&self.last_seen(), &Contents { size, head, ..Contents::new(name) }.encode())
    }
}
