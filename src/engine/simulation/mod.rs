//! Drives the engine with a model MySQL and a model index.
