//! Deletes and rewrites of documents that a scan has found.
//!
//! A scan shows the past. So each edit carries a version from before its document was judged, and the cluster refuses it
//! if the document has been written since.

use std::io::Write;

use anyhow::{Result, bail};

use super::indices::{Destination, Indices, ViewIndex};
use super::request::{Request, Target};
use crate::document::write_escaped;
use crate::fault::Side;
use crate::sink::policy::Action;
use crate::sink::search::Hit;

const REQUEST_BYTES: usize = 512 << 10;

pub struct Edit {
    pub hit: Hit,
    pub version: u64,
    /// None deletes the document.
    pub source: Option<Vec<u8>>,
}

impl Indices {
    pub async fn edit(&self, index: &ViewIndex, mut edits: &[Edit]) -> Result<()> {
        if edits.is_empty() {
            return Ok(());
        }
        // An alias of ours would make a rolled-over index look like the one to write to. Deletes need none.
        let alias = if index.is_written {
            index.index.write_alias(&self.cluster, None).await?
        } else {
            index.index.name.clone()
        };
        let destination = Destination { alias: alias.into(), identity: index.index.identity().into() };
        let (mut request, mut id, mut most_bytes) = (Request::default(), Vec::new(), REQUEST_BYTES);
        while !edits.is_empty() {
            request.reset(0);
            let (destination, mut item) = (request.destination(destination.clone()), 0);
            while let Some(Edit { hit, version, source }) = edits.get(item).filter(|_| request.bytes() < most_bytes) {
                id.clear();
                write_escaped(&hit.id, &mut id);
                let target = Target { item, destination, id: &id, routing: hit.routing.as_deref(), version: *version };
                match source {
                    Some(source) => request.index(&target, |out| Ok(out.write_all(source)?))?,
                    None => request.delete(&target),
                }
                item += 1;
            }
            // Only the holder of the lease may write.
            self.engine.next_version(0).await?;
            let failed =
                request.send(self).await.map_or_else(|whole| vec![whole], |items| items.into_values().collect());
            match failed.into_iter().find(|rejection| !matches!(rejection.action, Action::VersionConflict(_))) {
                None => edits = &edits[item..],
                Some(rejection) if rejection.action == Action::Split => most_bytes = (most_bytes / 2).max(1),
                Some(rejection) => {
                    let what = format!("documents in {} could not be cleaned up", index.index.name);
                    bail!(anyhow::Error::new(rejection.fault.outage(Side::Index)).context(what));
                }
            }
        }
        Ok(())
    }
}
