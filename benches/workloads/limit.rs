//! The index's own limit: the time that it takes for only the final documents, rendered beforehand.
//!
//! The documents and mappings are read back from what the binary wrote, so both sides give the index the same work.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};

use crate::trial::Trial;
use test_support::Http;
use test_support::cluster::Hit;

const WRITERS: usize = 4;
const REQUEST_DOCUMENTS: usize = 5000;
const REQUEST_BYTES: usize = 5 << 20;

/// Bulk requests, each for one index.
#[derive(Default)]
pub struct Requests {
    /// With their place in their index's sequence, so that the indices can take turns.
    bodies: Vec<(usize, String, String)>,
    pub documents: u64,
}

impl Requests {
    /// What turns the documents `before` into those `after`.
    pub fn between(before: &[Hit], after: &[Hit]) -> Self {
        let mut gone: foldhash::HashMap<_, _> = before.iter().map(|hit| ((&hit.index, &hit.id), hit)).collect();
        let mut actions: BTreeMap<&String, Vec<_>> = BTreeMap::new();
        for hit in after {
            if gone.remove(&(&hit.index, &hit.id)).is_none_or(|old| old.version != hit.version) {
                actions.entry(&hit.index).or_default().push(("index", hit));
            }
        }
        for hit in before.iter().filter(|hit| gone.contains_key(&(&hit.index, &hit.id))) {
            actions.entry(&hit.index).or_default().push(("delete", hit));
        }

        let mut requests = Self::default();
        for (index, actions) in actions {
            let mut bodies = vec![(0, String::new())];
            for (operation, hit) in actions {
                if bodies.last().is_some_and(|(count, body)| *count == REQUEST_DOCUMENTS || body.len() > REQUEST_BYTES)
                {
                    bodies.push(Default::default());
                }
                let (count, body) = bodies.last_mut().unwrap();
                *count += 1;
                *body += &lines(operation, hit);
                requests.documents += 1;
            }
            requests.bodies.extend(bodies.into_iter().enumerate().map(|(turn, (_, body))| (turn, index.clone(), body)));
        }
        requests.bodies.sort_by_key(|(turn, ..)| *turn);
        requests
    }

    pub fn post(self, index: &Http) {
        let bodies = Mutex::new(self.bodies.into_iter());
        let next = || bodies.lock().unwrap().next();
        std::thread::scope(|scope| {
            for _ in 0..WRITERS {
                scope.spawn(|| std::iter::from_fn(next).for_each(|(_, name, body)| bulk(index, &name, "", body)));
            }
        });
    }
}

pub fn lines(operation: &str, hit: &Hit) -> String {
    let mut action = json!({ operation: { "_id": hit.id } });
    if let Some(routing) = &hit.routing {
        action[operation]["routing"] = routing.as_str().into();
    }
    if operation == "delete" { format!("{action}\n") } else { format!("{action}\n{}\n", hit.source) }
}

pub fn bulk(index: &Http, name: &str, query: &str, body: String) {
    let reply = index.request("POST", &format!("/{name}/_bulk?filter_path=errors{query}"), body);
    assert_eq!(reply.json()["errors"], false, "the index refused documents");
}

/// Deletes the trial's indices, and returns what makes empty ones with the same mappings.
fn delete_indices(trial: &Trial) -> impl FnOnce() {
    let cluster = &trial.case.cluster;
    let Value::Object(indices) = cluster.get(&format!("/{}/_mapping", trial.pattern())) else { panic!("no mappings") };
    indices.keys().for_each(|index| drop(cluster.call("DELETE", &format!("/{index}"), Value::Null)));
    || indices.into_iter().for_each(|(index, mappings)| drop(cluster.call("PUT", &format!("/{index}"), mappings)))
}

pub fn empty_indices(trial: &Trial) {
    delete_indices(trial)();
}

/// As [`measure`], for a first copy, which also has to make the indices.
pub fn measure_from_nothing(trial: &Trial, documents: &[Hit]) -> (Duration, u64) {
    let (requests, create) = (Requests::between(&[], documents), delete_indices(trial));
    let fill = || {
        create();
        requests.post(&trial.index);
    };
    (trial.time(fill).elapsed, documents.len() as u64)
}

/// Returns the time, and the number of keys that changed.
pub fn measure(trial: &Trial, before: &[Hit], after: &[Hit]) -> (Duration, u64) {
    let requests = Requests::between(before, after);
    let keys = requests.documents;
    empty_indices(trial);
    Requests::between(&[], before).post(&trial.case.cluster);
    trial.case.cluster.refresh(&trial.pattern());
    (trial.time(|| requests.post(&trial.index)).elapsed, keys)
}
