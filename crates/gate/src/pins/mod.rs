//! Tool pins: a server's tools as first seen, and the review that any change to them waits for.

mod offer;
mod review;

use std::collections::BTreeMap;

use countersign_protocol::cbor::Raw;
use countersign_protocol::{Code, Did, Digest, Id, Label, Problem, Tier, Timestamp};
use serde::{Deserialize, Serialize};

pub use offer::Offer;
pub(crate) use review::Reviewed;
pub use review::{Difference, Review, ReviewStatus, ToolChange};

use crate::fact::{Fact, Origin};
use crate::gate::About;
use crate::{Authority, Caller, Gate};

const MAX_TOOLS: usize = 10_000;

/// The definitions that are new in one list. They are recorded in one step.
const MAX_LIST_BYTES: usize = 4 << 20;
const MAX_SERVERS_PER_AGENT: usize = 256;

/// Which server. Each root agent has its own names, so none can speak for another's servers or the gateway's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServerId {
    server: Label,
    #[serde(rename = "agentDID")]
    owner: Option<Did>,
}

/// Whether a tool may be used as its server now defines it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PinStatus {
    /// With its default tier.
    Pinned(Tier),
    /// With the review that would release it.
    Held(Option<Id>),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pin {
    digest: Digest,
    tier: Tier,
    /// MCP's two eras spell one tool differently, so a tool has a pin for each, and either releases it.
    stateless: bool,
    definition: Raw,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pinned {
    id: ServerId,
    tools: BTreeMap<Label, Vec<Pin>>,
    review: Option<Open>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Open {
    id: Id,
    created_at: Timestamp,
    rejected: bool,
    tools: BTreeMap<Label, Pin>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FirstSeen {
    of: ServerId,
    tools: BTreeMap<Label, Pin>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Changed {
    of: ServerId,
    review_id: Id,
    /// Beyond what the pending review, if there is one, already has.
    tools: BTreeMap<Label, Pin>,
}

impl ServerId {
    /// A server in the gateway's configuration.
    pub fn configured(server: Label) -> Self {
        Self { server, owner: None }
    }

    /// A server that an agent's wrapper stands in front of.
    pub fn wrapped(server: Label, caller: &Caller) -> Result<Self, Problem> {
        Ok(Self { server, owner: Some(caller.require_agent()?.root().token.agent_did.clone()) })
    }

    fn key(&self) -> String {
        format!("{} {}", self.owner.as_deref().unwrap_or_default(), self.server)
    }
}

impl Pinned {
    fn pin(&self, tool: &Label, digest: Digest) -> Option<&Pin> {
        self.tools.get(tool)?.iter().find(|pin| pin.digest == digest)
    }
}

impl Gate {
    /// Notes a server's whole list of tools: pins it if the server is new, and puts any change up for review.
    pub fn note_tools(&mut self, caller: &Caller, server: &ServerId, offers: &[&Offer]) -> Result<(), Problem> {
        let known = self.state.pins.get(&server.key());
        let review = known.and_then(|known| known.review.as_ref());
        let pending = review.filter(|review| !review.rejected);
        let is_in = |review: Option<&Open>, offer: &Offer| {
            review.and_then(|review| review.tools.get(&offer.name)).is_some_and(|pin| pin.digest == offer.pin.digest)
        };
        let unpinned = offers.iter().filter(|offer| known.and_then(|k| k.pin(&offer.name, offer.pin.digest)).is_none());
        if known.is_some() && unpinned.clone().all(|offer| is_in(review, offer)) {
            return Ok(());
        }
        let tools: BTreeMap<_, _> =
            unpinned.filter(|offer| !is_in(pending, offer)).map(|o| (o.name.clone(), o.pin.clone())).collect();
        if tools.len() + pending.map_or(0, |pending| pending.tools.len()) > MAX_TOOLS {
            return Err(Problem::new(Code::TooLarge, format!("the server is over the limit of {MAX_TOOLS} tools")));
        }
        if tools.values().map(|pin| pin.definition.bytes().len()).sum::<usize>() > MAX_LIST_BYTES {
            return Err(Problem::new(
                Code::TooLarge,
                format!("the server's tools are over the limit of {MAX_LIST_BYTES} bytes"),
            ));
        }
        let of = server.clone();
        let fact = if known.is_some() {
            Fact::ToolsChanged(Changed { of, review_id: self.fresh_id(), tools })
        } else if self.state.pins.values().filter(|other| other.id.owner == of.owner).count() < MAX_SERVERS_PER_AGENT {
            Fact::ToolsPinned(FirstSeen { of, tools })
        } else {
            return Err(Problem::new(Code::TooMany, format!("the limit is {MAX_SERVERS_PER_AGENT} servers an agent")));
        };
        self.record(About { token: caller.authority().map(|own| own.index), ..About::gateway(caller) }, fact);
        Ok(())
    }

    /// Whether the caller holds a token that can never act again.
    pub fn is_spent(&self, caller: &Caller) -> bool {
        caller.authority().is_some_and(|own| self.state.holding(own.index).is_spent(self.now))
    }

    /// Whether the tool with this definition is pinned.
    pub fn pin_status(&self, server: &ServerId, tool: &Label, digest: Digest) -> PinStatus {
        let known = self.state.pins.get(&server.key());
        match known.and_then(|known| known.pin(tool, digest)) {
            Some(pin) => PinStatus::Pinned(pin.tier),
            None => PinStatus::Held(known.and_then(|known| Some(known.review.as_ref()?.id))),
        }
    }

    /// A tool's latest known definition, and whose it is: the agent's own wrapper's before the gateway's. With no agent,
    /// the one with the highest tier.
    pub fn known_tool(&self, agent: Option<&Authority>, server: &str, tool: &Label) -> Option<(ServerId, Digest)> {
        let root = agent.map(|agent| &agent.root().token.agent_did);
        let may_use = |id: &ServerId| root.zip(id.owner.as_ref()).is_none_or(|(root, owner)| root == owner);
        let pins = self.state.pins.values().filter(|known| *known.id.server == *server && may_use(&known.id));
        let latest = pins.filter_map(|known| {
            let held = known.review.as_ref().and_then(|review| review.tools.get(tool));
            Some((&known.id, held.or_else(|| known.tools.get(tool)?.last())?))
        });
        let (id, pin) = latest.max_by_key(|(id, pin)| (root.is_some() && id.owner.is_some(), pin.tier))?;
        Some((id.clone(), pin.digest))
    }

    /// The review that a server's changes wait for, and whether it was rejected.
    pub fn open_review(&self, server: &ServerId) -> Option<(Id, bool)> {
        self.state.pins.get(&server.key())?.review.as_ref().map(|review| (review.id, review.rejected))
    }

    pub(crate) fn fold_tools_pinned(&mut self, _: Origin, FirstSeen { of, tools }: FirstSeen) {
        let tools = tools.into_iter().map(|(name, pin)| (name, vec![pin])).collect();
        self.state.pins.insert(of.key(), Pinned { id: of, tools, review: None });
    }

    pub(crate) fn fold_tools_changed(&mut self, origin: Origin, changed: Changed) {
        let Some(known) = self.state.pins.get_mut(&changed.of.key()) else { return };
        let mut tools = known.review.take().filter(|open| !open.rejected).map(|open| open.tools).unwrap_or_default();
        tools.extend(changed.tools);
        known.review = Some(Open { id: changed.review_id, created_at: origin.at, rejected: false, tools });
    }
}
