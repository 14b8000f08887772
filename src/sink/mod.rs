//! Everything that is said to the search cluster. Only requests that Elasticsearch 7.10 to 9 and OpenSearch share.

pub mod bulk;
pub mod cluster;
pub mod indices;
pub mod lease;
pub mod policy;
pub mod search;
pub mod swap;
