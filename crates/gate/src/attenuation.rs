//! A child token holds no more than its parent.

use countersign_protocol::{Code, Extensions, PhysicalConstraints, Problem, Scope, Token};

use crate::glob;
use crate::physics::Fence;

/// Names the first member in which `child` is wider than `parent`. Expiry is left to the gate, which knows of renewals.
pub(crate) fn check(parent: &Token, child: &Token) -> Result<(), Problem> {
    require(child.tier >= parent.tier, "tier", || {
        format!("the parent's is {}, and a lower tier means less oversight", parent.tier)
    })?;
    scope(&parent.scope, &child.scope)?;
    limits(&parent.physical_constraints, &child.physical_constraints)?;
    same(
        "physicalConstraints.eStopBinding",
        &parent.physical_constraints.e_stop_binding,
        &child.physical_constraints.e_stop_binding,
    )?;

    let (wide, narrow) = (&parent.human_sponsor, &child.human_sponsor);
    same("humanSponsor.sponsorDID", &wide.sponsor_did, &narrow.sponsor_did)?;
    let same_contact = wide.escalation_contact == narrow.escalation_contact;
    require(same_contact, "humanSponsor.escalationContact", || "it must be the parent's".into())?;
    at_most("humanSponsor.maxAutonomousDuration_s", wide.max_autonomous_duration_s, narrow.max_autonomous_duration_s)?;

    let (wide, narrow) = (&parent.model_binding, &child.model_binding);
    same("modelBinding.foundationModelId", &wide.foundation_model_id, &narrow.foundation_model_id)?;
    subset("modelBinding.allowedBackends", &wide.allowed_backends, &narrow.allowed_backends)?;
    extensions(&parent.extensions, &child.extensions)
}

/// Names the first physical limit that `narrow` loosens.
pub(crate) fn limits(wide: &PhysicalConstraints, narrow: &PhysicalConstraints) -> Result<(), Problem> {
    at_most("physicalConstraints.maxLinearVelocity_ms", wide.max_linear_velocity, narrow.max_linear_velocity)?;
    at_most("physicalConstraints.maxAngularVelocity_rads", wide.max_angular_velocity, narrow.max_angular_velocity)?;
    at_most("physicalConstraints.maxForce_N", wide.max_force, narrow.max_force)?;
    let guard = wide.proximity_guard.unwrap_or_default();
    require(narrow.proximity_guard >= wide.proximity_guard, "physicalConstraints.proximityGuard_m", || {
        format!("it must be at least {guard}")
    })?;
    if wide.geofence == narrow.geofence {
        return Ok(());
    }
    let inside = match (Fence::compile(wide)?, Fence::compile(narrow)?) {
        (Some(outer), Some(inner)) => outer.encloses(&inner),
        (outer, _) => outer.is_none(),
    };
    require(inside, "physicalConstraints.geofence", || "it must lie inside the present fence, in the same frame".into())
}

fn scope(wide: &Scope, narrow: &Scope) -> Result<(), Problem> {
    let [allowed @ .., _] = wide.lists();
    for ((name, held), (_, asked)) in allowed.into_iter().zip(narrow.lists()) {
        let extra = uncovered(held, asked);
        require(extra.is_none(), &format!("scope.{name}"), || {
            format!("no pattern of the parent covers `{}`", extra.unwrap_or_default())
        })?;
    }
    let lower =
        |scope: &Scope| scope.denied_patterns.iter().map(|pattern| glob::fold_case(pattern)).collect::<Vec<_>>();
    let (inherited, kept) = (lower(wide), lower(narrow));
    let dropped = uncovered(&kept, &inherited);
    require(dropped.is_none(), "scope.deniedPatterns", || {
        format!("it must keep the parent's `{}`", dropped.unwrap_or_default())
    })
}

fn uncovered<'a>(by: &[String], patterns: &'a [String]) -> Option<&'a str> {
    patterns.iter().find(|pattern| !by.iter().any(|wide| glob::covers(wide, pattern))).map(String::as_str)
}

fn extensions(wide: &Extensions, narrow: &Extensions) -> Result<(), Problem> {
    require(narrow.trusted_bridge <= wide.trusted_bridge, "extensions.trustedBridge", || "the parent is none".into())?;
    at_most("extensions.maxUses", wide.max_uses, narrow.max_uses)?;
    require(narrow.renew_until <= wide.renew_until, "extensions.renewUntil", || {
        "the parent cannot be renewed for that long".into()
    })?;
    if let Some(held) = wide.rate_limit {
        let per = |calls: std::num::NonZeroU32, window: std::num::NonZeroU32| {
            u64::from(calls.get()) * u64::from(window.get())
        };
        let slower = narrow
            .rate_limit
            .is_some_and(|asked| per(asked.max_calls, held.window_s) <= per(held.max_calls, asked.window_s));
        require(slower, "extensions.rateLimit", || {
            format!("the parent has {} calls in {} s", held.max_calls, held.window_s)
        })?;
    }
    if let Some(held) = &wide.quorum {
        let asked = narrow.quorum.as_ref().filter(|asked| asked.required >= held.required);
        require(asked.is_some(), "extensions.quorum", || format!("the parent requires {} votes", held.required))?;
        subset("extensions.quorum.approvers", &held.approvers, asked.map_or(&[], |asked| &asked.approvers))?;
    }
    let (held, asked) = (wide.sip.clone().unwrap_or_default(), narrow.sip.clone().unwrap_or_default());
    require(asked.trust_level <= held.trust_level, "extensions.sip.trustLevel", || "it is above the parent's".into())?;
    let scopes_held = asked.scopes.iter().all(|scope| held.scopes.contains(scope));
    require(scopes_held, "extensions.sip.scopes", || "it has a scope that the parent lacks".into())
}

fn at_most<T: PartialOrd + std::fmt::Display>(field: &str, held: Option<T>, asked: Option<T>) -> Result<(), Problem> {
    held.map_or(Ok(()), |held| {
        require(asked.is_some_and(|asked| asked <= held), field, || format!("it must be at most {held}"))
    })
}

fn same<T: PartialEq + std::fmt::Display>(field: &str, held: &Option<T>, asked: &Option<T>) -> Result<(), Problem> {
    held.as_ref().map_or(Ok(()), |held| require(asked.as_ref() == Some(held), field, || format!("it must stay {held}")))
}

/// For a list in which empty means anything.
fn subset<T: PartialEq>(field: &str, held: &[T], asked: &[T]) -> Result<(), Problem> {
    let narrower = held.is_empty() || (!asked.is_empty() && asked.iter().all(|item| held.contains(item)));
    require(narrower, field, || "it must name some of the parent's, and no others".into())
}

pub(crate) fn require(narrower: bool, field: &str, limit: impl FnOnce() -> String) -> Result<(), Problem> {
    if narrower { Ok(()) } else { Err(Problem::at(Code::Widened, field, format!("widened: {}", limit()))) }
}
