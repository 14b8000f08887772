//! Any bytes as a binlog file, through the event, statement and cell decoders.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut events = reading::split(file);
    events.iter_mut().for_each(|event| reading::reseal(event));
    for mariadb in [false, true] {
        let documents = reading::read(&events, mariadb).map(|reading| reading.documents).unwrap_or_default();
        assert!(documents.values().all(|document| !document.contains(&b'\n')));
    }
});
