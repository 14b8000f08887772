//! As `schema` and `runtime/opening.rs`: gives the views their designs.

use std::rc::Rc;

use super::writer::open;
use crate::engine::simulation::mysql::Form;
use crate::engine::simulation::process::Process;
use crate::engine::simulation::world::{Event, trace};
use crate::engine::{SchemaState, Verdict, View, ViewId};
use crate::fault::Fault;
use crate::state::{CHECKPOINT, Cleanup, StoredLayout};

/// Gives each view the design that it had at the checkpoint, or its present one at a first start.
pub fn design_views(process: &Process) {
    let (world, store) = (&process.world, process.store.borrow().clone());
    for (view, table, record) in process.views(|view| Some((view.id(), world.rules.table_of(view), view.record()))) {
        let present = world.mysql.borrow().last().tables[table].form;
        let fits = |&form: &Form| {
            record.fingerprint.as_ref() == Some(&world.rules.design(table, form).fingerprint)
                && (form == present || store.has(&StoredLayout::name(&record.table)))
        };
        if !store.has(CHECKPOINT) {
            let verdict = judge(process, view, table, present);
            process.apply(|engine| engine.request_backfill(view, Cleanup::Guarded));
            process.apply(|engine| engine.resume(view, verdict));
        } else if let Some(form) = [Form::Narrow, Form::Wide].into_iter().find(fits) {
            world.count_if(record.backfill.is_some_and(|progress| progress.cursor.is_some()), Event::BackfillResumed);
            let verdict = judge(process, view, table, form);
            process.apply(|engine| engine.resume(view, verdict));
            if form != present {
                process.apply(|engine| engine.recheck(view));
            }
        } else {
            process.apply(|engine| engine.invalidate_schema(view, Cleanup::Guarded));
        }
    }
}

pub async fn keep_verified(process: Rc<Process>) {
    let world = &process.world;
    let is_in_doubt = |view: &View| matches!(view.schema(), SchemaState::Unverified | SchemaState::Rechecking(_));
    loop {
        process.until(|engine| engine.views().any(is_in_doubt).then_some(())).await;
        let history_id = process.reach_head().await;
        let subject =
            |view: &View| is_in_doubt(view).then(|| (view.id(), view.schema_version(), world.rules.table_of(view)));
        for (view, schema_version, table) in process.views(subject) {
            world.round_trip().await;
            let last = world.mysql.borrow().last().clone();
            if process.view(view, |_| ()).is_some() {
                let verdict = judge(&process, view, table, last.tables[table].form);
                if process.reach(&last.end.point, history_id).await {
                    process.ask(|engine| engine.install(view, schema_version, verdict)).await;
                    trace!(world, "{view:?} of table {table} is found {:?}", last.tables[table].form);
                }
            }
        }
    }
}

fn judge(process: &Process, view: ViewId, table: usize, form: Form) -> Verdict {
    let (world, spec) = (&process.world, &process.world.rules.specs[table]);
    let design = world.rules.design(table, form).clone();
    match form {
        Form::Dropped => Verdict::Missing,
        Form::Unusable => {
            Verdict::Unusable { fault: Fault::new("a column does not fit", ""), keys: Some(design.plan.clone()) }
        }
        Form::Narrow | Form::Wide => {
            let is_empty = process.view(view, |view| {
                let cluster = world.cluster.borrow();
                let has_documents = |index| !cluster.scan(index).is_empty();
                view.record().addressing.is_none()
                    && !cluster.list(&spec.index, view.is_live()).into_iter().any(has_documents)
            });
            if !world.rules.shape.is_dated {
                open(process, view, &spec.index, true).expect("the view exists");
            }
            let layout_is_stored = process.store.borrow().has(&StoredLayout::name(&spec.table));
            Verdict::Usable { design, is_empty: is_empty == Some(true), layout_is_stored }
        }
    }
}
