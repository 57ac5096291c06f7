//! The gate itself: its state, its clock, and the one way in which the state changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use countersign_protocol::{Did, Digest, EventHeader, Id, Label, SigningKey, Tier, Timestamp, cbor, retention};
use foldhash::HashMap;

use crate::decide::Throttle;
use crate::fact::{Draft, Fact, Origin};
use crate::identity::Directory;
use crate::memory::{Journal, Memory};
use crate::policy::Policy;
use crate::sensors::Readings;
use crate::{Authority, Caller, Halted, Safeguard, State};

/// The deciding core. Commands are its methods; each leaves its events for [`Gate::drafts`].
pub struct Gate {
    pub(crate) state: State,
    pub(crate) memory: Memory,
    pub(crate) directory: Directory,
    pub(crate) policy: Arc<Policy>,
    pub(crate) key: SigningKey,
    pub(crate) did: Did,
    pub(crate) attestation: Option<String>,
    /// The time as last told.
    pub(crate) wall: Timestamp,
    /// The latest time ever told or recorded. Decisions use this, so a clock set back revives nothing.
    pub(crate) now: Timestamp,
    /// The first admin's bearer credential is too weak for guarded commands even before a passphrase is enrolled.
    pub(crate) always_require_proof: bool,
    pub(crate) readings: Readings,
    /// The trees that may have a physical action to check again, or a halt that is not confirmed.
    pub(crate) supervised: BTreeSet<usize>,
    pub(crate) throttles: HashMap<usize, Throttle>,
    pub(crate) notices: Vec<Notice>,
    drafts: Vec<Draft>,
    fresh_id: Box<dyn FnMut() -> Id + Send>,
}

/// Something that those outside the order need to hear of, once its event is durable.
#[derive(Clone)]
pub enum Notice {
    /// The credential with this hash now stands for this caller, or for nobody.
    Credential(Digest, Option<Arc<Caller>>),
    /// This approval, of a request by this token, is over.
    ApprovalClosed(Id, Arc<Authority>),
    /// A token of this tree, or with `None` of any, may have lost or regained its authority.
    Changed(Option<usize>),
    /// A request of this token must halt.
    Halted(Arc<Authority>, Halted),
    /// This must stay in force, whatever becomes of the ledger.
    Safeguard(Safeguard),
    /// The secret of this name is needed no more.
    SecretSpent(String),
}

/// Whom an event is about, and what caused it.
#[derive(Clone, Copy)]
pub(crate) struct About<'a> {
    /// `None` for the gateway's own doing.
    pub(crate) session: Option<&'a Label>,
    pub(crate) token: Option<usize>,
    /// The agent, where there is no token to say so.
    pub(crate) agent: Option<&'a Did>,
    pub(crate) tier: Tier,
}

impl<'a> About<'a> {
    /// The gateway's own event.
    pub(crate) const GATEWAY: Self = Self { session: None, token: None, agent: None, tier: Tier::T0 };

    pub(crate) fn gateway(caller: &'a Caller) -> Self {
        Self::GATEWAY.by(Some(caller))
    }

    pub(crate) fn token(token: usize, tier: Tier) -> Self {
        Self { token: Some(token), tier, ..Self::GATEWAY }
    }

    pub(crate) fn by(self, caller: Option<&'a Caller>) -> Self {
        Self { session: caller.map(|caller| &caller.session_id), ..self }
    }
}

impl Gate {
    /// A gate that starts from `state`. `fresh_id` is its only source of randomness.
    pub fn new(
        state: State,
        policy: Arc<Policy>,
        key: SigningKey,
        fresh_id: impl FnMut() -> Id + Send + 'static,
    ) -> Self {
        Self {
            directory: Directory::of(&state),
            supervised: (0..)
                .zip(&state.trees)
                .filter(|(_, tree)| !tree.physical.is_empty())
                .map(|(at, _)| at)
                .collect(),
            memory: Memory::default(),
            did: Did::gateway(&key.public()),
            wall: state.clock,
            now: state.clock,
            state,
            policy,
            key,
            attestation: None,
            always_require_proof: false,
            readings: Readings::default(),
            throttles: HashMap::default(),
            notices: Vec::new(),
            drafts: Vec::new(),
            fresh_id: Box::new(fresh_id),
        }
    }

    /// Tells the time. Call it before each command.
    pub fn set_time(&mut self, wall: Timestamp) {
        self.wall = wall;
        self.now = self.now.max(wall);
    }

    /// Tells the time to a gate that only follows the ledger. It forgets what it was told before.
    pub fn follow_time(&mut self, wall: Timestamp) {
        (self.wall, self.now) = (wall, self.state.clock.max(wall));
        // Newer readings go to whoever writes.
        self.readings.clear();
    }

    /// The time that decisions are made at.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// The policy in force.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    /// The state, for a snapshot.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// The request ids remembered since the last call. With the earlier ones and the state, they make a snapshot.
    pub fn take_journal(&mut self) -> Journal {
        self.memory.take_journal()
    }

    /// Makes the next journal hold every request id that is remembered, so that it needs no earlier one.
    pub fn restart_journal(&mut self) {
        self.memory.restart_journal(self.horizon());
    }

    /// Remembers the request ids of a snapshot. Journals must come oldest first.
    pub fn restore_journal(&mut self, journal: &Journal) {
        let (horizon, state) = (self.horizon(), &self.state);
        self.memory.restore(journal, horizon, |token| state.tokens.get(token).map(|holding| holding.tree));
    }

    /// Whether a journal with these bounds still holds anything that is remembered.
    pub fn needs_journal(&self, bounds: (u64, Timestamp)) -> bool {
        self.horizon().remembers(bounds.0, bounds.1)
    }

    /// Takes over what lives beside the ledger from the gate that this one replaces.
    pub fn inherit(&mut self, earlier: &mut Self) {
        self.readings = std::mem::take(&mut earlier.readings);
        self.always_require_proof = earlier.always_require_proof;
        self.now = self.now.max(earlier.now);
    }

    /// Folds an event from the ledger. If its detail cannot be read, only its place and time count.
    pub fn replay(&mut self, header: &EventHeader<&str>, detail: &[u8]) -> Result<(), cbor::Error> {
        self.follow(header, detail).map(|()| self.notices.clear())
    }

    /// The same, and leaves the event's notices for [`Gate::notices`].
    pub fn follow(&mut self, header: &EventHeader<&str>, detail: &[u8]) -> Result<(), cbor::Error> {
        let origin = self.origin_of(header);
        self.advance(origin);
        // What a pruned event did to the state comes later, with `STATE_CARRIED`.
        if retention::pruned_by(detail).is_none() {
            Fact::decode(header.event_type, detail)?.fold(self, origin);
        }
        Ok(())
    }

    /// Continues at `size`, past events that could not be read.
    pub fn skip_to(&mut self, size: u64) {
        self.state.size = size;
    }

    /// The events recorded since the last call, in order.
    pub fn drafts(&mut self) -> impl Iterator<Item = Draft> {
        self.drafts.drain(..)
    }

    /// The notices raised since the last call.
    pub fn notices(&mut self) -> impl Iterator<Item = Notice> {
        self.notices.drain(..)
    }

    /// Records a fact and folds it. Returns its sequence number.
    pub(crate) fn record(&mut self, about: About, fact: Fact) -> u64 {
        let token = about.token.map(|token| &self.state.holding(token).token);
        let names = (
            token.map(|token| &token.agent_did).or(about.agent).unwrap_or(&self.did).clone(),
            token.map(|token| token.token_id),
        );
        self.record_named(about, names, fact)
    }

    /// The same, for an event about a token that only its own fold will create.
    pub(crate) fn record_named(&mut self, about: About, (agent_did, token_ref): (Did, Option<Id>), fact: Fact) -> u64 {
        let nonce = (!fact.is_decision()).then(|| self.fresh_id());
        let (event_type, detail) = fact.encode(nonce);
        let session_id = about.session.cloned().unwrap_or_else(Label::gateway);
        let event_id = self.fresh_id();
        self.drafts.push(Draft {
            event_id,
            session_id,
            timestamp: self.now,
            event_type,
            agent_did,
            token_ref,
            tier: about.tier,
            detail,
        });
        let origin = Origin { seq: self.state.size, at: self.now, token: about.token, tier: about.tier };
        self.advance(origin);
        fact.fold(self, origin);
        origin.seq
    }

    pub(crate) fn fresh_id(&mut self) -> Id {
        (self.fresh_id)()
    }

    pub(crate) fn fold_nothing<T>(&mut self, _: Origin, _: T) {}

    pub(crate) fn origin_of(&self, header: &EventHeader<&str>) -> Origin {
        let token = header.token_ref.parse().ok().and_then(|id| self.directory.token(id));
        Origin { seq: header.sequence_number, at: header.timestamp, token, tier: header.tier }
    }

    pub(crate) fn advance(&mut self, origin: Origin) {
        self.state.size = origin.seq + 1;
        self.state.clock = origin.at;
        self.now = self.now.max(origin.at);
    }
}
