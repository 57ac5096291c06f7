//! `ledger backup` and `ledger restore`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use countersign_ledger::{Location, Reader, Store, StoreError, Verification};
use serde::Serialize;

use super::verify::{self, Kept};
use crate::commands::key::{self, Keys};
use crate::context::Context;
use crate::failure::{Answer, Failure, Outcome};
use crate::{files, output};

const SIGNING_LOOKS: u32 = 600;
const LOOK_AGAIN: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub(crate) struct Restore {
    /// A file from `ledger backup`
    file: PathBuf,
    #[command(flatten)]
    kept: Kept,
}

#[derive(Serialize)]
struct Copied<'a> {
    file: &'a Path,
    #[serde(flatten)]
    verification: &'a Verification,
}

pub(super) async fn backup(file: &Path, context: &Context) -> Outcome {
    if context.url.is_some() {
        return Err(Failure::cannot_run("a backup reads the store itself; run it beside the gateway, without --url"));
    }
    let at_file = |error| Failure::cannot_run(files::invalid(file, error));
    if file.symlink_metadata().is_ok() {
        return Err(Failure::CannotRun(format!("{} exists, and a backup replaces nothing", file.display())));
    }
    let (ledger, trusted) = (super::local_ledger(context)?, key::trusted(None, context).await?);
    // The gateway signs within a second, and what it had answered before this command should be under its signature.
    let size = ledger.size()?;
    for _ in 0..SIGNING_LOOKS {
        if !context.has_gateway() || super::stored_checkpoint(&ledger).is_ok_and(|note| note.size() >= size) {
            break;
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
    // It gets its name only when it is whole.
    let folder = std::path::absolute(file)?.with_file_name("");
    let scratch = tempfile::Builder::new().prefix(".backup-").tempdir_in(&folder).map_err(at_file)?;
    let partial = scratch.path().join("ledger.db");
    copy(&ledger, &Location::file(&partial))?;
    let verification = verify::store(&Reader::open(&Location::file(&partial))?, 0, Vec::new(), &trusted)?;
    std::fs::rename(&partial, file).and_then(|()| File::open(&folder)?.sync_all()).map_err(at_file)?;
    context.show(&Copied { file, verification: &verification }, |_| {
        output::line(format_args!("Wrote {}.", file.display()))?;
        verify::show(&verification)?;
        output::line(
            "It holds no key. Keep a copy of gateway.key elsewhere: no gateway starts on this ledger without it.",
        )
    })?;
    Ok(Answer::from(verification.valid))
}

pub(super) fn restore(Restore { file, kept }: Restore, context: &Context) -> Outcome {
    if context.has_gateway() {
        return Err(Failure::cannot_run("a restore takes a data folder with no gateway running, and no --url"));
    }
    file.metadata().map_err(|error| Failure::cannot_run(files::invalid(&file, error)))?;
    let backup =
        Reader::open(&Location::file(&file)).map_err(|error| Failure::cannot_run(files::invalid(&file, error)))?;
    let trusted =
        kept.key.map_or_else(|| Keys::beside(context, Some(&backup)).map(|keys| keys.all()), |key| Ok(vec![key]))?;
    let mut verification = verify::store(&backup, 0, kept.notes()?, &trusted)?;
    if verification.valid && verification.checkpoint_size.is_none() {
        verification = Verification::refused("the backup has no signed checkpoint".into());
    }
    if !verification.valid {
        output::note("Nothing was restored.");
        return verify::conclude(&verification, context);
    }
    context.folder()?.create()?;
    let has_had_gateway = context.folder()?.has_had_gateway();
    copy(&backup, &context.location()?).map_err(|error| match error {
        StoreError::Occupied(_) => Failure::CannotRun(format!("{error}; move it away, or restore somewhere else")),
        other => other.into(),
    })?;
    context.show(&Copied { file: &file, verification: &verification }, |_| {
        verify::show(&verification)?;
        output::line(if has_had_gateway {
            "Restored. If the ledger had come further, the gateway makes this folder's stops and revocations again, and defers until an admin acknowledges the loss."
        } else {
            "Restored. Revocations and stops that came after the backup are not in it: make them again."
        })
    })
}

fn copy(from: &Reader, to: &Location) -> Result<u64, StoreError> {
    let bar = output::progress(from.size()?, "copying");
    Store::open(to)?.fill(from, |copied| bar.set_position(copied))
}
