//! Works out each lane's plan from the table's layout, its rule and its index, and proves that it fits the stream.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::lane::{Design, Standing};
use super::stored_layout::{StoredLayout, record_name};
use super::{Ledger, Mode, Pipeline};
use crate::document::{Layout, Plan, Target};
use crate::fault::{Fault, patiently};
use crate::queue::LaneId;
use crate::sink::indices::rebuild_alias;
use crate::sink::search;
use crate::source::cascade::cascades_into;
use crate::source::position::Point;
use crate::source::server::Cascade;
use crate::state::{LaneRecord, Rebuild, Sweep, put};
use crate::table::TableName;

const HALTED_RETRY: Duration = Duration::from_secs(5);

/// A design, and a point of the log at which its layout holds.
pub struct Draft {
    pub lane: LaneId,
    /// None if there is no such table.
    pub design: Result<Option<Arc<Design>>, Fault>,
    pub at: Point,
    /// Whether the index had no documents. Known only for a lane that has never written.
    pub blank: bool,
    revision: u64,
    alias: Option<Arc<str>>,
}

impl Draft {
    fn new(lane: LaneId, revision: u64) -> Self {
        Self { lane, design: Ok(None), at: Point::default(), blank: false, revision, alias: None }
    }

    pub fn fingerprint(&self) -> Option<&str> {
        Some(&self.design.as_ref().ok()?.as_ref()?.fingerprint)
    }
}

/// Drafts many lanes at once, asking the cluster about each index only once.
pub struct Drafter<'a> {
    pipeline: &'a Pipeline,
    cascades: Vec<Cascade>,
    seen: Mutex<HashMap<(String, bool), Seen>>,
}

#[derive(Default)]
struct Seen {
    mappings: Option<Value>,
    alias: Option<Arc<str>>,
    blank: Option<bool>,
}

impl Drafter<'_> {
    pub async fn draft_all(&self, lanes: Vec<LaneId>) -> Result<Vec<Draft>> {
        stream::iter(lanes).map(|lane| self.draft(lane)).buffered(4).try_collect().await
    }

    pub async fn draft(&self, lane: LaneId) -> Result<Draft> {
        let (table, revision) = {
            let lane = &self.pipeline.ledger.lock().lanes[lane];
            (lane.record.table.clone(), lane.revision)
        };
        let mut draft = Draft::new(lane, revision);
        let designed = async {
            let (layout, at) = self.pipeline.server.layout(&table).await?;
            draft.at = at;
            match layout {
                Some(layout) => self.design(&mut draft, layout, cascades_into(&table, &self.cascades)).await.map(Some),
                None => Ok(None),
            }
        };
        draft.design = match designed.await {
            Ok(design) => Ok(design),
            // A swap has overtaken it, and nothing will use the draft.
            Err(_) if self.pipeline.ledger.lock().lanes[lane].standing == Standing::Retired => Ok(None),
            Err(error) => Err(Fault::of(&error).cloned().ok_or(error)?),
        };
        Ok(draft)
    }

    /// The lane as it was at the checkpoint, if the store has its layout and its rule and mapping are unchanged.
    pub async fn recall(&self, lane: LaneId) -> Option<Draft> {
        let (record, rule) = {
            let lane = &self.pipeline.ledger.lock().lanes[lane];
            (lane.record.clone(), lane.rule.clone())
        };
        let stored: StoredLayout = self.pipeline.store.get(&record_name(&record.table)).ok()??;
        let (mut layout, cascades) = stored.open(&rule)?;
        self.pipeline.server.revive(&mut layout).await.ok()?;
        let mut draft = Draft::new(lane, 0);
        draft.design = Ok(Some(self.design(&mut draft, layout, cascades).await.ok()?));
        Some(draft).filter(|draft| draft.fingerprint() == record.fingerprint.as_deref())
    }

    async fn design(&self, draft: &mut Draft, layout: Layout, cascades: Vec<Cascade>) -> Result<Arc<Design>> {
        let pipeline = self.pipeline;
        let (record, rule, merged, addressing) = {
            let ledger = pipeline.ledger.lock();
            let lane = &ledger.lanes[draft.lane];
            (lane.record.clone(), lane.rule.clone(), lane.merged, pipeline.addressing(&ledger, draft.lane))
        };
        if record.addressing.as_ref().is_some_and(|known| *known != addressing) {
            let cause = format!("the ids or the routing of {} have changed, so rows would appear twice", record.table);
            bail!(Fault::new(cause, "run `binlog2es reindex`, or change the rule and id_prefix back"));
        }
        let mut seen = self.seen.lock().await;
        let seen = match seen.entry((record.index.clone(), record.rebuild.is_some())) {
            std::collections::hash_map::Entry::Occupied(seen) => seen.into_mut(),
            std::collections::hash_map::Entry::Vacant(unseen) => {
                unseen.insert(Seen { mappings: pipeline.existing_mappings(draft.lane).await?, ..Seen::default() })
            }
        };
        let (id_prefix, unsigned_long) = (&pipeline.settings.id_prefix, pipeline.unsigned_long);
        let target = Target { id_prefix, merged, existing: seen.mappings.as_ref(), siblings: &[], unsigned_long };
        let plan = Arc::new(Plan::compile(Arc::new(layout), &rule, target)?);
        let mut mappings = seen.mappings.clone().unwrap_or_else(|| json!({ "dynamic": false }));
        for (field, mapping) in plan.missing_properties() {
            mappings["properties"][field] = mapping.clone();
        }
        let keys = cascades.iter().map(|key| json!([key.parent, key.on_delete, key.on_update]).to_string());
        let fingerprint = [plan.fingerprint()].into_iter().chain(keys).collect();
        let design = Arc::new(Design { plan, mappings, cascades, fingerprint });
        if pipeline.mode == Mode::Inspect {
            return Ok(design);
        }

        if record.addressing.is_none() && seen.blank.is_none() {
            // A new generation too may have been written, by a process that died before it stored this lane's proof.
            let index = match record.rebuild {
                Some(Rebuild::Next { .. }) => rebuild_alias(&record.index),
                rebuild => pipeline.target(&record.index, rebuild).await?,
            };
            let empty = search::count(&pipeline.cluster, &index).await? == 0;
            if !empty {
                super::cutover::check(&pipeline.cluster, &index, &design.plan).await?;
            }
            // Which generation is the previous one differs from index to index, so one name does not count them all.
            let blank = empty && record.rebuild != Some(Rebuild::Previous);
            seen.blank = Some(blank);
        }
        if !record.index.contains('*') && (seen.alias.is_none() || !design.plan.missing_properties().is_empty()) {
            seen.alias = Some(pipeline.open_index(draft.lane, &record.index, &design).await?);
        }
        seen.mappings = Some(design.mappings.clone());
        (draft.blank, draft.alias) = (record.addressing.is_none() && seen.blank == Some(true), seen.alias.clone());
        Ok(design)
    }
}

impl Pipeline {
    pub async fn drafter(&self) -> Result<Drafter<'_>> {
        Ok(Drafter { pipeline: self, cascades: self.server.cascades().await?, seen: Mutex::default() })
    }

    /// For a table that has a rule.
    pub fn add_lane(&self, ledger: &mut Ledger, table: &TableName, rebuild: Option<Rebuild>) -> LaneId {
        let (rule, merged) = self.estate.rule_for(table).cloned().unwrap_or_default();
        let (table, index) = (table.clone(), rule.index_pattern(table));
        let record = LaneRecord { table, index, rebuild, fingerprint: None, addressing: None, pass: None, owed: None };
        ledger.add_lane(record, rule, merged)
    }

    pub fn addressing(&self, ledger: &Ledger, lane: LaneId) -> String {
        let lane = &ledger.lanes[lane];
        json!([self.settings.id_prefix, lane.merged, lane.rule.id, lane.rule.routing]).to_string()
    }

    /// Puts a draft into force. The caller has shown that its layout holds at the stream's position.
    pub(super) fn install(&self, ledger: &mut Ledger, draft: Draft) {
        let addressing = self.addressing(ledger, draft.lane);
        let lane = &mut ledger.lanes[draft.lane];
        let table = &lane.record.table;
        let standing = match &draft.design {
            Ok(Some(_)) => Standing::Proved,
            Ok(None) => Standing::Absent,
            Err(fault) => Standing::Halted(fault.clone()),
        };
        match &standing {
            same if *same == lane.standing => {}
            Standing::Absent => tracing::warn!("there is no table {table}; its documents stay until there is one"),
            Standing::Halted(fault) => tracing::error!("{table} is stopped: {fault}"),
            _ => {}
        }
        if let Ok(Some(design)) = draft.design {
            if lane.design.as_ref().is_none_or(|old| old.plan.warnings() != design.plan.warnings()) {
                design.plan.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
            }
            if lane.record.fingerprint.is_none() || !self.store.has(&record_name(table)) {
                let (name, value) = put(record_name(table), StoredLayout::of(&design, &lane.rule));
                ledger.windows.note(name, value);
            }
            if draft.blank {
                lane.record.owed = lane.record.owed.map(|_| Sweep::Needless);
            }
            (lane.record.fingerprint, lane.record.addressing) = (Some(design.fingerprint.clone()), Some(addressing));
            lane.aliases = draft.alias.map(|alias| (lane.record.index.clone(), alias)).into_iter().collect();
            lane.design = Some(design);
        } else {
            lane.waiting_since = [None; 2];
        }
        (lane.standing, lane.recheck) = (standing, false);
        ledger.note_lane(draft.lane);
        ledger.reroute();
    }

    /// Keeps proving the lanes whose layout is in doubt, and tries the halted ones again now and then.
    pub(super) async fn keep_lanes_proved(self: Arc<Self>) -> Result<()> {
        let in_doubt = |lane: &super::Lane| lane.standing == Standing::Unproved || (lane.recheck && !lane.is_stuck());
        loop {
            let doubt = self.until_true(|ledger| ledger.lanes.iter().any(in_doubt));
            let halted_too = tokio::time::timeout(HALTED_RETRY, doubt).await.is_err();
            let wanted =
                |lane: &super::Lane| in_doubt(lane) || (halted_too && matches!(lane.standing, Standing::Halted(_)));
            if self.ledger.lock().lanes.iter().any(wanted) {
                patiently(|| self.prove(wanted)).await?;
            }
        }
    }

    /// A layout read at some point holds for the stream once it has come there without meeting DDL on the table.
    async fn prove(&self, wanted: impl Fn(&super::Lane) -> bool) -> Result<()> {
        let epoch = self.reach_head().await?;
        let lanes = self.ledger.lock().lanes_where(wanted);
        for draft in self.drafter().await?.draft_all(lanes).await? {
            if draft.design.is_ok() && !self.reach(&draft.at, epoch).await? {
                return Ok(());
            }
            let mut ledger = self.ledger.lock();
            let lane = &ledger.lanes[draft.lane];
            if lane.revision != draft.revision || lane.standing == Standing::Retired {
                continue;
            }
            if lane.standing == Standing::Proved && draft.fingerprint() != lane.record.fingerprint.as_deref() {
                tracing::info!("the documents of {} have changed their form, so it is read again", lane.record.table);
                ledger.unprove(draft.lane, Sweep::All);
            }
            self.install(&mut ledger, draft);
        }
        Ok(())
    }
}
