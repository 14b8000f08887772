//! `status` when no process is running: the store, and how far MySQL has gone since.

use anyhow::Result;

use crate::config::Settings;
use crate::fault::describe;
use crate::observe::Sample;
use crate::runtime::stored_sample;
use crate::source::locate::Locator;
use crate::source::position::Position;
use crate::source::server::Server;
use crate::state::{CHECKPOINT, Store};

pub async fn stopped_sample(settings: &Settings, store: &Store) -> Result<Sample> {
    let mut sample = stored_sample(store);
    if let Some((checkpoint, url)) = store.get::<Position>(CHECKPOINT)?.zip(settings.mysql().ok()) {
        let measured = measure_lag(&Server::new(url.clone()), &checkpoint, &mut sample).await;
        sample.source_problem = measured.err().map(|error| describe(&error));
    }
    Ok(sample)
}

async fn measure_lag(server: &Server, checkpoint: &Position, sample: &mut Sample) -> Result<()> {
    let log = tokio::task::block_in_place(|| Locator::new(server))?;
    sample.retention_seconds = log.variables().retention_seconds();
    sample.logs_before_checkpoint = Some(log.files().count_before(&checkpoint.point));
    sample.lag_bytes = log.files().distance(&checkpoint.point, log.end());
    if let Some(commit) = tokio::task::block_in_place(|| log.next_commit(checkpoint))? {
        sample.lag_seconds = server.now().await?.saturating_sub(commit) as f64 / 1e6;
    }
    Ok(())
}
