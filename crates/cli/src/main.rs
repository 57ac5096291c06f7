//! The `countersign` command.

mod commands;
mod config;
mod context;
mod demo;
mod failure;
mod files;
mod output;
mod proof;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    approvals, capability, check, console, estop, intent, key, ledger, mcp, operator, peer, policy, question, ros2,
    score, serve, token, validate,
};
use crate::context::Context;
use crate::failure::{Answer, Failure, Outcome};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A gate between AI agents and what they can change, with a ledger that an outsider can verify.
#[derive(Parser)]
#[command(name = "countersign", version, max_term_width = 110)]
#[command(after_help = "Exit status: 0 yes, 1 no (blocked, invalid, broken), 2 could not run.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    context: Context,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Args),
    /// Watch a scripted agent and a simulated robot meet the gate
    Demo {
        /// Keep them going, and approve and stop them yourself in the console
        #[arg(long)]
        live: bool,
    },
    /// Print a one-time link that signs a browser in to the console
    Console,
    /// Guard an MCP server: put `countersign mcp --` in front of its command
    Mcp(Box<mcp::Args>),
    /// Guard a ROS 2 robot, in front of its rosbridge server or its DDS domain
    Ros2(Box<ros2::Args>),
    /// Issue, delegate, renew, revoke and inspect tokens
    #[command(subcommand)]
    Token(Box<token::Command>),
    /// Manage the people and sensors that oversee agents
    #[command(subcommand)]
    Operator(operator::Command),
    /// Ask what the gate would say, and why; nothing is recorded
    Check(check::Args),
    /// See and answer the requests that wait for a person
    #[command(subcommand)]
    Approvals(approvals::Command),
    /// Say what you want done, as an agent, and get a signed answer
    Intent(Box<intent::Args>),
    /// Register, import and list what can serve an intent
    #[command(subcommand)]
    Capability(capability::Command),
    /// See and answer the intents that ask a person
    #[command(subcommand)]
    Question(question::Command),
    /// Add other gateways to ask for answers, and see the contracts with them
    #[command(subcommand)]
    Peer(peer::Command),
    /// Stop every agent, or one, until the stop is cleared
    Estop(estop::Args),
    /// Show or reset agents' CSML scores
    Score(score::Args),
    /// Read, export and verify the evidence
    #[command(subcommand)]
    Ledger(ledger::Command),
    /// Show or rotate the gateway's signing key
    #[command(subcommand)]
    Key(key::Command),
    /// Check, test and learn policy
    #[command(subcommand)]
    Policy(policy::Command),
    /// Check a token, request, geofence, intent, answer or capability file
    Validate(validate::Args),
    /// Print a script that completes commands in your shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Cli { command, context } = Cli::parse();
    handle_panics(matches!(command, Command::Serve(_)));
    let mut runtime = match command {
        Command::Serve(_) => serve::runtime(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = runtime.enable_all().build().map_err(Failure::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(command, &context));
        // A read of standard input or a long verification must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::from(1),
        Err(failure) => failure.report(context.json),
    }
}

/// In the gateway a panic fails one request, unless it is in the sequencer, which ends the process itself. A bridge that
/// has lost one of its tasks might no longer halt anything, so every other command ends at once.
fn handle_panics(is_gateway: bool) {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if is_gateway && tracing::enabled!(tracing::Level::ERROR) {
            return tracing::error!(%panic, "a panic");
        }
        report(panic);
        if !is_gateway {
            std::process::abort();
        }
    }));
}

async fn run(command: Command, context: &Context) -> Outcome {
    match command {
        Command::Serve(args) => serve::run(args, context).await,
        Command::Demo { live: false } => demo::run(context).await,
        Command::Demo { live: true } => demo::live::run(context).await,
        Command::Console => console::run(context).await,
        Command::Mcp(args) => mcp::run(*args, context).await,
        Command::Ros2(args) => ros2::run(*args, context).await,
        Command::Token(command) => token::run(*command, context).await,
        Command::Operator(command) => operator::run(command, context).await,
        Command::Check(args) => check::run(args, context).await,
        Command::Approvals(command) => approvals::run(command, context).await,
        Command::Intent(args) => intent::run(*args, context).await,
        Command::Capability(command) => capability::run(command, context).await,
        Command::Question(command) => question::run(command, context).await,
        Command::Peer(command) => peer::run(command, context).await,
        Command::Estop(args) => estop::run(args, context).await,
        Command::Score(args) => score::run(args, context).await,
        Command::Ledger(command) => ledger::run(command, context).await,
        Command::Policy(command) => policy::run(command, context).await,
        Command::Key(command) => key::run(command, context).await,
        Command::Validate(args) => validate::run(args, context),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "countersign", &mut script);
            output::raw(&script).map(|()| Answer::Yes)
        }
    }
}
