//! The read-only listener behind `--http`.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use futures_util::future::BoxFuture;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::observer::Observer;
use super::{connections, metrics};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const MAX_WAIT: Duration = Duration::from_secs(300);
/// Added to a wait's timeout, so that the [`Waiter`] can give its own answer before it is cancelled.
const WAIT_MARGIN: Duration = Duration::from_secs(1);

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// The status page: each file's path, content type and content.
const PAGE_FILES: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page/page.js")),
    ("/icon.svg", "image/svg+xml", include_str!("page/icon.svg")),
];

/// How a wait ended.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Waited {
    Searchable,
    TimedOut,
    DeadLetters(u64),
    UnknownTable(String),
    Unavailable(String),
}

/// It takes ids and no condition, since the listener has no login and a condition could be used to probe values.
#[derive(Debug, PartialEq)]
pub struct WaitRequest {
    /// Empty means all tables.
    pub tables: Vec<String>,
    /// Empty means all documents.
    pub ids: Vec<String>,
    pub timeout: Duration,
}

/// The future is dropped if the client disconnects.
pub type Waiter = Arc<dyn Fn(WaitRequest) -> BoxFuture<'static, Waited> + Send + Sync>;

#[derive(Clone)]
struct AppState {
    observer: Arc<Observer>,
    waiter: Waiter,
    wait_permits: Arc<Semaphore>,
}

/// Never returns.
pub async fn serve(listener: TcpListener, observer: Arc<Observer>, waiter: Waiter) {
    let mut router = Router::new()
        .route("/status.json", get(async |State(state): State<AppState>| Json(state.observer.status())))
        .route("/history.json", get(async |State(state): State<AppState>| Json(state.observer.chart())))
        .route("/metrics", get(scrape))
        .route("/health", get(health))
        .route("/wait", get(wait));
    for (path, content_type, content) in PAGE_FILES {
        router = router.route(path, get(move || async move { ([(header::CONTENT_TYPE, content_type)], content) }));
    }
    let state = AppState { observer, waiter, wait_permits: Arc::new(Semaphore::new(max_waits())) };
    connections::serve(listener, router.layer(middleware::map_response(add_security_headers)).with_state(state)).await
}

/// `/wait` is the only slow request. It may use half of the connections, so `/health` can always get one.
fn max_waits() -> usize {
    connections::limit() / 2
}

async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn scrape(State(AppState { observer, .. }): State<AppState>) -> Result<impl IntoResponse, StatusCode> {
    let body = metrics::render(observer.status()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], body))
}

async fn health(State(state): State<AppState>) -> (StatusCode, String) {
    let status = state.observer.status();
    match status.alarm {
        None => (StatusCode::OK, "ok\n".into()),
        Some(alarm) => (StatusCode::SERVICE_UNAVAILABLE, format!("Unhealthy: {alarm}. {}\n", status.evidence)),
    }
}

async fn wait(State(state): State<AppState>, Query(query): Query<Vec<(String, String)>>) -> (StatusCode, String) {
    let request = match parse_wait_query(query) {
        Ok(request) => request,
        Err(remedy) => return (StatusCode::BAD_REQUEST, format!("{remedy}\n")),
    };
    let Ok(_permit) = state.wait_permits.try_acquire() else {
        return (StatusCode::TOO_MANY_REQUESTS, format!("{} requests are waiting already; try again\n", max_waits()));
    };
    match tokio::time::timeout(request.timeout + WAIT_MARGIN, (state.waiter)(request)).await.unwrap_or(Waited::TimedOut)
    {
        Waited::Searchable => (StatusCode::OK, "searchable\n".into()),
        Waited::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "timed out\n".into()),
        Waited::DeadLetters(count) => (StatusCode::CONFLICT, format!("dead letters: {count}\n")),
        Waited::UnknownTable(table) => (StatusCode::NOT_FOUND, format!("not a followed table: {table}\n")),
        Waited::Unavailable(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    }
}

fn parse_wait_query(query: Vec<(String, String)>) -> Result<WaitRequest, &'static str> {
    let (mut tables, mut ids, mut timeout) = (Vec::new(), Vec::new(), DEFAULT_WAIT);
    for (key, value) in query {
        match key.as_str() {
            "table" | "timeout" if value.is_empty() => {}
            "table" => tables.push(value),
            "id" if value.is_empty() => return Err("give id the _id of a document"),
            "id" => ids.push(value),
            "timeout" => {
                timeout = humantime::parse_duration(&value).map_err(|_| "give timeout with its unit, as in 30s")?
            }
            _ => return Err("the parameters are timeout, table and id"),
        }
    }
    if !ids.is_empty() && tables.len() != 1 {
        return Err("give one table with id");
    }
    Ok(WaitRequest { tables, ids, timeout: timeout.min(MAX_WAIT) })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::{pending, select_all};

    use super::super::sample::{Role, Sample};
    use super::*;

    /// Starts a listener. The first table's name selects the outcome of a wait.
    async fn start(lag_seconds: f64) -> (reqwest::Client, String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let sample = move || Sample { role: Role::Active, lag_seconds, ..Sample::default() };
        let waiter: Waiter = Arc::new(|WaitRequest { tables, .. }| {
            async move {
                match tables.first().map(String::as_str) {
                    None => Waited::Searchable,
                    Some("stuck") => pending().await,
                    Some("dead") => Waited::DeadLetters(2),
                    Some(other) => Waited::UnknownTable(other.into()),
                }
            }
            .boxed()
        });
        tokio::spawn(serve(listener, Observer::new(sample, Duration::from_secs(60)), waiter));
        (reqwest::Client::builder().no_proxy().build().unwrap(), address)
    }

    #[tokio::test]
    async fn each_path_answers_with_its_status() {
        let (client, address) = start(61.0).await;
        for (path, status) in [
            ("/", 200),
            ("/status.json", 200),
            ("/metrics", 200),
            ("/health", 503),
            ("/wait?timeout=30s&table=", 200),
            ("/wait?table=dead&table=stuck", 409),
            ("/wait?table=stuck&timeout=1ms", 504),
            ("/wait?table=other", 404),
            ("/wait?timeout=soon", 400),
            ("/wait?tables=dead", 400),
            ("/wait?table=dead&id=1&id=2", 409),
            ("/wait?id=1", 400),
            ("/wait?table=dead&where=1", 400),
        ] {
            let response = client.get(format!("{address}{path}")).send().await.unwrap();
            assert_eq!(response.status(), status, "{path}");
            assert_eq!(response.headers()[header::CONTENT_SECURITY_POLICY], CONTENT_SECURITY_POLICY);
        }
        assert_eq!(client.post(format!("{address}/wait")).send().await.unwrap().status(), 405);
    }

    #[tokio::test]
    async fn waiters_are_bounded_in_number_and_time() {
        assert_eq!(parse_wait_query(vec![("timeout".into(), "9years".into())]).unwrap().timeout, MAX_WAIT);
        let (client, address) = start(0.0).await;
        let requests = (0..=max_waits()).map(|_| client.get(format!("{address}/wait?table=stuck")).send().boxed());
        let (first, _, _others) = select_all(requests).await;
        assert_eq!(first.unwrap().status(), 429);
        assert_eq!(client.get(format!("{address}/health")).send().await.unwrap().status(), 200);
    }
}
