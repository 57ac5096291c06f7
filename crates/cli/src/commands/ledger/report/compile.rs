//! Folding events into a report.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use countersign_gate::event_types::*;
use countersign_protocol::{EventHeader, Timestamp, cbor, retention};
use serde::Deserialize;
use serde_json::Value;

use super::{Action, During, Entry, Grant, Operator, Report, Stamp, Stop, Unknown, Vote};

/// The events from before a period that can still matter in it.
pub(super) const LASTING: &[&str] = &[
    OPERATOR_ADDED,
    OPERATOR_REMOVED,
    POLICY_LOADED,
    POLICY_ESCALATE,
    HUMAN_VOTED,
    HUMAN_APPROVED,
    HUMAN_DENIED,
    HUMAN_TIMEOUT,
    APPROVAL_WITHDRAWN,
    LEASE_GRANTED,
    LEASE_ENDED,
    GRANT_MADE,
    GRANT_ENDED,
    TOKEN_ISSUED,
    TOKEN_DELEGATED,
    TOKEN_REVOKED,
    ESTOP_TRIGGERED,
    ESTOP_CLEARED,
];

const UPKEEP: &[&str] =
    &[KEY_ROTATED, HARDWARE_KEY_SET, HOLD_PLACED, HOLD_RELEASED, BREAK_ACKNOWLEDGED, CLOCK_ACCEPTED, LEDGER_RECOVERED];

const EXAMPLES: usize = 10;

pub(super) struct Compiler {
    during: During,
    report: Report,
    policy: Value,
    /// By token: its agent, and the agents above it.
    lineages: HashMap<String, Vec<String>>,
    /// By approval id.
    actions: HashMap<String, Action>,
    grants: HashMap<String, Grant>,
    /// The stops that hold, by id.
    stops: HashMap<String, Latched>,
    /// The approvals of allowed actions, by their decisions.
    approved: HashMap<u64, String>,
    /// By agent: how many requests were allowed, and in blocks of 64 a bit for each whose effect is not known.
    unknown: BTreeMap<String, (u64, BTreeMap<u64, u64>)>,
}

/// A stop that a clear can name.
struct Latched {
    /// Whom it covers.
    scope: [Value; 2],
    /// The stops that end with it: itself, and those that it stands for.
    ends: Vec<String>,
}

/// What is read of the events that come at full rate.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Routine<'a> {
    approval_id: Option<&'a str>,
    covered_by: Option<&'a str>,
    decision: u64,
    effect: &'a str,
}

struct Event<'a> {
    header: &'a EventHeader<&'a str>,
    detail: Value,
}

impl Compiler {
    pub(super) fn new(during: During) -> Self {
        let report = Report { since: during.since, until: during.until, ..Report::default() };
        let (policy, lineages, actions, grants, stops, approved, unknown) = Default::default();
        Self { during, report, policy, lineages, actions, grants, stops, approved, unknown }
    }

    /// Takes the next event, from before, in or after the period.
    pub(super) fn push(&mut self, header: &EventHeader<&str>, detail: &[u8]) {
        let (kind, is_within) = (header.event_type, self.during.has(header.timestamp));
        let is_pruned = retention::pruned_by(detail).is_some();
        if is_within {
            self.report.events += 1;
            self.report.pruned += u64::from(is_pruned);
            if let Some(verdict) = kind.strip_prefix("POLICY_").filter(|_| DECISIONS.contains(&kind)) {
                *self.report.decisions.entry(verdict.into()).or_default() += 1;
            }
        }
        let routine = || cbor::decode::<Routine>(detail).unwrap_or_default();
        match kind {
            _ if is_pruned => {}
            POLICY_ALLOW => self.allowed(header, &routine(), is_within),
            POLICY_BLOCK => self.conclude(routine().approval_id.unwrap_or_default(), "blocked", header.timestamp),
            ACTION_COMPLETED | ACTION_FAILED | ACTION_ROLLEDBACK => self.finished(header, &routine()),
            _ if LASTING.contains(&kind) || UPKEEP.contains(&kind) => {
                let event = Event { header, detail: cbor::decode(detail).unwrap_or_default() };
                if self.during.until.is_none_or(|until| header.timestamp <= until) {
                    self.begin(&event, is_within);
                }
                self.carry_on(&event);
            }
            _ => {}
        }
    }

    pub(super) fn finish(self) -> Report {
        let Self { during, mut report, actions, grants, unknown, .. } = self;
        let lasted = |end: Option<Timestamp>| end.zip(during.since).is_none_or(|(end, since)| end >= since);
        report.roles.retain(|operator| lasted(operator.removed.as_ref().map(|stamp| stamp.at)));
        report.stops.retain(|stop| lasted(stop.cleared.as_ref().map(|stamp| stamp.at)));
        report.grants = grants.into_values().filter(|grant| lasted(grant.until)).collect();
        report.grants.sort_by_key(|grant| grant.made.sequence_number);
        report.actions = actions.into_values().collect();
        report.actions.sort_by_key(|action| action.sequence_number);
        let unknown = unknown.into_iter().map(|(agent_did, (allowed, blocks))| {
            let events = blocks.iter().flat_map(|(block, bits)| {
                (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| block * 64 + bit)
            });
            let unknown = blocks.values().map(|bits| u64::from(bits.count_ones())).sum();
            Unknown { agent_did, allowed, unknown, examples: events.take(EXAMPLES).collect() }
        });
        report.unknown_outcomes = unknown.filter(|agent| agent.unknown > 0).collect();
        report
    }

    /// What starts with this event.
    fn begin(&mut self, event: &Event, is_within: bool) {
        let (header, report, id) = (event.header, &mut self.report, event.text("/approvalId"));
        let agent_did = header.agent_did.to_owned();
        match header.event_type {
            OPERATOR_ADDED => report.roles.push(Operator {
                did: event.text("/did"),
                name: event.text("/name"),
                roles: event.texts("/roles"),
                added: event.stamp("/by"),
                removed: None,
            }),
            POLICY_LOADED => {
                let (what, policy) = (event.text("/digest"), event.member("/policy").clone());
                let details = changes(&std::mem::replace(&mut self.policy, policy), &self.policy);
                match is_within {
                    true => report.policy_changes.push(Entry { stamp: event.stamp("/by"), what, details }),
                    false => report.policy_at_start = Some(what),
                }
            }
            POLICY_ESCALATE => {
                let action = Action {
                    sequence_number: header.sequence_number,
                    at: header.timestamp,
                    agent_did,
                    tool: event.tool(),
                    tier: header.tier,
                    request_id: event.text("/requestId"),
                    reason: event.text("/rationale/escalationReason"),
                    votes: Vec::new(),
                    result: "waiting",
                    effect: None,
                };
                self.actions.insert(id, action);
            }
            kind @ (LEASE_GRANTED | GRANT_MADE) => {
                let (kind, terms, by) =
                    if kind == GRANT_MADE { ("standing", "/terms", "/by") } else { ("lease", "/limits", "/approvers") };
                let grant = Grant {
                    kind,
                    approval_id: id.clone(),
                    agent_did,
                    token_id: header.token_ref.into(),
                    tool: event.tool(),
                    terms: event.member(terms).clone(),
                    made: event.stamp(by),
                    until: event.text("/until").parse().ok(),
                    uses: 0,
                };
                self.grants.insert(format!("{kind} {id}"), grant);
            }
            ESTOP_TRIGGERED => {
                let (made, agent_did) = (event.stamp("/stop/by"), event.texts("/stop/agentDID").pop());
                // An ended token's stop does not latch.
                let cleared = (!event.member("/stop/endedToken").is_null()).then(|| made.clone());
                let (stop_id, reason) = (event.text("/stop/stopId"), event.text("/stop/reason"));
                report.stops.push(Stop { stop_id, agent_did, reason, made, cleared });
            }
            kind if is_within && UPKEEP.contains(&kind) => {
                let details = ["/to", "/publicKey", "/holdId", "/terms/reason", "/reason", "/cause"];
                let details = details.into_iter().flat_map(|path| event.texts(path)).collect();
                report.upkeep.push(Entry { stamp: event.stamp("/by"), what: kind.into(), details });
            }
            _ => {}
        }
    }

    /// What this event adds to something that has started.
    fn carry_on(&mut self, event: &Event) {
        let (at, id) = (event.header.timestamp, event.text("/approvalId"));
        let end = |grant: &mut Grant| grant.until = Some(grant.until.map_or(at, |until| until.min(at)));
        match event.header.event_type {
            OPERATOR_REMOVED => {
                let mut serving = self.report.roles.iter_mut().filter(|operator| operator.removed.is_none());
                if let Some(operator) = serving.find(|operator| operator.did == event.text("/did")) {
                    operator.removed = Some(event.stamp("/by"));
                }
            }
            HUMAN_VOTED => {
                let signed = !(event.member("/signature").is_null() && event.member("/passkey").is_null());
                let [voter, name, decision] = ["/voter", "/name", "/decision"].map(|path| event.text(path));
                if let Some(action) = self.actions.get_mut(&id) {
                    action.votes.push(Vote { voter, name, decision, signed });
                }
            }
            HUMAN_APPROVED => self.conclude(&id, "allowed", at),
            HUMAN_DENIED => self.conclude(&id, "denied", at),
            HUMAN_TIMEOUT => self.conclude(&id, "timed out", at),
            APPROVAL_WITHDRAWN => self.conclude(&id, "withdrawn", at),
            LEASE_ENDED => self.grants.get_mut(&format!("lease {id}")).into_iter().for_each(end),
            GRANT_ENDED => self.grants.get_mut(&format!("standing {id}")).into_iter().for_each(end),
            TOKEN_ISSUED | TOKEN_DELEGATED => {
                let mut lineage =
                    self.lineages.get(&event.text("/token/extensions/parentTokenId")).cloned().unwrap_or_default();
                lineage.push(event.header.agent_did.into());
                self.lineages.insert(event.header.token_ref.into(), lineage);
            }
            ESTOP_TRIGGERED if event.member("/stop/endedToken").is_null() => {
                self.latch(event);
                let agent = event.texts("/stop/agentDID").pop();
                let is_under =
                    |token: &str, agent: &String| self.lineages.get(token).is_some_and(|line| line.contains(agent));
                let leases = self.grants.values_mut().filter(|grant| grant.kind == "lease");
                leases
                    .filter(|lease| agent.as_ref().is_none_or(|agent| is_under(&lease.token_id, agent)))
                    .for_each(end);
            }
            TOKEN_REVOKED => {
                let revoked: BTreeSet<_> = event.texts("/revoked").into_iter().collect();
                self.grants.values_mut().filter(|grant| revoked.contains(&grant.token_id)).for_each(end);
            }
            ESTOP_CLEARED => {
                let lifted = event.texts("/stops").into_iter().filter_map(|id| self.stops.remove(&id));
                let ended: BTreeSet<_> = lifted.flat_map(|latched| latched.ends).collect();
                for stop in self.report.stops.iter_mut().filter(|stop| ended.contains(&stop.stop_id)) {
                    stop.cleared.get_or_insert_with(|| event.stamp("/by"));
                }
            }
            _ => {}
        }
    }

    /// A stop that is replaced ends with its successor. One that is not `separate` ends with any on the same tokens.
    fn latch(&mut self, event: &Event) {
        let (id, scope) =
            (event.text("/stop/stopId"), ["/stop/agentDID", "/stop/lineage"].map(|path| event.member(path).clone()));
        let is_separate = *event.member("/separate") == true;
        if !is_separate && let Some(other) = self.stops.values_mut().find(|other| other.scope == scope) {
            return other.ends.push(id);
        }
        let mut ends = self.stops.remove(&event.text("/replaces")).map(|replaced| replaced.ends).unwrap_or_default();
        ends.push(id.clone());
        self.stops.insert(id, Latched { scope, ends });
    }

    fn conclude(&mut self, approval: &str, result: &'static str, at: Timestamp) {
        if self.during.since.is_some_and(|since| at < since) {
            self.actions.remove(approval);
        } else if let Some(action) = self.actions.get_mut(approval) {
            action.result = result;
        }
    }

    fn allowed(&mut self, header: &EventHeader<&str>, routine: &Routine, is_within: bool) {
        let seq = header.sequence_number;
        if let Some((id, action)) = routine.approval_id.and_then(|id| Some((id, self.actions.get_mut(id)?))) {
            action.effect = Some("unknown".into());
            self.approved.insert(seq, id.into());
        }
        if !is_within {
            return;
        }
        // One approval can give both. The standing grant is then tried first.
        let covers =
            routine.covered_by.into_iter().flat_map(|id| ["standing", "lease"].map(|kind| format!("{kind} {id}")));
        let mut in_force = covers.filter(|key| {
            self.grants.get(key).is_some_and(|grant| grant.until.is_none_or(|until| header.timestamp <= until))
        });
        if let Some(grant) = in_force.next().and_then(|key| self.grants.get_mut(&key)) {
            grant.uses += 1;
        }
        let (allowed, blocks) = self.unknown.entry(header.agent_did.into()).or_default();
        *allowed += 1;
        *blocks.entry(seq / 64).or_default() |= 1 << (seq % 64);
    }

    fn finished(&mut self, header: &EventHeader<&str>, &Routine { decision, effect, .. }: &Routine) {
        if effect == "unknown" {
            return;
        }
        if let Some(action) = self.approved.get(&decision).and_then(|id| self.actions.get_mut(id)) {
            action.effect = Some(effect.into());
        }
        if let Some((_, blocks)) = self.unknown.get_mut(header.agent_did)
            && let Some(bits) = blocks.get_mut(&(decision / 64))
        {
            *bits &= !(1 << (decision % 64));
            if *bits == 0 {
                blocks.remove(&(decision / 64));
            }
        }
    }
}

impl Event<'_> {
    fn member(&self, path: &str) -> &Value {
        self.detail.pointer(path).unwrap_or(&Value::Null)
    }

    fn text(&self, path: &str) -> String {
        self.member(path).as_str().unwrap_or_default().into()
    }

    /// A member that is a text, a list of them, or absent.
    fn texts(&self, path: &str) -> Vec<String> {
        let member = self.member(path);
        let items = member.as_array().map_or(std::slice::from_ref(member), Vec::as_slice);
        items.iter().filter_map(Value::as_str).map(String::from).collect()
    }

    fn tool(&self) -> String {
        self.text("/tool").split_whitespace().collect::<Vec<_>>().join(" ")
    }

    fn stamp(&self, by: &str) -> Stamp {
        Stamp { sequence_number: self.header.sequence_number, at: self.header.timestamp, by: self.texts(by) }
    }
}

/// The entries and settings that one policy has and the other lacks.
fn changes(old: &Value, new: &Value) -> Vec<String> {
    let is_first = old.is_null();
    let (old, new) = (lines(old, true), lines(new, !is_first));
    let removed = old.iter().filter(|line| !new.contains(line)).map(|line| format!("- {line}"));
    removed.chain(new.iter().filter(|line| !old.contains(line)).map(|line| format!("+ {line}"))).collect()
}

fn lines(policy: &Value, with_numbers: bool) -> Vec<String> {
    let is_set = |(_, value): &(&String, &Value)| {
        !(value.is_null() || **value == false || value.as_array().is_some_and(Vec::is_empty))
    };
    let mut lines = Vec::new();
    for (table, content) in policy.as_object().into_iter().flatten() {
        for entry in content.as_array().into_iter().flatten().filter_map(Value::as_object) {
            let members =
                entry.iter().filter(|member| is_set(member) || (member.0 == "physical" && !member.1.is_null()));
            lines.push(format!(
                "[[{table}]] {}",
                crate::output::list(members.map(|(key, value)| format!("{key} = {value}")))
            ));
        }
        let settings = content.as_object().filter(|_| with_numbers || table == "groups").into_iter().flatten();
        lines.extend(settings.filter(is_set).map(|(key, value)| format!("{table}.{key} = {value}")));
    }
    lines
}
