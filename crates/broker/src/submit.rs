//! From an intent to its plan, and through the gate: one trip through the order.

use std::sync::Arc;
use std::time::{Duration, Instant};

use countersign_engine::{Gated, run_large};
use countersign_gate::{Acceptance, Caller, Hints, IntentKey, Kept, Objection, Obstacle, PlanRef, Refused, Submission};
use countersign_protocol::cbor::Raw;
use countersign_protocol::sip::{Binding, MessageType};
use countersign_protocol::{Code, Digest, Problem, SintRequest};

use crate::broker::{to_its_end, unavailable};
use crate::follow::Until;
use crate::matching::{Choice, Matches};
use crate::policy::{self, Rights};
use crate::reply::Standing;
use crate::run::Run;
use crate::store::{self, Original};
use crate::swarm::{Lineup, Place, Terms, Venture};
use crate::{Broker, Intent, Reply, bindings};

/// How often a plan is made again because its capability had just changed.
const REPLANS: usize = 3;

/// An intent's own deadlines end its run long before this.
const LONGEST_RUN: Duration = Duration::from_secs(24 * 3600);

/// What the broker makes of an intent by itself.
enum Course {
    Refuse(Refused, String),
    Gate(Choice, Option<Objection>),
    Swarm(Terms),
}

type Taken = Result<Result<Reply, Obstacle>, Problem>;

/// A plan that is ready for the gate.
pub(crate) struct Prepared {
    reply: Reply,
    submission: Submission,
    plan: PlanRef,
    pub(crate) tool: Option<Digest>,
    lineup: Option<Box<Lineup<Place>>>,
}

impl Broker {
    /// Takes an intent. It returns after the intent has run, unless it needs a person or `execute` is false.
    pub async fn submit(&self, caller: &Arc<Caller>, intent: Intent, execute: bool) -> Result<Reply, Problem> {
        if intent.envelope.message_type == MessageType::IntentCancel {
            return self.cancel(caller, intent.id().into()).await;
        }
        let (key, intent) = (caller.intent_key(intent.id())?, Arc::new(intent));
        for _ in 0..REPLANS {
            match self.take(caller, &intent, Some(key).filter(|_| execute)).await? {
                Ok(reply) => return Ok(reply),
                Err(Obstacle::Stale) => self.reload_registry().await?,
                Err(Obstacle::Known(content)) if content == intent.content(&self.engine) => {
                    let mut reply = self.follow(caller, key, Until::PersonNeeded, LONGEST_RUN).await?;
                    reply.decision.iter_mut().for_each(|decision| decision.repeat = true);
                    return Ok(reply);
                }
                Err(Obstacle::Known(_)) => {
                    return Err(Problem::at(
                        Code::Conflict,
                        "intent_id",
                        "it was used for another intent; use a fresh one",
                    ));
                }
            }
        }
        Err(unavailable("the capability keeps changing; try again"))
    }

    /// With a `key`, the intent runs if it can.
    async fn take(&self, caller: &Arc<Caller>, intent: &Arc<Intent>, key: Option<IntentKey>) -> Taken {
        let mut reply = Reply::to(intent, Vec::new());
        let started = Instant::now();
        match self.consider(caller, intent, key.is_some(), &mut reply)? {
            Course::Refuse(reason, notes) => self.refuse(caller, intent, key, reply, (reason, notes)).await,
            Course::Gate(choice, objection) => {
                let runs = key.filter(|_| choice.runs());
                let hints = runs.map(|_| running(intent)).unwrap_or_default();
                let prepared = self.prepare(caller, intent, &choice, objection, reply, hints).await?;
                let Some(key) = runs else { return self.plan(caller, intent, key, prepared).await };
                let run = Run::new(self.clone(), caller.clone(), key, intent.clone(), choice, prepared.tool);
                self.accept(caller, intent, key, prepared, |gated| run.carry(gated)).await
            }
            Course::Swarm(terms) => {
                let lineup = match Box::pin(self.line_up(caller, intent, terms, key, &mut reply)).await? {
                    Ok(lineup) => lineup,
                    Err(refusal) => return self.refuse(caller, intent, key, reply, refusal).await,
                };
                let prepared = Box::pin(self.prepare_lineup(caller, intent, &lineup, reply)).await?;
                let Some(key) = key else { return self.plan(caller, intent, key, prepared).await };
                let (broker, tool, spent) = (self.clone(), prepared.tool, started.elapsed());
                let venture = Box::new(Venture {
                    broker,
                    caller: caller.clone(),
                    key,
                    intent: intent.clone(),
                    lineup,
                    tool,
                    spent,
                });
                self.accept(caller, intent, key, prepared, |gated| venture.carry(gated)).await
            }
        }
    }

    async fn refuse(
        &self,
        caller: &Arc<Caller>,
        intent: &Intent,
        key: Option<IntentKey>,
        reply: Reply,
        (reason, notes): (Refused, String),
    ) -> Taken {
        let noted = self.engine.refuse_intent(caller, intent.account(&self.engine, key), reason, notes.clone()).await?;
        Ok(noted.map(|(ended, evidence)| {
            let (reply, reason, notes) = match ended {
                Some(why) => (Reply::to(intent, Vec::new()), Refused::PolicyDenied, why),
                None => (reply, reason, notes),
            };
            reply.settled(Standing::Refused(reason), Some(notes), self.engine.now(), evidence)
        }))
    }

    /// Ends an intent at its plan.
    async fn plan(&self, caller: &Arc<Caller>, intent: &Intent, key: Option<IntentKey>, prepared: Prepared) -> Taken {
        let Prepared { reply, submission, plan, .. } = prepared;
        let planned = self.engine.plan_intent(caller, intent.account(&self.engine, key), plan, submission).await?;
        Ok(planned.map(|decision| reply.decided(Standing::of(decision.decision), decision)))
    }

    /// Puts a plan to the gate. Once that has accepted it, it is carried on whether or not its sender still listens.
    async fn accept<F: Future<Output = ()> + Send + 'static>(
        &self,
        caller: &Arc<Caller>,
        intent: &Intent,
        key: IntentKey,
        prepared: Prepared,
        carry: impl FnOnce(Gated) -> F + Send + 'static,
    ) -> Taken {
        let (request, is_large) = (self.request(caller, intent, key, prepared, false)?, intent.is_large());
        let refused = to_its_end(async move {
            Ok(request.await?.map(|(reply, gated)| match gated {
                Gated::Refused(decision) => Some(reply.decided(Standing::of(decision.decision), *decision)),
                gated => {
                    tokio::spawn(run_large(is_large, carry(gated)));
                    None
                }
            }))
        });
        match refused.await? {
            Ok(None) => self.follow(caller, key, Until::PersonNeeded, LONGEST_RUN).await.map(Ok),
            Ok(Some(reply)) => Ok(Ok(reply)),
            Err(obstacle) => Ok(Err(obstacle)),
        }
    }

    /// Validates and matches. What the sender is to be told of that goes into `reply`.
    fn consider(&self, caller: &Caller, intent: &Intent, execute: bool, reply: &mut Reply) -> Result<Course, Problem> {
        let invalid = |reply: &mut Reply, faults: Vec<Problem>| {
            let notes = faults.iter().map(|fault| &*fault.detail).collect::<Vec<_>>().join("; ");
            reply.faults = faults;
            Ok(Course::Refuse(Refused::ValidationFailed, notes))
        };
        let (mut faults, terms) = (self.faults(intent), Terms::of(intent));
        let terms = terms.map_err(|fault| faults.push(fault)).unwrap_or_default();
        faults.extend(terms.as_ref().and_then(|_| intent.label().err()));
        if !faults.is_empty() {
            return invalid(reply, faults);
        }
        let rights = Rights::of(caller.require_agent()?, intent);
        let claims = rights.check_claims();
        if let Some(terms) = terms {
            return Ok(
                claims.map_or_else(|no| Course::Refuse(Refused::PolicyDenied, no.message), |()| Course::Swarm(terms))
            );
        }
        let mut matches = Matches::find(&self.registry.index.read(), intent, &rights);
        reply.candidates = std::mem::take(&mut matches.candidates);
        let chosen = matches.eligible.first().filter(|_| matches.question.is_none());
        let objection =
            claims.and_then(|()| chosen.map_or(Ok(()), |(entry, _)| rights.check_use(entry.capability()))).err();
        let choice =
            chosen.and_then(|(entry, bindings)| Some(Choice { entry: entry.clone(), binding: *bindings.first()? }));
        let choice = match (choice, objection, matches.question) {
            (Some(choice), None, _) => choice,
            (Some(choice), objection, _) => return Ok(Course::Gate(choice, objection)),
            (None, Some(objection), _) => return Ok(Course::Refuse(Refused::PolicyDenied, objection.message)),
            (None, None, Some(question)) => return Ok(Course::Refuse(Refused::ClarificationRequested, question)),
            (None, None, None) => {
                return Ok(Course::Refuse(Refused::PlanRejected, "the capability has no binding".into()));
            }
        };
        reply.missing_parameters = choice.missing(intent);
        if !reply.missing_parameters.is_empty() {
            let question =
                format!("`{}` needs the parameters {}", choice.entry.id(), reply.missing_parameters.join(", "));
            return Ok(Course::Refuse(Refused::ClarificationRequested, question));
        }
        match (execute && choice.runs()).then(|| intent.label()) {
            Some(Err(fault)) => invalid(reply, vec![fault]),
            _ => Ok(Course::Gate(choice, None)),
        }
    }

    pub(crate) fn faults(&self, intent: &Intent) -> Vec<Problem> {
        let envelope = &intent.envelope;
        let mut faults = envelope.contradictions(self.engine.now());
        if envelope.message_type != MessageType::IntentRequest {
            faults.push(Problem::invalid("message_type", "a broker takes intent_request and intent_cancel"));
        }
        faults
    }

    /// Makes the plan, and of it a request to the gate.
    pub(crate) async fn prepare(
        &self,
        caller: &Arc<Caller>,
        intent: &Intent,
        choice: &Choice,
        objection: Option<Objection>,
        mut reply: Reply,
        hints: Hints,
    ) -> Result<Prepared, Problem> {
        let (submission, tool) = self.submission(caller, intent, choice, objection, hints).await?;
        let plan = PlanRef {
            swarm: None,
            plan_id: reply.plan(intent, choice, submission.recorded_parameters()),
            capability_id: choice.entry.id().clone(),
            binding: choice.binding,
            definition: choice.entry.registered.definition,
        };
        Ok(Prepared { reply, submission, plan, tool, lineup: None })
    }

    /// The same for peers or a room.
    pub(crate) async fn prepare_lineup(
        &self,
        caller: &Arc<Caller>,
        intent: &Intent,
        lineup: &Lineup,
        reply: Reply,
    ) -> Result<Prepared, Problem> {
        let own = lineup.requests().first().copied().ok_or_else(|| unavailable("no responder is left"))?;
        let mut prepared = self.prepare(caller, intent, own, None, reply, lineup.hints(intent)).await?;
        (prepared.plan.swarm, prepared.lineup) = (Some(lineup.reference(intent).into()), Some(lineup.stored().into()));
        Ok(prepared)
    }

    /// The request to use `choice`, and the definition of its MCP tool. `hints` has what depends on how it is to run.
    pub(crate) async fn submission(
        &self,
        caller: &Arc<Caller>,
        intent: &Intent,
        choice: &Choice,
        objection: Option<Objection>,
        Hints { intent: brief, max_duration, .. }: Hints,
    ) -> Result<(Submission, Option<Digest>), Problem> {
        let of_tool = match objection {
            None if choice.binding == Binding::Mcp => {
                Box::pin(bindings::mcp::hints(self, caller, intent, choice)).await
            }
            _ => Hints::default(),
        };
        let tool = of_tool.definition;
        let hints = policy::hints(Hints { intent: brief, max_duration, ..of_tool }, choice, objection);
        let request = SintRequest::new(choice.entry.id().clone(), intent.parameters.clone());
        Ok((self.engine.prepare_fairly(caller, request, Some(hints.into())).await?, tool))
    }

    /// Seals what a restart would need, and gives the call that asks the gate for a plan that is to run.
    #[expect(clippy::type_complexity, reason = "a future of the engine's own result")]
    pub(crate) fn request(
        &self,
        caller: &Arc<Caller>,
        intent: &Intent,
        key: IntentKey,
        Prepared { reply, submission, plan, tool, lineup }: Prepared,
        is_fallback: bool,
    ) -> Result<impl Future<Output = Result<Result<(Reply, Gated), Obstacle>, Problem>> + use<>, Problem> {
        let (engine, caller) = (self.engine.clone(), caller.clone());
        let secrets = vec![
            store::seal(
                &engine,
                key.secret(Kept::Envelope),
                &Original { envelope: intent.whole(), tool, lineup: lineup.map(|own| *own) },
            )?,
            store::seal(&engine, key.secret(Kept::Plan), &reply)?,
        ];
        let acceptance = Acceptance {
            account: intent.account(&engine, Some(key)),
            plan,
            content: intent.content(&engine),
            is_fallback,
            procurement: reply.procurement.as_ref().map(Raw::of),
            sale: intent.sale.clone(),
        };
        Ok(async move {
            let gated = engine.request_intent(&caller, submission, acceptance, secrets).await?;
            Ok(gated.map(|gated| (reply, gated)))
        })
    }
}

/// What the gate is told of an intent that is to run.
pub(crate) fn running(intent: &Intent) -> Hints {
    Hints { intent: Some(policy::brief(intent)), ..Hints::default() }
}

impl Choice {
    /// Whether there is somewhere to call.
    pub(crate) fn runs(&self) -> bool {
        self.entry.capability().endpoints.contains_key(&self.binding)
    }

    /// The required parameters that `intent` lacks. No placeholder is ever sent for one.
    pub(crate) fn missing(&self, intent: &Intent) -> Vec<String> {
        let mut missing = Vec::<String>::new();
        for name in self.entry.required(self.binding) {
            if intent.parameters.get(name).is_none_or(|value| value.is_null())
                && missing.iter().all(|known| known != name)
            {
                missing.push(name.into());
            }
        }
        missing
    }
}
