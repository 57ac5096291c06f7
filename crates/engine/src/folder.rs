//! The data folder, and which file in it is which.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use countersign_protocol::json;
use serde::{Deserialize, Serialize};

use crate::OpenError;

/// The address is written over a file of this size, so that a full disk cannot keep a gateway from being found.
const ADDRESS_BYTES: usize = 2048;

/// Where a gateway keeps everything.
#[derive(Clone, Debug)]
pub struct DataFolder(PathBuf);

/// How commands on this machine reach the folder's gateway.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub url: String,
    pub pid: u32,
    /// With TLS: the certificate to trust.
    pub certificate: Option<PathBuf>,
}

impl DataFolder {
    /// The folder at `path`, which need not exist yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The SQLite file.
    pub fn ledger(&self) -> PathBuf {
        self.0.join("ledger.db")
    }

    /// The first admin's bearer credential.
    pub fn admin_key(&self) -> PathBuf {
        self.0.join("admin.key")
    }

    /// The gateway's keys, unless they are kept elsewhere.
    pub fn key_file(&self) -> PathBuf {
        self.0.join("gateway.key")
    }

    /// The configuration, unless it is kept elsewhere.
    pub fn config(&self) -> PathBuf {
        self.0.join("countersign.toml")
    }

    /// The file that says that the ledger is in a database, and how far it had come.
    pub fn last_seen(&self) -> PathBuf {
        self.0.join("database.json")
    }

    /// Whether a gateway has ever run on it.
    pub fn has_had_gateway(&self) -> bool {
        self.latch().exists()
    }

    /// How far the SQLite file had come. Its name is not among those that `ledger.db*` removes or copies.
    pub(crate) fn last_seen_in_file(&self) -> PathBuf {
        self.0.join("last-seen.json")
    }

    pub(crate) fn safeguards(&self) -> PathBuf {
        self.0.join("safeguards.jsonl")
    }

    pub(crate) fn local_stops(&self) -> PathBuf {
        self.0.join("estop.local")
    }

    pub(crate) fn latch(&self) -> PathBuf {
        self.0.join("estop.latch")
    }

    /// Where the running gateway listens. `None` if none runs: a stale address must never be sent a credential.
    pub fn address(&self) -> Option<Address> {
        let file = File::open(self.address_file()).ok()?;
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
            .then(|| serde_json::from_str(io::read_to_string(file).ok()?.trim_ascii_end()).ok())?
    }

    /// Says where the gateway listens, for as long as the returned file is open.
    pub fn announce(&self, address: &Address) -> io::Result<File> {
        let mut text = json::to_bytes(address);
        text.resize(text.len().max(ADDRESS_BYTES), b' ');
        let file = open_private(&self.address_file())?;
        file.write_all_at(&text, 0)?;
        file.set_len(text.len() as u64)?;
        file.lock()?;
        Ok(file)
    }

    /// Creates the folder if need be, for its owner alone.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        if !self.ledger().exists() && !self.last_seen().exists() {
            fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700))?;
        }
        Ok(())
    }

    /// Takes the folder for this process, for as long as the returned file is open.
    pub(crate) fn lock(&self) -> Result<File, OpenError> {
        let file =
            self.create().and_then(|()| open_private(&self.0.join("gateway.lock"))).map_err(OpenError::at(&self.0))?;
        match file.try_lock() {
            Ok(()) => Ok(file),
            Err(TryLockError::WouldBlock) => Err(OpenError::InUse(self.0.clone(), self.address())),
            Err(TryLockError::Error(error)) => Err(OpenError::at(&self.0)(error)),
        }
    }

    fn address_file(&self) -> PathBuf {
        self.0.join("gateway.json")
    }
}

/// Opens a file for reading and writing, creating it for its owner alone.
pub(crate) fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// Replaces a file, for its owner alone, so that a crash leaves the old one or the new.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    let fresh = path.with_added_extension(format!("{}.new", std::process::id()));
    let mut file = open_private(&fresh)?;
    file.set_len(0)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(&fresh, path)?;
    File::open(path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")))?.sync_all()
}
