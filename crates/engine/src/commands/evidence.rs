//! Proofs, trial runs, and the signing key.

use std::sync::Arc;

use countersign_gate::{Caller, Submission};
use countersign_ledger::{Consistency, Inclusion, Note, Proof, ProofError, Reader};
use countersign_protocol::{Code, PolicyDecision, Problem, PublicKey};

use crate::engine::unavailable;
use crate::sequencer::Lane;
use crate::{Engine, Share};

impl Engine {
    /// Records what the gate would decide. It grants nothing and asks nobody.
    pub async fn observe(&self, caller: &Arc<Caller>, submission: Submission) -> Result<PolicyDecision, Problem> {
        let own = caller.clone();
        self.examine(caller, submission, move |turn, mut submission| {
            turn.require_ledger()?;
            let (decision, seq) = turn.gate.observe(&own, &mut submission)?;
            Ok(PolicyDecision { evidence: seq.and_then(|seq| turn.evidence(seq)), ..decision })
        })
        .await
    }

    /// That an event is among the first `size`, by default all that are on disk.
    pub async fn inclusion(&self, caller: &Caller, event: u64, size: Option<u64>) -> Result<Inclusion, Problem> {
        self.admit_auditor(caller).await?;
        let size = self.size_within("size", size)?;
        self.proving(move |reader| reader.inclusion(event, size)).await
    }

    /// That the first `to` events, by default all that are on disk, begin with the first `from`.
    pub async fn consistency(&self, caller: &Caller, from: u64, to: Option<u64>) -> Result<Consistency, Problem> {
        self.admit_auditor(caller).await?;
        let to = self.size_within("to", to)?;
        self.proving(move |reader| reader.consistency(from, to)).await
    }

    /// A proof that verifies offline, against `checkpoint` or else a fresh one.
    pub async fn prove(
        &self,
        caller: &Caller,
        subject: Option<u64>,
        checkpoint: Option<Note>,
        earlier: Option<Note>,
    ) -> Result<Proof, Problem> {
        self.admit_auditor(caller).await?;
        let keys = self.public_keys();
        for (field, note) in [("checkpoint", &checkpoint), ("earlier", &earlier)] {
            if let Some(note) = note.as_ref().filter(|note| !keys.iter().any(|key| note.is_signed_by(key))) {
                return Err(Problem::invalid(field, note.unsigned()));
            }
        }
        let checkpoint = checkpoint.map_or_else(|| self.checkpoint().parse().map_err(unavailable), Ok)?;
        self.proving(move |reader| reader.prove(&checkpoint, subject, earlier.as_ref())).await
    }

    /// Every key that the gateway has signed with, oldest first. The last is in use.
    pub fn public_keys(&self) -> Vec<PublicKey> {
        self.shared.signer.public_keys()
    }

    /// The key that verifies `teeSignature`, if there is one.
    pub fn hardware_key(&self) -> Option<PublicKey> {
        self.shared.hardware.public_key()
    }

    /// Signs with a new key from now on, on the record.
    pub async fn rotate_key(&self, caller: &Arc<Caller>) -> Result<(), Problem> {
        let own = caller.clone();
        self.record(Lane::of(caller), move |turn| {
            turn.gate.may_rotate_key(&own)?;
            // The file comes first: if the event is then lost, the next start finds the new key and records it.
            turn.shared
                .signer
                .rotate()
                .map_err(|error| unavailable(format!("the key file cannot be replaced: {error}")))?;
            turn.adopt_keys(Some(&own));
            Ok(())
        })
        .await
    }

    fn size_within(&self, field: &str, asked: Option<u64>) -> Result<u64, Problem> {
        let size = self.ledger_size();
        let asked = Some(asked.unwrap_or(size)).filter(|&asked| asked <= size);
        asked.ok_or_else(|| Problem::invalid(field, format!("the ledger has only {size} events")))
    }

    async fn proving<T: Send + 'static>(
        &self,
        prove: impl FnOnce(&Reader) -> Result<T, ProofError> + Send + 'static,
    ) -> Result<T, Problem> {
        let shared = self.shared.clone();
        Share::own()
            .compute(move || {
                prove(&shared.reader).map_err(|error| match error {
                    ProofError::Store(error) => unavailable(error),
                    ProofError::Untrue(_) => Problem::new(Code::Invalid, error.to_string()),
                    ProofError::Damaged(_) => Problem::new(Code::Conflict, error.to_string()),
                })
            })
            .await
    }
}
