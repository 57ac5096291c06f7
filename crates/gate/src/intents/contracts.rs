//! Contracts with peers, on both sides, each from its making to its one receipt.
//!
//! Only the asker decides how a contract ends. It records the receipt, and then sends it until the responder has it too.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use countersign_protocol::sip::{Contract, ProcurementOffer, Receipt, Settlement, Signal, Signed};
use countersign_protocol::{Code, Did, Digest, Label, Period, Problem, Signature, Tier, Timestamp, Verdict};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{IntentKey, OpenIntent};
use crate::fact::{Fact, Origin};
use crate::gate::About;
use crate::{Caller, Gate, Submission};

/// How long after an offer the two sides go on trying to agree on its contract's end.
const LAPSE: Period = Period::seconds(7 * 24 * 3600);

/// The most contracts that one delegation tree has unfinished.
const MAX_OPEN: usize = 1000;

/// So many of the latest receipts are known again when they are sent again.
const MAX_CLOSED: usize = 100_000;

/// Each is known by the key that its agent's intent would have, with the contract's id for the intent's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Contracts {
    open: BTreeMap<IntentKey, OpenContract>,
    /// The digests of the receipts that this gateway has taken as a responder.
    closed: BTreeMap<IntentKey, Digest>,
    /// The keys of `closed`, oldest first.
    closings: VecDeque<(IntentKey, Timestamp)>,
}

/// An offer, and the contract that takes it.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Deal {
    pub offer: ProcurementOffer,
    pub contract: Contract,
}

/// This gateway's part in a contract.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Asker,
    Responder,
}

/// A contract whose receipt is not yet in both ledgers.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenContract {
    pub deal: Arc<Deal>,
    pub side: Side,
    /// The asker's, which the responder has yet to acknowledge.
    pub receipt: Option<Arc<Receipt>>,
    /// The request that it serves, unless the responder never took it up.
    pub request_id: Option<Label>,
    token: usize,
    tier: Tier,
    lapses_at: Timestamp,
}

/// The detail of `CONTRACT_MADE`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContractMade {
    pub side: Side,
    pub offer: ProcurementOffer,
    pub contract: Contract,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    request_id: Option<Label>,
}

/// The detail of `RECEIPT_RECORDED`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptRecorded {
    pub side: Side,
    pub receipt: Receipt,
    /// The responder's signature of the contract, if the asker has had it by now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contract_signature: Option<Signature>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    request_id: Option<Label>,
}

/// The detail of `RECEIPT_DELIVERED`: the responder's signatures, or none if it was never reached.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Acknowledgement {
    pub contract_id: Label,
    pub contract_signature: Option<Signature>,
    pub receipt_signature: Option<Signature>,
}

/// What an offer says of a request before its parameters are known.
pub struct Prospect {
    /// How long an approval would wait, if one may be needed.
    pub approval: Option<Period>,
    /// The capability's.
    pub record: Signal,
}

impl ReceiptRecorded {
    /// An asker's receipt.
    pub fn issued(receipt: Receipt, contract_signature: Option<Signature>) -> Self {
        Self { side: Side::Asker, receipt, contract_signature, request_id: None }
    }
}

impl OpenContract {
    fn about<'a>(&self, caller: Option<&'a Caller>) -> About<'a> {
        About::token(self.token, self.tier).by(caller)
    }
}

impl Gate {
    /// Whether to make an offer for a request that lacks its parameters, or why not. It grants nothing.
    pub fn prospect(&mut self, submission: Submission) -> Result<Prospect, String> {
        let assessment = *submission.assessment;
        if !assessment.is_usable() {
            return Err("it is outside the token's scope".into());
        }
        let listing = self.state.intents.capabilities.get(&assessment.action().tool_name);
        let record = listing.map_or(Signal::default(), |listing| Signal::of_record(listing.completed, listing.runs));
        let profile = assessment.profile.clone();
        let decision = self.check(assessment);
        if decision.decision == Verdict::Defer || decision.rationale.matched_rule == "estop" {
            return Err(decision.rationale.explanation().into());
        }
        // A BLOCK may be for want of the parameters, and a rule's condition may come to hold with them.
        let mut asking_rules =
            profile.rules.iter().filter(|rule| rule.entry.tier.is_some_and(Tier::escalates)).peekable();
        let may_ask = decision.decision != Verdict::Allow || asking_rules.peek().is_some();
        let usual = self.state.tuning.approval_timeout;
        let longest =
            profile.panel.timeout.unwrap_or(asking_rules.filter_map(|rule| rule.panel.timeout).fold(usual, Ord::max));
        Ok(Prospect { approval: may_ask.then_some(longest), record })
    }

    /// Records that an intent starts, with the contracts that it is about to send to peers.
    pub fn start_with_contracts(
        &mut self,
        caller: &Caller,
        key: IntentKey,
        deals: &[Arc<Deal>],
    ) -> Result<(), Problem> {
        let open = self.open_intent(key)?.clone();
        self.check_contract_load(open.token, deals.len()).map_err(|full| Problem::new(Code::Conflict, full))?;
        self.start_intent(caller, key, None)?;
        deals.iter().for_each(|deal| self.make_contract(open.about(caller), Side::Asker, deal, Some(&open.request_id)));
        Ok(())
    }

    /// Ends one of the caller's contracts as its asker. One that has ended stays as it is.
    pub fn issue_receipt(&mut self, caller: &Caller, issued: ReceiptRecorded) {
        let open = self.own_contract(caller, &issued.receipt.contract_id, Side::Asker);
        if let Some(open) = open.filter(|open| open.receipt.is_none()) {
            let request_id = open.request_id.clone();
            self.record(
                open.about(Some(caller)),
                Fact::ReceiptRecorded(ReceiptRecorded { request_id, ..issued }.into()),
            );
        }
    }

    /// Records that the responder has a receipt too.
    pub fn note_delivery(&mut self, caller: &Caller, acknowledgement: Acknowledgement) {
        let open = self.own_contract(caller, &acknowledgement.contract_id, Side::Asker);
        if let Some(open) = open.filter(|open| open.receipt.is_some()) {
            self.record(open.about(None), Fact::ReceiptDelivered(acknowledgement));
        }
    }

    /// Takes an asker's receipt, whose signatures have been checked, and withdraws whatever still runs for it. A contract
    /// that was refused or never arrived is recorded with it, and can then never run.
    pub fn take_receipt(&mut self, caller: &Caller, deal: &Deal, receipt: Receipt) -> Result<(), Problem> {
        let (key, contracts) = (caller.intent_key(&deal.contract.id)?, &self.state.intents.contracts);
        let conflict = |why| Err(Problem::new(Code::Conflict, why));
        match (contracts.closed.get(&key), contracts.open.get(&key)) {
            (Some(known), _) if *known == receipt.digest() => return Ok(()),
            (Some(_), _) => return conflict("the contract has ended in another receipt"),
            (_, Some(open)) if open.side != Side::Responder || *open.deal != *deal => {
                return conflict("another contract has that id");
            }
            (_, Some(_)) => {}
            (None, None) if self.now >= deal.offer.created_at + LAPSE => return conflict("the contract has lapsed"),
            (None, None) => {
                let about = About::token(caller.require_agent()?.index, Tier::T0).by(Some(caller));
                self.make_contract(about, Side::Responder, deal, None);
            }
        }
        self.close_sale(Some(caller), key, receipt);
        // Its intent has most often ended by now.
        let _ = self.cancel_intent(caller, &deal.contract.id);
        Ok(())
    }

    /// One of the caller's contracts, until both sides have its receipt.
    pub fn own_contract(&self, caller: &Caller, id: &Label, side: Side) -> Option<OpenContract> {
        self.state.intents.contracts.open.get(&caller.intent_key(id).ok()?).filter(|open| open.side == side).cloned()
    }

    /// The contracts that this gateway has asked for and not finished, each with the caller that carries it on.
    pub fn open_purchases(&self) -> impl Iterator<Item = (Arc<Caller>, OpenContract)> {
        let asked = self.state.intents.contracts.open.values().filter(|open| open.side == Side::Asker);
        asked.map(|open| (self.holder_of(open.token), open.clone()))
    }

    /// Why an intent's request may no longer act, if it may not. It stands in for the permit of an earlier process.
    pub fn withdrawal(&self, key: IntentKey) -> Option<String> {
        match self.open_intent(key).ok().and_then(|open: &OpenIntent| self.request_of(open)) {
            Some(standing) if standing.state().is_running() => standing.lapse(),
            standing => standing.and_then(|ended| ended.lapse()).or(Some("its time budget has run out".into())),
        }
    }

    /// Refuses a contract that has been here before, or whose asker leaves too many unfinished.
    pub(super) fn admit_sale(&self, token: usize, key: IntentKey) -> Result<(), Problem> {
        let contracts = &self.state.intents.contracts;
        if contracts.open.contains_key(&key) || contracts.closed.contains_key(&key) {
            return Err(Problem::new(Code::Conflict, "the contract has been here before"));
        }
        self.check_contract_load(token, 1).map_err(|full| Problem::new(Code::TooMany, full))
    }

    pub(super) fn make_contract(&mut self, about: About, side: Side, deal: &Deal, request_id: Option<&Label>) {
        let Deal { offer, contract } = deal.clone();
        self.record(
            about,
            Fact::ContractMade(ContractMade { side, offer, contract, request_id: request_id.cloned() }.into()),
        );
    }

    /// Gives up on the contracts whose other side has been gone for too long.
    pub(super) fn expire_contracts(&mut self) {
        let lapsed = self.state.intents.contracts.open.iter().filter(|(_, open)| open.lapses_at <= self.now);
        for (key, open) in lapsed.map(|(key, open)| (*key, open.clone())).collect::<Vec<_>>() {
            let contract = &open.deal.contract;
            if open.side == Side::Responder {
                let mut receipt = contract.unsettled(Settlement::Expired, "the asker sent no receipt", self.now);
                receipt.payee_signature = Some(receipt.signature_by(&self.key));
                self.close_sale(None, key, receipt);
            } else if open.receipt.is_some() {
                let contract_id = contract.id.clone();
                let never = Acknowledgement { contract_id, contract_signature: None, receipt_signature: None };
                self.record(open.about(None), Fact::ReceiptDelivered(never));
            }
        }
    }

    fn close_sale(&mut self, by: Option<&Caller>, key: IntentKey, receipt: Receipt) {
        let Some(open) = self.state.intents.contracts.open.get(&key) else { return };
        let (side, request_id) = (Side::Responder, open.request_id.clone());
        let recorded = ReceiptRecorded { side, receipt, contract_signature: None, request_id };
        self.record(open.about(by), Fact::ReceiptRecorded(recorded.into()));
    }

    fn check_contract_load(&self, token: usize, more: usize) -> Result<(), String> {
        let load = self.state.intents.loads.get(self.state.holding(token).tree).map_or(0, |load| load.contracts);
        if load + more <= MAX_OPEN {
            return Ok(());
        }
        Err(format!("this delegation tree has its limit of {MAX_OPEN} contracts whose receipts are not delivered"))
    }

    pub(crate) fn fold_contract_made(&mut self, origin: Origin, made: Arc<ContractMade>) {
        let ContractMade { side, offer, contract, request_id } = Arc::unwrap_or_clone(made);
        let Some((token, key)) = origin.token.zip(self.key_at(origin, &contract.id)) else { return };
        let (deal, tier, lapses_at) = (Deal { offer, contract }.into(), origin.tier, origin.at + LAPSE);
        let (tree, intents) = (self.state.holding(token).tree, &mut self.state.intents);
        let open = OpenContract { deal, side, receipt: None, request_id, token, tier, lapses_at };
        let is_new = intents.contracts.open.insert(key, open).is_none();
        intents.change_load(tree, |load| load.contracts += usize::from(is_new));
    }

    pub(crate) fn fold_receipt_recorded(&mut self, origin: Origin, recorded: Arc<ReceiptRecorded>) {
        let ReceiptRecorded { side, receipt, .. } = Arc::unwrap_or_clone(recorded);
        let Some(key) = self.key_at(origin, &receipt.contract_id) else { return };
        if side == Side::Asker {
            self.count_contract(&Did::gateway(&receipt.payee.0), receipt.outcome);
            self.state.intents.contracts.open.entry(key).and_modify(|open| open.receipt = Some(receipt.into()));
            return;
        }
        self.finish_contract(key);
        let Contracts { closed, closings, .. } = &mut self.state.intents.contracts;
        closed.insert(key, receipt.digest());
        closings.push_back((key, origin.at));
        while let Some((old, _)) = closings.pop_front_if(|(_, at)| closed.len() > MAX_CLOSED || *at + LAPSE < origin.at)
        {
            closed.remove(&old);
        }
    }

    pub(crate) fn fold_receipt_delivered(&mut self, origin: Origin, delivered: Acknowledgement) {
        self.key_at(origin, &delivered.contract_id).into_iter().for_each(|key| self.finish_contract(key));
    }

    fn finish_contract(&mut self, key: IntentKey) {
        if let Some(open) = self.state.intents.contracts.open.remove(&key) {
            let tree = self.state.holding(open.token).tree;
            self.state.intents.change_load(tree, |load| load.contracts -= 1);
        }
    }
}
