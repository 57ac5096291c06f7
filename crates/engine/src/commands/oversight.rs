//! What a person who watches the gate needs: how it stands, what waits, and what it has decided lately.

use std::sync::Arc;

use countersign_gate::{Background, Caller, PendingApproval, Stop, Unconfirmed, event_types};
use countersign_ledger::{Filter, Order};
use countersign_protocol::{Code, HumanSponsor, Id, Period, Problem, Tier, Timestamp, Verdict};
use schemars::JsonSchema;
use serde::Serialize;

use crate::sequencer::Lane;
use crate::{Engine, Share};

const DECISIONS: [(&str, Verdict); 4] = [
    (event_types::POLICY_ALLOW, Verdict::Allow),
    (event_types::POLICY_ESCALATE, Verdict::Escalate),
    (event_types::POLICY_BLOCK, Verdict::Block),
    (event_types::POLICY_DEFER, Verdict::Defer),
];

/// How many pages of the ledger a tally reads.
const TALLIED_PAGES: usize = 5;
const MAX_INTERVALS: u64 = 48;

/// Lengths of an interval that read well on an axis.
const ROUND_SECONDS: [u64; 13] = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 21_600, 86_400];

/// How the gate stands.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    /// The gate's clock.
    pub now: Timestamp,
    /// The number of events in the ledger.
    pub events: u64,
    pub stops: Vec<Stop>,
    /// How many more stops there are.
    pub unlisted: usize,
    /// What was told to halt, and may still be moving.
    pub unconfirmed: Vec<Unconfirmed>,
    /// How many requests wait for a person.
    pub waiting: usize,
    /// It changes whenever a request starts or stops waiting, or gets a vote.
    pub queue_revision: String,
    /// Why the ledger cannot be written, if it cannot.
    pub outage: Option<String>,
    /// Where the ledger was found broken, until an admin acknowledges it.
    pub broken_at: Option<u64>,
    pub clock_behind: bool,
}

/// A request that waits, with its background.
#[derive(Serialize, JsonSchema)]
pub struct Briefing {
    #[serde(flatten)]
    pub approval: PendingApproval,
    #[serde(flatten)]
    pub background: Background,
}

/// Counts of the latest decisions.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct DecisionTally {
    /// There are earlier decisions than these.
    pub partial: bool,
    /// The length of an interval, in seconds.
    pub interval_s: u64,
    /// Oldest first, without those that would be zero.
    pub counts: Vec<DecisionCount>,
}

/// How many decisions of one verdict and tier there were in one interval.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct DecisionCount {
    /// The start of the interval.
    pub at: Timestamp,
    pub verdict: Verdict,
    pub tier: Tier,
    pub count: usize,
}

impl Engine {
    /// How the gate stands, for any operator. It answers while the ledger is down.
    pub async fn overview(&self, caller: &Arc<Caller>) -> Result<Overview, Problem> {
        let own = caller.clone();
        let look = self.run(Lane::of(caller), move |turn| {
            turn.gate.own_entry(&own).ok_or_else(|| Problem::new(Code::Forbidden, "this takes an operator"))?;
            let (condition, stops) = (turn.gate.condition(), turn.gate.stops(&own));
            Ok(Overview {
                now: turn.gate.now(),
                events: condition.events,
                unlisted: turn.gate.unlisted_stops(&own, &stops),
                stops,
                unconfirmed: turn.gate.unconfirmed(&own),
                waiting: condition.pending_approvals,
                queue_revision: turn.gate.queue_revision(),
                outage: turn.outage.as_ref().map(|outage| outage.cause.clone()),
                broken_at: condition.broken_at,
                clock_behind: condition.clock_behind,
            })
        });
        let mut overview = look.await?;
        self.shared.halt_reports.add_to(&mut overview.unconfirmed, None, &overview.stops, self.now());
        Ok(overview)
    }

    /// One request that waits, with all that helps to judge it.
    pub async fn briefing(&self, caller: &Arc<Caller>, id: Id) -> Result<Briefing, Problem> {
        let background = self.read(caller, move |gate, caller| gate.background(caller, id)).await?;
        let (approval, policy) = (self.approval(caller, id, false).await?, self.policy());
        Share::own()
            .compute(move || {
                Ok(Briefing { background: background.with_motion_of(approval.request.clone(), policy), approval })
            })
            .await
    }

    /// Counts the latest 5,000 decisions that `filter` selects by agent, token and time.
    pub async fn tally(&self, caller: &Caller, filter: Filter) -> Result<DecisionTally, Problem> {
        self.admit_auditor(caller).await?;
        let event_type = Some(DECISIONS.map(|(name, _)| name).join(","));
        let mut filter = Filter { event_type, limit: Some(Filter::MAX_LIMIT), order: Order::Desc, ..filter };
        let mut decisions = Vec::new();
        for _ in 0..TALLIED_PAGES {
            let page = self.events(filter.clone()).await?;
            decisions.extend(page.events.into_iter().filter_map(|event| {
                let (_, verdict) = DECISIONS.into_iter().find(|(name, _)| *name == event.header.event_type)?;
                Some((event.header.timestamp, verdict, event.header.tier))
            }));
            filter.to = page.next;
            if page.next.is_none() {
                break;
            }
        }
        Ok(DecisionTally::of(decisions, filter.to.is_some()))
    }

    /// Who answers for a token's agent, for whoever embeds the engine: it checks no role.
    pub async fn sponsor(&self, token: Id) -> Result<Option<HumanSponsor>, Problem> {
        self.run(Lane::Operators, move |turn| Ok(turn.gate.sponsor(token).cloned())).await
    }

    /// Whether an approval still waits, for whoever embeds the engine: it checks no role.
    pub async fn is_waiting(&self, approval: Id) -> Result<bool, Problem> {
        self.run(Lane::Operators, move |turn| Ok(turn.gate.is_waiting(approval))).await
    }
}

impl DecisionTally {
    fn of(mut decisions: Vec<(Timestamp, Verdict, Tier)>, partial: bool) -> Self {
        let times = || decisions.iter().map(|(at, ..)| *at);
        let span = times().max().zip(times().min()).map(|(last, first)| last.since(first)).unwrap_or_default();
        let least = span.as_seconds() / MAX_INTERVALS + 1;
        let interval_s = ROUND_SECONDS.into_iter().find(|round| *round >= least).unwrap_or(least);
        for (at, ..) in &mut decisions {
            let seconds = at.since(Timestamp::default()).as_seconds();
            *at = Timestamp::default() + Period::seconds(seconds - seconds % interval_s);
        }
        decisions.sort_unstable_by_key(|&(at, verdict, tier)| (at, verdict as u8, tier));
        let counts = decisions.chunk_by(PartialEq::eq).filter_map(|alike| {
            alike.first().map(|&(at, verdict, tier)| DecisionCount { at, verdict, tier, count: alike.len() })
        });
        Self { partial, interval_s, counts: counts.collect() }
    }
}
