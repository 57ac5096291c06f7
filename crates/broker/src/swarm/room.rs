//! A room: one question put to several responders at once, until enough of them agree.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use countersign_engine::{Gated, Running, Sealed, Share};
use countersign_gate::{
    Caller, Conclusion, Deal, Effect, FaultCode, Gate, Heard, IntentFault, IntentKey, Kept, Posed, Reckoning,
};
use countersign_protocol::json::Object;
use countersign_protocol::sip::Origin;
use countersign_protocol::{Digest, Label, Period, PolicyDecision, Problem, Verdict};
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::lineup::Seat;
use super::tender::Bid;
use super::venture::Outcome;
use super::{Venture, Voices};
use crate::answer::Answer;
use crate::bindings::{self, Call, Miss};
use crate::broker::fresh_id;
use crate::run::{not_started, persist};
use crate::store;

/// How long the approvals of a room's other capabilities are waited for.
pub(super) const APPROVALS: Period = Period::seconds(3600);

/// How long a person has to settle a disagreement.
pub(super) const QUESTION: Period = Period::seconds(3600);

/// How long those who have not answered when a room closes are still listened to, for the record.
const LATE: Duration = Duration::from_secs(2);

/// Receipts are sent once the answer is on its way, so that they do not hold it up.
const ANSWER_FIRST: Duration = Duration::from_millis(20);

/// The gate's leave to ask the seats that have one capability id.
struct Pass {
    capability_id: Label,
    decision: PolicyDecision,
    /// Those of its permit, or why it has none.
    parameters: Result<Object, String>,
    tool: Option<Digest>,
}

/// A seat that is about to be asked, with its contract if it is a peer's.
type Sitter<'a> = Result<(&'a Pass, &'a Object, Option<(Bid, Arc<Deal>)>), Miss>;

/// What a room has come to.
#[derive(Clone)]
enum Close {
    End(Conclusion),
    Ask(Posed),
}

impl Venture {
    pub(super) async fn hold_room(&self, gated: Gated) {
        let mut passes = Vec::new();
        if let Err(miss) = self.convene(gated, &mut passes).await {
            let (conclusion, secrets) = self.broker.failure(self.key, miss);
            let requests = others(&passes).map(|pass| (pass.decision.request_id.clone(), false)).collect();
            let reckoning = Reckoning { requests, ..Reckoning::default() };
            self.broker.record_end(&self.caller, self.key, reckoning, conclusion, secrets).await;
            self.broker.bell(self.key).notify_waiters();
        }
        self.waits(false);
    }

    /// An error means that nothing was sent.
    async fn convene(&self, gated: Gated, passes: &mut Vec<Pass>) -> Result<(), Miss> {
        let (mut running, decision) = self.begin(gated).await?;
        let (action, tool) = (running.action().clone(), self.tool);
        passes.push(Pass { capability_id: action.tool_name, decision, parameters: Ok(action.parameters), tool });
        self.ask_for_others(&mut running, passes).await?;
        // A gateway that is stopping waits for this, so that the room's answers get recorded.
        let _under_way = self.broker.calls.read().await;
        let sitters = join_all(self.lineup.seats.iter().map(|seat| self.sitter(seat, passes))).await;
        let deals = sitters.iter().flatten().filter_map(|(.., contract)| Some(contract.as_ref()?.1.clone()));
        self.record_start(deals.collect()).await?;
        self.sit(&mut running, sitters, passes).await;
        Ok(())
    }

    /// Each capability passes the gate under its own name. One that does not leaves its seats empty.
    async fn ask_for_others(&self, running: &mut Running, passes: &mut Vec<Pass>) -> Result<(), Miss> {
        let Self { broker, caller, intent, lineup, .. } = self;
        let (choices, mut submissions, mut tools) = (lineup.requests().split_off(1), Vec::new(), Vec::new());
        for choice in &choices {
            let made = broker.submission(caller, intent, choice, None, lineup.hints(intent)).await;
            let (submission, tool) = made.map_err(not_started)?;
            submissions.push(submission);
            tools.push(tool);
        }
        let all = broker.engine.request_all(caller, submissions).await.map_err(not_started)?;
        for ((choice, tool), gated) in choices.iter().zip(tools).zip(&all) {
            let (capability_id, decision) = (choice.entry.id().clone(), gated.decision().clone());
            passes.push(Pass { capability_id, decision, parameters: Err("nobody approved it in time".into()), tool });
        }
        self.waits(all.iter().any(|gated| matches!(gated, Gated::Waiting(_))));
        let decided = join_all(passes.iter_mut().skip(1).zip(all).map(|(pass, gated)| pass.obtain(gated)));
        tokio::select! {
            biased;
            _ = decided => self.waits(false),
            why = running.halted() => return Err(Miss::halted(&why).with_effect(Effect::DidNotHappen)),
        }
        Ok(())
    }

    async fn sitter<'a>(&self, seat: &Seat, passes: &'a [Pass]) -> Sitter<'a> {
        let pass = passes.iter().find(|pass| pass.capability_id == *seat.id());
        let pass = pass.ok_or_else(|| Miss::barred("the gate was not asked"))?;
        let parameters = pass.parameters.as_ref().map_err(Miss::barred)?;
        match &seat.bid {
            Some(bid) => Ok((pass, parameters, Some(self.deal(bid).await?))),
            None => Ok((pass, parameters, None)),
        }
    }

    async fn sit(&self, running: &mut Running, sitters: Vec<Sitter<'_>>, passes: &[Pass]) {
        let (stop, (waits, mut waiters)) = (watch::Sender::new(None), mpsc::unbounded_channel());
        let mut out = FuturesUnordered::new();
        for (index, (seat, sitter)) in self.lineup.seats.iter().zip(sitters).enumerate() {
            let waits = waits.clone();
            let asked = self.consult(seat, sitter, stop.subscribe(), move || _ = waits.send(index));
            out.push(asked.map(move |outcome| (index, outcome)));
        }
        let decision_of = |seat: &Seat| {
            let pass = passes.iter().find(|pass| pass.capability_id == *seat.id());
            pass.and_then(|pass| pass.decision.evidence).map_or(0, |evidence| evidence.sequence_number)
        };
        let (mut voices, mut waiting, mut halted) =
            (Voices::new(&self.lineup, decision_of), BTreeSet::new(), pin!(running.halted()));
        while !out.is_empty() && (self.lineup.terms.hears_all() || !voices.have_agreed()) {
            self.waits(waiting.len() == out.len());
            let is_halted = stop.borrow().is_some();
            tokio::select! {
                Some((index, outcome)) = out.next() => {
                    waiting.remove(&index);
                    voices.hear(index, outcome);
                }
                Some(index) = waiters.recv() => waiting.extend(Some(index).filter(|index| !voices.has_heard(*index))),
                why = &mut halted, if !is_halted => drop(stop.send_replace(Some(why))),
            }
        }
        while let Some(Some((index, outcome))) = out.next().now_or_never() {
            voices.hear(index, outcome);
        }
        let halt = stop.borrow().clone();
        self.close(&mut voices, passes, halt).await;
        self.waits(false);

        if !out.is_empty() {
            let mut listening = pin!(sleep(LATE).fuse());
            while !out.is_empty() {
                tokio::select! {
                    Some((index, outcome)) = out.next() => voices.hear(index, outcome),
                    () = &mut listening => drop(stop.send_replace(Some("the room closed without it".into()))),
                }
            }
            let reckoning = self.reckoning(&mut voices, passes).await;
            let (engine, key) = (&self.broker.engine, self.key);
            let note = || {
                let reckoning = reckoning.clone();
                engine.write(&self.caller, move |gate, caller| gate.reckon(caller, key, reckoning))
            };
            let _ = persist(note).await;
        }
        sleep(ANSWER_FIRST).await;
        voices.contracts().for_each(|id| drop(self.broker.send_receipt(&self.caller, id)));
    }

    async fn consult(
        &self,
        seat: &Seat,
        sitter: Sitter<'_>,
        mut stop: watch::Receiver<Option<String>>,
        waits: impl Fn(),
    ) -> Outcome {
        let (pass, parameters, contract) = match sitter {
            Ok(sitter) => sitter,
            Err(miss) => return (Err(miss), None),
        };
        let halted =
            async move { stop.wait_for(Option::is_some).await.ok().and_then(|why| why.clone()).unwrap_or_default() };
        // Only the intent's own request is watched, so each other one's budget is kept here.
        let PolicyDecision { timestamp, execution_budget, tier, .. } = &pass.decision;
        let granted = (*timestamp + Period::millis(execution_budget.max_duration_ms)).since(self.broker.engine.now());
        let halted = timeout(granted.into(), halted).map(|why| why.unwrap_or("its time budget has run out".into()));
        let (mut answer, receipt) = match contract {
            Some((bid, deal)) => self.order(&bid, deal, parameters.clone(), halted, waits).await,
            None => (self.call(seat, parameters, pass.tool, halted).await, None),
        };
        if let Some(answer) = answer.as_mut().ok().filter(|_| tier.escalates()) {
            answer.origins = answer.origins.clone().with(Origin::NodeMediatedHuman);
        }
        (answer, receipt)
    }

    /// It is never retried: the other seats are the room's second chance, and nothing may be sent once it has closed.
    async fn call(
        &self,
        Seat { choice, .. }: &Seat,
        parameters: &Object,
        tool: Option<Digest>,
        halted: impl Future<Output = String>,
    ) -> Result<Answer, Miss> {
        let Self { broker, caller, intent, .. } = self;
        let endpoint = &choice.entry.endpoint(&broker.engine, choice.binding).map_err(not_started)?;
        let allowed = Duration::from(self.within_budget(bindings::timeout(choice.binding, endpoint)));
        let (deadline, withdrawal) = (Instant::now() + allowed, Default::default());
        let call = Call { broker, caller, intent, choice, endpoint, tool, parameters, deadline, withdrawal };
        call.finish(0, halted).await
    }

    /// Ends the intent, or asks a person, in the turn that records what has been heard.
    async fn close(&self, voices: &mut Voices, passes: &[Pass], halt: Option<String>) {
        let (engine, key) = (&self.broker.engine, self.key);
        let accepted = halt.is_none().then(|| voices.accept()).flatten();
        let reckoning = self.reckoning(voices, passes).await;
        let failed = |miss: Miss| Close::End(Conclusion::Failed(miss.fault));
        let mut secrets: Vec<Sealed> = store::seal(engine, key.secret(Kept::Room), &*voices).into_iter().collect();
        let close = match (halt, accepted) {
            (Some(why), _) => failed(Miss::halted(&why)),
            (None, Some((seat, answer))) => {
                let (own, decision) = (engine.clone(), voices.decision(seat));
                match Share::heavy(&self.caller)
                    .compute(move || answer.conclude(&own, key.secret(Kept::Answer), decision))
                    .await
                {
                    Ok((conclusion, sealed)) => {
                        secrets.push(sealed);
                        Close::End(conclusion)
                    }
                    Err(problem) => failed(Miss::lost(problem)),
                }
            }
            (None, None) if voices.has_answers() && self.lineup.terms.asks_a_person() => {
                let asked_at = engine.now();
                Close::Ask(Posed { question_id: fresh_id(), asked_at, expires_at: asked_at + QUESTION })
            }
            (None, None) => Close::End(Conclusion::Failed(voices.disagreement())),
        };
        let record = || {
            let (reckoning, close) = (reckoning.clone(), close.clone());
            engine.write_keeping(&self.caller, secrets.clone(), move |gate, caller| {
                gate.reckon(caller, key, reckoning).and_then(|()| close.record(gate, caller, key))
            })
        };
        let _ = persist(record).await.inspect_err(|problem| tracing::debug!(%problem, "a room's end was not recorded"));
        self.broker.bell(key).notify_waiters();
    }

    /// What the ledger is to hold of those who have been heard since the last time.
    async fn reckoning(&self, voices: &mut Voices, passes: &[Pass]) -> Reckoning {
        let (news, receipts) = voices.take_news();
        let seats_of = |pass: &Pass| {
            let all = self.lineup.seats.iter().enumerate();
            all.filter(|(_, seat)| *seat.id() == pass.capability_id).map(|(index, _)| index).collect::<Vec<_>>()
        };
        let outcome = |pass: &Pass| {
            let seats = seats_of(pass);
            let is_over =
                seats.iter().all(|seat| voices.has_heard(*seat)) && seats.iter().any(|seat| news.contains(seat));
            is_over.then(|| (pass.decision.request_id.clone(), seats.iter().any(|seat| voices.answer(*seat).is_some())))
        };
        let requests = others(passes).filter_map(outcome).collect();
        let heard = |&seat: &usize| Some((voices.heard(seat)?, voices.answer(seat).cloned(), voices.decision(seat)));
        let (heard, engine) = (news.iter().filter_map(heard).collect::<Vec<_>>(), self.broker.engine.clone());
        let masked = move |(heard, answer, decision): (Heard, Option<Answer>, u64)| Heard {
            result: answer.and_then(|answer| answer.masked(&engine, decision).ok()?),
            ..heard
        };
        let heard = Share::heavy(&self.caller)
            .compute(move || Ok(heard.into_iter().map(masked).collect()))
            .await
            .unwrap_or_default();
        let minutes = passes.first().zip(self.intent.label().ok()).map(|(own, intent_id)| {
            (voices.minutes(intent_id, own.decision.request_id.clone(), heard), own.decision.tier)
        });
        Reckoning { receipts, requests, minutes }
    }
}

impl Pass {
    /// Waits for any people, and uses the permit.
    async fn obtain(&mut self, mut gated: Gated) {
        if let Gated::Waiting(ticket) = gated {
            match ticket.wait(APPROVALS.into()).await {
                Ok(decided) => gated = decided,
                Err(problem) => return self.parameters = Err(problem.detail),
            }
        }
        self.decision = gated.decision().clone();
        match gated {
            Gated::Allowed(permit) => self.parameters = permit.begin().await.map(|own| own.action().parameters.clone()),
            Gated::Refused(decision) => self.parameters = Err(decision.rationale.explanation().into()),
            Gated::Waiting(_) => {}
        }
    }
}

impl Close {
    fn record(self, gate: &mut Gate, caller: &Caller, key: IntentKey) -> Result<(), Problem> {
        match self {
            Self::End(conclusion) => gate.conclude_intent(caller, key, conclusion),
            Self::Ask(question) => gate.ask_about_room(caller, key, question).or_else(|problem| {
                let why = format!("the room did not agree, and nobody can be asked: {problem}");
                let fault = IntentFault::new(FaultCode::Halted, Effect::Happened, why);
                gate.conclude_intent(caller, key, Conclusion::Failed(fault))
            }),
        }
    }
}

/// The requests besides the intent's own that have yet to be ended.
fn others(passes: &[Pass]) -> impl Iterator<Item = &Pass> {
    passes.iter().skip(1).filter(|pass| matches!(pass.decision.decision, Verdict::Allow | Verdict::Escalate))
}
