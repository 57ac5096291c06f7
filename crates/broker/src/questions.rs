//! Showing people the questions that wait for them, and taking their answers.

use std::sync::Arc;

use countersign_engine::{Engine, Share};
use countersign_gate::{Basis, Caller, Conclusion, Effect, FaultCode, IntentFault, Kept, Question};
use countersign_protocol::json::{self, Object};
use countersign_protocol::sip::{Content, Endpoint, Format, Origin, Signal};
use countersign_protocol::{Code, Did, Id, Label, Problem, Signature, SintRequest, Timestamp, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::answer::Answer;
use crate::swarm::{RoomView, Voices};
use crate::{Broker, bindings, policy, store};

/// Once a list holds this much, the rest of it shows large values as the ledger does.
const MAX_LIST_BYTES: usize = 32 << 20;

/// A question that waits for a person. `intentId`, `summary`, `successCriteria` and `parameters` are the agent's words.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct QuestionView {
    pub question_id: Id,
    pub intent_id: Label,
    pub request_id: Label,
    #[serde(rename = "agentDID")]
    pub agent_did: Did,
    pub capability_id: Label,
    /// The capability's.
    pub description: String,
    pub summary: String,
    pub success_criteria: Vec<String>,
    pub output_format: Option<String>,
    /// With secrets masked.
    pub parameters: Object,
    /// Who may answer. Empty is any approver.
    pub answerers: Vec<String>,
    /// If a room has not agreed: what each of its responders said, with secrets masked.
    pub room: Option<RoomView>,
    pub asked_at: Timestamp,
    pub expires_at: Timestamp,
}

/// A person's answer.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HumanAnswer {
    /// A string or an object, not empty.
    pub content: Option<Value>,
    /// For a room, in place of `content`: the seat whose answer is to stand.
    pub choice: Option<usize>,
    pub format: Option<Format>,
    /// How sure they are; by default, the capability's record, or the room's agreement.
    pub confidence: Option<Signal>,
    /// By their enrolled key, over `countersign-answer-v1:QUESTION_ID:SHA-256 of the content's canonical CBOR`.
    pub signature: Option<Signature>,
}

/// A person's refusal to answer.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Decline {
    pub reason: Option<String>,
}

impl Broker {
    /// Every question that waits, oldest first.
    pub async fn questions(&self, caller: &Arc<Caller>) -> Result<Vec<QuestionView>, Problem> {
        let (engine, all) =
            (self.engine.clone(), self.engine.read(caller, |gate, caller| gate.questions(caller)).await?);
        Share::heavy(caller)
            .compute(move || {
                let mut bytes = 0;
                // One that has just ended has no original any more; that should not fail the list.
                let show = |question| {
                    let view = view(&engine, question, bytes < MAX_LIST_BYTES).ok()?;
                    bytes += json::to_bytes(&view).len();
                    Some(view)
                };
                Ok(all.into_iter().filter_map(show).collect())
            })
            .await
    }

    /// One question that waits, whole.
    pub async fn question(&self, caller: &Arc<Caller>, id: Id) -> Result<QuestionView, Problem> {
        let (engine, question) = (self.engine.clone(), self.find_question(caller, id).await?);
        Share::heavy(caller).compute(move || view(&engine, question, true)).await
    }

    /// Answers a question. The person's words are passed on as they wrote them.
    pub async fn answer(&self, caller: &Arc<Caller>, id: Id, given: HumanAnswer) -> Result<(), Problem> {
        let (question, engine) = (self.find_question(caller, id).await?, self.engine.clone());
        let limit = bindings::max_reply_bytes(question.endpoint().unwrap_or(&Endpoint::default()));
        let (room, intent) = (voices(&engine, &question)?, question.intent);
        let mut answer = match (given.content, given.choice, &room) {
            (Some(content), None, _) if !Content::admits(&content) => {
                return Err(Problem::invalid("content", "expected a string or an object, not empty"));
            }
            (Some(content), None, _) if json::to_bytes(&content).len() > limit => {
                return Err(Problem::at(Code::TooLarge, "content", format!("it is over the limit of {limit} bytes")));
            }
            (Some(content), None, _) => {
                let content = Content::from(content);
                let format = given.format.unwrap_or(content.plain_format());
                let answer = Answer::new(content, format, None, vec![Origin::HumanLive].into());
                room.iter().fold(answer, |answer, room| room.written(answer))
            }
            (None, Some(seat), Some(room)) => room.chosen(seat)?,
            (None, Some(_), None) => return Err(Problem::invalid("choice", "only a room has answers to choose among")),
            _ => return Err(Problem::invalid("content", "give either this or, for a room, `choice`")),
        };
        if given.confidence.is_some() {
            (answer.confidence, answer.basis) = (given.confidence, Basis::Responder);
        }
        let decision = room.zip(given.choice).map_or(intent.decision, |(room, seat)| room.decision(seat - 1));
        let signed = given.signature.map(|signature| (answer.content.statement(id), signature));
        let (conclusion, sealed) = Share::heavy(caller)
            .compute(move || answer.conclude(&engine, intent.key.secret(Kept::Answer), decision))
            .await?;
        self.engine
            .write_keeping(caller, vec![sealed], move |gate, caller| {
                gate.settle_question(caller, id, conclusion, signed)
            })
            .await?;
        self.bell(intent.key).notify_waiters();
        Ok(())
    }

    /// Ends a question without an answer.
    pub async fn decline(&self, caller: &Arc<Caller>, id: Id, Decline { reason }: Decline) -> Result<(), Problem> {
        let key = self.find_question(caller, id).await?.intent.key;
        let message =
            format!("a person declined to answer{}", reason.map(|why| format!(": {why}")).unwrap_or_default());
        let conclusion = Conclusion::Failed(IntentFault::new(FaultCode::Denied, Effect::DidNotHappen, message));
        self.engine.write(caller, move |gate, caller| gate.settle_question(caller, id, conclusion, None)).await?;
        self.bell(key).notify_waiters();
        Ok(())
    }

    async fn find_question(&self, caller: &Arc<Caller>, id: Id) -> Result<Question, Problem> {
        self.engine.read(caller, move |gate, caller| gate.question(caller, id)).await
    }
}

/// What the question's room has heard, if it is a room's.
fn voices(engine: &Engine, question: &Question) -> Result<Option<Voices>, Problem> {
    question.registered.is_none().then(|| store::open(engine, &question.intent.key.secret(Kept::Room))).transpose()
}

fn view(engine: &Engine, question: Question, whole: bool) -> Result<QuestionView, Problem> {
    let answerers = question.answerers().to_vec();
    let mut room = voices(engine, &question)?.map(|voices| voices.without_words().view());
    let Question { posed, intent: open, agent, registered } = question;
    let intent = store::original(engine, open.key)?.envelope;
    let (brief, capability_id) = (policy::brief(&intent), open.plan.capability_id);
    let masked = |tool: &Label, members| {
        let submission = engine.prepare(&agent, SintRequest::new(tool.clone(), members), None)?;
        Ok::<_, Problem>(match whole {
            true => {
                submission.assessment().for_approver(&|secret| engine.keyed_hash(secret)).requested_action.parameters
            }
            false => submission.recorded_parameters(),
        })
    };
    let parameters = masked(&capability_id, intent.parameters)?;
    for voice in room.iter_mut().flat_map(|room| &mut room.voices) {
        voice.content = match voice.content.take() {
            Some(Value::Object(members)) => Some(masked(&voice.capability, members)?.into()),
            Some(Value::String(words)) if !whole => Some(text::excerpt(&words, 1000).into()),
            other => other,
        };
    }
    Ok(QuestionView {
        question_id: posed.question_id,
        intent_id: open.intent_id,
        request_id: open.request_id,
        agent_did: agent.did().clone(),
        capability_id,
        description: registered.map(|own| own.capability.description.clone()).unwrap_or_default(),
        room,
        summary: brief.summary,
        success_criteria: brief.success_criteria,
        output_format: intent.envelope.desired_outcome.output_format,
        parameters,
        answerers,
        asked_at: posed.asked_at,
        expires_at: posed.expires_at,
    })
}
