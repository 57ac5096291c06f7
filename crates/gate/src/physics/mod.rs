//! Physical limits. The gate checks the command itself, not the agent's account of it.

mod command;
mod fence;
mod geometry;
mod peaks;
mod surroundings;
mod view;

use std::sync::{Arc, OnceLock};

use countersign_protocol::PhysicalConstraints;
use serde::{Deserialize, Serialize};

pub(crate) use command::{Motion, is_zero_twist, read};
pub use fence::check_limits;
pub(crate) use fence::{Fence, Steps};
pub(crate) use surroundings::{Surroundings, check};
pub use view::{Gauge, MapView, MotionView};

use crate::Refusal;

/// Physical constraints, with their fence compiled when it is first needed.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Limits {
    pub(crate) written: PhysicalConstraints,
    #[serde(skip)]
    fence: Arc<OnceLock<Result<Option<Fence>, String>>>,
}

impl Limits {
    /// Shares the compiled fence of `wider`, if the fence is the same.
    pub(crate) fn beneath(written: PhysicalConstraints, wider: Option<&Self>) -> Self {
        let same = wider.filter(|wider| wider.written.geofence == written.geofence);
        Self { fence: same.map(|wider| wider.fence.clone()).unwrap_or_default(), written }
    }

    /// Whether they make the gate read a command's quantities.
    pub(crate) fn are_any(&self) -> bool {
        !Bounds::of(std::iter::once(self)).is_ok_and(|bounds| bounds.is_empty())
    }

    /// At most how many steps its fence takes for each byte of a request. One that has yet to be compiled has no bound.
    pub(crate) fn cost_per_byte(&self) -> usize {
        /// The fewest bytes in which a request can name a target.
        const TARGET_BYTES: usize = 24;
        match self.fence.get() {
            Some(Ok(Some(fence))) => fence.edges().saturating_pow(2) / TARGET_BYTES,
            None if self.written.geofence.is_some() => usize::MAX,
            _ => 0,
        }
    }

    fn fence(&self) -> Result<Option<&Fence>, Refusal> {
        match self.fence.get_or_init(|| Fence::compile(&self.written).map_err(|problem| problem.detail)) {
            Ok(fence) => Ok(fence.as_ref()),
            Err(fault) => Err(Refusal::circumstance("geofence", fault)),
        }
    }
}

impl PartialEq for Limits {
    fn eq(&self, other: &Self) -> bool {
        self.written == other.written
    }
}

/// The tightest of several sets of limits.
#[derive(Default)]
pub(crate) struct Bounds<'a> {
    linear: Option<f64>,
    angular: Option<f64>,
    force: Option<f64>,
    guard: Option<f64>,
    fences: Vec<&'a Fence>,
}

impl<'a> Bounds<'a> {
    pub(crate) fn of(all: impl Iterator<Item = &'a Limits>) -> Result<Self, Refusal> {
        let mut bounds = Self::default();
        for limits in all {
            let written = &limits.written;
            for (bound, limit, tighter) in [
                (&mut bounds.linear, written.max_linear_velocity, f64::min as fn(f64, f64) -> f64),
                (&mut bounds.angular, written.max_angular_velocity, f64::min),
                (&mut bounds.force, written.max_force, f64::min),
                (&mut bounds.guard, written.proximity_guard, f64::max),
            ] {
                *bound = bound.iter().copied().chain(limit.map(|limit| limit.get())).reduce(tighter);
            }
            let fence = limits.fence()?.filter(|fence| bounds.fences.iter().all(|known| !std::ptr::eq(*known, *fence)));
            bounds.fences.extend(fence);
        }
        Ok(bounds)
    }

    /// Bounds under which every quantity is read and none is refused.
    pub(crate) fn measuring() -> Self {
        Self { guard: Some(0.0), ..Self::default() }
    }

    fn is_empty(&self) -> bool {
        self.linear.or(self.angular).or(self.force).or(self.guard).is_none() && self.fences.is_empty()
    }
}
