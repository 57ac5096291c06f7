//! The responder's side: making offers, and running a contract as an intent of the token that the asker holds.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use countersign_gate::{Caller, Deal, Effect, FaultCode, Hints, IntentFault, OpenContract, Side};
use countersign_protocol::sip::{
    Binding, Capability, Contract, Currency, Determinism, ExecutionMode, Negotiation, NodeId, Notes, OfferNotes,
    ParticipantId, ProcurementOffer, Receipt, Reputation, V1,
};
use countersign_protocol::{Code, Digest, Label, Period, Problem, PublicKey, Signature, Timestamp, json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::terms::LONGEST_TENDER_MS;
use crate::broker::{fresh_id, unavailable};
use crate::follow::Until;
use crate::matching::{Choice, Matches};
use crate::policy::{self, Rights};
use crate::reply::Standing;
use crate::run::persist;
use crate::{Broker, Intent, Reply, bindings};

pub(super) const MAX_OFFERS: usize = 8;

/// No contract runs for longer than its intent is remembered.
pub(super) const LONGEST_TERM: Period = Period::seconds(24 * 3600);

/// How far two gateways' clocks may be apart.
pub(super) const MAX_SKEW: Period = Period::seconds(60);

/// How long an offer can be taken.
const STANDS: Period = Period::millis(2 * LONGEST_TENDER_MS);

/// A request for offers.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Tender {
    pub(super) question_id: Label,
    /// When the asker stops listening. Deadlines count from then.
    pub(super) closes_at: Timestamp,
    pub(super) mode: ExecutionMode,
    /// An IntentEnvelope without parameters.
    pub(super) envelope: Value,
}

/// What a gateway offers.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Offers {
    pub(super) offers: Vec<ProcurementOffer>,
    /// Why there is none.
    pub(super) declined: Option<String>,
}

/// A contract, with the intent that it is for.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Order {
    pub(super) offer: ProcurementOffer,
    pub(super) contract: Contract,
    /// An IntentEnvelope.
    pub(super) envelope: Value,
}

/// Where a contract stands at its responder.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Delivery {
    pub(super) contract_signature: Signature,
    pub(super) work: Work,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "lowercase")]
pub(super) enum Work {
    /// For a person.
    Waiting,
    Running,
    Answered {
        /// A Response Envelope.
        response: Value,
        /// The one that settles the contract, which lacks only the asker's signature.
        receipt: Box<Receipt>,
    },
    Failed {
        fault: IntentFault,
    },
}

impl Broker {
    /// An offer for each capability that could serve the caller. It grants nothing, and is recorded only if it is taken.
    pub async fn offers(&self, caller: &Arc<Caller>, mut tender: Tender) -> Result<Offers, Problem> {
        let (authority, now) = (caller.require_agent()?, self.engine.now());
        self.require_reader(caller).await?;
        if tender.closes_at + MAX_SKEW < now || tender.closes_at > now + Period::millis(LONGEST_TENDER_MS) + MAX_SKEW {
            return Err(Problem::invalid("closesAt", format!("the two clocks are too far apart: here it is {now}")));
        }
        let intent = self.asked_by(caller, tender.envelope.take())?;
        let rights = Rights::of(authority, &intent);
        let mut matches = Matches::find(&self.registry.index.read(), &intent, &rights);
        let (mut offers, mut declined) = (Vec::new(), matches.question.take());
        let mut ways: Vec<_> = matches.choices().filter(Choice::runs).collect();
        ways.dedup_by_key(|choice| choice.entry.place);
        for choice in ways.iter().take(MAX_OFFERS) {
            match self.offer(caller, &tender, &intent, &rights, choice).await? {
                Ok(offer) => offers.push(offer),
                Err(why) => declined = declined.or(Some(format!("`{}`: {why}", choice.entry.id()))),
            }
        }
        let declined = offers.is_empty().then(|| declined.unwrap_or("its capability has no endpoint".into()));
        Ok(Offers { offers, declined })
    }

    /// Takes a contract for one of this gateway's offers. It returns after the work, unless that needs a person.
    pub async fn sell(&self, caller: &Arc<Caller>, order: Order) -> Result<Delivery, Problem> {
        let in_use = [*self.engine.checkpoint_key().public()];
        let deal = Arc::new(self.countersigned(caller, order.offer, order.contract, &in_use)?);
        let (offer, id) = (&deal.offer, &deal.offer.capability.0);
        if self.engine.now() > offer.expires_at {
            return Err(Problem::new(Code::Conflict, "the offer has expired"));
        }
        let mut intent = self.asked_by(caller, order.envelope)?;
        let (envelope, work_ms) = (&mut intent.envelope, offer.terms().work_ms as i64);
        (envelope.intent_id, envelope.target.target_id) = (Some(deal.contract.id.to_string()), Some(id.to_string()));
        envelope.negotiation = Negotiation { candidate_capabilities: vec![id.to_string()], ..Negotiation::default() };
        envelope.constraints.time_budget_ms = Some(envelope.constraints.time_budget_ms.unwrap_or(work_ms).min(work_ms));
        envelope.constraints.determinism_required = Determinism::Strict;
        intent.sale = Some(deal.clone());
        let problem = match self.submit(caller, intent, true).await {
            Ok(reply) => return self.delivery(&deal, reply),
            Err(problem) => problem,
        };
        // The asker takes a refusal to mean that nothing ran, and a full queue can also break the wait for what does run.
        match persist(|| self.open_sale(caller, deal.contract.id.clone())).await? {
            Some(_) if problem.code == Code::TooMany => deliver(&deal.contract, Work::Running),
            _ => Err(problem),
        }
    }

    /// Where one of the caller's contracts stands, waiting up to `wait` for its work to end.
    pub async fn sale(&self, caller: &Arc<Caller>, id: Label, wait: Duration) -> Result<Delivery, Problem> {
        let key = caller.intent_key(&id)?;
        let open = self
            .open_sale(caller, id)
            .await?
            .ok_or_else(|| Problem::new(Code::NotFound, "no contract with that id is open"))?;
        self.delivery(&open.deal, self.follow(caller, key, Until::Ended, wait).await?)
    }

    /// Signs a contract that takes an offer which this gateway made to the caller, under one of `keys`.
    pub(super) fn countersigned(
        &self,
        caller: &Caller,
        offer: ProcurementOffer,
        mut contract: Contract,
        keys: &[PublicKey],
    ) -> Result<Deal, Problem> {
        let is_own = keys.iter().any(|key| offer.is_from(key));
        if !is_own || offer.terms().holder != self.holder(caller, &offer.question_id)? {
            return Err(Problem::at(Code::Forbidden, "offer", "it is not one that this gateway made to the caller"));
        }
        if !contract.takes(&offer) {
            return Err(Problem::invalid("contract", "it lacks the offer's terms, or its asker's signature"));
        }
        contract.responder_signature = self.engine.sign_document(&contract, &contract.responder.0);
        Ok(Deal { offer, contract })
    }

    async fn open_sale(&self, caller: &Arc<Caller>, id: Label) -> Result<Option<OpenContract>, Problem> {
        self.engine.read(caller, move |gate, caller| Ok(gate.own_contract(caller, &id, Side::Responder))).await
    }

    async fn offer(
        &self,
        caller: &Arc<Caller>,
        tender: &Tender,
        intent: &Intent,
        rights: &Rights<'_>,
        choice: &Choice,
    ) -> Result<Result<ProcurementOffer, String>, Problem> {
        let ((amount, currency), work, max_length) = match terms(intent, rights, choice) {
            Ok(terms) => terms,
            Err(why) => return Ok(Err(why)),
        };
        let (submission, _) = self.submission(caller, intent, choice, None, Hints::default()).await?;
        let prospect = match self.engine.prospect(caller, submission).await? {
            Ok(prospect) => prospect,
            Err(why) => return Ok(Err(why)),
        };
        let (entry, now, key) = (&choice.entry, self.engine.now(), *self.engine.checkpoint_key().public());
        let term = Period::millis(work.as_millis() + prospect.approval.unwrap_or_default().as_millis());
        let kind = "capability-record".parse().map_err(unavailable)?;
        let countersign = OfferNotes {
            operation_class: entry.capability().operation_class,
            required_parameters: choice.missing(intent),
            work_ms: work.as_millis(),
            holder: self.holder(caller, &tender.question_id)?,
            definition: entry.registered.definition,
            signature: None,
        };
        let mut offer = ProcurementOffer {
            version: V1,
            id: Label::of_kind("offer", fresh_id()),
            question_id: tender.question_id.clone(),
            created_at: now,
            expires_at: now + STANDS,
            node: NodeId(key),
            participant: ParticipantId(key),
            amount,
            currency,
            deadline_at: tender.closes_at + term.min(LONGEST_TERM),
            min_length: NonZeroU32::MIN,
            max_length,
            mode: tender.mode,
            capability: (entry.id().clone(),),
            may_need_person: prospect.approval.is_some() || choice.binding == Binding::Human,
            reputation: (Reputation { kind, reference: entry.id().clone(), score: prospect.record },),
            notes: Notes { countersign },
        };
        offer.notes.countersign.signature = self.engine.sign_document(&offer, &offer.node.0);
        Ok(Ok(offer))
    }

    /// An asker's intent, with the least of its agent's authority and that of the asker's token. It goes no further.
    fn asked_by(&self, caller: &Caller, envelope: Value) -> Result<Intent, Problem> {
        let first = |faults: Vec<Problem>| faults.into_iter().next().unwrap_or(unavailable("it cannot be read"));
        let mut intent = Intent::read(envelope).map_err(first)?;
        policy::confine(&mut intent.envelope, caller.require_agent()?);
        intent.envelope.extensions.clear();
        let faults = self.faults(&intent);
        if faults.is_empty() { Ok(intent) } else { Err(first(faults)) }
    }

    fn holder(&self, caller: &Caller, question: &Label) -> Result<Digest, Problem> {
        Ok(self.engine.keyed_hash(&json::to_bytes(&caller.intent_key(question)?)))
    }

    fn delivery(&self, Deal { contract, .. }: &Deal, mut reply: Reply) -> Result<Delivery, Problem> {
        let refused = |code| Work::Failed { fault: IntentFault::new(code, Effect::DidNotHappen, reply.notes()) };
        let work = match reply.standing {
            Some(Standing::AwaitingApproval | Standing::AwaitingAnswer) => Work::Waiting,
            Some(Standing::Running) => Work::Running,
            _ if reply.error.is_none() && reply.response.is_none() => {
                refused(if reply.status == 403 { FaultCode::Denied } else { FaultCode::Upstream })
            }
            _ => match (reply.response.take(), reply.error.take()) {
                (Some(mut answer), _) => {
                    answer.question_id = contract.question_id.to_string();
                    (answer.contract_id, answer.receipt_id) =
                        (Some(contract.id.to_string()), Some(contract.receipt_id()));
                    self.engine.sign_answer(&mut answer);
                    let at = answer.created_at.parse().map_err(unavailable)?;
                    let mut receipt = Box::new(contract.settled(Digest::of_value(&answer), at));
                    receipt.payee_signature = self.engine.sign_document(&*receipt, &contract.responder.0);
                    Work::Answered { response: json::to_value(&answer), receipt }
                }
                (None, fault) => Work::Failed { fault: fault.ok_or_else(|| unavailable("it has no end"))? },
            },
        };
        deliver(contract, work)
    }
}

fn deliver(contract: &Contract, work: Work) -> Result<Delivery, Problem> {
    let contract_signature = contract.responder_signature.ok_or_else(|| unavailable("the contract is unsigned"))?;
    Ok(Delivery { contract_signature, work })
}

/// The price, the time for the work and the longest answer; or why there is to be no offer.
fn terms(intent: &Intent, rights: &Rights, choice: &Choice) -> Result<((u64, Currency), Period, NonZeroU32), String> {
    let capability = choice.entry.capability();
    rights.check_claims().and_then(|()| rights.check_use(capability)).map_err(|objection| objection.message)?;
    let endpoint = capability.endpoints.get(&choice.binding).ok_or("it has no endpoint")?;
    // A person's time is no part of a time budget.
    let budget = intent.time_budget().filter(|_| choice.binding != Binding::Human);
    let budget = budget.map(|budget| Period::millis(budget.as_millis() as u64));
    let usual = capability.execution.average_latency_ms.map(|usual| Period::millis(usual.into()));
    if let Some((usual, _)) = usual.zip(budget).filter(|(usual, budget)| usual > budget) {
        return Err(format!("it takes {usual} as a rule, which is over the time budget"));
    }
    let work = budget.into_iter().fold(bindings::timeout(choice.binding, endpoint).min(LONGEST_TERM), Ord::min);
    let longest = NonZeroU32::new(bindings::max_reply_bytes(endpoint) as u32).ok_or("it may give no reply")?;
    Ok((price(capability)?, work, longest))
}

fn price(capability: &Capability) -> Result<(u64, Currency), String> {
    let Some(price) = &capability.price else { return Ok((0, Currency::none())) };
    let whole = Some(price.amount.get() as u64).filter(|whole| *whole as f64 == price.amount.get() && *whole < 1 << 53);
    Ok((whole.ok_or("its price is not a whole number of minor units, such as cents")?, price.currency.parse()?))
}
