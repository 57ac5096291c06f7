//! The gateway's side of the bridge: from an MCP request to a request for the gate, with what the pins say of it.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use countersign_engine::{Engine, Share};
use countersign_gate::{Caller, Gate, Hints, Objection, Offer, PinStatus, ServerId, Submission};
use countersign_protocol::json::{self, Object};
use countersign_protocol::{Code, Digest, Id, Label, Period, PolicyDecision, Problem, SintRequest, Tier, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::folder::{Folder, PATH_MAX};
use super::links;
use crate::config::Name;
use crate::upstream::Catalogue;
use crate::wire::Raw;

/// How long an approval waits for a person, and then how long the approved call waits for its client.
pub(crate) const APPROVAL_TIMEOUT: Period = Period::seconds(3600);

pub(crate) const RESUME_TOOL: &str = "countersign_resume";

/// The gate knows these methods as tools, so no server's tool may have one of their names.
const READING_METHODS: [&str; 4] = ["resources/read", "resources/subscribe", "prompts/get", "completion/complete"];

/// Work on more than this is heavy.
pub(crate) const LARGE_BYTES: usize = 8 << 10;

/// Each string is looked for under each base.
const USUAL_BASES: usize = 8;

/// Where MCP meets the gate.
pub struct Checkpoint {
    pub(crate) engine: Engine,
    folder: Folder,
}

/// An MCP request, as far as the gate needs it.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Question {
    pub(crate) server: Name,
    /// The tool's name, or else the method.
    pub(crate) name: String,
    /// Whether it is a call of a tool.
    pub(crate) tool: bool,
    /// The digest of the tool's present definition. Null if the server does not list it.
    pub(crate) definition: Option<Digest>,
    /// A tool's arguments, or else the method's parameters.
    pub(crate) parameters: Object,
    /// What is wrong with the request. It is blocked, on the record.
    pub(crate) fault: Option<String>,
    /// The folders that a relative path may start from.
    #[schemars(length(max = 64))]
    pub(crate) bases: Vec<PathBuf>,
    /// The symbolic links that its paths pass through, where the server runs.
    #[schemars(length(max = 16))]
    pub(crate) links: Vec<String>,
}

/// A server's list.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    pub(crate) server: Name,
    pub(crate) kind: Kind,
    /// Whether the server speaks the stateless revision.
    pub(crate) stateless: bool,
    /// As the server wrote them. Of tools, it must be all.
    #[schemars(with = "Vec<Value>")]
    pub(crate) items: Vec<Box<RawValue>>,
}

/// What a list holds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ListKind")]
pub(crate) enum Kind {
    Tools,
    Prompts,
    Resources,
}

/// What may be shown of a list.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Screened {
    /// For each item, in order.
    pub(crate) usable: Vec<bool>,
    /// The review that holds some of the server's tools.
    pub(crate) review: Option<Id>,
    /// That review was rejected.
    pub(crate) rejected: bool,
}

impl Checkpoint {
    /// A checkpoint in front of `engine`.
    pub fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self { folder: Folder::new(engine.folder().path()), engine })
    }

    /// Decides a wrapper's request.
    pub async fn decide(self: &Arc<Self>, caller: &Arc<Caller>, question: Question) -> Result<PolicyDecision, Problem> {
        let server = ServerId::wrapped(question.server.label(), caller)?;
        self.decide_for(caller, server, &Arc::new(question)).await
    }

    /// What the gate would say of a request. If it names a server's tool, that is what it would say of the call.
    pub async fn check(
        self: &Arc<Self>,
        caller: &Arc<Caller>,
        request: SintRequest,
    ) -> Result<PolicyDecision, Problem> {
        let (action, token, agent) = (&request.requested_action, request.token_id(), request.agent_did.clone());
        let names =
            action.tool_name.split_once('.').and_then(|(server, tool)| server.parse().ok().zip(tool.parse().ok()));
        let Some((server, tool)): Option<(Name, Label)> = names else {
            return self.engine.check(caller, request).await;
        };
        let (own_server, own_tool) = (server.clone(), tool.clone());
        let look = move |gate: &Gate, caller: &Caller| {
            let authority = caller.authority().cloned().or_else(|| gate.authority_named(token, agent.as_ref()).ok());
            Ok(gate.known_tool(authority.as_deref(), &own_server, &own_tool))
        };
        let Some((id, digest)) = self.engine.read(caller, move |gate, caller| look(gate, caller)).await? else {
            return self.engine.check(caller, request).await;
        };
        let question = Question::call(server, &tool, Some(digest), action.parameters.clone(), Vec::new());
        let hints = self.hints(caller, id, &Arc::new(question.with_links(Share::heavy(caller)).await?)).await?;
        self.engine.check_with_hints(caller, request, Some(hints.into())).await
    }

    /// Screens a wrapper's list.
    pub async fn list(&self, caller: &Arc<Caller>, listing: Listing) -> Result<Screened, Problem> {
        self.screen(caller, ServerId::wrapped(listing.server.label(), caller)?, listing).await
    }

    /// Whether the caller's token can never act again.
    pub(crate) async fn is_spent(&self, caller: &Arc<Caller>) -> Result<bool, Problem> {
        self.engine.read(caller, |gate, caller| Ok(gate.is_spent(caller))).await
    }

    pub(super) async fn decide_for(
        self: &Arc<Self>,
        caller: &Arc<Caller>,
        server: ServerId,
        question: &Arc<Question>,
    ) -> Result<PolicyDecision, Problem> {
        let submission = self.submit(caller, server, question).await?;
        let decision = self.engine.decide(caller, vec![submission]).await?.pop();
        decision.unwrap_or_else(|| Err(Problem::new(Code::Unavailable, "the gate gave no answer")))
    }

    pub(crate) async fn screen(
        &self,
        caller: &Arc<Caller>,
        id: ServerId,
        listing: Listing,
    ) -> Result<Screened, Problem> {
        let (policy, own, kind) = (self.engine.policy(), caller.clone(), listing.kind);
        let items = Share::heavy(caller)
            .compute(move || {
                let mut items: Vec<_> = listing.items.iter().map(|item| listing.read(item)).collect();
                let (mut seen, mut repeated) = (BTreeSet::new(), BTreeSet::new());
                for name in items.iter().flatten().filter_map(|(_, offer)| Some(offer.as_ref()?.name().clone())) {
                    repeated.extend(seen.replace(name));
                }
                let judge = |(request, offer): (SintRequest, Option<Offer>)| {
                    let usable = own.authority().is_none_or(|own| own.could_use(&policy, &request.requested_action));
                    offer.as_ref().is_none_or(|offer| !repeated.contains(offer.name())).then_some((usable, offer))
                };
                Ok(items.drain(..).map(|item| item.and_then(judge).unwrap_or((false, None))).collect::<Vec<_>>())
            })
            .await?;
        let screen = move |gate: &mut Gate, caller: &Caller| {
            let live = !gate.is_spent(caller);
            if live && kind == Kind::Tools {
                gate.note_tools(
                    caller,
                    &id,
                    &items.iter().filter_map(|(_, offer)| offer.as_ref()).collect::<Vec<_>>(),
                )?;
            }
            let pinned =
                |offer: &Offer| matches!(gate.pin_status(&id, offer.name(), offer.digest()), PinStatus::Pinned(_));
            let usable = items.iter().map(|(usable, offer)| live && *usable && offer.as_ref().is_none_or(pinned));
            let (review, rejected) = gate.open_review(&id).unzip();
            Ok(Screened { usable: usable.collect(), review, rejected: rejected == Some(true) })
        };
        self.engine.write(caller, screen).await
    }

    /// What the bridge knows of a request.
    pub(crate) async fn hints(
        self: &Arc<Self>,
        caller: &Arc<Caller>,
        id: ServerId,
        question: &Arc<Question>,
    ) -> Result<Hints, Problem> {
        let Question { server, name, definition, .. } = &**question;
        let objection = |rule: &str, field, message| Objection { rule: rule.into(), field, message };
        let tier = match (&question.fault, question.tool, name.parse::<Label>().ok().zip(*definition)) {
            (Some(fault), ..) => Err(objection("malformed_call", None, text::excerpt(fault, 300).into())),
            (None, false, _) => Ok(method_tier(name)),
            (None, true, None) => {
                Err(objection("unknown_tool", None, format!("`{server}` has no tool `{}`", text::excerpt(name, 100))))
            }
            (None, true, Some((tool, digest))) => {
                match self.engine.read(caller, move |gate, _| Ok(gate.pin_status(&id, &tool, digest))).await? {
                    PinStatus::Pinned(tier) => Ok(tier),
                    PinStatus::Held(review) => Err(objection("tool_held", None, held(name, review))),
                }
            }
        };
        let (checkpoint, asked) = (self.clone(), question.clone());
        let naming = offload(Share::heavy(caller), question.is_large(), move || {
            checkpoint.folder.named_in(&asked.parameters, &asked.bases)
        });
        let forbidden = naming.await?.map(|member| {
            let field = format!("requestedAction.parameters.{}", text::excerpt(&member, 64));
            objection(
                "data_folder",
                Some(field),
                "an argument names the gateway's data folder, which no tool may touch".into(),
            )
        });
        Ok(Hints {
            default_tier: tier.as_ref().ok().copied(),
            approval_timeout: Some(APPROVAL_TIMEOUT),
            claim_within: Some(APPROVAL_TIMEOUT),
            definition: *definition,
            links: question
                .links
                .iter()
                .take(Hints::MAX_LINKS)
                .map(|link| text::excerpt(link, PATH_MAX).into())
                .collect(),
            objection: forbidden.or(tier.err()),
            ..Hints::default()
        })
    }

    async fn submit(
        self: &Arc<Self>,
        caller: &Arc<Caller>,
        id: ServerId,
        question: &Arc<Question>,
    ) -> Result<Submission, Problem> {
        let mut hints = self.hints(caller, id, question).await?;
        let tool = gate_name(&question.server, &question.name).unwrap_or_else(|| {
            let message = "the name is too long, or has invisible characters".into();
            hints.objection = Some(Objection { rule: "malformed_call".into(), field: None, message });
            question.server.label()
        });
        let own = question.clone();
        let parameters = offload(Share::heavy(caller), question.is_large(), move || own.parameters.clone()).await?;
        self.engine.prepare_fairly(caller, SintRequest::new(tool, parameters), Some(hints.into())).await
    }
}

impl Question {
    /// A call of a tool.
    pub(crate) fn call(
        server: Name,
        name: &str,
        definition: Option<Digest>,
        parameters: Object,
        bases: Vec<PathBuf>,
    ) -> Self {
        Self { server, name: name.into(), tool: true, definition, parameters, fault: None, bases, links: Vec::new() }
    }

    /// Looks at this machine's files. A wrapper does so itself, since its gateway may not see them.
    pub(crate) async fn with_links(mut self, share: Share) -> Result<Self, Problem> {
        offload(share, self.is_large(), move || {
            self.links = links::crossed(&self.parameters);
            self
        })
        .await
    }

    fn is_large(&self) -> bool {
        json::is_larger_than(&self.parameters, LARGE_BYTES) || self.bases.len() > USUAL_BASES
    }
}

impl Drop for Question {
    fn drop(&mut self) {
        if json::is_larger_than(&self.parameters, LARGE_BYTES) {
            countersign_engine::dispose(std::mem::take(&mut self.parameters));
        }
    }
}

impl Listing {
    pub(crate) fn of(server: &Name, kind: Kind, stateless: bool, items: impl Iterator<Item = Raw>) -> Self {
        Self {
            server: server.clone(),
            kind,
            stateless,
            items: items.map(|item| item.read().unwrap_or_default()).collect(),
        }
    }

    pub(crate) fn of_tools(server: &Name, catalogue: &Catalogue) -> Self {
        Self::of(server, Kind::Tools, catalogue.stateless, catalogue.tools.iter().map(|tool| tool.definition.clone()))
    }

    /// The request that using an item would make, and for a tool its definition.
    fn read(&self, item: &RawValue) -> Option<(SintRequest, Option<Offer>)> {
        let item = json::value(item.get().as_bytes(), json::MAX_NESTING).ok()?;
        let request = |name: &str, parameter: Option<(&str, &Value)>| {
            let parameters = parameter.map(|(key, value)| (key.into(), value.clone())).into_iter().collect();
            Some(SintRequest::new(gate_name(&self.server, name)?, parameters))
        };
        match self.kind {
            Kind::Prompts => Some((request("prompts/get", Some(("name", item.get("name")?)))?, None)),
            Kind::Resources => {
                let uri = item.get("uri").or(item.get("uriTemplate"))?;
                Some((request("resources/read", Some(("uri", uri)))?, None))
            }
            Kind::Tools => {
                let is_free = |name: &str| name != RESUME_TOOL && !READING_METHODS.contains(&name);
                let offer = Offer::new(&self.server, &item, self.stateless).filter(|offer| is_free(offer.name()))?;
                Some((request(offer.name(), None)?, Some(offer)))
            }
        }
    }
}

fn gate_name(server: &Name, name: &str) -> Option<Label> {
    format!("{server}.{name}").parse().ok()
}

/// A method from an extension is taken at its name's word: one that might change something needs a person.
fn method_tier(method: &str) -> Tier {
    let reads = READING_METHODS.contains(&method) || ["/list", "/get", "/read"].iter().any(|end| method.ends_with(end));
    if reads { Tier::T0 } else { Tier::T2 }
}

fn held(tool: &str, review: Option<Id>) -> String {
    match review {
        Some(id) => format!(
            "`{tool}` is new or has changed, and is held until a person accepts that: `countersign approvals show {id}`"
        ),
        None => format!("`{tool}` is not pinned as its server now defines it; list the tools again"),
    }
}

async fn offload<T: Send + 'static>(
    share: Share,
    is_large: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Problem> {
    if is_large { share.compute(|| Ok(work())).await } else { Ok(work()) }
}
