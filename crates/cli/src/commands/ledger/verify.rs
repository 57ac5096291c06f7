//! `ledger verify`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use countersign_ledger::{Chain, Note, Reader, Verification, Verifier};
use countersign_protocol::{Code, PublicKey};
use indicatif::ProgressBar;
use serde_json::json;

use super::{prove, source};
use crate::commands::key;
use crate::context::Context;
use crate::failure::{Answer, Failure, Outcome};
use crate::{files, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An export to verify instead, or - for standard input
    #[arg(long, value_name = "EXPORT")]
    file: Option<PathBuf>,
    /// A proof to verify instead, from `ledger prove`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "checkpoint", "from"])]
    proof: Option<PathBuf>,
    #[command(flatten)]
    kept: Kept,
    /// Start at this sequence number, for an export that does
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "checkpoint")]
    from: u64,
}

/// What someone kept, to compare a ledger with.
#[derive(clap::Args, Default)]
pub(super) struct Kept {
    /// One or more checkpoints that were kept earlier: the ledger must still hold all that they cover
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// `checkpointKey`, `publicKey` or `issuerId`, from /.well-known/sint.json [default: this gateway's]
    #[arg(long, value_name = "CHECKPOINT_KEY", value_parser = key::parse)]
    pub(super) key: Option<PublicKey>,
}

impl Kept {
    pub(super) fn notes(&self) -> Result<Vec<Note>, Failure> {
        self.checkpoint.as_deref().map_or(Ok(Vec::new()), prove::notes)
    }
}

pub(super) async fn run(Args { file, proof, kept, from }: Args, context: &Context) -> Outcome {
    let trusted = async || key::trusted(kept.key, context).await;
    if let Some(path) = proof {
        return prove::check(&path, &trusted().await?, context);
    }
    if kept.key.is_some() && kept.checkpoint.is_none() && (file.is_some() || context.is_ledger_elsewhere()) {
        return Err(Failure::cannot_run("--key checks a checkpoint's signature; give --checkpoint too"));
    }
    let notes = match kept.notes() {
        Err(Failure::Problem(problem)) => return conclude(&Verification::refused(problem.detail), context),
        notes => notes?,
    };
    let verification = match file {
        Some(path) if notes.is_empty() => export(&path, from, notes, &[])?,
        Some(path) => export(&path, from, notes, &trusted().await?)?,
        None if context.is_ledger_elsewhere() && !notes.is_empty() => {
            remotely(context, notes, &trusted().await?).await?
        }
        None if context.has_gateway() && notes.is_empty() && kept.key.is_none() => by_gateway(context, from).await?,
        None if has_lost_its_file(context)? => {
            let reason = "the ledger's file has gone, though a gateway has run on this folder".into();
            Verification { broken_at: Some(0), ..Verification::refused(reason) }
        }
        None => {
            let reader = super::local_ledger(context)?;
            let lost = context.folder()?.lost_events(&reader).map_err(Failure::cannot_run)?;
            store(&reader, from, notes, &trusted().await?)?.unless_broken(lost)
        }
    };
    conclude(&verification, context)
}

fn has_lost_its_file(context: &Context) -> Result<bool, Failure> {
    let folder = context.folder()?;
    Ok(folder.has_had_gateway()
        && context.database()?.is_none()
        && !folder.last_seen().exists()
        && !folder.ledger().exists())
}

pub(super) fn conclude(verification: &Verification, context: &Context) -> Outcome {
    context.show(verification, show).map(|_| Answer::from(verification.valid))
}

/// Verifies an export, which must have at least its first event.
fn export(path: &Path, from: u64, kept: Vec<Note>, trusted: &[PublicKey]) -> Result<Verification, Failure> {
    let mut verifier = if from == 0 { Verifier::after(Chain::default()) } else { Verifier::range(from, None) };
    verifier.expect_notes(kept, trusted);
    let (export, _bar) = source::open_export(path, "verifying")?;
    verifier.push_export(export).map_err(|error| Failure::cannot_run(files::invalid(path, error)))?;
    Ok(verifier.finish(from.saturating_add(1)))
}

/// The gateway records that it verified, and defers if it found a break.
async fn by_gateway(context: &Context, from: u64) -> Result<Verification, Failure> {
    let _spinner = spinner("the gateway is verifying");
    Ok(context.gateway()?.post("/v1/ledger/verify", &json!({ "from": from })).await?)
}

pub(super) fn spinner(message: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_message(message).with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// The gateway checks its own chain, and has to prove that it extends each kept checkpoint.
async fn remotely(context: &Context, mut kept: Vec<Note>, trusted: &[PublicKey]) -> Result<Verification, Failure> {
    let (verification, mut matched) = (by_gateway(context, 0).await?, 0);
    if !verification.valid {
        return Ok(verification);
    }
    let latest = prove::make(context, None, None, None).await?;
    if let Err(reason) = latest.check(trusted) {
        return Ok(Verification::refused(reason));
    }
    let latest: Note = latest.checkpoint.parse().map_err(Failure::CannotRun)?;
    let keys = key::trusted(None, context).await?;
    kept.sort_by_key(Note::size);
    for note in kept {
        if !trusted.iter().chain(&keys).any(|key| note.is_signed_by(key)) {
            return Ok(Verification::refused(note.unsigned()));
        }
        let asked = [latest.to_string(), note.to_string()];
        let fault = match prove::make(context, None, Some(latest.clone()), Some(note.clone())).await {
            Ok(proof)
                if proof.earlier.as_ref().map(|old| [proof.checkpoint.clone(), old.checkpoint.clone()])
                    == Some(asked) =>
            {
                proof.check(trusted).err()
            }
            Ok(_) => Some("the gateway proved something else".into()),
            Err(failure) if failure.has_code(Code::Invalid) => Some(failure.message().into()),
            Err(failure) => return Err(failure),
        };
        if let Some(reason) = fault {
            let at = if note.size() > latest.size() { latest.size() } else { matched };
            return Ok(Verification { broken_at: Some(at), events: at, ..Verification::refused(reason) });
        }
        matched = note.size();
    }
    Ok(verification)
}

/// Verifies a store against its own checkpoint and any that were kept.
pub(super) fn store(
    reader: &Reader,
    from: u64,
    mut kept: Vec<Note>,
    trusted: &[PublicKey],
) -> Result<Verification, Failure> {
    let stored = reader.checkpoint()?.map(|note| note.parse::<Note>()).transpose();
    kept.extend(stored.clone().ok().flatten());
    let (mut verifier, size) = (Verifier::of_store(reader, from)?, reader.size()?.max(1));
    verifier.expect_notes(kept, trusted);
    let bar = output::progress(size, "verifying");
    verifier.push_stored(reader, size, usize::MAX, |next| {
        bar.set_position(next);
        true
    })?;
    let verification = verifier.finish(size);
    Ok(stored.err().filter(|_| verification.valid).map_or(verification, Verification::refused))
}

pub(super) fn show(verification: &Verification) -> Result<(), Failure> {
    let (events, reason) = (verification.events, verification.reason.as_deref().unwrap_or_default());
    match (verification.valid, verification.broken_at, verification.checkpoint_size) {
        (true, _, Some(size)) => {
            output::line(format_args!("Valid: {events} events, of which a signed checkpoint covers {size}."))
        }
        (true, ..) => output::line(format_args!(
            "Valid: {events} events. Without --checkpoint, a cut end or a wholly rewritten chain would not show."
        )),
        (false, Some(seq), _) => output::line(format_args!("BROKEN at event {seq}: {reason}.")),
        (false, None, _) => output::line(format_args!("NOT VERIFIED: {reason}.")),
    }?;
    let counts = [
        ("Signed votes", verification.signed_votes, "by its voter's enrolled passphrase, key or passkey"),
        ("Hardware signatures", verification.hardware_signed, "by the key on the record"),
        ("Pruned details", verification.pruned, "on the record and past its minimum"),
    ];
    let mut found = counts.into_iter().filter(|(_, count, _)| verification.valid && *count > 0);
    found.try_for_each(|(what, count, how)| output::line(format_args!("{what}: {count}, each {how}.")))
}
