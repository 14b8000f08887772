//! Putting rebuilt indices in the place of those that readers use.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use reqwest::Method;
use serde_json::{Value, json};

use super::cluster::{Cluster, Refusal, segment};
use super::indices::{self, Index, OWN, generation_name, own_alias};
use super::search;
use crate::fault::Fault;

pub struct Swap {
    /// What readers ask for.
    pub name: String,
    pub old: Option<Index>,
    pub new: Index,
}

/// Moves every alias in one step, so that a reader sees all of the old or all of the new.
///
/// An index that bears the readers' name itself has to go for an alias to take it, so it is cloned first.
/// `sets` are the set aliases of the readers' indices and of the rebuilt ones.
pub async fn swap(cluster: &Cluster, swaps: &[Swap], sets: &[(Option<String>, String)]) -> Result<Vec<String>> {
    let (mut actions, mut kept) = (Vec::new(), Vec::new());
    for Swap { name, old, new } in swaps {
        let mut aliases = old.as_ref().map(|old| old.aliases.clone()).unwrap_or_default();
        aliases.retain(|alias, _| old.as_ref().is_none_or(|old| alias != old.generation_name()));
        match old {
            Some(old) if old.name == new.name => {}
            Some(old) if old.name == *name => {
                kept.push(clone(cluster, old).await?);
                actions.push(json!({ "remove_index": { "index": name } }));
            }
            Some(old) => {
                kept.push(old.name.clone());
                actions.extend(aliases.keys().map(|alias| json!({ "remove": { "index": old.name, "alias": alias } })));
            }
            None => {}
        }
        aliases.retain(|alias, _| !alias.starts_with(OWN));
        aliases.entry(name).or_insert(json!({}));
        for (readers, rebuilt) in sets.iter().filter(|(_, rebuilt)| new.aliases.contains_key(rebuilt)) {
            actions.push(json!({ "remove": { "index": new.name, "alias": rebuilt } }));
            aliases.extend(readers.clone().map(|readers| (readers, json!({ "is_hidden": true }))));
        }
        for (alias, mut options) in aliases {
            (options["index"], options["alias"]) = (json!(new.name), json!(alias));
            actions.push(json!({ "add": options }));
        }
    }
    // A wildcard reaches a hidden index through its alias, so readers see each row once at every step.
    for old in swaps.iter().filter_map(|swap| swap.old.as_ref().filter(|old| kept.contains(&old.name))) {
        configure(cluster, &old.name, json!({ "index.hidden": true })).await?;
    }
    if !actions.is_empty() {
        cluster.call(Method::POST, "_aliases", &json!({ "actions": actions })).await?;
    }
    for swap in swaps {
        configure(cluster, &swap.new.name, json!({ "index.hidden": false })).await?;
    }
    Ok(kept)
}

/// Makes the index behind the readers' alias `name` a generation, if somebody else has named it. Otherwise neither a
/// rollback nor a redaction would find it after a swap.
pub async fn make_generation(cluster: &Cluster, name: &str, index: &Index) -> Result<()> {
    if index.generation().is_none() && index.name != name {
        let kept = indices::find_all(cluster, &format!("{name}@*"), true).await?;
        let generation = kept.iter().filter_map(Index::generation).max().map_or(0, |last| last + 1);
        let add = json!({ "index": index.name, "alias": generation_name(name, generation), "is_hidden": true });
        cluster.call(Method::POST, "_aliases", &json!({ "actions": [{ "add": add }] })).await?;
    }
    Ok(())
}

/// Lifts the write block that a swap which was cut short has left on the index. Its alias tells it from a person's.
pub async fn unblock(cluster: &Cluster, index: &Index) -> Result<()> {
    let mark = own_alias("blocked", &index.uuid);
    if index.aliases.contains_key(&mark) {
        configure(cluster, &index.name, json!({ "index.blocks.write": null })).await?;
        cluster.call(Method::DELETE, &format!("{}/_alias/{mark}", segment(&index.name)), &Value::Null).await?;
    }
    Ok(())
}

async fn clone(cluster: &Cluster, index: &Index) -> Result<String> {
    let (name, ours) = (generation_name(&index.name, 0), own_alias("clone", &index.uuid));
    if let Some(earlier) = indices::find(cluster, &name).await? {
        let in_the_way =
            Fault::new(format!("{name} is kept from an earlier reindex"), format!("if it can go, DELETE /{name}"));
        ensure!(earlier.aliases.contains_key(&ours), in_the_way);
        cluster.call(Method::DELETE, &segment(&name), &Value::Null).await?;
    }
    let (source, hidden) = (segment(&index.name), json!({ "is_hidden": true }));
    let mark = json!({ "index": index.name, "alias": own_alias("blocked", &index.uuid), "is_hidden": true });
    cluster.call(Method::POST, "_aliases", &json!({ "actions": [{ "add": mark }] })).await?;
    configure(cluster, &index.name, json!({ "index.blocks.write": true })).await?;
    let clone =
        json!({ "settings": { "index.hidden": true, "index.blocks.write": null }, "aliases": { ours: hidden } });
    cluster.call(Method::POST, &format!("{source}/_clone/{}", segment(&name)), &clone).await?;
    // The clone is made from the original's files, so that must stay until every primary has started.
    let documents = search::count(cluster, &index.name).await?;
    for _ in 0..1200 {
        if search::count(cluster, &name).await.is_ok_and(|cloned| cloned == documents) {
            return Ok(name);
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    bail!("the clone of {} is not complete after five minutes", index.name)
}

async fn configure(cluster: &Cluster, name: &str, settings: Value) -> Result<()> {
    cluster.call(Method::PUT, &format!("{}/_settings", segment(name)), &settings).await.map(drop)
}

/// Copies the documents that `to` lacks or has in an older state, for an index that keeps rows which MySQL no longer has.
pub async fn carry_over(cluster: &Cluster, from: &str, to: &str) -> Result<()> {
    search::refresh(cluster, &[from.into()]).await?;
    let body = json!({ "conflicts": "proceed", "source": { "index": from }, "dest": { "index": to, "version_type": "external" } });
    let refused = || {
        let cause = format!("{to} does not take all the documents that keep_deleted has kept in {from}");
        Fault::new(cause, "run `reindex` into a mapping that takes their values")
    };
    let done = match cluster.call_within(Duration::from_secs(7 * 24 * 3600), Method::POST, "_reindex", &body).await {
        // The reply has the status of the refused documents, and no error of its own.
        Err(error) if Refusal::of(&error).is_some_and(|refusal| refusal.status == 400 && refusal.kind.is_empty()) => {
            bail!(refused())
        }
        done => done?,
    };
    ensure!(done["failures"] == json!([]), "{to} did not take all the documents of {from}");
    Ok(())
}
