//! All the entries that match one tool, merged.

use std::borrow::Cow;
use std::sync::Arc;

use countersign_protocol::{Digest, Label, Magnitude, Period, Tier};

use super::{Condition, Fields, Kind, Panel, Policy, Rule, SequenceEntry, ToolEntry, classes};
use crate::{Hints, glob};

/// A tool's name, with the topic or action that it acts on.
#[derive(Clone, Copy, Debug)]
pub struct Tool<'a> {
    pub name: &'a str,
    pub topic: Option<&'a str>,
    pub action: Option<&'a str>,
}

impl<'a> Tool<'a> {
    /// A tool with no topic or action.
    pub fn named(name: &'a str) -> Self {
        Self { name, topic: None, action: None }
    }

    /// The parts, with line breaks between them, which none of them can contain.
    pub(super) fn key(&self) -> Cow<'a, str> {
        match (self.topic, self.action) {
            (None, None) => self.name.into(),
            (topic, action) => [self.name, topic.unwrap_or(""), action.unwrap_or("")].join("\n").into(),
        }
    }

    pub(crate) fn from_key(key: &'a str) -> Self {
        let mut parts = key.split('\n').map(|part| Some(part).filter(|part| !part.is_empty()));
        let mut next = || parts.next().flatten();
        Self { name: next().unwrap_or_default(), topic: next(), action: next() }
    }

    fn is_selected_by(&self, name: Option<&Label>, topic: &Option<Label>, action: &Option<Label>) -> bool {
        [(name, Some(self.name)), (topic.as_ref(), self.topic), (action.as_ref(), self.action)]
            .into_iter()
            .all(|(pattern, part)| pattern.is_none_or(|pattern| part.is_some_and(|part| glob::matches(pattern, part))))
    }
}

/// What the policy says about one tool. Where entries differ, the strictest counts; else the first that speaks.
#[derive(Clone)]
pub struct Profile {
    /// The name, topic and action, as the ledger records them.
    pub(crate) key: Arc<str>,
    pub(crate) fingerprint: u64,
    /// The digest of the matching entries: a standing grant ends when it changes.
    pub(crate) definition: Digest,
    pub(crate) tier: Option<Tier>,
    pub(crate) kind: Option<Kind>,
    pub(crate) fields: Option<Fields>,
    /// `None` if nobody has said.
    pub(crate) physical: Option<bool>,
    pub(crate) stop: bool,
    /// It only reads from a robot, so who is near the robot is of no account.
    pub(crate) only_looks: bool,
    pub(crate) radius_m: f64,
    pub(crate) braking_m: f64,
    /// The tool's classes that begin a forbidden sequence.
    pub(crate) begins: Vec<Label>,
    /// The forbidden sequences that the tool would complete.
    pub(crate) completes: Vec<SequenceEntry>,
    pub(crate) content: Vec<String>,
    pub(crate) mask: Vec<String>,
    pub(crate) max_duration: Period,
    /// An entry gives `max_duration`.
    has_own_duration: bool,
    pub(crate) panel: Panel,
    pub(crate) rules: Vec<Arc<Rule>>,
}

impl Profile {
    pub(super) fn new(policy: &Policy, tool: Tool) -> Self {
        let mut panel = Panel::default();
        let mut entries: Vec<&ToolEntry> = Vec::new();
        for (entry, its_panel) in policy.config.tool.iter().zip(&policy.tool_panels) {
            if tool.is_selected_by(Some(&entry.name), &entry.topic, &entry.action) {
                entries.push(entry);
                panel.join(its_panel);
            }
        }
        let all = || entries.iter().copied();
        let widest =
            |read: fn(&ToolEntry) -> Option<Magnitude>| all().filter_map(read).map(Magnitude::get).fold(0.0, f64::max);
        let key = tool.key();
        let classes = match all().any(|entry| entry.classes.is_some()) {
            true => all().flat_map(|entry| entry.classes.iter().flatten().cloned()).collect(),
            false => classes::by_name(&key),
        };
        let (kind, fields) = (all().find_map(|entry| entry.kind), all().find_map(|entry| entry.fields.clone()));
        let selected =
            |rule: &&Arc<Rule>| tool.is_selected_by(rule.entry.tool.as_ref(), &rule.entry.topic, &rule.entry.action);
        Self {
            fingerprint: Self::fingerprint(&key),
            key: key.into(),
            definition: Digest::of_value(&entries),
            tier: all().filter_map(|entry| entry.tier).max(),
            physical: (kind.is_some() || fields.is_some())
                .then_some(true)
                .or(all().filter_map(|entry| entry.physical).max()),
            kind,
            fields,
            stop: all().filter_map(|entry| entry.stop).min().unwrap_or(false),
            only_looks: false,
            radius_m: widest(|entry| entry.radius_m),
            braking_m: widest(|entry| entry.braking_m),
            completes: policy.sequences.iter().filter(|sequence| classes.contains(&sequence.then)).cloned().collect(),
            begins: classes
                .into_iter()
                .filter(|class| policy.sequences.iter().any(|sequence| sequence.first == *class))
                .collect(),
            content: all().flat_map(|entry| entry.content.clone()).collect(),
            mask: all().flat_map(|entry| entry.mask.clone()).collect(),
            max_duration: all().filter_map(|entry| entry.max_duration).min().unwrap_or(policy.config.gate.max_duration),
            has_own_duration: all().any(|entry| entry.max_duration.is_some()),
            panel,
            rules: policy.rules.iter().filter(selected).cloned().collect(),
        }
    }

    /// The profile with a bridge's knowledge filling what the configuration leaves open.
    pub(crate) fn with(&self, hints: &Hints) -> Self {
        let mut profile = self.clone();
        profile.tier = self.tier.or(hints.default_tier);
        profile.panel.timeout = self.panel.timeout.or(hints.approval_timeout);
        profile.max_duration = hints.max_duration.filter(|_| !self.has_own_duration).unwrap_or(self.max_duration);
        profile.definition =
            hints.definition.map_or(self.definition, |own| Digest::of_parts(&[&self.definition.0, &own.0]));
        profile
    }

    /// Whether two policies say the same of a tool.
    pub(crate) fn has_same_entries_as(&self, other: &Self) -> bool {
        self.definition == other.definition
            && self.rules.iter().map(|rule| &rule.entry).eq(other.rules.iter().map(|rule| &rule.entry))
    }

    pub(crate) fn is_always_blocked(&self) -> bool {
        self.rules.iter().any(|rule| rule.condition.is_none() && rule.entry.tier.is_none())
    }

    pub(crate) fn conditions(&self) -> impl Iterator<Item = &Condition> {
        self.rules.iter().filter_map(|rule| rule.condition.as_ref())
    }

    pub(crate) fn fingerprint(key: &str) -> u64 {
        Digest::of(key.as_bytes()).prefix()
    }
}
