//! A map from keys in which consecutive integers with one value take a single entry.
//!
//! Bulk work goes through a table in key order, so millions of its keys take almost no memory.

use std::collections::BTreeMap;
use std::ops::Bound;

use compact_str::ToCompactString;
use rangemap::RangeMap;

use crate::document::Key;

/// About what a B-tree takes for an entry.
const ENTRY_BYTES: usize = 72;

#[derive(Clone)]
pub struct KeyMap<V> {
    numbers: RangeMap<i64, V>,
    texts: BTreeMap<Key, V>,
    text_bytes: usize,
}

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { numbers: RangeMap::new(), texts: BTreeMap::new(), text_bytes: 0 }
    }
}

/// None unless the key is the one spelling of a number, which a range can end after.
fn number(key: &str) -> Option<i64> {
    let is_plain = key == "0" || key.strip_prefix('-').unwrap_or(key).starts_with(|first| matches!(first, '1'..='9'));
    key.parse().ok().filter(|&number| is_plain && number < i64::MAX)
}

impl<V: Copy + Eq> KeyMap<V> {
    pub fn bytes(&self) -> usize {
        (self.numbers.len() + self.texts.len()) * ENTRY_BYTES + self.text_bytes
    }

    pub fn get(&self, key: &str) -> Option<V> {
        number(key).map_or_else(|| self.texts.get(key), |number| self.numbers.get(&number)).copied()
    }

    pub fn insert(&mut self, key: &str, value: V) {
        match number(key) {
            Some(number) => self.numbers.insert(number..number + 1, value),
            None if self.texts.insert(key.into(), value).is_none() => self.text_bytes += key.len(),
            None => {}
        }
    }

    pub fn remove(&mut self, key: &str) {
        match number(key) {
            Some(number) => self.numbers.remove(number..number + 1),
            None if self.texts.remove(key).is_some() => self.text_bytes -= key.len(),
            None => {}
        }
    }

    /// The keys after `key` whose value is `wanted`: numbers in their order, then the other keys.
    pub fn after(&self, key: Option<&str>, wanted: impl Fn(&V) -> bool + Copy) -> impl Iterator<Item = (Key, V)> {
        let (first_number, last_text) = match key.map(|key| number(key).ok_or(key)) {
            None => (i64::MIN, Bound::Unbounded),
            Some(Ok(number)) => (number + 1, Bound::Unbounded),
            Some(Err(text)) => (i64::MAX, Bound::Excluded(text)),
        };
        let runs = self.numbers.overlapping(first_number..i64::MAX).filter(move |(_, value)| wanted(value));
        let numbers = runs.flat_map(move |(run, &value)| {
            (run.start.max(first_number)..run.end).map(move |number| (number.to_compact_string(), value))
        });
        let texts = self.texts.range::<str, _>((last_text, Bound::Unbounded)).filter(move |(_, value)| wanted(value));
        numbers.chain(texts.map(|(key, &value)| (key.clone(), value)))
    }

    pub fn texts(&self) -> impl Iterator<Item = &Key> {
        self.texts.keys()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_numbers_is_one_entry() {
        let mut map = KeyMap::default();
        (-500..100_000).for_each(|number: i32| map.insert(&number.to_string(), ()));
        assert_eq!(map.bytes(), ENTRY_BYTES);
    }

    #[test]
    fn it_agrees_with_an_ordinary_map_and_can_be_walked_in_steps() {
        let odd = ["", "0", "-0", "+1", "01", "1 ", "a", "1:2", "9223372036854775807", "-9223372036854775808"];
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut map, mut model) = (KeyMap::default(), BTreeMap::<Key, bool>::new());
            for _ in 0..60 {
                let key: Key =
                    if random.bool() { random.i8(-8..8).to_compact_string() } else { odd[random.usize(..10)].into() };
                assert_eq!(map.get(&key), model.get(&key).copied(), "seed {seed}: {key:?}");
                if random.u8(..3) == 0 {
                    map.remove(&key);
                    model.remove(&key);
                } else {
                    let value = random.bool();
                    map.insert(&key, value);
                    model.insert(key, value);
                }
            }
            let next = |last: Option<&str>| map.after(last, |_| true).next();
            let mut walked = Vec::from_iter(std::iter::successors(next(None), |(last, _)| next(Some(last))));
            walked.sort();
            assert_eq!(walked, Vec::from_iter(model), "seed {seed}");
        }
    }
}
