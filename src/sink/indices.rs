//! Finding, creating and mapping indices.
//!
//! Every write goes through a hidden alias of ours that belongs to one concrete index. So writes reach the index that
//! was checked, whatever happens to the readers' alias. And with `require_alias`, the cluster never makes a deleted
//! index again with a guessed mapping.

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::cluster::{Cluster, Refusal, segment};
use crate::fault::Fault;

/// All of our own aliases start with this.
pub const OWN: &str = "binlog2es-";
const DEFAULT_FIELD_LIMIT: usize = 1000;

/// One concrete index.
#[derive(Debug, Clone)]
pub struct Index {
    pub name: String,
    pub uuid: String,
    pub aliases: Map<String, Value>,
    pub mappings: Value,
    /// Flat: `index.number_of_shards` and so on.
    pub settings: Map<String, Value>,
}

/// How to make an index that is missing.
#[derive(Default)]
pub struct Blueprint {
    pub mappings: Value,
    pub settings: Map<String, Value>,
}

/// The name under which a generation of the index is kept. No reader's name can hold `@`.
pub fn generation_name(name: &str, generation: u32) -> String {
    format!("{name}@{generation}")
}

/// The readers' name for a concrete index.
pub fn public_name(index: &str) -> &str {
    index.split('@').next().unwrap_or_default()
}

/// An alias of ours that stands for `subject`, within the limit on a name's length.
pub fn own_alias(purpose: &str, subject: &str) -> String {
    format!("{OWN}{purpose}-{}", hex::encode(&Sha256::digest(subject)[..10]))
}

/// The alias over the indices that a pattern's rows went to. The pattern itself could match other people's.
pub fn set_alias(pattern: &str) -> String {
    own_alias("set", pattern)
}

/// The alias over the indices that a rebuild of the pattern is filling.
pub fn rebuild_alias(pattern: &str) -> String {
    own_alias("rebuild", pattern)
}

pub async fn find_all(cluster: &Cluster, names: &str, hidden_too: bool) -> Result<Vec<Index>> {
    let wildcards = if hidden_too { "all" } else { "open,closed" };
    let found = cluster.get(&format!("{}?flat_settings=true&expand_wildcards={wildcards}", segment(names))).await?;
    let Some(Value::Object(found)) = found else { return Ok(Vec::new()) };
    let described = found.into_iter().map(|(name, mut about)| {
        let settings = std::mem::take(about.get_mut("settings")?.as_object_mut()?);
        let uuid = settings.get("index.uuid")?.as_str()?.to_owned();
        let aliases = std::mem::take(about.get_mut("aliases")?.as_object_mut()?);
        Some(Index { name, uuid, aliases, mappings: about.get_mut("mappings")?.take(), settings })
    });
    described.collect::<Option<_>>().context("the cluster's description of an index is incomplete")
}

/// The index that has this name or alias. If a rollover has added others, it is the one that we have been writing to.
pub async fn find(cluster: &Cluster, name: &str) -> Result<Option<Index>> {
    let mut found = find_all(cluster, name, false).await?;
    if found.iter().any(Index::is_written) {
        found.retain(Index::is_written);
    }
    ensure!(
        found.len() < 2,
        Fault::new(
            format!("{name} stands for {} indices, so a row could have a document in each", found.len()),
            "point the alias at one index, or give the table a rule with another `index`"
        )
    );
    Ok(found.pop())
}

/// The identities of the open indices that have these names or aliases.
pub async fn identities(cluster: &Cluster, names: &[&str]) -> Result<Vec<String>> {
    let names: Vec<_> = names.iter().map(|name| segment(name)).collect();
    let query = "_settings/index.uuid,index.history.uuid?flat_settings=true&ignore_unavailable=true";
    let found = cluster.get(&format!("{}/{query}", names.join(","))).await?.unwrap_or_default();
    let indices = found.as_object().into_iter().flat_map(Map::values);
    Ok(indices.filter_map(|index| identity(index["settings"].as_object()?)).collect())
}

/// A snapshot that is restored over an index keeps its uuid, and gives it a new history.
fn identity(settings: &Map<String, Value>) -> Option<String> {
    let uuid = settings.get("index.uuid")?.as_str()?;
    let history = settings.get("index.history.uuid").and_then(Value::as_str);
    Some(history.map_or_else(|| uuid.into(), |history| format!("{uuid}/{history}")))
}

/// Whether a bulk request of deletes alone has made an empty index under the name of a missing alias.
pub async fn is_stray(cluster: &Cluster, alias: &str) -> Result<bool> {
    Ok(find_all(cluster, alias, true).await?.iter().any(|stray| stray.name == alias))
}

/// Creates `name`: hidden if it names a generation, else as the alias of a first one.
pub async fn create(cluster: &Cluster, name: &str, blueprint: &Blueprint) -> Result<Index> {
    let mut settings = blueprint.settings.clone();
    // The limit also counts nested arrays in a JSON column that is not indexed, and MySQL allows 100 levels.
    settings.entry("index.mapping.depth.limit").or_insert(110.into());
    let fields = count_fields(&blueprint.mappings);
    if fields > DEFAULT_FIELD_LIMIT / 2 {
        settings.entry("index.mapping.total_fields.limit").or_insert((fields + DEFAULT_FIELD_LIMIT).into());
    }
    let (concrete, aliases) = if name.contains('@') {
        settings.insert("index.hidden".into(), true.into());
        (name.to_owned(), json!({}))
    } else {
        // Generations that `reindex` has put aside keep their numbers.
        let kept = find_all(cluster, &format!("{name}@*"), true).await?;
        let taken = kept.iter().filter(|index| !index.aliases.contains_key(name)).filter_map(Index::generation);
        (generation_name(name, taken.max().unwrap_or(0) + 1), json!({ name: {} }))
    };
    let body = json!({ "settings": settings, "mappings": blueprint.mappings, "aliases": aliases });
    match cluster.call(Method::PUT, &segment(&concrete), &body).await {
        Ok(_) => tracing::info!("created the index {concrete}"),
        // Another server's process was first.
        Err(error) if Refusal::is(&error, "resource_already_exists_exception") => {}
        Err(error) => bail!(error),
    }
    find(cluster, name).await?.with_context(|| format!("the index {name} went as soon as it was made"))
}

fn count_fields(mapping: &Value) -> usize {
    let children = ["properties", "fields"].into_iter().filter_map(|kind| mapping[kind].as_object());
    children.flat_map(Map::values).map(|child| 1 + count_fields(child)).sum()
}

impl Index {
    /// Its name as a generation. An index that somebody else has named has that as an alias, once it was reindexed.
    pub fn generation_name(&self) -> &str {
        let is_generation = |name: &&String| name.split_once('@').is_some_and(|(_, end)| end.parse::<u32>().is_ok());
        let hidden_aliases = self.aliases.iter().filter(|(_, options)| options["is_hidden"] == true);
        [&self.name].into_iter().chain(hidden_aliases.map(|(alias, _)| alias)).find(is_generation).unwrap_or(&self.name)
    }

    pub fn generation(&self) -> Option<u32> {
        self.generation_name().rsplit_once('@')?.1.parse().ok()
    }

    pub fn public_name(&self) -> &str {
        public_name(self.generation_name())
    }

    pub fn is_closed(&self) -> bool {
        self.settings.get("index.verified_before_close").is_some_and(|value| value == "true")
    }

    pub fn maps(&self, field: &str) -> bool {
        !field.split('.').fold(&self.mappings, |at, part| &at["properties"][part]).is_null()
    }

    /// Maps the fields that it lacks. Those that it has stay as they are.
    pub async fn extend_mapping(&self, cluster: &Cluster, wanted: &Value) -> Result<()> {
        let wanted = wanted["properties"].as_object().into_iter().flatten();
        let lacking: Map<_, _> =
            wanted.filter(|(field, _)| !self.maps(field)).map(|(k, v)| (k.clone(), v.clone())).collect();
        if !lacking.is_empty() {
            tracing::info!("mapping {} new fields in {}", lacking.len(), self.name);
            let path = format!("{}/_mapping", segment(&self.name));
            cluster.call(Method::PUT, &path, &json!({ "properties": lacking })).await?;
        }
        Ok(())
    }

    /// Tells it from an index that had its name before, and from itself before a snapshot was restored over it.
    pub fn identity(&self) -> String {
        identity(&self.settings).unwrap_or_default()
    }

    fn is_written(&self) -> bool {
        self.aliases.contains_key(&own_alias("write", &self.name))
    }

    /// The alias to write through. With `set`, the index also joins that alias.
    pub async fn write_alias(&self, cluster: &Cluster, set: Option<&str>) -> Result<String> {
        let alias = own_alias("write", &self.name);
        let mut actions = Vec::new();
        for lacking in [Some(alias.as_str()), set].into_iter().flatten().filter(|a| !self.aliases.contains_key(*a)) {
            if is_stray(cluster, lacking).await? {
                actions.push(json!({ "remove_index": { "index": lacking } }));
            }
            actions.push(json!({ "add": { "index": self.name, "alias": lacking, "is_hidden": true } }));
        }
        if !actions.is_empty() {
            cluster.call(Method::POST, "_aliases", &json!({ "actions": actions })).await?;
        }
        Ok(alias)
    }

    /// Its mappings and the settings that a person chose.
    pub fn blueprint(&self) -> Blueprint {
        const THE_CLUSTERS_OWN: [&str; 11] = [
            "uuid",
            "version",
            "creation_date",
            "provided_name",
            "hidden",
            "blocks",
            "resize",
            "history",
            "verified_before_close",
            "remote_store",
            "routing.allocation.initial_recovery",
        ];
        let chosen =
            |name: &str| !THE_CLUSTERS_OWN.iter().any(|own| name.trim_start_matches("index.").starts_with(own));
        let settings = self.settings.iter().filter(|(name, _)| chosen(name)).map(|(k, v)| (k.clone(), v.clone()));
        Blueprint { mappings: self.mappings.clone(), settings: settings.collect() }
    }
}
