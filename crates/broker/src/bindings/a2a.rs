//! The `a2a` binding: Agent2Agent 1.0, over JSON-RPC or HTTP+JSON, following a task to its end.

use std::time::Duration;

use countersign_gate::Effect;
use countersign_protocol::json::Object;
use reqwest::header::HeaderValue;
use reqwest::{Method, Url};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::http::Request;
use super::{Call, Miss, Withdrawal};
use crate::broker::fresh_id;

const CARD_PATH: &str = "/.well-known/agent-card.json";
const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_secs(1);

/// The parameters that are words for the agent, and not data.
const TEXT_PARAMETERS: [&str; 4] = ["message", "text", "prompt", "query"];

/// Where and how an agent is spoken to.
struct Interface {
    url: Url,
    is_json_rpc: bool,
    tenant: Option<String>,
}

#[derive(Clone, Copy)]
enum Operation<'a> {
    Send,
    Get(&'a str),
    Cancel(&'a str),
}

pub(super) async fn call(call: &Call<'_>) -> Result<Value, Miss> {
    let agent = Interface::find(call).await.map_err(|miss| miss.with_effect(Effect::DidNotHappen))?;
    *call.withdrawal.lock() = Withdrawal::Due;
    let sent = agent.ask(call, Operation::Send).await;
    *call.withdrawal.lock() = Withdrawal::Needless;
    let mut sent = sent?;
    let Some(mut task) = sent.get_mut("task").map(Value::take) else {
        return sent
            .get("message")
            .map(|message| content([message]))
            .ok_or_else(|| Miss::unusable("with no task or message"));
    };
    let id = task.get("id").and_then(Value::as_str).ok_or_else(|| Miss::unusable("its task has no id"))?.to_owned();
    *call.withdrawal.lock() = Withdrawal::By(call.build(&agent.request(call, Operation::Cancel(&id)), false)?.into());
    let mut pause = FIRST_POLL;
    loop {
        if let Some(outcome) = outcome(call, &task) {
            return outcome;
        }
        sleep(pause).await;
        pause = SLOWEST_POLL.min(pause * 3 / 2);
        // Looking does no harm, so a passing failure is waited out. Sending the message again would start a second task.
        match agent.ask(call, Operation::Get(&id)).await {
            Ok(latest) => task = latest,
            Err(miss) if miss.transient => {}
            Err(miss) => return Err(miss.with_effect(Effect::Unknown)),
        }
    }
}

/// What a task has come to, unless it is still at work.
fn outcome(call: &Call, task: &Value) -> Option<Result<Value, Miss>> {
    let message = task.pointer("/status/message");
    let (effect, what, is_over) = match task.pointer("/status/state").and_then(Value::as_str).unwrap_or_default() {
        "TASK_STATE_COMPLETED" => {
            let artifacts = task.get("artifacts").and_then(Value::as_array).filter(|all| !all.is_empty());
            return Some(Ok(artifacts.map_or_else(|| content(message), content)));
        }
        "TASK_STATE_REJECTED" => (Effect::DidNotHappen, "rejected the task", true),
        "TASK_STATE_FAILED" => (Effect::Unknown, "failed at the task", true),
        "TASK_STATE_CANCELED" => (Effect::Unknown, "cancelled the task", true),
        "TASK_STATE_INPUT_REQUIRED" => (Effect::Unknown, "needs more input, so its task was cancelled", false),
        "TASK_STATE_AUTH_REQUIRED" => (Effect::Unknown, "needs more credentials, so its task was cancelled", false),
        _ => return None,
    };
    if is_over {
        *call.withdrawal.lock() = Withdrawal::Needless;
    }
    let said = message
        .map(|message| content([message]))
        .map(|said| said.as_str().map_or_else(|| said.to_string(), Into::into));
    Some(Err(Miss::upstream(effect, format!("the agent {what}")).saying(said.unwrap_or_default())))
}

/// The parts of messages or artifacts: text as text, one piece of data as itself, and anything else as a list.
fn content<'a>(holders: impl IntoIterator<Item = &'a Value>) -> Value {
    let parts: Vec<Vec<_>> =
        holders.into_iter().filter_map(|holder| Some(holder.get("parts")?.as_array()?.iter().collect())).collect();
    // One artifact may have come in chunks, which join with nothing between them.
    let text = |parts: &Vec<&Value>| parts.iter().map(|part| part.get("text")?.as_str()).collect::<Option<String>>();
    match (parts.iter().map(text).collect::<Option<Vec<_>>>(), parts.concat().as_slice()) {
        (Some(texts), _) => texts.join("\n").into(),
        (None, [only]) if only.get("data").is_some() => only.get("data").cloned().unwrap_or_default(),
        (None, all) => json!({ "parts": all }),
    }
}

impl Interface {
    /// Reads the agent's card. An address with no card under it is taken for a JSON-RPC endpoint.
    async fn find(call: &Call<'_>) -> Result<Self, Miss> {
        let registered = call.url()?;
        let path = registered.path().trim_end_matches('/');
        let mut address = registered.clone();
        if !path.ends_with(".json") {
            address.set_path(&format!("{path}{CARD_PATH}"));
        }
        let card = match call.exchange(Request::json(Method::GET, address, None)).await {
            Err(miss) if miss.fault.effect == Effect::DidNotHappen && !miss.transient && !path.ends_with(".json") => {
                return Ok(Self { url: registered, is_json_rpc: true, tenant: None });
            }
            card => call.json(card?).await?,
        };
        let offered = card.get("supportedInterfaces").and_then(Value::as_array).into_iter().flatten();
        let usable = offered.filter_map(|offer| {
            let member = |name| offer.get(name).and_then(Value::as_str).filter(|text| !text.is_empty());
            let is_json_rpc =
                member("protocolBinding").filter(|name| ["JSONRPC", "HTTP+JSON"].contains(name))? == "JSONRPC";
            let mut url = registered.join(member("url")?).ok()?;
            url.set_query(url.query().or(registered.query()).map(String::from).as_deref());
            let is_current = member("protocolVersion").is_none_or(|version| version.split('.').next() == Some("1"));
            is_current.then(|| Self { url, is_json_rpc, tenant: member("tenant").map(String::from) })
        });
        let (own, foreign): (Vec<_>, Vec<_>) = usable.partition(|offer| offer.url.origin() == registered.origin());
        own.into_iter().next().ok_or_else(|| match foreign.first() {
            Some(offer) => {
                Miss::upstream(Effect::DidNotHappen, "the agent's card points to another origin; register that one")
                    .saying(offer.url.origin().ascii_serialization())
            }
            None => {
                Miss::upstream(Effect::DidNotHappen, "the agent's card offers no A2A 1.0 over JSONRPC or HTTP+JSON")
            }
        })
    }

    async fn ask(&self, call: &Call<'_>, operation: Operation<'_>) -> Result<Value, Miss> {
        let mut reply = call.json(call.exchange(self.request(call, operation)).await?).await?;
        if !self.is_json_rpc {
            return Ok(reply);
        }
        if let Some(error) = reply.get("error").filter(|error| !error.is_null()) {
            // These say that the request was not understood, or not supported.
            let code = error.get("code").and_then(Value::as_i64).unwrap_or_default();
            let is_refusal = matches!(code, -32700 | -32602..=-32600 | -32005 | -32004 | -32009);
            let miss = Miss::upstream(
                if is_refusal { Effect::DidNotHappen } else { Effect::Unknown },
                format!("the agent answered with error {code}"),
            );
            return Err(miss.saying(error.get("message").and_then(Value::as_str).unwrap_or_default()));
        }
        reply
            .get_mut("result")
            .map(Value::take)
            .ok_or_else(|| Miss::unusable("not in JSON-RPC").with_effect(Effect::Unknown))
    }

    fn request(&self, call: &Call, operation: Operation) -> Request {
        let (name, mut members, method, segments) = match operation {
            Operation::Send => ("SendMessage", message(call), Method::POST, vec!["message:send".to_owned()]),
            Operation::Get(id) => {
                ("GetTask", json!({ "id": id, "historyLength": 0 }), Method::GET, vec!["tasks".into(), id.into()])
            }
            Operation::Cancel(id) => {
                ("CancelTask", json!({ "id": id }), Method::POST, vec!["tasks".into(), format!("{id}:cancel")])
            }
        };
        let mut url = self.url.clone();
        let mut request = if self.is_json_rpc {
            if let Some((members, tenant)) = members.as_object_mut().zip(self.tenant.clone()) {
                members.insert("tenant".into(), tenant.into());
            }
            Request::json(
                Method::POST,
                url,
                Some(&json!({ "jsonrpc": "2.0", "id": fresh_id(), "method": name, "params": members })),
            )
        } else {
            if let Ok(mut path) = url.path_segments_mut() {
                path.pop_if_empty().extend(&self.tenant).extend(segments);
            }
            let body = Some(&members).filter(|_| method == Method::POST);
            Request::json(method, url, body)
        };
        request.headers.insert("a2a-version", HeaderValue::from_static("1.0"));
        request
    }
}

/// Only the parameters are sent, since only they passed the gate.
fn message(call: &Call) -> Value {
    let mut data: Object = call.parameters.clone();
    let words = TEXT_PARAMETERS.into_iter().find(|name| data.get(*name).is_some_and(Value::is_string));
    let text = words.and_then(|name| data.remove(name)).map(|text| json!({ "text": text }));
    let data = (text.is_none() || !data.is_empty()).then(|| json!({ "data": data, "mediaType": "application/json" }));
    let metadata = json!({ "capability_id": call.choice.entry.id(), "intent_id": call.intent.id() });
    let parts: Vec<_> = text.into_iter().chain(data).collect();
    json!({
        "message": { "messageId": fresh_id(), "role": "ROLE_USER", "parts": parts, "metadata": metadata },
        "configuration": { "returnImmediately": true, "historyLength": 0 },
    })
}
