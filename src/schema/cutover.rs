//! Whether an index that something else has filled can be written as it is.

use anyhow::{Result, bail};

use crate::document::{Owner, Plan};
use crate::fault::Fault;
use crate::sink::cluster::Cluster;
use crate::sink::search::{self, Hit};

/// Fails if most documents are not where their rows would be written, so that each row would appear twice.
pub async fn check(cluster: &Cluster, index: &str, plan: &Plan) -> Result<()> {
    let sample = search::sample(cluster, index, &plan.address_fields()).await?;
    let judged: Vec<_> = sample.iter().filter_map(|hit| misplacement(hit, plan)).collect();
    let misplaced: Vec<_> = judged.iter().flatten().collect();
    if misplaced.len() * 2 > judged.len() {
        bail!(Fault::new(
            format!("the rows of {} would appear twice in {index}: {}", plan.layout().name, misplaced[0]),
            "run `binlog2es reindex`, or match the index with `id` and `routing` in a rule",
        ));
    }
    Ok(())
}

/// None if the document does not tell, or is another table's or server's.
fn misplacement(hit: &Hit, plan: &Plan) -> Option<Option<String>> {
    let (key, routing) = plan.address_in(hit.source.as_deref()?)?;
    let id = plan.id(&key);
    if hit.id != id {
        let is_a_neighbours = plan.key_of(&hit.id) == Owner::Other && hit.id != key && hit.id.ends_with(key.as_str());
        return (!is_a_neighbours).then(|| Some(format!("its ids are like {:?}, and ours like {id:?}", hit.id)));
    }
    // Without routing, the id is used.
    let differs = hit.routing.as_ref().unwrap_or(&id) != routing.as_ref().unwrap_or(&id);
    Some(differs.then(|| "its documents have another routing".to_owned()))
}
