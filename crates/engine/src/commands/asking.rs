//! Taking requests through the order. A step there has a small bound: a request that needs more leaves the order,
//! has that done on its tree's own threads, and comes back.

use std::collections::VecDeque;
use std::sync::Arc;

use countersign_gate::{Answer, Caller, Gate, Inputs, Refusal, Submission};
use countersign_protocol::{Period, Problem, Verdict, cbor, json};

use crate::engine::{LEDGER_DOWN, OVERLOADED, ledger_down, overloaded, unavailable};
use crate::keys::fresh_id;
use crate::secrets::PART_BYTES;
use crate::sequencer::{Admission, Lane, Turn};
use crate::{Engine, Sealed, Share};

/// A request that has had to leave the order this often is overtaken by changes each time, and is deferred.
const MAX_DETOURS: usize = 5;

/// A request with its answer.
pub(crate) type Answered = (Submission, Result<Answer, Problem>);

/// A request on its way to a decision.
pub(super) struct Asking {
    pub(super) submission: Submission,
    /// What approvers would be shown of it, if that is large and has been written.
    original: Option<Sealed>,
    detour: Option<Detour>,
    detours: usize,
}

/// What has to be done away from the order.
pub(super) enum Detour {
    Evaluate(Box<Inputs>),
    KeepOriginal,
}

impl From<Submission> for Asking {
    fn from(submission: Submission) -> Self {
        Self { submission, original: None, detour: None, detours: 0 }
    }
}

impl Asking {
    /// What a look at the request needs first.
    pub(super) fn detour_to_check(&mut self, gate: &Gate) -> Option<Detour> {
        gate.costly_inputs(self.submission.assessment()).map(Box::new).map(Detour::Evaluate)
    }

    /// What a decision on it needs first.
    pub(super) fn detour_to_decide(&mut self, gate: &Gate) -> Option<Detour> {
        self.detour_to_check(gate).or_else(|| {
            let submission = &mut self.submission;
            let is_large =
                submission.is_masked() && json::is_larger_than(&submission.as_ref().parameters, PART_BYTES / 8);
            (is_large && self.original.is_none() && gate.would_escalate(submission)).then_some(Detour::KeepOriginal)
        })
    }

    /// Decides a request that needs no detour.
    pub(super) fn decide(&mut self, turn: &mut Turn, caller: &Caller) -> Result<Answer, Problem> {
        let mut answer = turn.gate.decide(caller, &mut self.submission);
        if let Ok(Answer::Decided(decision, Some(seq))) = &mut answer {
            decision.evidence = turn.evidence(*seq);
            if let Some(approval) = decision.approval_id.filter(|_| self.submission.is_masked()) {
                let plain = || cbor::encode(self.submission.assessment().request());
                let original = self.original.clone().or_else(|| turn.shared.seal(approval.to_string(), plain()));
                original.into_iter().for_each(|original| turn.keep_sealed(original));
            }
        }
        answer
    }

    /// `None` if it needs a detour first.
    fn answer(&mut self, turn: &mut Turn, caller: &Caller, is_overloaded: bool) -> Option<Result<Answer, Problem>> {
        let unrecorded = |decision| Some(Ok(Answer::Decided(decision, None)));
        if let Some(outage) = &mut turn.outage {
            let refusal = Refusal::defer("ledger_unavailable", Period::seconds(1), LEDGER_DOWN);
            let decision = turn.gate.decide_without_ledger(&self.submission, refusal);
            *if decision.decision == Verdict::Allow { &mut outage.stop_actions } else { &mut outage.deferred } += 1;
            return unrecorded(decision);
        }
        if (is_overloaded && !self.submission.assessment().is_stop()) || self.detours > MAX_DETOURS {
            return unrecorded(turn.gate.decide_without_ledger(&self.submission, overload()));
        }
        self.detour = self.detour_to_decide(turn.gate);
        self.detour.is_none().then(|| self.decide(turn, caller))
    }
}

impl Engine {
    /// Decides requests in their order, in as few commits as their cost allows.
    pub(crate) async fn ask(
        &self,
        caller: &Arc<Caller>,
        submissions: Vec<Submission>,
    ) -> Result<Vec<Answered>, Problem> {
        let (lane, mut answered) = (Lane::of(caller), Vec::with_capacity(submissions.len()));
        let mut rest: VecDeque<Asking> = submissions.into_iter().map(Asking::from).collect();
        while !rest.is_empty() {
            let admitted = self.shared.queue.admit(lane, rest.len());
            let is_overloaded = admitted.is_none();
            if is_overloaded && !rest.iter().any(|one| one.submission.assessment().is_stop()) {
                answered.extend(rest.into_iter().map(|one| self.turn_away(one.submission)));
                break;
            }
            let caller = caller.clone();
            let work = move |turn: &mut Turn| (answer_some(turn, &caller, &mut rest, is_overloaded), rest);
            let done = self.submit(admitted.unwrap_or(Admission::urgent(lane)), work).await?;
            let answers;
            (answers, rest) = done.value;
            // If not, those decisions were lost with their commit. The gate now knows that its ledger is down.
            if done.committed {
                let mut stats = self.shared.stats.lock();
                for (asking, answer) in rest.drain(..answers.len()).zip(answers) {
                    if let Ok(Answer::Decided(decision, _)) = &answer {
                        stats.count(decision);
                    }
                    answered.push((asking.submission, answer));
                }
            }
            if rest.iter().any(|one| one.detour.is_some()) {
                rest = self.make_detours(lane, rest).await?;
            }
        }
        Ok(answered)
    }

    /// Runs `work` in the order, once `detour` finds nothing that has to be done for the request first. `context` is
    /// for both of them.
    pub(super) async fn run_for_request<C, T, W>(
        &self,
        lane: Lane,
        mut state: (Asking, C, W),
        detour: fn(&mut Asking, &Gate, &C) -> Option<Detour>,
    ) -> Result<T, Problem>
    where
        C: Send + 'static,
        T: Send + 'static,
        W: FnOnce(&mut Turn, Asking, C) -> Result<T, Problem> + Send + 'static,
    {
        while state.0.detours <= MAX_DETOURS {
            let step = self.run(lane, move |turn| {
                let (mut asking, context, work) = state;
                asking.detour = detour(&mut asking, turn.gate, &context);
                if asking.detour.is_some() {
                    Ok(Err((asking, context, work)))
                } else {
                    work(turn, asking, context).map(Ok)
                }
            });
            let (asking, context, work) = match step.await? {
                Ok(value) => return Ok(value),
                Err(state) => state,
            };
            let asking = self.make_detours(lane, [asking].into()).await?.pop_front();
            state = (asking.ok_or_else(|| unavailable("the request was lost"))?, context, work);
        }
        Err(overloaded())
    }

    /// Runs `work` in the order on a request that it only looks at, or records with no permit coming of it.
    pub(super) async fn examine<T: Send + 'static>(
        &self,
        caller: &Caller,
        submission: Submission,
        work: impl FnOnce(&mut Turn, Submission) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let work = |turn: &mut Turn, asking: Asking, ()| work(turn, asking.submission);
        self.run_for_request(Lane::of(caller), (submission.into(), (), work), |one, gate, ()| one.detour_to_check(gate))
            .await
    }

    async fn make_detours(&self, lane: Lane, mut all: VecDeque<Asking>) -> Result<VecDeque<Asking>, Problem> {
        let engine = self.clone();
        let detours = async move {
            for one in &mut all {
                match one.detour.take() {
                    None => continue,
                    Some(Detour::Evaluate(inputs)) => one.submission.evaluate(*inputs),
                    Some(Detour::KeepOriginal) => {
                        let (id, plain) = (fresh_id(), cbor::encode(one.submission.assessment().request()));
                        // If the ledger is down, the next step says so.
                        one.original = engine.stage(lane, engine.seal(id.to_string(), plain)?).await.ok();
                        one.submission.approval_id = Some(id);
                    }
                }
                one.detours += 1;
            }
            Ok(all)
        };
        Share::heavy_for(lane).run(detours).await
    }

    fn turn_away(&self, submission: Submission) -> Answered {
        let decision = submission.defer(overload(), fresh_id(), self.now());
        self.shared.stats.lock().count(&decision);
        (submission, Ok(Answer::Decided(decision, None)))
    }
}

impl Turn<'_> {
    /// Refuses work that records, while the ledger is down.
    pub(crate) fn require_ledger(&self) -> Result<(), Problem> {
        if self.outage.is_some() { Err(ledger_down()) } else { Ok(()) }
    }
}

/// Answers from the first request on, until one needs a detour or the commit is full.
fn answer_some(
    turn: &mut Turn,
    caller: &Caller,
    all: &mut VecDeque<Asking>,
    is_overloaded: bool,
) -> Vec<Result<Answer, Problem>> {
    let (mut answers, mut rest) = (Vec::with_capacity(all.len()), all.iter_mut());
    while let Some(one) = rest.next() {
        let Some(answer) = one.answer(turn, caller, is_overloaded) else {
            // One detour serves all that are behind it too.
            rest.filter(|one| one.detours == 0).for_each(|one| one.detour = one.detour_to_check(turn.gate));
            break;
        };
        answers.push(answer);
        if rest.len() > 0 && turn.is_over() {
            break;
        }
    }
    answers
}

fn overload() -> Refusal {
    Refusal::defer("overload", Period::millis(100), OVERLOADED)
}
