//! Where the index is, and how to log in.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use super::given::Setting;
use super::secret::{self, Login, Secret};
use crate::fault::Fault;

const FORM: &str = "https://user:password@host:9200";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Auth {
    Basic { user: String, password: Secret },
    ApiKey(Secret),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ClusterSettings {
    /// Without credentials, so they can be printed. Each path ends in `/`.
    pub nodes: Vec<Url>,
    pub auth: Option<Auth>,
    pub ca: Option<PathBuf>,
    pub request_timeout: Duration,
}

pub(super) struct Given {
    pub nodes: Setting,
    pub password_file: Setting,
    pub api_key: Setting,
    pub api_key_file: Setting,
    pub ca: Option<PathBuf>,
    pub request_timeout: Duration,
}

impl Given {
    pub fn resolve(self) -> Result<ClusterSettings, Fault> {
        if !self.nodes.is_given() {
            return Err(Fault::new("No Elasticsearch or OpenSearch node is given", "add --es http://host:9200"));
        }
        let (mut nodes, mut credentials) = (Vec::new(), None);
        for text in &self.nodes.values {
            let Login { mut url, user, password } = Login::parse(text, ["http", "https"], &self.nodes, FORM)?;
            if url.query().is_some() {
                return Err(self.nodes.fault("has a ?", format!("write it as {FORM}, with ? in a password as %3F")));
            }
            if !user.is_empty() || password.is_some() {
                let own = (user, password);
                if *credentials.get_or_insert_with(|| own.clone()) != own {
                    return Err(self
                        .nodes
                        .fault("has different credentials for two nodes", "give them on one node only"));
                }
            }
            url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
            if !nodes.contains(&url) {
                nodes.push(url);
            }
        }
        let auth = self.auth(credentials)?;
        Ok(ClusterSettings { nodes, auth, ca: self.ca, request_timeout: self.request_timeout })
    }

    fn auth(&self, credentials: Option<(String, Option<Secret>)>) -> Result<Option<Auth>, Fault> {
        let api_key = secret::choose(self.api_key.text()?.map(Secret::new), &self.api_key, &self.api_key_file)?;
        match (credentials, api_key) {
            (Some(_), Some(_)) => {
                Err(self.nodes.fault("has a user, and an API key is given too", "remove one of them"))
            }
            (Some((user, password)), None) => {
                let password = secret::choose(password, &self.nodes, &self.password_file)?.unwrap_or_default();
                Ok(Some(Auth::Basic { user, password }))
            }
            (None, Some(key)) if !key.expose().bytes().all(|byte| byte.is_ascii_graphic()) => Err(Fault::new(
                "The API key holds a space or a special character",
                "give the key's `encoded` value alone",
            )),
            (None, Some(key)) => Ok(Some(Auth::ApiKey(key))),
            (None, None) if self.password_file.is_given() && !self.password_file.is_overridden_by(&self.nodes) => {
                Err(self.password_file.fault("is given without a user", "name one in the URL: https://user@host:9200"))
            }
            (None, None) => Ok(None),
        }
    }
}
