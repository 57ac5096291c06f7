//! Standing grants: people who are asked too often stop reading.

use std::sync::{Arc, OnceLock};

use countersign_protocol::{Did, Digest, Id, Problem};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Approval;
use crate::assessment::TOOL_TIER;

use crate::policy::{Condition, Variables};
use crate::{Assessment, Reason, path};

/// Where a standing grant holds. With neither `under` nor `when`, it holds for any arguments.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GrantTerms {
    /// Every path in the parameters must be in this folder, and in no dot-folder of it.
    pub under: Option<String>,
    /// The parameters that must be such paths. By default, those that are in the approved request.
    pub paths: Vec<String>,
    /// A CEL condition, as in a rule.
    pub when: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Grant {
    pub(super) approval_id: Id,
    pub(crate) tool: Arc<str>,
    /// The digest of the tool's definition when the grant was made.
    pub(super) definition: Digest,
    pub(crate) terms: GrantTerms,
    pub(super) by: Did,
    #[serde(skip)]
    condition: Arc<OnceLock<Option<Condition>>>,
}

impl PartialEq for Grant {
    fn eq(&self, other: &Self) -> bool {
        (self.approval_id, &self.tool, self.definition, &self.terms)
            == (other.approval_id, &other.tool, other.definition, &other.terms)
    }
}

/// A grant covers the tool's own tier, and nothing else that may call for a person.
pub(super) fn covers_reasons(reasons: &[Reason]) -> bool {
    reasons.iter().all(|reason| reason.code == TOOL_TIER)
}

impl Grant {
    pub(super) fn new(approval: &Approval, assessment: &Assessment, terms: GrantTerms, by: Did) -> Self {
        let (tool, definition) = (approval.decided.tool.clone(), assessment.profile.definition);
        Self { approval_id: approval.id, tool, definition, terms, by, condition: Arc::default() }
    }

    pub(crate) fn id(&self) -> Id {
        self.approval_id
    }

    pub(crate) fn has_terms(&self) -> bool {
        self.terms.under.is_some() || self.terms.when.is_some()
    }

    /// Whether it has no condition, or one that is compiled and simple.
    pub(crate) fn is_simple(&self) -> bool {
        self.terms.when.is_none()
            || self.condition.get().is_some_and(|own| own.as_ref().is_none_or(|own| own.is_simple))
    }

    pub(crate) fn admits(&self, assessment: &Assessment, variables: &Variables) -> bool {
        let meets = |source: &str| {
            let condition = self.condition.get_or_init(|| Condition::compile(source).ok());
            condition.as_ref().is_some_and(|condition| condition.holds(variables) == Ok(true))
        };
        self.terms.keeps_to_folder(assessment) && self.terms.when.as_deref().is_none_or(meets)
    }
}

impl GrantTerms {
    /// Completes the terms from the approved request, which must meet them: otherwise they are not what was meant.
    pub(super) fn settled_on(mut self, approved: &Assessment) -> Result<Self, Problem> {
        let (action, request) = (approved.action(), &approved.request);
        if let Some(source) = &self.when {
            let variables =
                Variables::new(action, &approved.authority.token.agent_did, request.context_snapshot.as_ref());
            let holds = Condition::compile(source).and_then(|condition| condition.holds(&variables));
            if !holds.map_err(|fault| Problem::invalid("grant.when", fault))? {
                return Err(Problem::invalid("grant.when", "it is false for the request that is being approved"));
            }
        }
        let Some(folder) = self.under.as_deref().map(|folder| path::resolve(folder).into_owned()) else {
            return Ok(self);
        };
        if self.paths.is_empty() {
            self.paths = action
                .parameters
                .iter()
                .filter(|(_, value)| is_under(value, &folder))
                .map(|(name, _)| name.clone())
                .collect();
        }
        self.under = Some(folder);
        if self.paths.is_empty() || !self.keeps_to_folder(approved) {
            return Err(Problem::invalid(
                "grant.under",
                "the request that is being approved must keep to this folder, by absolute paths outside its dot-folders and links",
            ));
        }
        Ok(self)
    }

    fn keeps_to_folder(&self, assessment: &Assessment) -> bool {
        let Some(folder) = &self.under else { return true };
        if assessment.hints.as_ref().is_some_and(|hints| hints.has_link_in(folder)) {
            return false;
        }
        let parameters = &assessment.action().parameters;
        let others = parameters.iter().filter(|(name, _)| !assessment.profile.content.contains(name));
        self.paths.iter().all(|name| path::lookup(parameters, name).is_some_and(|value| is_under(value, folder)))
            && others.into_iter().all(|(name, value)| !names_a_path(name, value) || is_under(value, folder))
    }
}

/// Whether a value is a path in `folder`, or a list of them.
fn is_under(value: &Value, folder: &str) -> bool {
    match value {
        // A link before a `..` could lead anywhere, so it is not resolved but refused, with every dot-name.
        Value::String(written) => written.strip_prefix(folder.trim_end_matches('/')).is_some_and(|rest| {
            written.starts_with('/')
                && (rest.is_empty() || rest.starts_with('/'))
                && !rest.split(['/', '\\']).any(|part| part.starts_with('.'))
        }),
        Value::Array(items) => !items.is_empty() && items.iter().all(|item| is_under(item, folder)),
        _ => false,
    }
}

/// Whether a parameter that the approver did not see as a path might be one.
fn names_a_path(name: &str, value: &Value) -> bool {
    let name = name.to_lowercase();
    let by_name = [
        "path",
        "paths",
        "file",
        "files",
        "filename",
        "dir",
        "directory",
        "folder",
        "source",
        "destination",
        "dest",
        "cwd",
    ];
    match value {
        Value::String(text) => {
            by_name.iter().any(|ending| name.ends_with(ending))
                || (!text.contains(char::is_whitespace) && (text.starts_with(['/', '~']) || text.starts_with("..")))
        }
        Value::Array(items) => items.iter().any(|item| names_a_path(&name, item)),
        Value::Object(members) => members.iter().any(|(name, member)| names_a_path(name, member)),
        _ => false,
    }
}
