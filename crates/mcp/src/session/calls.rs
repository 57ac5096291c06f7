//! Requests that pass the gate: tool calls, resource reads, prompts, and any method that is not known to be harmless.

use countersign_bridge::{Gated, Permit};
use countersign_protocol::json::{self, Object};
use countersign_protocol::{Digest, text};
use reqwest::header::HeaderMap;

use super::relay::{Relay, Step};
use super::{Client, Session, merged, replies};
use crate::config::Name;
use crate::guard::{LARGE_BYTES, Question, RESUME_TOOL, Refusal, Run};
use crate::wire::{Members, Message, Raw, code, headers};

/// Parameters that steer the protocol, not the action.
const NOT_CHECKED: [&str; 4] = ["_meta", "inputResponses", "requestState", "task"];

/// A request as the gate has seen it.
pub(super) struct Call {
    pub(super) server: Name,
    /// Under the server's own names.
    pub(super) request: Message,
    /// The tool's name or the method.
    pub(super) name: String,
    pub(super) definition: Option<Digest>,
}

/// A call that has been allowed and begun.
pub(super) struct Flight {
    pub(super) run: Run,
    pub(super) relay: Relay,
}

impl Call {
    /// The same for a repeat, whatever its id and `_meta`.
    pub(super) fn fingerprint(&self) -> Digest {
        let action = Raw::from(checked(self.request.params()));
        let canonical = json::value(action.bytes(), json::MAX_NESTING * 2).map(|action| Digest::of_value(&action));
        let action = canonical.unwrap_or_else(|_| Digest::of(action.bytes()));
        Digest::of_value(&(&self.server, &self.request.method, self.definition, action))
    }
}

impl Session {
    pub(super) async fn gated(
        &self,
        mut request: Message,
        client: &Client,
        sent: Option<&HeaderMap>,
    ) -> Result<Message, Message> {
        let params = request.params();
        if let Some(state) = params.text("requestState") {
            if let Some(mut flight) = self.desk.unpause(&state).await {
                flight.relay.supply(params.get("inputResponses"), client);
                return Ok(self.fly(flight, client).await);
            }
            request.envelope.edit("params", |params| super::desk::unwrap_state(params, &state));
        }
        let is_tool = request.method == "tools/call";
        if is_tool && params.text("name").as_deref() == Some(RESUME_TOOL) {
            return Ok(self.desk.resume(&params.object("arguments"), client).await);
        }
        let call = if is_tool { self.tool_call(request, sent).await? } else { self.method_call(request).await? };
        let params = call.request.params();
        let action = if is_tool { params.get("arguments").cloned() } else { Some(checked(params).into()) };
        let parameters = match self.parameters(action).await {
            Ok(parameters) => parameters,
            Err(fault) => return Err(self.refuse(&call.request, code::INVALID_PARAMS, fault).await),
        };
        if let Some(job) = self.desk.joinable(&call) {
            return Ok(self.desk.attend(&job, client, &call.request).await);
        }
        let (server, bases) = (call.server.clone(), self.bases.get(&call.server).cloned().unwrap_or_default());
        let mut question = Question::call(server, &call.name, call.definition, parameters, bases);
        question.tool = is_tool;
        Ok(match self.desk.guard.ask(question).await {
            Ok(Gated::Allowed(permit)) => self.perform(permit, &call, client).await,
            Ok(Gated::Refused(decision)) => replies::refused(&call.request.method, &Refusal::of(&decision)),
            Err(refusal) => replies::refused(&call.request.method, &refusal),
            Ok(Gated::Waiting(ticket)) => {
                let request = call.request.clone();
                self.desk.attend(&self.desk.open(ticket, call), client, &request).await
            }
        })
    }

    /// Refuses a request that the gate cannot be asked about as it stands, and puts that on the record.
    pub(super) async fn refuse(&self, request: &Message, code: i64, fault: String) -> Message {
        let named = request.params().text("name").filter(|_| request.method == "tools/call");
        let (server, name) = match named.as_deref().map(|name| self.split(name)) {
            Some((server, name)) => (server, name.to_owned()),
            None => (self.only.clone(), Some(request.method.clone()).filter(|m| !m.is_empty()).unwrap_or("?".into())),
        };
        if let Some(server) = server.or(Name::like(merged::NO_SERVER)) {
            let mut question = Question::call(server, &text::excerpt(&name, 200), None, Object::new(), Vec::new());
            question.fault = Some(fault.clone());
            let _ = self.desk.guard.ask(question).await;
        }
        Message::error(code, format_args!("Countersign refused the request: {fault}"))
    }

    /// Carries out a call that the gate has allowed.
    pub(super) async fn perform(&self, permit: Permit, call: &Call, client: &Client) -> Message {
        let Some(link) = self.link(&call.server) else {
            return Message::error(code::NO_METHOD, format_args!("this endpoint has no server `{}`", call.server));
        };
        match Run::begin(permit, format!("{}.{}", call.server, call.name)).await {
            Ok(run) => self.fly(Flight { run, relay: Relay::of_call(link.clone(), call, client) }, client).await,
            Err(refusal) => replies::refused(&call.request.method, &refusal),
        }
    }

    /// Runs a call until it ends, is halted, or needs something from a stateless client.
    pub(super) async fn fly(&self, Flight { mut run, mut relay }: Flight, client: &Client) -> Message {
        let step = tokio::select! {
            biased;
            refusal = run.halted() => Err(refusal),
            step = relay.advance(client) => Ok(step),
        };
        match step {
            Ok(Step::Asks(result)) => Message::result(self.desk.pause(Flight { run, relay }, result)),
            Ok(Step::Done(reply, result)) => {
                if let Some(task) = super::tasks::created(&result) {
                    self.follow_task(run, relay.link, task, client);
                } else {
                    // An error's text can quote a secret, so the record has only its kind.
                    let error = reply.error_code().map(|code| format!("JSON-RPC error {code}"));
                    run.finish(error.or(result.is("isError").then(|| "the tool reported an error".into()))).await;
                }
                reply
            }
            Err(refusal) => {
                let reply = replies::refused(&relay.abandon(), &refusal);
                run.finish(Some(refusal.message)).await;
                reply
            }
        }
    }

    async fn tool_call(&self, request: Message, sent: Option<&HeaderMap>) -> Result<Call, Message> {
        let Some(shown) = request.params().text("name").filter(|name| !name.is_empty()) else {
            return Err(self.refuse(&request, code::INVALID_PARAMS, "the call names no tool".into()).await);
        };
        let (server, rest) = self.split(&shown);
        let Some(server) = server else {
            return Err(self.refuse(&request, code::INVALID_PARAMS, "there is no such tool".into()).await);
        };
        let (mut name, mut definition) = (rest.to_owned(), None);
        if let Some(link) = self.link(&server) {
            // A tool that is missing may have been added without a notice.
            for listing in [None, Some(&Message::new("tools/list", Members::default()))] {
                let catalogue = link.catalogue(listing).await?.1;
                if catalogue.reported.get().is_none() {
                    let unreported = |refusal: Refusal| replies::refused(&request.method, &refusal);
                    self.report(link, &catalogue).await.map_err(unreported)?;
                }
                if let Some(tool) = self.tool_shown_as(&server, &catalogue, &shown) {
                    let expected = || headers::of_arguments(&tool.definition, &request);
                    sent.map_or(Ok(()), |sent| headers::check(sent, &expected()))?;
                    (name, definition) = (tool.name.clone(), tool.digest());
                    break;
                }
            }
        }
        let request = if name == shown { request } else { request.with_param("name", name.as_str()) };
        Ok(Call { server, request, name, definition })
    }

    async fn method_call(&self, request: Message) -> Result<Call, Message> {
        let (server, request) = match &self.only {
            Some(server) => (server.clone(), request),
            None => Box::pin(self.route(request)).await?,
        };
        Ok(Call { server, name: request.method.clone(), request, definition: None })
    }

    /// What the gate checks. The text that this is read from is what goes to the server.
    async fn parameters(&self, action: Option<Raw>) -> Result<Object, String> {
        let Some(action) = action.filter(|action| !action.is_null()) else { return Ok(Object::new()) };
        // A request for the gate encloses them in two more levels.
        let (is_large, nesting) = (action.bytes().len() > LARGE_BYTES, self.desk.settings.limits.nesting - 2);
        let read = move || json::value(action.bytes(), nesting);
        match if is_large { self.desk.guard.heavy_share().compute(read).await } else { read() } {
            Ok(serde_json::Value::Object(parameters)) => Ok(parameters),
            Ok(_) => Err("`arguments` must be an object".into()),
            Err(problem) => Err(format!("the arguments: {problem}")),
        }
    }
}

fn checked(mut params: Members) -> Members {
    NOT_CHECKED.iter().for_each(|key| params.remove(key));
    params
}
