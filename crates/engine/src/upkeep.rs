//! What a gateway does for its ledger unasked: verifying it, pruning it, and leaving checkpoints elsewhere.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use countersign_gate::{Retention, event_types};
use countersign_ledger::{Filter, Order, Verification, Verifier};
use countersign_protocol::{Period, Problem};
use serde::Deserialize;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::engine::unavailable;
use crate::sequencer::Lane;
use crate::{Engine, Share};

/// A gateway that is restarted more often than its schedule must still get round to it.
const FIRST_WITHIN: Duration = Duration::from_secs(600);

/// Verifying rests four times as long as it works, and at least this long between stretches.
const REST: Duration = Duration::from_millis(25);

/// The `[ledger]` table of the configuration. A period of 0 is never.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LedgerConfig {
    pub verify_every: Period,
    pub prune_every: Period,
    pub retention: Retention,
    /// Checkpoints are appended to it.
    pub checkpoint_file: Option<PathBuf>,
    pub checkpoint_every: Period,
}

impl Default for LedgerConfig {
    fn default() -> Self {
        Self {
            verify_every: Period::seconds(24 * 3600),
            prune_every: Period::default(),
            retention: Retention::default(),
            checkpoint_file: None,
            checkpoint_every: Period::seconds(60),
        }
    }
}

impl LedgerConfig {
    /// Fails if the checkpoint file cannot be written, so that a mistyped path is found at the start.
    pub fn probe(&self) -> Result<(), String> {
        let fault = |path: &Path, error| format!("checkpoint_file {}: {error}", path.display());
        self.checkpoint_file.iter().try_for_each(|path| append(path, "").map_err(|error| fault(path, error)))
    }
}

/// Keeps to the schedule for as long as it is kept.
pub struct Upkeep {
    _chores: JoinSet<()>,
    engine: Engine,
    checkpoint_file: Option<PathBuf>,
}

impl Upkeep {
    /// Starts the chores that `config` asks for.
    pub fn start(engine: &Engine, config: &LedgerConfig) -> Self {
        let mut chores = JoinSet::new();
        chores.spawn(every(config.verify_every, "verify the ledger", engine.clone(), |engine| async move {
            engine.reverify().await
        }));
        chores.spawn(every(config.prune_every, "prune the ledger", engine.clone(), |engine| async move {
            engine.prune(None, false).await.map(drop)
        }));
        if let Some(path) = config.checkpoint_file.clone() {
            chores.spawn(leave_checkpoints(engine.clone(), path, config.checkpoint_every));
        }
        Self { _chores: chores, engine: engine.clone(), checkpoint_file: config.checkpoint_file.clone() }
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        self.checkpoint_file.iter().for_each(|path| _ = leave_checkpoint(&self.engine, path));
    }
}

impl Engine {
    /// Verifies the whole ledger. A break that was acknowledged must not hide those after it.
    async fn reverify(&self) -> Result<(), Problem> {
        let Some(broken_at) = self.verify_gently(0).await? else { return Ok(()) };
        let (event_type, order) = (Some(event_types::BREAK_ACKNOWLEDGED.into()), Order::Desc);
        let latest = Filter { from: Some(broken_at), event_type, order, limit: Some(1), ..Filter::default() };
        match self.events(latest).await?.events.first() {
            Some(acknowledged) => self.verify_gently(acknowledged.header.sequence_number).await.map(drop),
            None => Ok(()),
        }
    }

    /// Verifies on a fifth of a core, records that it did, and returns any break. It stops when it is dropped.
    async fn verify_gently(&self, from: u64) -> Result<Option<u64>, Problem> {
        let whole = self.shared.signer.open(&self.checkpoint()).map_err(unavailable)?;
        let (shared, wanted) = (self.shared.clone(), Arc::new(()));
        let is_wanted = Arc::downgrade(&wanted);
        let verification = Share::own().compute(move || {
            let (mut verifier, mut rested) =
                (Verifier::of_store(&shared.reader, from).map_err(unavailable)?, Instant::now());
            verifier.expect(whole);
            let pace = |_| {
                std::thread::sleep(REST.max(rested.elapsed() * 4));
                rested = Instant::now();
                is_wanted.strong_count() > 0
            };
            verifier.push_stored(&shared.reader, whole.size(), 1, pace).map_err(unavailable)?;
            Ok(verifier.finish(whole.size()))
        });
        let Verification { events, broken_at, reason, .. } = verification.await?;
        drop(wanted);
        let broken = broken_at.zip(reason).inspect(|(at, reason)| tracing::error!(at, reason, "the ledger is broken"));
        self.record(Lane::Operators, move |turn| {
            turn.gate.note_verification(None, from, events, broken);
            Ok(broken_at)
        })
        .await
    }
}

async fn every<F>(period: Period, what: &str, engine: Engine, chore: impl Fn(Engine) -> F)
where
    F: Future<Output = Result<(), Problem>>,
{
    let period = Duration::from(period);
    let mut pause = period.min(FIRST_WITHIN);
    while !pause.is_zero() {
        sleep(pause).await;
        let done =
            chore(engine.clone()).await.inspect_err(|problem| tracing::warn!(error = problem.detail, "cannot {what}"));
        pause = if done.is_ok() { period } else { period.min(FIRST_WITHIN) };
    }
}

async fn leave_checkpoints(engine: Engine, path: PathBuf, period: Period) {
    let mut left = 0;
    while period > Period::default() {
        engine.ledger_grows_past(left).await;
        let (size, own, path) = (engine.ledger_size(), engine.clone(), path.clone());
        if Share::own().compute(move || leave_checkpoint(&own, &path).map_err(unavailable)).await.is_ok() {
            left = size;
        }
        sleep(period.into()).await;
    }
}

fn leave_checkpoint(engine: &Engine, path: &Path) -> io::Result<()> {
    append(path, &format!("{}\n", engine.checkpoint()))
        .inspect_err(|error| tracing::warn!(%error, path = %path.display(), "cannot append a checkpoint"))
}

/// The file is opened each time, so that it can be moved away. A write that fails leaves no part of a note behind.
fn append(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().create(true).append(true).open(path)?;
    let length = file.metadata()?.len();
    file.write_all(text.as_bytes()).inspect_err(|_| _ = file.set_len(length))?;
    file.sync_data()
}
