//! Random histories: what the ledger's order guarantees, and that the ledger is all there is.

use std::sync::Arc;

use countersign_gate::{Caller, Gate, Journal, State, Stop, StopRequest};
use countersign_protocol::{Id, PolicyDecision, cbor, json};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::seeded;
use crate::table::{Table, new_gate, token_id};

const CONFIG: &str = "
    tool = [{ match = 'edit', tier = 2 }, { match = 'pay', tier = 3 }]
    gate = { refusals_per_minute = 20, approval_timeout = '90s' }
    csml = { window = 8, min_prompts = 4, recovery = '100s' }";
const TOOLS: [&str; 6] = ["look", "edit", "pay", "fs.write_file", "shell.exec", "forbidden"];

struct History {
    table: Table,
    /// Each with the places of itself and its ancestors.
    agents: Vec<(Arc<Caller>, Vec<usize>)>,
    asked: Vec<(usize, Value, PolicyDecision)>,
}

impl History {
    fn new() -> Self {
        let mut table = Table::new(CONFIG);
        let extensions = json!({ "renewUntil": "2028-01-01T00:00:00Z", "rateLimit": { "maxCalls": 9, "window_s": 5 } });
        let scope = json!({ "allowedTools": ["*"], "deniedPatterns": ["forbidden"] });
        let root = |place| {
            (table.issue(json!({ "agentDID": format!("did:a:{place}"), "scope": scope, "expiresIn": 300, "extensions": extensions })), vec![place])
        };
        Self { agents: (0..3).map(root).collect(), table, asked: Vec::new() }
    }

    /// One command. Many are refused, as they would be in life.
    fn step(&mut self, (kind, first, second): (u8, usize, usize), number: usize) {
        let place = first % self.agents.len();
        let ((agent, line), admin) = (self.agents[place].clone(), self.table.admin.clone());
        let on_agent = StopRequest { reason: None, agent_did: (second % 4 > 0).then(|| agent.did().clone()) };
        let earlier = self.asked.iter().rev().nth(second % 4).cloned();
        let (table, now) = (&mut self.table, self.agents.len());
        match (kind, earlier) {
            (0..20, _) | (_, None) => {
                let context = json!({ "nearbyHumans": second % 7 == 0, "promptId": (second % 3 == 0).then_some("p") });
                let request = json!({ "requestId": number.to_string(), "requestedAction": { "toolName": TOOLS[second % 6] }, "contextSnapshot": context });
                self.asked.extend(table.decide(&agent, &request).map(|decision| (place, request, decision)));
            }
            (20..27, Some((asker, request, decision))) => {
                let ballot = json!({ "decision": if first % 5 == 0 { "denied" } else { "approved" }, "lease_s": (first % 3 == 0).then_some(40), "grant": (first % 7 == 0).then(|| json!({})) });
                let mut original = table.submission(&self.agents[asker].0, &request);
                let ballot = json::typed::<countersign_gate::Ballot>(ballot).unwrap().check(original.assessment());
                let _ = table.gate.vote(&admin, decision.approval_id.unwrap_or_default(), ballot, &mut original);
            }
            (27..30, Some((asker, _, decision))) => {
                let outcome =
                    json::typed(json!({ "status": if first % 2 == 0 { "completed" } else { "failed" } })).unwrap();
                let _ = table.gate.finish(&self.agents[asker].0, &decision.request_id, &outcome, None);
            }
            (30, Some((asker, _, decision))) => _ = table.gate.cancel(&self.agents[asker].0, &decision.request_id),
            (31..34, _) => self.agents.extend(
                table
                    .delegate(&agent, json!({ "agentDID": format!("did:a:{now}") }))
                    .map(|child| (child, [line, vec![now]].concat())),
            ),
            (34, _) => _ = table.gate.revoke(&admin, json::typed(json!({ "tokenId": token_id(&agent) })).unwrap()),
            (35..37, _) => table.gate.stop(
                &Stop::by_operator(&admin, &on_agent, Id::from_random([number as u8; 16]), table.gate.now()).unwrap(),
            ),
            (37..41, _) => _ = table.gate.clear_stop(&admin, &json::typed(json::to_value(&on_agent)).unwrap()),
            (41..43, _) => _ = table.gate.renew(&agent, Default::default(), Default::default()),
            _ => table.wait(second as u64 * 300),
        }
    }

    /// Reads the ledger as an auditor would, knowing only who was delegated from whom.
    fn audit(&self) -> Result<(), TestCaseError> {
        let (mut revoked, mut stopped) = (Vec::new(), Vec::new());
        for event in &self.table.events {
            let place = self.agents.iter().position(|(agent, _)| *agent.did() == event.agent_did);
            match event.event_type {
                "TOKEN_REVOKED" => revoked.push(place),
                "ESTOP_TRIGGERED" => stopped.push(place),
                "ESTOP_CLEARED" => stopped.retain(|other| *other != place),
                "POLICY_ALLOW" => {
                    let covers = |ended: &Option<usize>| {
                        ended.is_none_or(|ended| self.agents[place.unwrap()].1.contains(&ended))
                    };
                    prop_assert!(!revoked.iter().chain(&stopped).any(covers), "an ALLOW for {}", event.agent_did);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn agrees_with(&mut self, mut other: Gate) -> Result<(), TestCaseError> {
        self.table.catch_up(&mut other);
        other.set_time(self.table.gate.now());
        prop_assert!(other.state() == self.table.gate.state());
        for (asker, _, decision) in &self.asked {
            let standing = |gate: &Gate| {
                let standing = gate.standing(&self.agents[*asker].0, &decision.request_id, None).ok()?;
                Some((standing.state(), standing.decided_at(), standing.lapse()))
            };
            prop_assert_eq!(standing(&other), standing(&self.table.gate));
        }
        Ok(())
    }
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn no_allow_follows_a_revocation_or_stop_and_the_ledger_rebuilds_the_state(steps in vec((0..48_u8, 0..210_usize, 0..210_usize), 1..200)) {
        let mut history = History::new();
        let mut restored = new_gate(State::default());
        for (number, step) in steps.iter().enumerate() {
            history.step(*step, number);
            if number == steps.len() / 2 {
                restored = new_gate(cbor::decode(&cbor::encode(history.table.gate.state())).unwrap());
                restored.restore_journal(&Journal::from_bytes(&history.table.gate.take_journal().to_bytes()));
            }
        }
        history.agrees_with(new_gate(State::default()))?;
        history.agrees_with(restored)?;
        history.audit()?;
    }
}

#[test]
fn ids_are_held_for_their_minute_and_then_make_room() {
    let mut table = Table::new("[gate]\nremembered_requests = 51000");
    let [busy, quiet] = ["did:a:busy", "did:a:quiet"]
        .map(|did| table.issue(json!({ "agentDID": did, "scope": { "allowedTools": ["*"] } })));
    let request = json!({ "requestedAction": { "toolName": "t", "estimatedPhysicalImpact": { "duration_ms": 1 } } });
    let first = table.decide(&busy, &request).unwrap().request_id;
    for _ in 1..51_000 {
        table.decide(&busy, &request);
        table.gate.drafts().for_each(drop);
    }
    let rule = |table: &mut Table, agent| table.decide(agent, &request).unwrap().rationale.matched_rule;
    assert_eq!((rule(&mut table, &busy), rule(&mut table, &quiet)), ("overload".into(), "within_limits".into()));
    assert!(table.gate.standing(&busy, &first, None).is_ok());
    table.wait(62_000);
    rule(&mut table, &quiet);
    (0..64).for_each(|_| table.wait(1));
    assert!(table.gate.standing(&busy, &first, None).is_err());
    assert_eq!(rule(&mut table, &busy), "within_limits");
}
