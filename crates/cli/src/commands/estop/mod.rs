//! `countersign estop`.

mod stop;

use std::io::{self, IsTerminal};
use std::time::Duration;

use countersign_client::{Client, with_query};
use countersign_engine::{Cleared, StopStatus};
use countersign_gate::{ClearRequest, StopRequest, Unconfirmed};
use countersign_protocol::{Code, Did, Id, Problem};
use serde_json::json;
use tokio::time::timeout;

use crate::context::{Context, agent};
use crate::failure::{Answer, Failure, Outcome};
use crate::output;
use crate::proof::Prover;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only this agent and its descendants
    #[arg(long, global = true, value_parser = agent)]
    agent: Option<Did>,
    /// Why, for the record
    #[arg(long, global = true)]
    reason: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Clear the stops on everything, with --agent those on one agent, or with --stop those named
    Clear(Clear),
    /// Show the stops that hold, and the halts that are not confirmed
    Status,
}

#[derive(clap::Args)]
struct Clear {
    /// A stop's id or its start, from `countersign estop status`
    #[arg(long, value_name = "ID")]
    stop: Vec<String>,
    #[command(flatten)]
    prover: Prover,
}

pub(crate) async fn run(Args { command, agent, reason }: Args, context: &Context) -> Outcome {
    match command {
        None => stop::run(StopRequest { reason, agent_did: agent }, context).await,
        Some(Command::Clear(args)) => clear(args, agent, reason, context).await,
        Some(Command::Status) => context.show(&status(&context.gateway()?, None).await?, show_status),
    }
}

async fn status(gateway: &Client, agent: Option<&Did>) -> Result<StopStatus, Failure> {
    let path = with_query("/v1/estop", &json!({ "agentDID": agent }));
    let silent =
        "the gateway does not answer, so which stops hold is not known; `countersign estop` works all the same";
    Ok(timeout(PATIENCE, gateway.get(&path)).await.map_err(|_| Failure::cannot_run(silent))??)
}

/// It names the stops that it has shown, so one that comes meanwhile stays.
async fn clear(
    Clear { stop, prover }: Clear,
    agent: Option<Did>,
    reason: Option<String>,
    context: &Context,
) -> Outcome {
    let gateway = context.gateway()?;
    let mut before = status(&gateway, None).await?;
    if before.unlisted > 0 && agent.is_some() {
        before = status(&gateway, agent.as_ref()).await?;
    }
    let meant = before.stops.iter().filter(|one| one.agent_did == agent).map(|one| Ok(one.stop_id));
    let named = stop.iter().map(|start| find(&before, start));
    let stop_ids = if stop.is_empty() { meant.collect::<Result<Vec<_>, Failure>>() } else { named.collect() }?;
    if !context.json && !stop_ids.is_empty() {
        before.stops.retain(|one| stop_ids.contains(&one.stop_id));
        output::line("To be cleared:")?;
        show_status(&StopStatus { unlisted: 0, ..before.clone() })?;
        let needs_a_look = (stop.is_empty() && stop_ids.len() > 1) || !before.unconfirmed.is_empty();
        if needs_a_look && io::stdin().is_terminal() && !agrees()? {
            output::line("Nothing was cleared. Name single stops with --stop.")?;
            return Ok(Answer::No);
        }
    }
    let request = ClearRequest { reason, stop_ids: Some(stop_ids), agent_did: agent };
    let cleared = prover.guarded(&gateway, async |gateway| gateway.post("/v1/estop/clear", &request).await).await?;
    context.show(&cleared, |Cleared { cleared, remaining }| {
        output::line(if *cleared > 0 { "Cleared." } else { "There was no such stop." })?;
        if remaining.stopped {
            output::line("These still hold; clear one with --agent or --stop:")?;
            show_stops(remaining)?;
        }
        Ok(())
    })
}

fn find(status: &StopStatus, start: &str) -> Result<Id, Failure> {
    let ids = status.stops.iter().map(|stop| stop.stop_id);
    match ids.filter(|id| !start.is_empty() && id.to_string().starts_with(start)).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(Problem::new(Code::NotFound, format!("no stop that is listed has the id {start}")).into()),
        _ => Err(Problem::new(Code::Invalid, format!("several stops have an id that starts with {start}")).into()),
    }
}

fn agrees() -> Result<bool, Failure> {
    output::note("Is it safe to clear? [y/N]");
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

fn show_status(status: &StopStatus) -> Result<(), Failure> {
    show_stops(status)?;
    show_unconfirmed(&status.unconfirmed)
}

fn show_stops(StopStatus { stops, unlisted, .. }: &StopStatus) -> Result<(), Failure> {
    let rows = stops.iter().map(|stop| {
        [
            stop.agent_did.as_ref().map_or("everything".into(), Did::to_string),
            output::relative(stop.at),
            stop.by.to_string(),
            stop.stop_id.to_string(),
            stop.reason.clone(),
        ]
    });
    output::table(["STOPPED", "WHEN", "BY", "ID", "REASON"], rows, "No stop holds.")?;
    if *unlisted > 0 {
        output::line(format_args!("Agents have made {unlisted} more stops, which are shown as these are cleared."))?;
    }
    Ok(())
}

fn show_unconfirmed(halts: &[Unconfirmed]) -> Result<(), Failure> {
    if halts.is_empty() {
        return Ok(());
    }
    output::line("Not confirmed: these were told to halt, and may still be moving.")?;
    let rows = halts.iter().map(|halt| [halt.agent_did.to_string(), output::relative(halt.since), halt.what.clone()]);
    output::table(["AGENT", "TOLD", "WHAT"], rows, "")
}
