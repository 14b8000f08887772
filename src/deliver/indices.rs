//! From a view and the readers' name of an index to the concrete index, and to an alias that is safe to write through.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use reqwest::Method;
use serde_json::Value;

use crate::document::{Key, check_index_name};
use crate::engine::{Design, Handle, ViewId, Which};
use crate::sink::cluster::{Cluster, segment};
use crate::sink::indices::{self, Blueprint, Index, generation_name, rebuild_alias, set_alias};
use crate::sink::swap;
use crate::state::Rebuild;

/// A request line may have 4 KB.
const NAMES_AT_ONCE: usize = 12;

#[derive(Clone)]
pub struct Indices {
    pub cluster: Arc<Cluster>,
    pub(super) engine: Handle,
    /// Held while an index is created, mapped or swapped.
    changing: Arc<tokio::sync::Mutex<()>>,
    /// By the readers' name, and whether it is the index that they see.
    opened: Arc<Mutex<HashMap<(Key, bool), Opened>>>,
}

struct Opened {
    destination: Destination,
    /// The designs whose fields it is known to map.
    designs: Vec<Arc<Design>>,
}

/// A concrete index that was checked.
#[derive(Clone, PartialEq)]
pub struct Destination {
    pub alias: Arc<str>,
    pub identity: Arc<str>,
}

/// An index that can hold a view's documents.
pub struct ViewIndex {
    /// As readers name it.
    pub name: String,
    pub index: Index,
    /// False for one that a rollover has put beside ours. Readers see its documents, but none of them is kept up to date.
    pub is_written: bool,
}

/// A view's indices, as far as their names go.
struct Scope {
    pattern: String,
    rebuild: Option<Rebuild>,
}

impl Scope {
    /// The alias over all of its indices, where the name alone does not find them.
    fn set_alias(&self) -> Option<String> {
        match self.rebuild {
            Some(_) => Some(rebuild_alias(&self.pattern)),
            None => self.pattern.contains('*').then(|| set_alias(&self.pattern)),
        }
    }
}

impl Indices {
    pub fn new(cluster: Arc<Cluster>, engine: Handle) -> Self {
        Self { cluster, engine, changing: Arc::default(), opened: Arc::default() }
    }

    /// Keeps indices from being created or opened while the guard lives. Afterwards each is looked up again.
    pub async fn lock(&self) -> tokio::sync::MutexGuard<'_, ()> {
        let guard = self.changing.lock().await;
        self.opened.lock().clear();
        guard
    }

    /// What to search or refresh to reach all the documents of a view with this index.
    pub fn search_name(pattern: &str, rebuild: Option<Rebuild>) -> String {
        Scope { pattern: pattern.into(), rebuild }.set_alias().unwrap_or_else(|| pattern.into())
    }

    /// The name under which rows for the readers' index `name` are written.
    pub async fn target(&self, name: &str, rebuild: Option<Rebuild>) -> Result<String> {
        match rebuild {
            None => Ok(name.into()),
            Some(Rebuild::Next { generation, .. }) => Ok(generation_name(name, generation)),
            Some(Rebuild::Previous) => {
                let kept = indices::find_all(&self.cluster, &format!("{name}@*"), true).await?;
                let current = kept.iter().find(|index| index.aliases.contains_key(name)).and_then(Index::generation);
                let earlier = kept.iter().filter_map(Index::generation).filter(|&other| Some(other) < current).max();
                // An index that was made after the last swap goes back to an empty one.
                Ok(generation_name(name, earlier.unwrap_or(0)))
            }
        }
    }

    /// The concrete index of the view's rows in `name`. It changes nothing.
    pub async fn find(&self, view: ViewId, name: &str) -> Result<Option<Index>> {
        // What cannot be the name of an index must not be taken for a pattern.
        if check_index_name(name).is_err() {
            return Ok(None);
        }
        indices::find(&self.cluster, &self.target(name, self.scope(view)?.rebuild).await?).await
    }

    /// The view's indices that exist. It changes nothing.
    pub async fn list(&self, view: ViewId) -> Result<Vec<ViewIndex>> {
        let scope = self.scope(view)?;
        let members = indices::find_all(&self.cluster, &Self::search_name(&scope.pattern, scope.rebuild), true).await?;
        if let Some(rebuild) = scope.rebuild {
            let own = |index: Index| ViewIndex { name: index.public_name().into(), index, is_written: true };
            return Ok(members.into_iter().filter(|index| rebuild.can_fill(index.generation())).map(own).collect());
        }
        let mut names = std::collections::BTreeSet::from([scope.pattern.clone()]);
        if scope.pattern.contains('*') {
            let known: HashMap<_, _> = self
                .engine
                .known_indices(|other| other.id() == view)
                .into_iter()
                .map(|(name, id)| (id, name))
                .collect();
            let name_of =
                |index: &Index| known.get(&index.identity()).map_or(index.public_name(), String::as_str).to_owned();
            names = members.iter().map(name_of).collect();
        }
        let mut listed = Vec::new();
        for name in names {
            let all = indices::find_all(&self.cluster, &name, false).await?;
            let written =
                if all.len() > 1 { indices::find(&self.cluster, &name).await?.map(|index| index.name) } else { None };
            for index in all {
                let is_written = written.as_ref().is_none_or(|written| *written == index.name);
                listed.push(ViewIndex { name: name.clone(), index, is_written });
            }
        }
        Ok(listed)
    }

    /// Where to write the view's rows for `name`. A missing index is created if `create`, and is None otherwise.
    pub async fn open(
        &self,
        view: ViewId,
        name: &str,
        design: &Arc<Design>,
        create: bool,
    ) -> Result<Option<Destination>> {
        if let Some(known) = self.known(view, name, design) {
            return Ok(Some(known));
        }
        let _alone = self.changing.lock().await;
        let scope = self.scope(view)?;
        let target = self.target(name, scope.rebuild).await?;
        let index = match indices::find(&self.cluster, &target).await? {
            Some(index) => index,
            None if create => self.create(name, &target, scope.rebuild, design).await?,
            None => {
                self.engine.index_seen(&target, None);
                return Ok(None);
            }
        };
        swap::unblock(&self.cluster, &index).await?;
        index.extend_mapping(&self.cluster, &design.mappings).await?;
        let alias = index.write_alias(&self.cluster, scope.set_alias().as_deref()).await?;
        let destination = Destination { alias: alias.into(), identity: index.identity().into() };
        self.engine.index_seen(&target, Some(&destination.identity));
        if scope.pattern.contains('*') && !design.plan.fits(name, &index.mappings) {
            self.engine.recheck(view);
        }
        let mut opened = self.opened.lock();
        let key = (name.into(), scope.rebuild.is_none());
        let earlier = opened.remove(&key).filter(|earlier| earlier.destination == destination);
        let mut designs = earlier.map(|earlier| earlier.designs).unwrap_or_default();
        designs.retain(|design| Arc::strong_count(design) > 1);
        designs.push(design.clone());
        opened.insert(key, Opened { destination: destination.clone(), designs });
        Ok(Some(destination))
    }

    /// The next write to it looks the index up again.
    pub async fn forget(&self, destination: &Destination) {
        self.opened.lock().retain(|_, opened| opened.destination != *destination);
        // If this fails, only an empty index is left behind.
        let _alone = self.changing.lock().await;
        if indices::is_stray(&self.cluster, &destination.alias).await.unwrap_or(false) {
            let _ = self.cluster.call(Method::DELETE, &segment(&destination.alias), &Value::Null).await;
        }
    }

    pub fn forget_name(&self, name: &str) {
        self.opened.lock().retain(|(known, _), _| known != name);
    }

    /// Has the chosen views' indices filled again if they were deleted, replaced or restored.
    pub async fn check(&self, which: impl Which) -> Result<()> {
        for known in self.engine.known_indices(which).chunks(NAMES_AT_ONCE) {
            self.check_known(known).await?;
        }
        Ok(())
    }

    /// Checks a few indices each second, so that a loss is mended while the source is idle too.
    pub async fn keep_checked(self) -> Result<()> {
        let mut round = Vec::new();
        loop {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            if round.is_empty() {
                round = self.engine.known_indices(|_| true);
            }
            // An outage of the cluster is reported by the renewal of the lease.
            let _ = self.check_known(&round.split_off(round.len().saturating_sub(NAMES_AT_ONCE))).await;
        }
    }

    async fn check_known(&self, known: &[(String, String)]) -> Result<()> {
        let names: Vec<&str> = known.iter().map(|(name, _)| name.as_str()).collect();
        let present = if names.is_empty() { Vec::new() } else { indices::identities(&self.cluster, &names).await? };
        for (name, _) in known.iter().filter(|(_, identity)| !present.contains(identity)) {
            // It may only be closed, or a swap may have just replaced it on purpose.
            let _alone = self.changing.lock().await;
            let identity = indices::find(&self.cluster, name).await?.map(|index| index.identity());
            let still_known = self.engine.known_indices(|_| true).into_iter().find(|(other, _)| other == name);
            if still_known.is_some_and(|(_, known)| Some(&known) != identity.as_ref()) {
                self.forget_name(indices::public_name(name));
                self.engine.index_seen(name, identity.as_deref());
            }
        }
        Ok(())
    }

    fn known(&self, view: ViewId, name: &str, design: &Arc<Design>) -> Option<Destination> {
        let is_live = self.engine.view(view, |view| view.is_live())?;
        let opened = self.opened.lock();
        let opened = opened.get(&(name.into(), is_live))?;
        // The tables of a shared index mostly have equal mappings, and need not each ask the cluster.
        let is_mapped =
            opened.designs.iter().any(|known| Arc::ptr_eq(known, design) || known.mappings == design.mappings);
        is_mapped.then(|| opened.destination.clone())
    }

    async fn create(&self, name: &str, target: &str, rebuild: Option<Rebuild>, design: &Design) -> Result<Index> {
        let old = if rebuild.is_some() { indices::find(&self.cluster, name).await? } else { None };
        let mut blueprint = old.as_ref().map(Index::blueprint).unwrap_or_default();
        if old.is_none() || matches!(rebuild, Some(Rebuild::Next { fresh_mapping: true, .. })) {
            blueprint = Blueprint { mappings: design.mappings.clone(), ..blueprint };
        }
        indices::create(&self.cluster, target, &blueprint).await
    }

    fn scope(&self, view: ViewId) -> Result<Scope> {
        let scope = self.engine.view(view, |view| Scope { pattern: view.index().into(), rebuild: view.rebuild() });
        scope.context("a reindex has replaced the index")
    }
}
