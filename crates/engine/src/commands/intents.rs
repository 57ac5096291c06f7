//! What the SIP broker needs of the order: an intent decided and recorded in one turn, and secrets kept with its events.

use std::sync::Arc;

use countersign_gate::{
    Acceptance, Account, Answer, Caller, Decided, Gate, Obstacle, OpenContract, OpenIntent, Outcome, OutcomeStatus,
    PlanRef, Prospect, Refused, Registered, Stage, Submission,
};
use countersign_ledger::Record;
use countersign_protocol::cbor::{self, Raw};
use countersign_protocol::json::Object;
use countersign_protocol::sip::{ResponseEnvelope, Signed};
use countersign_protocol::{Digest, Evidence, PolicyDecision, Problem, PublicKey, Signature, SintRequest};
use serde_json::Value;

use super::asking::Asking;
use crate::engine::{LEDGER_DOWN, unavailable};
use crate::sequencer::{Lane, Turn};
use crate::{Engine, Gated, Sealed};

impl Engine {
    /// Records an intent that got no plan. Returns why the caller's token has ended, if it has.
    pub async fn refuse_intent(
        &self,
        caller: &Arc<Caller>,
        account: Account,
        reason: Refused,
        notes: String,
    ) -> Result<Result<(Option<String>, Option<Evidence>), Obstacle>, Problem> {
        let own = caller.clone();
        self.record(Lane::of(caller), move |turn| {
            let noted = turn.gate.refuse_intent(&own, account, reason, &notes)?;
            Ok(noted.map(|(ended, seq)| (ended, seq.and_then(|seq| turn.evidence(seq)))))
        })
        .await
    }

    /// What the gate says of a plan that is not to run, on the record. It grants nothing.
    pub async fn plan_intent(
        &self,
        caller: &Arc<Caller>,
        account: Account,
        plan: PlanRef,
        submission: Submission,
    ) -> Result<Result<PolicyDecision, Obstacle>, Problem> {
        let own = caller.clone();
        self.examine(caller, submission, move |turn, submission| {
            turn.require_ledger()?;
            let noted = turn.gate.plan_intent(&own, account, plan, submission);
            Ok(noted
                .map(|(decision, seq)| PolicyDecision { evidence: seq.and_then(|seq| turn.evidence(seq)), ..decision }))
        })
        .await
    }

    /// What a peer can expect of a request, or why it gets no offer.
    pub async fn prospect(&self, caller: &Caller, submission: Submission) -> Result<Result<Prospect, String>, Problem> {
        self.examine(caller, submission, |turn, one| turn.require_ledger().map(|()| turn.gate.prospect(one))).await
    }

    /// Asks the gate for an intent that is to run. Unless it is refused, the intent and `secrets` are on disk with the
    /// decision.
    pub async fn request_intent(
        &self,
        caller: &Arc<Caller>,
        submission: Submission,
        acceptance: Acceptance,
        secrets: Vec<Sealed>,
    ) -> Result<Result<Gated, Obstacle>, Problem> {
        let (own, lane, supervisor) = (caller.clone(), Lane::of(caller), self.supervisor(caller));
        let (secrets, mark) = (self.stage_all(lane, secrets).await?, supervisor.mark());
        let work = move |turn: &mut Turn, mut asking: Asking, ()| {
            turn.require_ledger()?;
            if let Some(obstacle) = turn.gate.admit_intent(&own, &acceptance)? {
                return Ok(Err(obstacle));
            }
            let Answer::Decided(decision, _) = asking.decide(turn, &own)? else {
                return Err(unavailable("the request's id is taken"));
            };
            if turn.gate.accept_intent(&own, acceptance, &decision)? {
                secrets.into_iter().for_each(|secret| turn.keep_sealed(secret));
            }
            Ok(Ok((asking.submission, decision)))
        };
        let decided =
            self.run_for_request(lane, (submission.into(), (), work), |one, gate, ()| one.detour_to_decide(gate));
        Ok(decided.await?.map(|(submission, decision)| {
            self.shared.stats.lock().count(&decision);
            supervisor.gated(decision, Some(mark), submission)
        }))
    }

    /// Takes up again the request of an intent that an earlier process accepted and did not start.
    pub async fn resume_intent(
        &self,
        caller: &Arc<Caller>,
        intent: &OpenIntent,
        parameters: Object,
    ) -> Result<Gated, Problem> {
        if intent.stage != Stage::Accepted {
            return Err(unavailable("an intent that has been started gets no second permit"));
        }
        let request_id = Some(intent.request_id.clone());
        let request = SintRequest { request_id, ..SintRequest::new(intent.plan.capability_id.clone(), parameters) };
        let submission = self.prepare_fairly(caller, request, None).await?;
        let id = intent.request_id.clone();
        let standing = self.read(caller, move |gate, caller| gate.standing(caller, &id, None)).await?;
        // As a repeat, it is refused unless it is the very request that was decided.
        let decision = self.decision(&submission, Answer::Known(standing))?;
        Ok(self.supervisor(caller).gated(PolicyDecision { repeat: false, ..decision }, None, submission))
    }

    /// Every capability with its place, for whoever embeds the engine: it checks no role.
    pub async fn registry(&self) -> Result<Vec<(u64, Arc<Registered>)>, Problem> {
        self.run(Lane::Operators, |turn| Ok(turn.gate.registry())).await
    }

    /// Every intent that has not ended, with its agent, for whoever embeds the engine.
    pub async fn open_intents(&self) -> Result<Vec<(Arc<Caller>, OpenIntent)>, Problem> {
        self.run(Lane::Operators, |turn| Ok(turn.gate.open_intents().collect())).await
    }

    /// Every contract that this gateway has asked for and not finished, with its agent, for whoever embeds the engine.
    pub async fn open_purchases(&self) -> Result<Vec<(Arc<Caller>, OpenContract)>, Problem> {
        self.run(Lane::Operators, |turn| Ok(turn.gate.open_purchases().collect())).await
    }

    /// [`Engine::write`], with secrets that are kept if the command succeeds. A fold drops them when they are spent.
    pub async fn write_keeping<T: Send + 'static>(
        &self,
        caller: &Arc<Caller>,
        secrets: Vec<Sealed>,
        command: impl FnOnce(&mut Gate, &Caller) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let (own, secrets) = (caller.clone(), self.stage_all(Lane::of(caller), secrets).await?);
        self.record(Lane::of(caller), move |turn| {
            let value = command(turn.gate, &own)?;
            secrets.into_iter().for_each(|secret| turn.keep_sealed(secret));
            Ok(value)
        })
        .await
    }

    /// A hash that only this gateway can compute.
    pub fn keyed_hash(&self, bytes: &[u8]) -> Digest {
        self.shared.keys.mask(bytes)
    }

    /// One event that is known to be on disk.
    pub fn event(&self, sequence_number: u64) -> Result<Record, Problem> {
        self.shared.reader.get(sequence_number).map_err(unavailable)?.ok_or_else(|| unavailable(LEDGER_DOWN))
    }

    /// A result as the ledger will hold it, for the request that the event `decision` decided.
    pub fn mask_result(&self, decision: u64, result: Value) -> Result<Option<Raw>, Problem> {
        let decided: Decided = cbor::decode(&self.event(decision)?.detail).map_err(unavailable)?;
        let mut outcome = Outcome { status: OutcomeStatus::Completed, message: None, result: Some(result) };
        Ok(outcome.recorded_result(&decided.masked_members(&self.policy()), &|secret| self.keyed_hash(secret)))
    }

    /// The signature of an offer, a contract or a receipt by the key that it names, if that is or was the gateway's: a
    /// contract that was made before a rotation must still be ended.
    pub fn sign_document(&self, document: &impl Signed, party: &PublicKey) -> Option<Signature> {
        self.shared.signer.on_record(Some(*party)).map(|key| document.signature_by(key))
    }

    /// Signs an answer with the key that discovery publishes.
    pub fn sign_answer(&self, answer: &mut ResponseEnvelope) {
        answer.sign(self.shared.signer.key());
    }
}
