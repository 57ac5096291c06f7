//! Verifying a chain, from the store or from an export, as a stream.

mod export;
mod inspect;
mod keys;
mod prunings;
mod stored;
mod votes;

use countersign_protocol::{Digest, PublicKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(crate) use export::record_of;
pub(crate) use inspect::{Content, inspect};
pub(crate) use keys::Keys;
pub(crate) use votes::Votes;

use self::inspect::Inspected;
use self::prunings::Prunings;
use crate::{Chain, Checkpoint, Note, StoredEvent};

/// What verification found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Verification {
    pub valid: bool,
    /// The first sequence number that cannot be trusted.
    pub broken_at: Option<u64>,
    /// What is wrong there.
    pub reason: Option<String>,
    /// How many events were found sound.
    pub events: u64,
    /// The size of the largest signed checkpoint that they were compared with.
    pub checkpoint_size: Option<u64>,
    /// How many signatures on votes were checked. That takes the keys, and so a ledger read from its first event.
    pub signed_votes: u64,
    /// How many `teeSignature`s were checked.
    pub hardware_signed: u64,
    /// How many details were dropped by a recorded pruning.
    pub pruned: u64,
}

/// A position, and what is wrong there.
type Break = (u64, String);

/// Checks events one after another, and stops at the first break.
pub struct Verifier {
    first: u64,
    next: u64,
    /// `None` at the start of a range that does not begin the ledger.
    previous: Option<Digest>,
    /// Every event from the first, if the range has them.
    chain: Option<Chain>,
    /// Largest first.
    checkpoints: Vec<Checkpoint>,
    /// The size of the last checkpoint that matched.
    matched: Option<u64>,
    /// Notes that no trusted key signed, each with those keys. The ledger's rotations may yet vouch for them.
    unvouched: Vec<(Note, Vec<PublicKey>)>,
    /// Only from the first event on.
    votes: Option<Votes>,
    keys: Keys,
    prunings: Prunings,
    broken: Option<Break>,
    /// The break is a difference from a checkpoint, and so is worth no more than that checkpoint's signature.
    differs: bool,
}

impl Verification {
    /// The same, but for a break that was found some other way.
    pub fn unless_broken(self, broken: Option<(u64, String)>) -> Self {
        match broken.filter(|_| self.valid) {
            Some((at, reason)) => Self { broken_at: Some(at), events: self.events.min(at), ..Self::refused(reason) },
            None => self,
        }
    }

    /// The result when there is nothing trustworthy to compare with.
    pub fn refused(reason: String) -> Self {
        Self { reason: Some(reason), ..Self::default() }
    }
}

impl Verifier {
    /// Verifies the events that follow `chain`; a new chain for a whole ledger.
    pub fn after(chain: Chain) -> Self {
        Self { chain: Some(chain.clone()), ..Self::range(chain.size(), Some(chain.head())) }
    }

    /// Verifies the events from `first` on. `previous` is the hash of the one before, if it is known.
    pub fn range(first: u64, previous: Option<Digest>) -> Self {
        Self {
            first,
            next: first,
            previous,
            chain: None,
            checkpoints: Vec::new(),
            matched: None,
            unvouched: Vec::new(),
            votes: (first == 0).then(Votes::default),
            keys: Keys::new((first == 0).then_some(None)),
            prunings: Prunings::default(),
            broken: None,
            differs: false,
        }
    }

    /// Gives the hardware key that is on the record where a range starts. Without this its signatures are not checked.
    pub fn with_hardware_key(self, key: Option<PublicKey>) -> Self {
        Self { keys: Keys::new(Some(key)), ..self }
    }

    /// Also requires the ledger to contain what `checkpoint` covers. It has no effect on a range.
    pub fn expect(&mut self, checkpoint: Checkpoint) {
        if self.chain.is_some() && checkpoint.size() >= self.next {
            let place = self.checkpoints.partition_point(|other| other.size() >= checkpoint.size());
            self.checkpoints.insert(place, checkpoint);
            self.compare_roots();
        }
    }

    /// The same for notes, each signed by a `trusted` key or by one that the ledger's rotations tie to it.
    pub fn expect_notes(&mut self, mut notes: Vec<Note>, trusted: &[PublicKey]) {
        notes.sort_by_key(|note| std::cmp::Reverse(note.size()));
        for note in notes {
            self.expect(note.claim());
            if !trusted.iter().rev().any(|key| note.is_signed_by(key)) {
                self.unvouched.push((note, trusted.into()));
            }
        }
    }

    /// Checks the next event. False once the chain is broken.
    pub fn push(&mut self, event: StoredEvent) -> bool {
        self.accept(inspect(&event))
    }

    /// The result, given that the ledger is known to have at least `size` events.
    pub fn finish(mut self, size: u64) -> Verification {
        let signed_size = self.checkpoints.first().map_or(0, Checkpoint::size);
        if self.broken.is_none() && self.next < size.max(signed_size) {
            let reason = format!("the ledger ends after {} events, but it had {}", self.next, size.max(signed_size));
            (self.broken, self.differs) = (Some((self.next, reason)), self.next >= size);
        }
        self.broken = self.broken.or_else(|| self.prunings.unrecorded());
        let stray = self.unvouched.iter().find(|(note, trusted)| !self.keys.vouch_within_chain(note, trusted));
        if let Some((note, _)) = stray.filter(|_| self.broken.is_none() || self.differs) {
            return Verification::refused(note.unsigned());
        }
        let (broken_at, reason) = self.broken.unzip();
        Verification {
            valid: broken_at.is_none(),
            broken_at,
            reason,
            events: broken_at.unwrap_or(self.next).saturating_sub(self.first),
            checkpoint_size: self.matched,
            signed_votes: self.votes.map_or(0, |votes| votes.signed),
            hardware_signed: self.keys.hardware_signed,
            pruned: self.prunings.count,
        }
    }

    fn accept(&mut self, inspected: Result<Inspected, String>) -> bool {
        if self.broken.is_none() {
            match inspected.map_err(|reason| (self.next, reason)).and_then(|event| self.check(event)) {
                Ok(hash) => self.advance(hash),
                Err(broken) => self.broken = Some(broken),
            }
        }
        self.broken.is_none()
    }

    fn check(&mut self, event: Inspected) -> Result<Digest, Break> {
        let here = |reason| (self.next, reason);
        if event.sequence_number != self.next {
            return Err(here(format!("event {} stands where event {} belongs", event.sequence_number, self.next)));
        }
        if self.previous.is_some_and(|previous| previous != event.previous) {
            return Err(here("its prevHash is not the hash of the event before it".into()));
        }
        self.keys.check_hardware(&event).map_err(here)?;
        match &event.content {
            Content::Plain => {}
            Content::Pruned { by, due } => self.prunings.claim(*by, self.next, event.tier, *due).map_err(here)?,
            Content::Telling(record) => {
                let header = record.members().map_err(|error| here(format!("the event is malformed: {error}")))?;
                self.keys.take(&header, &record.detail).map_err(here)?;
                let votes = self.votes.as_mut();
                votes
                    .map_or(Ok(()), |votes| votes.check(header.event_type, header.token_ref, &record.detail))
                    .map_err(here)?;
                self.prunings.settle(&header, &record.detail)?;
            }
        }
        Ok(event.hash)
    }

    fn advance(&mut self, hash: Digest) {
        self.next += 1;
        self.previous = Some(hash);
        if let Some(chain) = &mut self.chain {
            chain.advance(hash);
        }
        self.compare_roots();
    }

    fn compare_roots(&mut self) {
        let matched_before = self.matched.filter(|&size| size < self.next).unwrap_or(self.first);
        while let Some(checkpoint) = self.checkpoints.pop_if(|checkpoint| checkpoint.size() == self.next) {
            if self.chain.as_ref().is_some_and(|chain| chain.tree().root() == checkpoint.root()) {
                self.matched = Some(self.next);
            } else if self.broken.is_none() {
                // A root says that something under it differs, not what.
                let reason = format!(
                    "the history forks between here and event {}: a checkpoint signs other events",
                    self.next.saturating_sub(1)
                );
                (self.broken, self.differs) = (Some((matched_before, reason)), true);
            }
        }
    }
}
