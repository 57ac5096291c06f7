//! The options that every command takes, and finding the gateway from them.

use std::path::PathBuf;
use std::time::SystemTime;

use countersign_client::Client;
use countersign_engine::DataFolder;
use countersign_ledger::Location;
use countersign_protocol::{Did, Timestamp};
use serde::Serialize;

use crate::failure::{Answer, Failure, Outcome};
use crate::{files, output};

pub(crate) const CREDENTIAL_VARIABLE: &str = "COUNTERSIGN_CREDENTIAL";

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Context {
    /// The gateway's data folder [default: the platform's]
    #[arg(long, global = true, env = "COUNTERSIGN_DATA_DIR", value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
    /// A gateway elsewhere; put its credential in COUNTERSIGN_CREDENTIAL
    #[arg(long, global = true, env = "COUNTERSIGN_URL")]
    pub(crate) url: Option<String>,
    /// Keep the ledger in PostgreSQL: postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(long, global = true, env = "COUNTERSIGN_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// Which of that database's ledgers [default: main]
    #[arg(long, global = true, env = "COUNTERSIGN_LEDGER", value_name = "NAME")]
    ledger: Option<String>,
    /// Print one JSON value
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

impl Context {
    pub(crate) fn folder(&self) -> Result<DataFolder, Failure> {
        let path = self.data_dir.clone().or_else(|| Some(dirs::data_dir()?.join("countersign")));
        path.map(DataFolder::new).ok_or_else(|| Failure::cannot_run("this user has no data folder; give --data-dir"))
    }

    /// Where the ledger is kept.
    pub(crate) fn location(&self) -> Result<Location, Failure> {
        self.database()?.map_or_else(|| self.folder()?.own_ledger().map_err(Failure::cannot_run), Ok)
    }

    /// The ledger in PostgreSQL, if one is named.
    pub(crate) fn database(&self) -> Result<Option<Location>, Failure> {
        match (&self.database_url, &self.ledger) {
            (Some(url), name) => Ok(Some(Location::postgres(url, name.as_deref().unwrap_or(Location::DEFAULT_NAME))?)),
            (None, Some(_)) => {
                Err(Failure::cannot_run("--ledger names a ledger in PostgreSQL, and needs --database-url"))
            }
            (None, None) => Ok(None),
        }
    }

    /// Whether the ledger can be read only through a gateway.
    pub(crate) fn is_ledger_elsewhere(&self) -> bool {
        let is_in_database = || self.folder().is_ok_and(|folder| folder.last_seen().exists());
        self.url.is_some() || (self.database_url.is_none() && is_in_database() && self.has_gateway())
    }

    /// Whether there is a gateway to ask.
    pub(crate) fn has_gateway(&self) -> bool {
        self.url.is_some() || self.folder().is_ok_and(|folder| folder.address().is_some())
    }

    /// The data folder of the gateway that commands go to, if that is on this machine and has run before.
    pub(crate) fn gateway_folder(&self) -> Option<DataFolder> {
        let is_named =
            |folder: &DataFolder, url: &str| folder.address().is_some_and(|at| at.url == url.trim_end_matches('/'));
        self.folder()
            .ok()
            .filter(|folder| folder.has_had_gateway() && self.url.as_ref().is_none_or(|url| is_named(folder, url)))
    }

    /// The gateway, with no credential.
    pub(crate) fn public_gateway(&self) -> Result<Client, Failure> {
        let (url, certificate) = self.locate()?;
        Ok(Client::new(&url, certificate.as_deref())?)
    }

    /// The gateway's URL, and any certificate to trust.
    pub(crate) fn locate(&self) -> Result<(String, Option<PathBuf>), Failure> {
        if let Some(url) = &self.url {
            return Ok((url.clone(), None));
        }
        let folder = self.folder()?;
        let none_runs = || {
            format!(
                "no gateway is running on {}; start one with `countersign serve`, or give --url",
                folder.path().display()
            )
        };
        let address = folder.address().ok_or_else(|| Failure::CannotRun(none_runs()))?;
        Ok((address.url, address.certificate))
    }

    /// The gateway, as the holder of COUNTERSIGN_CREDENTIAL or else as the data folder's admin.
    pub(crate) fn gateway(&self) -> Result<Client, Failure> {
        let gateway = self.public_gateway()?;
        if let Some(credential) = credential(CREDENTIAL_VARIABLE) {
            return Ok(gateway.acting_as(&credential));
        }
        // The admin's credential goes only to the gateway that it belongs to.
        let folder = self.folder()?;
        if folder.address().is_none_or(|address| address.url != gateway.url()) {
            return Err(Failure::CannotRun(format!("--url needs that gateway's credential in {CREDENTIAL_VARIABLE}")));
        }
        if folder.last_seen().exists() && !folder.admin_key().exists() {
            let remedy =
                format!("copy it from the first gateway's folder, or put a credential in {CREDENTIAL_VARIABLE}");
            return Err(Failure::CannotRun(format!("there is no {}; {remedy}", folder.admin_key().display())));
        }
        Ok(gateway.acting_as(&files::text(&folder.admin_key())?))
    }

    /// Prints `value` as JSON, or else as `for_people` does.
    pub(crate) fn show<T: Serialize>(&self, value: &T, for_people: impl FnOnce(&T) -> Result<(), Failure>) -> Outcome {
        if self.json { output::json(value) } else { for_people(value) }.map(|()| Answer::Yes)
    }
}

/// The credential in an environment variable, unless that is blank.
pub(crate) fn credential(variable: &str) -> Option<String> {
    std::env::var(variable).ok().filter(|credential| !credential.trim().is_empty())
}

pub(crate) fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Reads a DID, or a bare name as short for `did:sint:agent:NAME`.
pub(crate) fn agent(name: &str) -> Result<Did, String> {
    if name.starts_with("did:") { name.parse() } else { format!("did:sint:agent:{name}").parse() }
}
