//! Where a wrapper's gateway is, and whom the wrapper acts as there.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use countersign_bridge::{Credentials, Http, Locate};
use countersign_client::{Client, Error};
use countersign_engine::DataFolder;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Keyring;
use crate::config::Name;

/// A gateway that says nothing for this long counts as unreachable.
const PATIENCE: Duration = Duration::from_secs(15);

/// Whom a wrapper acts as, and where.
pub enum Identity {
    /// A token of its own from the folder's gateway, as a child of the client's root agent. By default the client is
    /// called what it calls itself.
    Own { folder: DataFolder, client: Option<Name> },
    /// A given token, at the folder's gateway.
    Given { folder: DataFolder, credential: String },
    /// A given token, at a gateway elsewhere.
    Elsewhere { url: String, credential: String },
}

pub(crate) struct Remote {
    identity: Identity,
    server: Name,
    /// Why the wrapper could not start a gateway, if it tried.
    start_failure: Option<String>,
    introduced: OnceLock<Name>,
}

impl Remote {
    pub(crate) fn new(identity: Identity, server: Name, start_failure: Option<String>) -> Arc<Self> {
        Arc::new(Self { identity, server, start_failure, introduced: OnceLock::new() })
    }

    /// Notes what the client calls itself, the first time that it says.
    pub(crate) fn introduce(&self, client: &str) {
        Name::like(&client.to_lowercase()).map(|name| self.introduced.set(name));
    }

    pub(super) fn transport(self: Arc<Self>) -> Arc<Http> {
        let own = self.clone();
        let locate: Locate = Box::new(move || match &own.identity {
            Identity::Elsewhere { url, .. } => Ok((url.clone(), None)),
            Identity::Own { folder, .. } | Identity::Given { folder, .. } => {
                folder.address().map(|at| (at.url, at.certificate)).ok_or_else(|| own.none_runs(folder))
            }
        });
        Http::new(locate, self, PATIENCE)
    }

    fn none_runs(&self, folder: &DataFolder) -> String {
        let cause = self.start_failure.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default();
        format!("no gateway is running on {}{cause}; start one with `countersign serve`", folder.path().display())
    }
}

impl Credentials for Remote {
    fn obtain<'a>(&'a self, gateway: &'a Client) -> BoxFuture<'a, Result<Vec<String>, Error>> {
        match &self.identity {
            Identity::Given { credential, .. } | Identity::Elsewhere { credential, .. } => credential.obtain(gateway),
            Identity::Own { folder, client } => async move {
                let client = client.as_ref().or(self.introduced.get()).cloned().or(Name::like("client"));
                let client = client.ok_or_else(|| Error::Other("the client has no name; give --client".into()))?;
                Keyring::new(folder.clone(), client).credentials(gateway, &self.server).await
            }
            .boxed(),
        }
    }
}
