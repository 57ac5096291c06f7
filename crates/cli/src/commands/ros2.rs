//! `countersign ros2`.

use countersign_ros2::{Access, rosbridge};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

use crate::context::{self, CREDENTIAL_VARIABLE, Context};
use crate::failure::{Answer, Failure, Outcome};
use crate::output;

#[derive(clap::Args)]
#[command(
    after_help = "The bridge acts as COUNTERSIGN_CREDENTIAL's token, and reports context as COUNTERSIGN_SENSOR_CREDENTIAL."
)]
pub(crate) struct Args {
    #[command(subcommand)]
    transport: Transport,
    /// How much to log on standard error
    #[arg(long, global = true, env = "COUNTERSIGN_LOG", default_value = "info", value_name = "LEVEL")]
    log: LevelFilter,
}

#[derive(clap::Subcommand)]
enum Transport {
    /// Stand in front of a rosbridge server; clients connect here instead
    Rosbridge(rosbridge::Options),
    /// Stand between the agent's DDS domain and the robot's
    #[cfg(feature = "dds")]
    Dds(countersign_ros2::dds::Options),
}

pub(crate) async fn run(args: Args, context: &Context) -> Outcome {
    super::serve::start_logging(args.log);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let missing = || format!("the bridge acts as a token: put its credential in {CREDENTIAL_VARIABLE}");
    let place = context.clone();
    let access = Access {
        credential: context::credential(CREDENTIAL_VARIABLE).ok_or_else(|| Failure::CannotRun(missing()))?,
        sensor_credential: context::credential("COUNTERSIGN_SENSOR_CREDENTIAL"),
        locate: Box::new(move || place.locate().map_err(|failure| failure.message().into())),
    };
    let bridge = match args.transport {
        Transport::Rosbridge(options) => rosbridge::start(options, access).await,
        #[cfg(feature = "dds")]
        Transport::Dds(options) => countersign_ros2::dds::start(options, access).await,
    };
    let bridge = bridge.map_err(Failure::CannotRun)?;
    let (agent, address) = (bridge.agent(), &bridge.address);
    // Whoever started the bridge need not stay to hear this.
    let _ = context.show(&json!({ "address": address, "agentDID": agent }), |_| {
        output::line(format_args!("Guarding the robot as {agent}; agents reach it at {address}"))
    });
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = hangup.recv() => {}
    }
    bridge.close().await;
    Ok(Answer::Yes)
}
