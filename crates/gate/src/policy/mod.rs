//! The policy in force: the configuration, checked and compiled.

pub(crate) mod classes;
mod condition;
mod config;
mod panel;
mod profile;

use std::sync::Arc;

use countersign_protocol::{Digest, Label, Period, text};
use foldhash::HashMap;
use parking_lot::RwLock;

pub(crate) use condition::{Condition, Variables};
pub use config::{Approvers, CsmlTuning, Fields, Kind, PolicyConfig, RuleEntry, SequenceEntry, ToolEntry, Tuning};
pub use panel::Panel;
pub use profile::{Profile, Tool};

/// Agents choose tool names, so the cache of them has a bound.
const MAX_CACHED_PROFILES: usize = 4096;

const QUICK_ENTRIES: usize = 256;

/// No budget or wait is longer.
pub(crate) const LONGEST: Period = Period::seconds(7 * 24 * 3600);

/// A fault in the configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyError {
    /// The table, such as `rule`.
    pub table: &'static str,
    /// Which entry of it, if it is a list.
    pub index: Option<usize>,
    pub key: &'static str,
    pub message: String,
}

impl std::fmt::Display for PolicyError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let index = self.index.map(|index| format!("[{index}]")).unwrap_or_default();
        write!(f, "{}{index}.{}: {}", self.table, self.key, self.message)
    }
}

impl std::error::Error for PolicyError {}

/// A key and what is wrong with it.
type Fault = (&'static str, String);

/// A configuration that has passed its checks.
pub struct Policy {
    config: PolicyConfig,
    digest: Digest,
    tool_panels: Vec<Panel>,
    rules: Vec<Arc<Rule>>,
    sequences: Vec<SequenceEntry>,
    profiles: RwLock<HashMap<Box<str>, Arc<Profile>>>,
}

pub(crate) struct Rule {
    pub(crate) entry: RuleEntry,
    pub(crate) condition: Option<Condition>,
    pub(crate) panel: Panel,
}

impl Policy {
    /// Checks and compiles a configuration.
    pub fn new(config: PolicyConfig) -> Result<Self, PolicyError> {
        let at = |table, index| move |(key, message)| PolicyError { table, index, key, message };
        let tools = config.tool.iter().enumerate();
        let tool_panels = tools.map(|(index, entry)| check_tool(entry, &config).map_err(at("tool", Some(index))));
        let tool_panels = tool_panels.collect::<Result<_, _>>()?;
        let mut names = foldhash::HashSet::default();
        let mut rules = Vec::new();
        for (index, entry) in config.rule.iter().enumerate() {
            let unique = require(names.insert(&entry.name), "name", "another rule has this name");
            rules.push(Arc::new(unique.and_then(|()| compile_rule(entry, &config)).map_err(at("rule", Some(index)))?));
        }
        for (index, entry) in config.sequence.iter().enumerate() {
            check_class("first", &entry.first, &config)
                .and(check_class("then", &entry.then, &config))
                .map_err(at("sequence", Some(index)))?;
        }
        let sequences: Vec<_> = classes::forbidden().chain(config.sequence.iter().cloned()).collect();
        for (index, entry) in config.tool.iter().enumerate() {
            check_classes_are_used(entry, &sequences).map_err(at("tool", Some(index)))?;
        }
        check_tuning(&config.gate).map_err(at("gate", None))?;
        check_csml(&config.csml).map_err(at("csml", None))?;
        Ok(Self {
            digest: Digest::of_value(&config),
            config,
            tool_panels,
            rules,
            sequences,
            profiles: RwLock::default(),
        })
    }

    /// The configuration as written.
    pub fn config(&self) -> &PolicyConfig {
        &self.config
    }

    /// The digest of the configuration, defaults included.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The profile of a tool, unless working it out would take long.
    pub(crate) fn quick_profile(&self, tool: Tool) -> Option<Arc<Profile>> {
        let known = self.profiles.read().get(&*tool.key()).cloned();
        known.or_else(|| (self.config.tool.len() + self.rules.len() <= QUICK_ENTRIES).then(|| self.profile(tool)))
    }

    /// Everything that the policy says about one tool.
    pub fn profile(&self, tool: Tool) -> Arc<Profile> {
        let key = tool.key();
        if let Some(profile) = self.profiles.read().get(&*key) {
            return profile.clone();
        }
        let profile = Arc::new(Profile::new(self, tool));
        let mut profiles = self.profiles.write();
        if profiles.len() >= MAX_CACHED_PROFILES {
            profiles.clear();
        }
        profiles.insert(key.into(), profile.clone());
        profile
    }
}

impl Default for Policy {
    fn default() -> Self {
        let config = PolicyConfig::default();
        let (digest, sequences) = (Digest::of_value(&config), classes::forbidden().collect());
        Self { config, digest, tool_panels: Vec::new(), rules: Vec::new(), sequences, profiles: RwLock::default() }
    }
}

fn check_tool(entry: &ToolEntry, config: &PolicyConfig) -> Result<Panel, Fault> {
    check_selectors(Some(&entry.name), entry.topic.as_ref(), entry.action.as_ref())?;
    let has_quantities = entry.kind.is_some() || entry.fields.is_some();
    require(entry.physical != Some(false) || !has_quantities, "physical", "a tool with a kind or fields is physical")?;
    let escalates = entry.tier.is_some_and(|tier| tier.escalates());
    require(
        entry.stop != Some(true) || !escalates,
        "stop",
        "a stop action is always allowed, so it cannot have tier 2 or 3",
    )?;
    check_period("max_duration", entry.max_duration)?;
    Panel::new(entry.quorum, entry.approvers.as_ref(), entry.exclude_sponsor, entry.approval_timeout, &config.groups)
        .map(|panel| Panel { passkey: entry.passkey, ..panel })
}

fn compile_rule(entry: &RuleEntry, config: &PolicyConfig) -> Result<Rule, Fault> {
    require(entry.block != entry.tier.is_some(), "name", "a rule needs either `tier` or `block = true`")?;
    check_selectors(entry.tool.as_ref(), entry.topic.as_ref(), entry.action.as_ref())?;
    let condition = entry.when.as_deref().map(Condition::compile).transpose().map_err(|fault| ("when", fault))?;
    let panel = Panel::new(
        entry.quorum,
        entry.approvers.as_ref(),
        entry.exclude_sponsor,
        entry.approval_timeout,
        &config.groups,
    )?;
    Ok(Rule { entry: entry.clone(), condition, panel: Panel { passkey: entry.passkey, ..panel } })
}

/// An entry that can match nothing would tighten nothing, and nobody would notice.
fn check_selectors(tool: Option<&Label>, topic: Option<&Label>, action: Option<&Label>) -> Result<(), Fault> {
    let is_ros = tool.is_some_and(|tool| tool.starts_with("ros2."));
    for (key, glob) in [("match", tool), ("topic", topic), ("action", action)] {
        let Some(glob) = glob else { continue };
        require(glob.trim() == &**glob, key, "starts or ends with a space, so it would not match the name")?;
        let is_absolute = key == "match" || !is_ros || glob.starts_with(['/', '*', '?']);
        require(is_absolute, key, "ROS names reach the gate in full, so it must start with /")?;
    }
    Ok(())
}

/// A misspelt class would forbid nothing.
fn check_class(key: &'static str, class: &Label, config: &PolicyConfig) -> Result<(), Fault> {
    let declared = config.tool.iter().flat_map(|entry| entry.classes.iter().flatten()).map(|class| &**class);
    known_class(key, class, classes::BUILT_IN.into_iter().chain(declared).collect(), "no tool has the class")
}

fn check_classes_are_used(entry: &ToolEntry, sequences: &[SequenceEntry]) -> Result<(), Fault> {
    let used = || sequences.iter().flat_map(|sequence| [&*sequence.first, &*sequence.then]).collect();
    entry
        .classes
        .iter()
        .flatten()
        .try_for_each(|class| known_class("classes", class, used(), "no sequence uses the class"))
}

fn known_class(key: &'static str, class: &str, known: Vec<&str>, fault: &str) -> Result<(), Fault> {
    if known.contains(&class) {
        return Ok(());
    }
    Err((key, format!("{fault} `{class}`; did you mean `{}`?", text::nearest(class, known).unwrap_or_default())))
}

fn check_tuning(tuning: &Tuning) -> Result<(), Fault> {
    check_period("approval_timeout", Some(tuning.approval_timeout))?;
    check_period("physical_approval_timeout", Some(tuning.physical_approval_timeout))?;
    check_period("max_duration", Some(tuning.max_duration))
}

fn check_csml(csml: &CsmlTuning) -> Result<(), Fault> {
    let weights = [
        ("alpha", csml.alpha),
        ("beta", csml.beta),
        ("gamma", csml.gamma),
        ("delta", csml.delta),
        ("epsilon", csml.epsilon),
    ];
    weights
        .into_iter()
        .try_for_each(|(key, weight)| require((0.0..=1.0).contains(&weight), key, "must be from 0 to 1"))?;
    let ordered = csml.thresholds.is_sorted() && csml.thresholds.iter().all(|threshold| threshold.is_finite());
    require(ordered, "thresholds", "must be three numbers, lowest first")?;
    require((1..=1000).contains(&csml.window), "window", "must be from 1 to 1000")?;
    require(csml.min_prompts <= csml.window, "min_prompts", "must not be more than `window`")
}

fn check_period(key: &'static str, period: Option<Period>) -> Result<(), Fault> {
    require(period.is_none_or(|period| (Period::millis(1)..=LONGEST).contains(&period)), key, "must be from 1ms to 7d")
}

fn require(holds: bool, key: &'static str, message: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err((key, message.into())) }
}
