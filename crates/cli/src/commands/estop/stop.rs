//! Making a stop: through the gateway, or on its machine through its data folder if it does not answer.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use countersign_engine::{DataFolder, LocalStops, Stopped};
use countersign_gate::StopRequest;
use countersign_protocol::{Code, Did};
use tokio::time::{sleep, timeout};

use crate::context::{self, CREDENTIAL_VARIABLE, Context};
use crate::failure::{Answer, Failure, Outcome};
use crate::output;

/// How long the gateway gets before the user is told of its silence, and how long one elsewhere gets in all.
const ANSWER_DUE: Duration = Duration::from_secs(1);
const GIVE_UP: Duration = Duration::from_secs(10);

/// How long the disk gets to sync a stop that is left on it, the gateway to take that, and halts to be confirmed.
const MOMENT: Duration = Duration::from_millis(500);
const LOOK_AGAIN: Duration = Duration::from_millis(50);

pub(super) async fn run(request: StopRequest, context: &Context) -> Outcome {
    let folder = context.gateway_folder();
    let answer = ask(&request, context);
    let mut answer = pin!(answer);
    let cause = match timeout(ANSWER_DUE, &mut answer).await {
        Ok(Ok(stopped)) => return report(&stopped, &request, context).await,
        // Whoever gave a credential asked to act within its rights.
        Ok(Err(refusal @ Failure::Problem(_))) if context::credential(CREDENTIAL_VARIABLE).is_some() => {
            return Err(refusal);
        }
        Ok(Err(failure)) if folder.is_none() => {
            return Err(Failure::CannotRun(format!("NOT STOPPED: {}", failure.message())));
        }
        Ok(Err(failure)) if context.has_gateway() => {
            format!("The gateway did not take the stop: {}.", failure.message())
        }
        Ok(Err(_)) => "No gateway is running.".into(),
        Err(_) => "The gateway does not answer.".into(),
    };
    if let Some(folder) = folder {
        output::note(cause);
        return leave(&folder, request.clone(), context).await;
    }
    output::note(format_args!("{cause} NOT STOPPED yet; still trying. Use the machine's own stop."));
    let given_up =
        "NOT STOPPED: the gateway has not answered. Run `countersign estop` on its machine, which needs no answer";
    let stopped = timeout(GIVE_UP, answer).await.map_err(|_| Failure::cannot_run(given_up))??;
    report(&stopped, &request, context).await
}

/// Tries for as long as there is a gateway that may yet take it.
async fn ask(request: &StopRequest, context: &Context) -> Result<Stopped, Failure> {
    loop {
        match context.gateway()?.post("/v1/estop", request).await.map_err(Failure::from) {
            Err(failure) if failure.has_code(Code::Unavailable) || failure.has_code(Code::TooMany) => {
                sleep(LOOK_AGAIN).await
            }
            answer => return answer,
        }
    }
}

async fn report(stopped: &Stopped, request: &StopRequest, context: &Context) -> Outcome {
    context.show(stopped, |stopped| {
        announce(stopped, request.agent_did.as_ref())?;
        match (stopped.recorded, stopped.durable) {
            (true, _) => Ok(()),
            (false, true) if !stopped.everywhere => output::line(
                "The database is out of reach, so the stop holds at this gateway alone until it is back. Stop the others too.",
            ),
            (false, true) => output::line("The ledger cannot be written just now. The stop outlasts a restart, and will be recorded first."),
            (false, false) => output::line("Nothing can be written to the disk: the stop holds, but a restart would end it."),
        }
    })?;
    if request.agent_did.is_some() && stopped.tokens == Some(0) {
        output::note(
            "No live token belongs to that agent: check the name with `countersign token list`, or stop everything.",
        );
        return Ok(Answer::No);
    }
    if !context.json {
        show_halts(context).await?;
    }
    Ok(Answer::Yes)
}

/// Waits a moment for what was moving to confirm its halt, and names what has not.
async fn show_halts(context: &Context) -> Result<(), Failure> {
    let (gateway, mut pending) = (context.gateway()?, None);
    let confirmed = async {
        while let Ok(status) = super::status(&gateway, None).await {
            if pending.insert(status.unconfirmed).is_empty() {
                break;
            }
            sleep(LOOK_AGAIN).await;
        }
    };
    let _ = timeout(MOMENT, confirmed).await;
    match pending {
        Some(pending) => super::show_unconfirmed(&pending),
        None => {
            output::line("Not confirmed: whether running work has halted. Ask again with `countersign estop status`.")
        }
    }
}

async fn leave(folder: &DataFolder, request: StopRequest, context: &Context) -> Outcome {
    let (path, agent_did) = (folder.path().display(), request.agent_did.clone());
    let not_left = |error| Failure::CannotRun(format!("NOT STOPPED: no stop can be left in {path}: {error}"));
    let stops = Arc::new(LocalStops::open(folder).map_err(not_left)?);
    let (id, syncing) = (stops.leave(request).map_err(not_left)?, stops.clone());
    let is_taken = async {
        while !stops.is_taken(id) && context.has_gateway() {
            sleep(LOOK_AGAIN).await;
        }
        stops.is_taken(id)
    };
    let (synced, taken) =
        tokio::join!(timeout(MOMENT, tokio::task::spawn_blocking(move || syncing.sync())), timeout(MOMENT, is_taken));
    let (recorded, is_shared) = (taken == Ok(true), folder.last_seen().exists());
    let (durable, everywhere) = (recorded || matches!(synced, Ok(Ok(Ok(())))), recorded || !is_shared);
    let stopped = Stopped { stopped: true, stop_id: Some(id), agent_did, recorded, durable, everywhere, tokens: None };
    context.show(&stopped, |stopped| {
        announce(stopped, None)?;
        let lines = [
            (stopped.agent_did.is_some(), "Whether there is an agent of that name could not be checked.".into()),
            (recorded, format!("The gateway has taken the stop from {path}, and recorded it.")),
            (!recorded, format!("The stop waits in {path}: the gateway takes it before it allows anything more.")),
            (!durable, "The disk has not confirmed it, so a power cut could lose it.".into()),
            (!everywhere, "Other gateways of this ledger do not know of it. Stop them too.".into()),
            (true, "Not confirmed: that running work has halted. Bridges halt by themselves when the gateway is silent; use the machine's own stop too.".into()),
        ];
        lines.iter().filter(|(applies, _)| *applies).try_for_each(|(_, line)| output::line(line))
    })
}

fn announce(Stopped { agent_did, tokens, .. }: &Stopped, asked_for: Option<&Did>) -> Result<(), Failure> {
    let agent_did = asked_for.or(agent_did.as_ref());
    let whom = agent_did.map_or("everything".into(), Did::to_string);
    let reach = tokens.map(|tokens| format!(" (live tokens: {tokens})")).unwrap_or_default();
    let option = agent_did.map(|agent| format!(" --agent {agent}")).unwrap_or_default();
    output::line(format_args!("STOPPED {whom}{reach}. Only stop actions pass until `countersign estop clear{option}`."))
}
