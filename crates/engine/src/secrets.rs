//! Encrypted values that are kept beside the events. A large one is written in parts, each in a step of its own, and
//! under its own name there is only a pointer to them. Parts that nothing points to are removed a few at a time.

use std::sync::{Arc, Weak};

use countersign_ledger::{Reader, StoreError};
use countersign_protocol::{Id, Problem};
use foldhash::HashMap;

use crate::Engine;
use crate::engine::{Shared, unavailable};
use crate::keys::fresh_id;
use crate::sequencer::Lane;

pub(crate) const PART_BYTES: usize = 512 << 10;

/// A pointer is this, which holds the format's version, and the id of its parts.
const POINTER: &[u8] = b"countersign parts 1 ";

/// A part's name is this, the id, its number, and the name that points to it.
const PART: &str = "part ";

/// How many secrets a sweep looks at, and how many parts it removes besides as many as were written since the last.
const SWEPT: usize = 8;
const MAX_SWEPT: usize = 64;

/// A secret under its name, encrypted and ready to be committed.
#[derive(Clone)]
pub struct Sealed {
    pub(crate) name: String,
    pub(crate) bytes: Arc<[u8]>,
    /// While it is held, the parts that `bytes` points to are not swept.
    _parts: Option<Arc<()>>,
}

/// What the sequencer knows of the parts in the store.
pub(crate) struct Parts {
    /// Those whose pointer may be yet to come.
    unclaimed: HashMap<Id, Weak<()>>,
    written: usize,
    /// Where the sweep goes on. `None` if there are no parts.
    cursor: Option<String>,
}

impl Shared {
    pub(crate) fn seal(&self, name: String, plain: Vec<u8>) -> Option<Sealed> {
        Some(Sealed { bytes: self.keys.seal(&name, plain)?.into(), name, _parts: None })
    }
}

impl Engine {
    /// Encrypts a secret so that it opens only under `name`.
    pub fn seal(&self, name: String, plain: Vec<u8>) -> Result<Sealed, Problem> {
        self.shared.seal(name, plain).ok_or_else(|| unavailable("a secret cannot be encrypted"))
    }

    /// Keeps a secret that belongs to no event, for whoever embeds the engine.
    pub async fn keep(&self, secret: Sealed) -> Result<(), Problem> {
        let secret = self.stage(Lane::Operators, secret).await?;
        self.record(Lane::Operators, |turn| {
            turn.keep_sealed(secret);
            Ok(())
        })
        .await
    }

    /// A secret that is kept.
    pub fn unseal(&self, name: &str) -> Result<Option<Vec<u8>>, Problem> {
        Ok(read(&self.shared.reader, name).map_err(unavailable)?.and_then(|sealed| self.shared.keys.open(name, sealed)))
    }

    /// Writes the parts of a large secret, and returns what is left to keep.
    pub(crate) async fn stage(&self, lane: Lane, secret: Sealed) -> Result<Sealed, Problem> {
        if secret.bytes.len() <= PART_BYTES {
            return Ok(secret);
        }
        let (id, held) = (fresh_id(), Arc::new(()));
        for (number, part) in secret.bytes.chunks(PART_BYTES).enumerate() {
            let part = Sealed { name: part_name(id, number, &secret.name), bytes: part.into(), _parts: None };
            let held = Arc::downgrade(&held);
            self.record(lane, move |turn| {
                turn.parts.note(id, held);
                turn.keep_sealed(part);
                Ok(())
            })
            .await?;
        }
        Ok(Sealed { name: secret.name, bytes: pointer(id).into(), _parts: Some(held) })
    }

    /// The same for several.
    pub(crate) async fn stage_all(&self, lane: Lane, secrets: Vec<Sealed>) -> Result<Vec<Sealed>, Problem> {
        let mut staged = Vec::with_capacity(secrets.len());
        for secret in secrets {
            staged.push(self.stage(lane, secret).await?);
        }
        Ok(staged)
    }
}

impl Default for Parts {
    fn default() -> Self {
        Self { unclaimed: HashMap::default(), written: 0, cursor: Some(PART.into()) }
    }
}

impl Parts {
    /// The names of some parts to remove. Every pointer that was kept must be on disk.
    pub(crate) fn sweep(&mut self, reader: &Reader) -> Result<Vec<String>, StoreError> {
        self.unclaimed.retain(|_, held| held.strong_count() > 0);
        let (mut unused, limit) = (Vec::new(), MAX_SWEPT.min(SWEPT + std::mem::take(&mut self.written)));
        for _ in 0..SWEPT {
            let Some(cursor) = self.cursor.take_if(|_| unused.len() < limit) else { break };
            let names = reader.secret_names(&cursor, (limit - unused.len()) as u64)?;
            let Some((id, owner)) = names.first().and_then(|name| owner_of(name)) else {
                self.cursor = (cursor != PART).then(|| PART.into());
                break;
            };
            if self.unclaimed.contains_key(&id) || reader.secret(owner)? == Some(pointer(id)) {
                // Every number sorts before a letter.
                self.cursor = Some(format!("{PART}{id} z"));
            } else {
                unused.extend(names.iter().filter(|name| owner_of(name) == Some((id, owner))).cloned());
                self.cursor = unused.last().cloned();
            }
        }
        Ok(unused)
    }

    fn note(&mut self, id: Id, held: Weak<()>) {
        self.unclaimed.insert(id, held);
        self.written += 1;
        self.cursor.get_or_insert_with(|| PART.into());
    }
}

/// The parts are not checked here: the whole opens only if they are all there, and in order.
fn read(reader: &Reader, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
    let kept = reader.secret(name)?;
    let id = kept.as_ref().and_then(|kept| str::from_utf8(kept.strip_prefix(POINTER)?).ok()?.parse().ok());
    let Some(id) = id else { return Ok(kept) };
    let parts = (0..).map_while(|number| reader.secret(&part_name(id, number, name)).transpose());
    Ok(Some(parts.collect::<Result<Vec<_>, _>>()?.concat()))
}

fn pointer(id: Id) -> Vec<u8> {
    [POINTER, id.to_string().as_bytes()].concat()
}

fn part_name(id: Id, number: usize, owner: &str) -> String {
    format!("{PART}{id} {number:06} {owner}")
}

fn owner_of(part: &str) -> Option<(Id, &str)> {
    let (id, rest) = part.strip_prefix(PART)?.split_once(' ')?;
    Some((id.parse().ok()?, rest.split_once(' ')?.1))
}
