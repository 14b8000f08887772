//! Asks the owners of documents whether they have the rows.

use anyhow::Result;
use foldhash::HashMap;

use super::Source;
use super::keys::KEYS_IN_A_STATEMENT;
use crate::document::{Change, Key, Place};
use crate::engine::{Owner, Owners, SchemaState, ViewId};
use crate::sink::search::Hit;

/// The rows that some documents' ids name, by id.
#[derive(Default)]
pub struct FoundRows(HashMap<String, Vec<(ViewId, Belongs)>>);

/// Where a row's document belongs.
enum Belongs {
    At(Place),
    /// The filter rejects the row.
    Nowhere,
    /// Its table is halted.
    Unknown,
}

impl FoundRows {
    /// Whether the document must go from the index that readers call `index`.
    ///
    /// An archive loses only what a row that still exists has left behind.
    pub fn disown(&self, hit: &Hit, index: &str, owners: &[Owner]) -> bool {
        let rows = self.of(&hit.id);
        // Without a routing, the id is used.
        let routing = hit.routing.as_deref().unwrap_or(&hit.id);
        let claims = |(_, belongs): &(ViewId, Belongs)| match belongs {
            Belongs::At(place) => {
                place.index.as_ref().is_none_or(|own| own == index)
                    && place.routing.as_deref().unwrap_or(&hit.id) == routing
            }
            Belongs::Nowhere => false,
            Belongs::Unknown => true,
        };
        !rows.iter().any(claims) && (!rows.is_empty() || !owners.iter().any(|owner| owner.is_archive))
    }

    /// Whether the id has a row, and a filter rejects each row that it has.
    pub fn are_filtered_out(&self, id: &str) -> bool {
        !self.of(id).is_empty() && self.of(id).iter().all(|(_, belongs)| matches!(belongs, Belongs::Nowhere))
    }

    pub fn is_in(&self, id: &str, view: ViewId) -> bool {
        self.of(id).iter().any(|(other, _)| *other == view)
    }

    fn of(&self, id: &str) -> &[(ViewId, Belongs)] {
        self.0.get(id).map_or(&[], Vec::as_slice)
    }
}

/// An id that is a hash does not give its key, so no row is found for it.
pub async fn find_rows<'a>(
    source: &Source,
    owners: &Owners,
    hits: impl IntoIterator<Item = &'a Hit>,
) -> Result<FoundRows> {
    let mut questions = HashMap::<ViewId, (&Owner, Vec<&str>)>::default();
    for hit in hits {
        for owner in owners.of(&hit.id).unwrap_or_default() {
            questions.entry(owner.view).or_insert((owner, Vec::new())).1.push(&hit.id);
        }
    }
    let mut rows = FoundRows::default();
    for (owner, ids) in questions.into_values() {
        let Some(plan) = &owner.plan else { continue };
        let keys: Vec<Key> = ids.into_iter().filter_map(|id| plan.key_of(id).into_key()).collect();
        let (mut rest, mut at_once) = (keys.as_slice(), KEYS_IN_A_STATEMENT);
        while !rest.is_empty() {
            let (some, later) = rest.split_at(at_once.min(rest.len()));
            if let Some(query) = plan.select_keys(some) {
                let selected = source.server.select(plan, query, source.engine.budget().chunk).await?;
                if !selected.whole && some.len() > 1 {
                    at_once = selected.changes.len().clamp(1, some.len() / 2);
                    continue;
                }
                for Change { key, row, places } in selected.changes {
                    let belongs = match row {
                        _ if matches!(owner.schema, SchemaState::Halted { .. }) => Belongs::Unknown,
                        Some(_) => Belongs::At(places.and_then(|places| places.current).unwrap_or_default()),
                        None => Belongs::Nowhere,
                    };
                    rows.0.entry(plan.id(&key)).or_default().push((owner.view, belongs));
                }
            }
            rest = later;
        }
    }
    Ok(rows)
}
