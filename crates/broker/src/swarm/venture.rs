//! Carrying an accepted intent that has a lineup to its end. This has what rooms and procurement share, and the latter.

use std::sync::Arc;
use std::time::Duration;

use countersign_engine::{Gated, Running, Share};
use countersign_gate::{
    Caller, Conclusion, Deal, Effect, FaultCode, IntentKey, Kept, OpenContract, OpenIntent, ReceiptRecorded, Reckoning,
    Stage,
};
use countersign_protocol::json::Object;
use countersign_protocol::sip::{Contract, Family};
use countersign_protocol::{Code, Digest, Period, Problem};
use tokio::time::{Instant, sleep, timeout};

use super::Lineup;
use super::purchase::Purchase;
use super::tender::{self, Bid};
use crate::answer::Answer;
use crate::bindings::Miss;
use crate::broker::{fresh_id, unavailable};
use crate::policy::Rights;
use crate::run::{not_started, persist};
use crate::{Broker, Intent, Reply, store};

/// How often a contract that an earlier process sent looks whether its authority still holds.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// How long a reply is held for the receipt to be in both ledgers.
const RECEIPT_GRACE: Duration = Duration::from_millis(250);

pub(crate) struct Venture {
    pub(crate) broker: Broker,
    pub(crate) caller: Arc<Caller>,
    pub(crate) key: IntentKey,
    pub(crate) intent: Arc<Intent>,
    pub(crate) lineup: Lineup,
    /// The definition of the MCP tool in the intent's own request, when the gate was asked.
    pub(crate) tool: Option<Digest>,
    /// Of the time budget. Waiting for people does not count.
    pub(crate) spent: Duration,
}

/// What came of a responder, and the receipt if it is a peer.
pub(super) type Outcome = (Result<Answer, Miss>, Option<ReceiptRecorded>);

/// Where an attempt begins.
enum Start {
    Gated(Gated),
    /// An earlier process sent this contract, under the decision in that event.
    Sent(Arc<Deal>, u64),
}

impl Venture {
    pub(crate) async fn carry(self: Box<Self>, gated: Gated) {
        Box::pin(self.go_on(Start::Gated(gated))).await;
    }

    /// Takes up an intent that had not started, or one that had sent `contract`: its peer kept working meanwhile.
    pub(crate) async fn resume(
        broker: &Broker,
        caller: &Arc<Caller>,
        open: &OpenIntent,
        contract: Option<OpenContract>,
    ) -> Result<(), Problem> {
        let store::Original { envelope: intent, tool, lineup } = store::original(&broker.engine, open.key)?;
        let lineup = broker.restore(lineup.ok_or_else(|| unavailable("its responders are missing from the store"))?)?;
        let start = match contract.filter(|_| open.stage == Stage::Started) {
            Some(contract) => Start::Sent(contract.deal, open.decision),
            None => {
                Start::Gated(persist(|| broker.engine.resume_intent(caller, open, intent.parameters.clone())).await?)
            }
        };
        let (broker, caller, intent) = (broker.clone(), caller.clone(), intent.into());
        Self { broker, caller, key: open.key, intent, lineup, tool, spent: Duration::ZERO }.go_on(start).await;
        Ok(())
    }

    async fn go_on(mut self, start: Start) {
        match start {
            Start::Gated(gated) if self.lineup.terms.is_room() => self.hold_room(gated).await,
            start => {
                let mut next = Some(start);
                while let Some(start) = next {
                    next = self.procure(start).await.map(Start::Gated);
                }
            }
        }
    }

    /// One attempt, with its end recorded. Returns what the gate says of the next offer, if that is to be tried.
    async fn procure(&mut self, start: Start) -> Option<Gated> {
        let ((answer, receipt), decision) = self.buy(start).await.unwrap_or_else(|miss| ((Err(miss), None), 0));
        let contract = receipt.as_ref().map(|issued| issued.receipt.contract_id.clone());
        let reckoning = Reckoning { receipts: receipt.into_iter().collect(), ..Reckoning::default() };
        let (broker, caller, key) = (self.broker.clone(), self.caller.clone(), self.key);
        let reads = self.intent.envelope.intent.operation_class.family() == Family::Read;
        let (engine, name) = (broker.engine.clone(), key.secret(Kept::Answer));
        let ended = match answer {
            Ok(answer) => Share::heavy(&self.caller)
                .compute(move || answer.conclude(&engine, name, decision))
                .await
                .map_err(Miss::lost),
            Err(miss) => Err(miss.explained(reads)),
        };
        let mut fallback = None;
        let (conclusion, secrets) = match ended {
            Ok((conclusion, sealed)) => (conclusion, vec![sealed]),
            Err(miss) if miss.allows_fallback(&self.intent, reads, self.spent) && self.lineup.seats.len() > 1 => {
                (Conclusion::FallingBack(fallback.insert(miss).fault.clone()), Vec::new())
            }
            Err(miss) => broker.failure(key, miss),
        };
        broker.record_end(&caller, key, reckoning, conclusion, secrets).await;
        self.waits(false);
        if let Some(id) = contract {
            let _ = timeout(RECEIPT_GRACE, broker.send_receipt(&caller, id)).await;
        }
        broker.bell(key).notify_waiters();
        let miss = fallback?;
        let next = self.next_offer().await;
        if next.is_none() {
            broker.fail(&caller, key, miss).await;
        }
        next
    }

    /// What came of the best offer, with the event of its ALLOW.
    async fn buy(&mut self, start: Start) -> Result<(Outcome, u64), Miss> {
        let bid = self.lineup.seats.first().and_then(|seat| seat.bid.clone());
        let bid = bid.ok_or_else(|| not_started(Problem::new(Code::Conflict, "it has no offer")))?;
        let gated = match start {
            Start::Gated(gated) => gated,
            Start::Sent(deal, decision) => {
                let purchase = self.purchase(&bid, deal).pursue(None, self.withdrawn(), || self.waits(true));
                let (answer, receipt) = purchase.await;
                return Ok(((answer, Some(receipt)), decision));
            }
        };
        let (mut running, decision) = self.begin(gated).await?;
        let (started, parameters) = (Instant::now(), running.action().parameters.clone());
        let (bid, deal) = self.deal(&bid).await?;
        self.start(vec![deal.clone()]).await?;
        let waited = std::sync::OnceLock::new();
        let waits = || {
            waited.get_or_init(Instant::now);
            self.waits(true);
        };
        let outcome = self.order(&bid, deal, parameters, running.halted(), waits).await;
        self.spent += waited.get().map_or(started.elapsed(), |until| *until - started);
        Ok((outcome, decision.evidence.map_or(0, |evidence| evidence.sequence_number)))
    }

    /// Puts the offer that is next in line to the gate.
    async fn next_offer(&mut self) -> Option<Gated> {
        self.lineup.seats.remove(0);
        let Self { broker, caller, intent, lineup, key, .. } = &*self;
        let prepared = broker.prepare_lineup(caller, intent, lineup, Reply::to(intent, Vec::new())).await.ok()?;
        let (_, gated) = broker.request(caller, intent, *key, prepared, true).ok()?.await.ok()?.ok()?;
        Some(gated)
    }

    /// Waits for any people here, and uses the permit of the intent's own request.
    pub(super) async fn begin(&self, gated: Gated) -> Result<(Running, countersign_protocol::PolicyDecision), Miss> {
        let permit = self.broker.permit(&self.caller, self.key, &self.intent, gated).await?;
        let decision = permit.decision().clone();
        Ok((self.broker.begin(&self.intent, permit).await?, decision))
    }

    /// The signed contract that takes an offer.
    pub(super) async fn deal(&self, bid: &Bid) -> Result<(Bid, Arc<Deal>), Miss> {
        let withdrawn = |why| Miss::upstream(Effect::DidNotHappen, format!("{} has withdrawn: {why}", bid.peer.name));
        let (bid, engine) = (self.renewed(bid).await.map_err(withdrawn)?, &self.broker.engine);
        let term = if bid.offer.may_need_person { bid.term() } else { self.within_budget(bid.term()) };
        let (room_id, asker, now) = (self.lineup.room_id.clone(), *engine.checkpoint_key().public(), engine.now());
        let mut contract = Contract::new(&bid.offer, fresh_id(), room_id, asker, now, now + term);
        contract.asker_signature = engine.sign_document(&contract, &asker);
        let deal = Arc::new(Deal { offer: bid.offer.clone(), contract });
        Ok((bid, deal))
    }

    /// Records that the intent starts, and its contracts, before any of them leaves.
    pub(super) async fn start(&self, deals: Vec<Arc<Deal>>) -> Result<(), Miss> {
        // A gateway that is stopping starts nothing.
        drop(self.broker.calls.read().await);
        self.record_start(deals).await
    }

    pub(super) async fn record_start(&self, deals: Vec<Arc<Deal>>) -> Result<(), Miss> {
        let key = self.key;
        let started =
            move |gate: &mut countersign_gate::Gate, caller: &Caller| gate.start_with_contracts(caller, key, &deals);
        self.broker.engine.write(&self.caller, started).await.map_err(not_started)
    }

    /// Sends a contract with the permit's parameters, and follows it to its end.
    pub(super) async fn order(
        &self,
        bid: &Bid,
        deal: Arc<Deal>,
        parameters: Object,
        halted: impl Future<Output = String>,
        waits: impl Fn(),
    ) -> Outcome {
        let work = self.within_budget(Period::millis(bid.offer.terms().work_ms)).into();
        let sending = self.caller.authority().map(|authority| {
            let mut envelope = tender::whole(&self.intent, &Rights::of(authority, &self.intent), work);
            envelope.intent.parameters = parameters;
            (envelope, work)
        });
        let (answer, receipt) = self.purchase(bid, deal).pursue(sending, halted, waits).await;
        (answer, Some(receipt))
    }

    pub(super) fn within_budget(&self, time: Period) -> Period {
        let left = self.intent.time_left(self.spent);
        left.map_or(time, |left| time.min(Period::millis(left.as_millis() as u64)))
    }

    /// Says whether the intent waits for a person whom its own request knows nothing of.
    pub(super) fn waits(&self, waits: bool) {
        let mut waiting = self.broker.waiting.lock();
        if !waits {
            waiting.remove(&self.key);
        } else if waiting.insert(self.key) {
            self.broker.bell(self.key).notify_waiters();
        }
    }

    fn purchase(&self, bid: &Bid, deal: Arc<Deal>) -> Purchase<'_> {
        Purchase { broker: &self.broker, caller: &self.caller, peer: bid.peer.clone(), deal, signature: None }
    }

    async fn withdrawn(&self) -> String {
        loop {
            let key = self.key;
            match persist(|| self.broker.engine.read(&self.caller, move |gate, _| Ok(gate.withdrawal(key)))).await {
                Ok(Some(why)) | Err(Problem { detail: why, .. }) => return why,
                Ok(None) => sleep(LOOK_AGAIN).await,
            }
        }
    }
}

impl Miss {
    /// A seat whose own request was not allowed.
    pub(super) fn barred(why: impl AsRef<str>) -> Self {
        Self::new(FaultCode::Denied, Effect::DidNotHappen, why)
    }
}
