//! Commands that hand out credentials.

use std::sync::Arc;

use countersign_gate::{Caller, Gate, NewOperator, OperatorView, Renewal, Subject, check_delegation, check_spec};
use countersign_protocol::{
    Assertion, Code, Delegation, Digest, Problem, Role, Signature, Statement, Timestamp, Token, TokenSpec,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::engine::unavailable;
use crate::keys::{fresh_credential, fresh_id};
use crate::sequencer::Lane;
use crate::{Engine, Share};

/// A new token.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Issued {
    pub token: Arc<Token>,
    /// Shown once. Null for an agent whose DID holds a key: it signs in instead.
    pub credential: Option<String>,
}

/// A new operator.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NewCredential {
    #[serde(flatten)]
    pub operator: OperatorView,
    /// Shown once.
    pub credential: String,
}

/// A text to sign, byte for byte, to sign in.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Challenge {
    pub challenge: String,
    pub expires_at: Timestamp,
}

/// A signed challenge.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    pub challenge: String,
    pub signature: Signature,
}

/// A challenge that a passkey has signed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PasskeyProof {
    pub challenge: String,
    pub passkey: Assertion,
}

/// A short-lived bearer credential.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SignedIn {
    pub credential: String,
    pub expires_at: Timestamp,
}

impl Issued {
    fn new(token: Arc<Token>, credential: String) -> Self {
        Self { credential: token.agent_did.key().is_none().then_some(credential), token }
    }
}

impl Engine {
    /// Issues a root token.
    pub async fn issue(&self, caller: &Arc<Caller>, spec: TokenSpec) -> Result<Issued, Problem> {
        caller.require(&[Role::Admin])?;
        let ((credential, hash), own, limit) =
            (fresh_credential(), caller.clone(), self.shared.options.max_fence_vertices);
        let spec = Share::own().compute(move || check_spec(spec, limit)).await?;
        let token = self.sign_token(caller, move |gate, head| gate.issue(&own, spec, hash, head));
        Ok(Issued::new(token.await?, credential))
    }

    /// Issues a narrower child of a token.
    pub async fn delegate(&self, caller: &Arc<Caller>, request: Delegation) -> Result<Issued, Problem> {
        let ((credential, hash), own, limit) =
            (fresh_credential(), caller.clone(), self.shared.options.max_fence_vertices);
        let parent_id = request.parent_token_id;
        let parent = self.read(caller, move |gate, caller| gate.delegator(caller, parent_id)).await?;
        let checked = Share::heavy(caller).compute(move || check_delegation(parent, request, limit)).await?;
        let token = self.sign_token(caller, move |gate, head| gate.delegate(&own, checked, hash, head));
        Ok(Issued::new(token.await?, credential))
    }

    /// Extends a token's life.
    pub async fn renew(&self, caller: &Arc<Caller>, renewal: Renewal) -> Result<Arc<Token>, Problem> {
        let own = caller.clone();
        self.sign_token(caller, move |gate, head| gate.renew(&own, renewal, head)).await
    }

    /// Runs a command that signs a token, with the ledger's head and the attestation of this moment.
    async fn sign_token(
        &self,
        caller: &Caller,
        sign: impl FnOnce(&mut Gate, Digest) -> Result<Arc<Token>, Problem> + Send + 'static,
    ) -> Result<Arc<Token>, Problem> {
        let shared = self.shared.clone();
        let attestation = match shared.hardware.attests() {
            true => Share::heavy(caller).compute(move || shared.hardware.attestation().map_err(unavailable)).await?,
            false => None,
        };
        self.record(Lane::of(caller), move |turn| {
            let head = turn.head();
            turn.gate.set_attestation(attestation);
            sign(turn.gate, head)
        })
        .await
    }

    /// Adds an operator.
    pub async fn add_operator(&self, caller: &Arc<Caller>, new: NewOperator) -> Result<NewCredential, Problem> {
        let (credential, hash) = fresh_credential();
        let operator = self.write(caller, move |gate, caller| gate.add_operator(caller, new, hash)).await?;
        Ok(NewCredential { operator, credential })
    }

    /// A challenge for anyone who asks. It carries its own stamp, so strangers cost the gateway no memory.
    pub fn challenge(&self, subject: &Subject) -> Challenge {
        let expires_at = self.now() + Gate::CHALLENGE_LIFETIME;
        let subject = match subject {
            Subject::Token(id) => id.to_string(),
            Subject::Operator(did) => did.to_string(),
        };
        let body = format!("{} {} {subject} {expires_at} {}", Statement::CHALLENGE_PREFIX, self.did(), fresh_id());
        Challenge { challenge: format!("{body} {}", self.shared.keys.stamp(&body)), expires_at }
    }

    /// Exchanges a signed challenge for a short-lived credential.
    pub async fn sign_in(&self, Proof { challenge, signature }: Proof) -> Result<SignedIn, Problem> {
        self.answer(challenge, move |gate, subject, challenge, hash| {
            gate.start_session(subject, challenge, signature, hash)
        })
        .await
    }

    /// The same, for an operator with a passkey.
    pub async fn sign_in_with_passkey(
        &self,
        PasskeyProof { challenge, passkey }: PasskeyProof,
    ) -> Result<SignedIn, Problem> {
        self.answer(challenge, |gate, subject, challenge, hash| {
            gate.start_passkey_session(subject, challenge, passkey, hash)
        })
        .await
    }

    async fn answer(
        &self,
        challenge: String,
        start: impl FnOnce(&mut Gate, Subject, String, Digest) -> Result<Timestamp, Problem> + Send + 'static,
    ) -> Result<SignedIn, Problem> {
        let subject = self.subject_of(&challenge);
        let subject = subject.ok_or_else(|| {
            Problem::new(Code::Unauthenticated, "the challenge has expired or is not this gateway's; ask for another")
        })?;
        let (credential, hash) = fresh_credential();
        let expires_at = self.record(Lane::Strangers, move |turn| start(turn.gate, subject, challenge, hash)).await?;
        Ok(SignedIn { credential, expires_at })
    }

    fn subject_of(&self, challenge: &str) -> Option<Subject> {
        let (body, stamp) = challenge.rsplit_once(' ')?;
        let [_, _, subject, expires_at, _] = body.split(' ').collect::<Vec<_>>()[..] else { return None };
        let is_fresh =
            self.shared.keys.is_stamped(body, stamp.parse().ok()?) && self.now() < expires_at.parse().ok()?;
        is_fresh
            .then(|| subject.parse().map(Subject::Token).or_else(|_| subject.parse().map(Subject::Operator)).ok())?
    }
}
